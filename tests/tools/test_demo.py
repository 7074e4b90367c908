import os
import subprocess
import sys
from pathlib import Path

import pytest

from lightning_nndebug.cli import main
from tests.support import ROOT, events, scalars

RUNS = {
    "healthy": [],
    "detached_layer": ["no-gradient", "encoder.0"],
    "forgotten_layer": ["not-in-optimizer", "hidden.0"],
    "dead_relus": ["dead-units", "hidden.1"],
    "nan_batch": ["non-finite"],
    "wrong_accuracy": ["score-formula"],
    "lost_snapshot": ["copy-is-live"],
}
STEPS = 6 * 1440 // 32


@pytest.fixture(scope="module")
def demo(tmp_path_factory):
    folder = tmp_path_factory.mktemp("demo")
    done = subprocess.run(
        [sys.executable, "-m", "lightning_nndebug", "demo"],
        cwd=folder,
        env={**os.environ, "PYTHONPATH": str(ROOT), "COLUMNS": "80"},
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stderr
    return folder / "nndebug_demo", done


@pytest.mark.slow
def test_the_demo_writes_one_folder_and_names_it(demo):
    logs, done = demo

    assert list(logs.parent.iterdir()) == [logs]
    assert f"tensorboard --logdir {logs}\n" in done.stdout
    assert "Tip" not in done.stderr


@pytest.mark.parametrize(("run", "expected"), RUNS.items())
def test_each_run_has_its_curves_and_its_finding_in_tensorboard(demo, run, expected):
    logs, done = demo
    curves = scalars(logs / run)
    texts = {
        tag: pairs[0][1].tensor.string_val[0].decode()
        for tag, pairs in events(logs / run).items()
        if tag.startswith("nndebug/findings/")
    }
    causes = [tag.split("/")[2] for tag, text in texts.items() if "a symptom" not in text]
    row = next(line for line in done.stdout.splitlines() if line.startswith(run)).split()

    assert sum(count for _, count in curves["nndebug/grad_norm_count"]) == STEPS
    assert causes == expected[:1]
    assert row[1] == f"{curves['val_accuracy'][-1][1]:.1%}"
    assert row[2 : 2 + max(len(expected), 1)] == (expected or ["none"])


def test_the_nan_batch_is_survived_in_every_epoch(demo):
    curves = scalars(demo[0] / "nan_batch")

    assert curves["nndebug/skipped_steps"][-1][1] == 6
    assert curves["val_accuracy"][-1][1] > 0.9


def test_the_detach_is_traced_to_its_line(demo):
    source = (ROOT / "lightning_nndebug/tools/demo/digits.py").read_text().splitlines()
    number = next(number for number, line in enumerate(source, 1) if ".detach()" in line)

    assert f"digits.py:{number}" in demo[1].stdout


def test_without_the_extra_one_line_says_what_to_install(monkeypatch, capsys):
    monkeypatch.setitem(sys.modules, "sklearn", None)

    assert main(["demo"]) == 2

    (line,) = capsys.readouterr().err.splitlines()
    assert "pip install scikit-learn" in line


def test_a_folder_that_cannot_be_made_is_one_line(capsys):
    Path("nndebug_demo").touch()

    assert main(["demo"]) == 2

    (line,) = capsys.readouterr().err.splitlines()
    assert "cannot create" in line
