"""What released code wrote must still open, whole."""

import json
import math
import re
import shutil
from collections import Counter
from pathlib import Path

import lightning as L
import pytest
import torch
from safetensors.torch import load_file
from torch.utils._pytree import tree_leaves

import lightning_nndebug as nnd
from lightning_nndebug.cli import main
from lightning_nndebug.finding import SEVERITIES
from lightning_nndebug.output.record_reader import read_run
from tests.stored.run import BLANK_STEP, STEPS, Net, loader, train, trainer_for
from tests.support import ROOT

VERSIONS = sorted((ROOT / "tests/stored").glob("version_*"))
FOUND = ["target-leak", "not-in-optimizer", "non-finite"]


@pytest.fixture(params=VERSIONS, ids=lambda folder: folder.name)
def stored(request):
    """A copy, since a report is written next to its record."""
    return Path(shutil.copytree(request.param, "stored"))


@pytest.fixture(scope="module")
def repeated(tmp_path_factory):
    """The folder of the same run, made by this code."""
    folder = tmp_path_factory.mktemp("repeated")
    train(folder)
    return folder


def lines_of(stored):
    """With None for what is not finite, as version 1 and the JSON report have it."""
    text = (stored / "record-0001.jsonl").read_text(encoding="utf-8")
    return list(map(json.loads, re.sub(r'{"float":"[^"]*"}', "null", text).splitlines()))


def checkpoint_of(stored):
    return torch.load(stored / "last.ckpt", weights_only=True)


def test_every_line_of_the_record_is_read(stored):
    kinds = Counter(line["kind"] for line in lines_of(stored))

    run = read_run(stored)

    assert list(run.steps[0]) == list(range(STEPS))
    skipped = {n: step.outcome for n, step in run.steps[0].items() if step.outcome != "applied"}
    assert skipped == {BLANK_STEP: "non-finite"}
    assert [n for n, step in run.steps[0].items() if math.isnan(step.norm)] == [BLANK_STEP]
    assert len(run.samples) == kinds["sample"]
    assert {"grad_norm", "update_ratio", "activation_std"} <= run.samples[0].layers.keys()
    assert run.parameters["head.weight"] == (18, True, False)
    assert run.parameters["norm.bias"] == (6, False, True)
    assert (run.preflight.verdict, list(run.validation)) == ("fail", [STEPS - 1])
    assert {finding.rule for finding in run.announced.values()} == {*FOUND, "cannot-overfit"}


def test_the_record_gives_a_report_in_every_format(stored, capsys):
    summary = lines_of(stored)[-1]["summary"]
    gravest = max((finding["severity"] for finding in summary["findings"]), key=SEVERITIES.index)

    assert main(["report", str(stored), "--json", "--fail-on", gravest]) == 1
    as_json = json.loads(capsys.readouterr().out)
    assert main(["report", str(stored), "--markdown"]) == main(["report", str(stored)]) == 0

    assert {key: as_json[key] for key in summary} == summary
    markdown, page = capsys.readouterr().out, (stored / "report.html").read_text(encoding="utf-8")
    for rule in FOUND:
        assert rule in markdown and f'<article id="{rule}"' in page
    assert page.count("data:image/png") == 6  # Three heat maps, each with its colour bar.


def test_the_record_agrees_with_the_same_run_today(stored, repeated):
    # Another CPU or release of torch rounds differently.
    comparison = nnd.compare(stored, repeated, tolerance=0.01)

    assert comparison.same, comparison
    assert (comparison.agreed_until, comparison.not_compared) == (STEPS - 1, [])


def test_the_capture_repeats_its_failure_and_proves_the_fix(stored):
    folder = stored / f"step-{BLANK_STEP}"

    again, mended = nnd.replay(folder, Net), nnd.replay(folder, Net(width=6, epsilon=1e-6))

    assert (again.repeated, again.culprit.cause, again.notes) == (True, "sqrt-at-zero", [])
    assert again.loss == pytest.approx(again.capture.loss, rel=1e-4)
    assert not mended.repeated and math.isfinite(mended.grad_norm)


def test_every_tensor_of_the_capture_is_read(stored):
    folder = stored / f"step-{BLANK_STEP}"

    capture = nnd.replay(folder, Net).capture

    read = [leaf for leaf in tree_leaves(vars(capture)) if isinstance(leaf, torch.Tensor)]
    assert len(read) == len(load_file(folder / "tensors.safetensors"))
    assert [index for _, index, _ in capture.batches] == [2 * BLANK_STEP, 2 * BLANK_STEP + 1]
    assert list(capture.frozen_weights) == ["norm.bias"]
    assert capture.buffers["norm.num_batches_tracked"] == 2 * BLANK_STEP
    assert capture.optimizer_state[0]["encoder.weight"]["step"] == BLANK_STEP


def assert_holds(state, written):
    """A later release may store more. The text is compared, since NaN equals nothing."""
    if isinstance(written, dict):
        for key, value in written.items():
            assert_holds(state[key], value)
    elif isinstance(written, list) and written and isinstance(written[0], dict | list):
        for pair in zip(state, written, strict=True):
            assert_holds(*pair)
    else:
        assert repr(state) == repr(written)


def without_version(state):
    return {key: value for key, value in state.items() if key != "version"}


class SpikesAtOnce(Net):
    def training_step(self, batch, batch_idx):
        return super().training_step(batch, batch_idx) * (1e4 if batch_idx < 2 else 1)


def test_a_fit_resumes_from_the_checkpoint(stored):
    class AtFirstBatch(L.Callback):
        def on_train_epoch_start(self, trainer, pl_module):
            trainer.save_checkpoint("resumed.ckpt")

    written = checkpoint_of(stored)["callbacks"]
    torch.save(checkpoint_of(stored), "released.ckpt")  # Older Lightning would unpickle the file.

    trainer = trainer_for("resumed", [AtFirstBatch()], max_epochs=2)
    trainer.fit(SpikesAtOnce(width=6), loader(blank_step=None), ckpt_path="released.ckpt")

    restored = torch.load("resumed.ckpt", weights_only=True)["callbacks"]
    assert_holds(restored, {key: without_version(state) for key, state in written.items()})
    # Only a guard that has its baseline back can skip the very first step.
    assert read_run("resumed").steps[0][STEPS].outcome == "spike"


def test_a_plain_loop_resumes_from_the_same_state(stored):
    written = {**checkpoint_of(stored)["callbacks"]["lightning_nndebug"], "step": STEPS}
    model = Net(width=6)
    callbacks = [*nnd.default_callbacks(), nnd.GradSpikeGuard()]

    with nnd.watch(model, model.configure_optimizers(), callbacks=callbacks) as watcher:
        watcher.load_state_dict(written)

        assert_holds(watcher.state_dict(), without_version(written))
