import inspect
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest
import torch
import yaml
from lightning.pytorch.cli import LightningCLI
from peft import LoraConfig, get_peft_model
from safetensors.torch import load_file
from torch import nn

import lightning_nndebug as nnd
from lightning_nndebug.callbacks.base import one_of_each
from lightning_nndebug.config import read_config
from lightning_nndebug.errors import InputError
from lightning_nndebug.integrations.lightning.driver import driver_of
from tests.support import ROOT, Classifier, blobs, fit, loader, mlp, rules

CONFIGS = sorted((ROOT / "configs").glob("*.yaml"))
STRICT = str(ROOT / "configs" / "strict.yaml")
CALLBACKS = re.findall(
    r"^from \.callbacks.* as ([A-Z]\w+)$",
    (ROOT / "lightning_nndebug/__init__.pyi").read_text(),
    re.M,
)


class Task(Classifier):
    def __init__(self):
        super().__init__()

    def train_dataloader(self):
        return loader()


@pytest.fixture(autouse=True)
def no_command_line(monkeypatch):
    monkeypatch.setattr(sys, "argv", ["train.py"])


def cli(*configs, run=False):
    options = [f"--config={config}" for config in configs]
    options += ["--trainer.max_epochs=2", "--trainer.accelerator=cpu", "--seed_everything=0"]
    return LightningCLI(Task, args=["fit"] * run + options, run=run).trainer


def written(text, encoding="utf-8"):
    Path("mine.yaml").write_text(text, encoding)
    return "mine.yaml"


def listing(*entries):
    return yaml.safe_dump({"trainer": {"callbacks": list(entries)}})


def settings(checks):
    return {
        type(check): {
            name: getattr(check, name) for name in inspect.signature(check.__init__).parameters
        }
        for check in checks
    }


@pytest.mark.parametrize("config", CONFIGS, ids=lambda path: path.stem)
def test_a_config_runs_under_the_cli_and_means_the_same_in_the_environment(config, monkeypatch):
    from_cli = cli(config, run=True)
    monkeypatch.setenv("NNDEBUG", str(config))
    from_environment = fit(Classifier())

    for trainer in (from_cli, from_environment):
        assert driver_of(trainer).summary.steps == 32
        assert rules(trainer) == []
    assert settings(driver_of(from_cli).checks) == settings(driver_of(from_environment).checks)


def test_the_default_config_spells_out_the_defaults():
    assert settings(read_config(ROOT / "configs/default.yaml")) == settings(nnd.default_callbacks())


def test_a_config_keeps_the_callbacks_of_an_earlier_one():
    trainer = cli(written(listing("lightning.pytorch.callbacks.LambdaCallback")), STRICT)

    assert {"LambdaCallback", "DebugSuite"} <= {
        type(callback).__name__ for callback in trainer.callbacks
    }


@pytest.mark.parametrize("callback", CALLBACKS)
def test_the_cli_can_build_every_callback(callback):
    kind = getattr(nnd, callback)
    samples = {
        "thresholds": {"min_gradient": 1e-9},
        "ignore": ["data-wait", "teacher.*"],
        "every_n_steps": 7,
        "layers": ["net.*", "Linear"],
        "max_norm": 5,
    }
    given = {name: samples[name] for name in inspect.signature(kind).parameters if name in samples}
    entry = {"class_path": f"lightning_nndebug.{callback}", "init_args": given}
    direct = {"thresholds": nnd.Thresholds(min_gradient=1e-9)} if "thresholds" in given else {}
    expected = settings(one_of_each([kind(**{**given, **direct})]))

    assert settings(one_of_each(cli(written(listing(entry))).callbacks)) == expected
    assert settings(read_config("mine.yaml")) == expected


def test_the_cli_names_the_nearest_threshold():
    entry = {
        "class_path": "lightning_nndebug.DebugSuite",
        "init_args": {"thresholds": {"min_gradeint": 1e-7}},
    }

    with pytest.raises(
        ValueError, match=r"'min_gradeint' in thresholds. Did you mean 'min_gradient'"
    ):
        cli(written(listing(entry)))


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize("number", ["1e-9", "1E-9", "1.e-9", "0.1e-8", ".1e-8", "0.000000001"])
def test_the_short_form_holds_the_suites_arguments(number, encoding):
    text = f"# Größe\npreflight: false\nignore: [head]\nthresholds:\n  min_gradient: {number}\n"
    expected = nnd.default_callbacks(nnd.Thresholds(min_gradient=1e-9), None, False, ["head"])

    assert settings(read_config(written(text, encoding))) == settings(expected)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("prefligt: false", "unknown key 'prefligt' in the file. Did you mean 'preflight'?"),
        ("traner: {callbacks: [DeadReLU]}", "Did you mean 'trainer'?"),
        ("trainer: {calbacks: [DeadReLU]}", "Did you mean 'callbacks'?"),
        ("trainer: {max_epochs: 3}", "unknown key 'max_epochs' in trainer. It takes callbacks"),
        ("trainer: {callbacks: []}", "names no callback"),
        ("thresholds: {max_dead_fracton: 0.9}", "Did you mean 'max_dead_fraction'?"),
        ("max_dead_fraction: 0.9", "It belongs under 'thresholds'"),
        ("thresholds: {max_dead_fraction: 90}", "max_dead_fraction is a share"),
        ("thresholds: {min_gradient: '1e-7'}", "min_gradient must be a number, got '1e-7'"),
        ("thresholds: 3", "thresholds must hold 'key: value' entries"),
        ("ignore: [dead-unit]", "Did you mean 'dead-units'?"),
        ("preflight: true\npreflight: false", "line 2: 'preflight' is repeated"),
        ("thresholds:\n\tmin_gradient: 1", "line 2: "),
        ("", "the file is empty"),
        ("\0", "unacceptable character"),
        ("- DeadReLU", "the file must hold 'key: value' entries"),
        ("ignore: !!python/name:os.getcwd", "line 1: could not determine a constructor"),
        (listing("lightning_nndebug.DeadRelu"), "Did you mean 'lightning_nndebug.DeadReLU'?"),
        (listing("lightning_nndebug.Thresholds"), "is not a callback"),
        (listing("pathlib.Path"), "'pathlib.Path' is not a callback of lightning_nndebug"),
        (listing({"init_args": {}}), "callback 1 has no class_path"),
        (listing({"class_path": "DeadReLU", "init_arg": {}}), "Did you mean 'init_args'?"),
        (listing("DeadReLU", "DeadReLU"), "DeadReLU is in the list of callbacks twice"),
    ],
)
def test_a_bad_file_is_refused_in_one_line(text, message):
    with pytest.raises(InputError) as raised:
        read_config(written(text))

    (line,) = str(raised.value).splitlines()
    assert line.startswith("mine.yaml: ")
    assert message in line


def test_the_lora_config_is_quiet_and_saves_only_the_adapters(monkeypatch):
    monkeypatch.setenv("NNDEBUG", str(ROOT / "configs" / "lora.yaml"))
    net = get_peft_model(mlp(norm=False), LoraConfig(r=4, target_modules=["0", "4"]))

    trainer = fit(Classifier(net, lr=3e-3), max_epochs=8)

    (saved,) = Path().rglob("end.safetensors")
    assert rules(trainer) == []
    assert [".lora_" in name for name in load_file(saved)] == [True] * 4


class Detached(Classifier):
    def forward(self, x):
        return self.net[1:](self.net[0](x).detach())


def all_dead():
    net = mlp(norm=False)
    nn.init.constant_(net[0].bias, -50.0)
    return Classifier(net)


def test_strict_stops_before_the_first_step_when_the_preflight_finds_an_error(monkeypatch):
    monkeypatch.setenv("NNDEBUG", STRICT)
    model = Classifier(nn.Sequential(mlp(), nn.Softmax(1)))

    with pytest.raises(nnd.NNDebugError, match=r"(?s)double-softmax.*Stopped by StopOnFinding"):
        fit(model)

    assert model.trainer.global_step == 0
    assert rules(model.trainer) == ["double-softmax"]
    assert "double-softmax" in Path("nndebug/report.html").read_text(encoding="utf-8")


def test_strict_lets_a_fit_go_on_whose_oddity_may_be_meant(monkeypatch):
    monkeypatch.setenv("NNDEBUG", STRICT)

    trainer = fit(Detached(), max_steps=5)

    assert (trainer.global_step, rules(trainer)) == (5, ["no-gradient"])


def test_strict_stops_at_the_first_nan(monkeypatch):
    monkeypatch.setenv("NNDEBUG", STRICT)
    x, y = blobs()
    x[5 * 16] = torch.nan

    with pytest.raises(nnd.NonFiniteError, match="step 5"):
        fit(Classifier(), loader(x, y))


def test_a_warning_stops_the_fit_only_on_request():
    assert rules(fit(all_dead(), callbacks=[nnd.DeadReLU(), nnd.StopOnFinding()])) == ["dead-units"]

    model = all_dead()
    with pytest.raises(nnd.NNDebugError, match="dead-units"):
        fit(model, callbacks=[nnd.StopOnFinding("warning"), nnd.DeadReLU()])

    assert model.trainer.global_step == nnd.findings(model.trainer)[0].step + 1


def test_stopping_needs_a_severity_and_something_that_finds():
    with pytest.raises(ValueError, match="severity must be 'warning' or 'error'"):
        nnd.StopOnFinding("info")
    with pytest.raises(nnd.NNDebugError, match="checks nothing by itself"):
        fit(Classifier(), callbacks=[nnd.StopOnFinding()])


ONE_RANK_FINDS = """
from pathlib import Path
import lightning_nndebug as nnd
from tests.support import Classifier, blobs, loader, make_trainer, mlp

class Model(Classifier):
    def train_dataloader(self):
        x, y = blobs(1024)
        return loader(x * (1000 if self.global_rank == 1 else 1), y)

trainer = make_trainer(strategy="ddp", devices=2, max_steps=30)
try:
    trainer.fit(Model(mlp(norm=False)))
except nnd.NNDebugError as error:
    Path(f"rank{trainer.global_rank}").write_text(f"{trainer.global_step} {error}")
"""


@pytest.mark.slow
def test_all_ranks_stop_together_when_one_finds_something():
    Path("train.py").write_text(ONE_RANK_FINDS)
    stop = {"class_path": "StopOnFinding", "init_args": {"severity": "warning"}}
    config = written(listing("DataCheck", stop))
    environment = {**os.environ, "PYTHONPATH": str(ROOT), "NNDEBUG": config}

    subprocess.run([sys.executable, "train.py"], env=environment, check=True, timeout=200)

    stops = [Path(f"rank{rank}").read_text() for rank in range(2)]
    assert stops[0] == stops[1]
    assert int(stops[0].split()[0]) < 30
    assert "[input-scale]" in stops[0]


def test_the_documented_files_are_accepted():
    page = (ROOT / "docs" / "configuration.md").read_text(encoding="utf-8")

    short, full = (
        settings(read_config(written(block)))
        for block in re.findall(r"```yaml\n(.*?)```", page, re.S)
    )

    assert short[nnd.DeadReLU]["thresholds"].min_gradient == 1e-9
    assert full[nnd.GradSpikeGuard]["max_norm"] == 50
