"""Captures, and repeating them."""

import json
import math
import os
import resource
import signal
import subprocess
import sys
from collections import namedtuple
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader

import lightning_nndebug as nnd
from lightning_nndebug.cli import main
from lightning_nndebug.errors import InputError
from lightning_nndebug.forensics import capture as capture_module
from lightning_nndebug.forensics import scene
from lightning_nndebug.forensics.capture import Capture
from lightning_nndebug.forensics.encoding import Encoder, decode
from scorecard import CASES
from scorecard.fitting import fit as fit_case
from tests.callbacks.test_guards import TwoPlayers, loss_scaling
from tests.checks.test_origin import (
    FAULTS,
    Planted,
    finding_of,
    flagged,
    log_of_zero,
    origin,
    sqrt_at_zero,
)
from tests.support import ROOT, Classifier, assert_identical, blobs, fit, loader, mlp, script

SCORECARD = {
    "sqrt_of_zero_distance": ["backward", "sqrt", "sqrt-at-zero"],
    "adam_epsilon_in_float16": ["update", "Adam", "epsilon"],
    "empty_sequence_masks_every_key": ["forward", "softmax", "masked-row"],
}


class Unlucky(Classifier):
    """Divides by zero when dropout removes all ``width`` copies of some sample's divisor."""

    def __init__(self, width: int = 64, hidden: int = 4):
        super().__init__(nn.Sequential(nn.Linear(8, hidden), nn.Linear(hidden, 3)))
        self.save_hyperparameters()

    def training_step(self, batch, batch_idx):
        x, y = batch
        divisor = F.dropout(x.new_ones(len(x), self.hparams.width)).mean(1, keepdim=True)
        return F.cross_entropy(self(x) / divisor, y)


def model_for(name):
    if name in SCORECARD:
        return CASES[name].build(seed=7).model
    faults = {fault.__name__: fault for fault, *_ in FAULTS}
    return Planted(faults[name]) if name in faults else name


def replay_all(captures):
    results = {name: nnd.replay(path, model_for(name)) for name, path in captures.items()}
    return {
        n: r.repeated and [r.culprit.stage, r.culprit.what, r.culprit.cause]
        for n, r in results.items()
    }


def captured(model, data=None, guard=None, **options):
    return finding_of(model, data, guard or nnd.NonFiniteGuard(capture=True), **options)


def capture_of(model, data=None, **options):
    return Path(captured(model, data, **options).evidence["capture"])


@pytest.mark.slow
def test_a_new_process_repeats_each_failure_and_names_the_same_origin(tmp_path):
    found, expected = {}, dict(SCORECARD)
    for name in SCORECARD:
        trainer = fit_case(
            CASES[name].build(), [nnd.NonFiniteGuard(capture=True)], name, max_steps=50
        )
        (found[name],) = nnd.findings(trainer)
    for fault, *labels in FAULTS[:8]:
        found[fault.__name__], expected[fault.__name__] = captured(Planted(fault)), labels
    by_path = "tests.tools.test_replay.Unlucky"
    found[by_path] = captured(
        Unlucky(9, hidden=6), loader(), max_epochs=9, accumulate_grad_batches=2
    )
    expected[by_path] = ["loss", "div", "division-by-zero"]
    captures = {name: finding.evidence["capture"] for name, finding in found.items()}

    script = (
        f"import json, tests.tools.test_replay as t; print(json.dumps(t.replay_all({captures})))"
    )
    child = subprocess.run(
        [sys.executable, "-c", script],
        env={**os.environ, "PYTHONPATH": os.pathsep.join([str(ROOT), *sys.path])},
        capture_output=True,
        text=True,
    )

    assert child.returncode == 0, child.stderr
    assert {name: list(origin(finding)) for name, finding in found.items()} == expected
    assert json.loads(child.stdout.splitlines()[-1]) == expected


class Scaled(Classifier):
    """Its loss depends on the step, and its batches pass through a hook."""

    def on_after_batch_transfer(self, batch, dataloader_idx):
        return [batch[0] * 2, *batch[1:]]

    def training_step(self, batch, batch_idx):
        x, y, flag = batch
        weight = (1 + self.global_step + batch_idx) * (1e4 - (1e4 - 1) * flag.min())
        return weight * F.cross_entropy(self(x).float(), y)


@pytest.mark.parametrize("precision", ["32-true", "bf16-mixed", "bf16-true", "64-true"])
def test_a_spike_comes_back_to_the_last_digits(precision):
    model = Scaled()
    model.net[0].bias.requires_grad = False
    options = {"precision": precision, "accumulate_grad_batches": 2}
    x, y, flag = flagged()
    data = loader(x.to(torch.bfloat16 if precision == "bf16-true" else x.dtype), y, flag)
    if precision == "64-true":
        data = loader(x.double(), y, flag)
    path = capture_of(model, data, guard=nnd.GradSpikeGuard(max_norm=1000, capture=True), **options)

    result = nnd.replay(path, Scaled)

    assert result.repeated and "gradient spike of step 1 repeats" in str(result)
    assert result.loss == pytest.approx(result.capture.loss, rel=1e-6)
    assert result.grad_norm == pytest.approx(result.capture.grad_norm, rel=1e-5)


def test_the_capture_holds_the_state_from_before_the_window():
    x, y = blobs(96)
    before = fit(Classifier(mlp(dropout=0)), loader(x, y), max_steps=2, accumulate_grad_batches=2)
    x = x.clone()
    x[90] = math.nan
    path = capture_of(Classifier(mlp(dropout=0)), loader(x, y), accumulate_grad_batches=2)

    stored, model = Capture.load(path), before.lightning_module

    assert_identical(stored.weights, dict(model.named_parameters()))
    assert_identical(stored.buffers, dict(model.named_buffers()))
    state = before.optimizers[0].state
    assert_identical(stored.optimizer_state, [{n: state[p] for n, p in model.named_parameters()}])
    assert_identical([b[1] for b, _, _ in stored.batches], [y[64:80], y[80:]])
    assert sorted(p.name for p in path.iterdir()) == ["capture.json", "tensors.safetensors"]
    assert [p.stat().st_mode & 0o777 for p in (path, *path.iterdir())] == [0o700, 0o600, 0o600]


def test_float16_autocast_comes_back_on_a_cpu():
    x, y = blobs(96)
    x[40] = 1e5
    path = capture_of(Classifier(), loader(x, y), plugins=[loss_scaling(256)])

    assert nnd.replay(path, Classifier).culprit.cause == "float16-range"


def test_the_second_of_two_optimizers_is_replayed():
    x, y, flag = flagged()
    path = capture_of(TwoPlayers(), loader(x, y, flag))

    assert nnd.replay(path, TwoPlayers).culprit.cause == "division-by-zero"


def test_tied_and_lazy_weights_are_restored_and_the_given_model_is_untouched():
    def build():
        net = nn.Sequential(nn.Linear(8, 8), nn.Linear(8, 8), nn.LazyLinear(3))
        net[1].weight = net[0].weight
        return Planted(log_of_zero, net=net)

    path, fresh = capture_of(build()), build()
    weight = fresh.net[0].weight.clone()

    assert nnd.replay(path, fresh).repeated
    assert torch.equal(fresh.net[0].weight, weight)
    assert "on_after_batch_transfer" not in vars(fresh)


def test_a_scripted_network_is_guarded_traced_and_replayed():
    def build():
        return Planted(sqrt_at_zero, net=script(mlp()))

    finding = captured(build())

    assert origin(finding) == ("backward", "sqrt", "sqrt-at-zero")
    assert nnd.replay(finding.evidence["capture"], build).repeated


def test_the_command_takes_a_path_or_a_config_and_tells_a_mended_model(capsys):
    path = str(capture_of(Unlucky(5, hidden=6), loader()))
    config = "model:\n  class_path: tests.tools.test_replay.Unlucky\n  init_args: {{width: {}}}\n"
    Path("same.yaml").write_text(config.format(5))
    Path("mended.yaml").write_text(config.format(64))

    assert main(["replay", path, "--model", "tests.tools.test_replay:Unlucky"]) == 0
    assert main(["replay", path, "--config", "same.yaml"]) == 0
    assert "Likely cause: a division by zero" in capsys.readouterr().out
    assert main(["replay", path, "--config", "mended.yaml"]) == 1
    assert "does not repeat" in capsys.readouterr().out


class Bare(Unlucky):
    """As under a LightningCLI that makes the optimizer."""

    configure_optimizers = Classifier.__base__.configure_optimizers


def test_a_model_whose_optimizer_came_from_elsewhere_is_replayed():
    assert nnd.replay(capture_of(Unlucky(5), loader()), Bare).repeated


def test_what_cannot_be_replayed_gets_one_line():
    path = capture_of(Unlucky(5), loader())
    Path("bare.yaml").write_text("model: {width: 5}")

    def refused(text, *args, **kwargs):
        with pytest.raises(InputError, match=text) as caught:
            nnd.replay(*args, **kwargs)
        assert "\n" not in str(caught.value)

    refused("not a capture", "nowhere", Unlucky)
    refused("needs a model", path)
    refused("cannot import", path, "no_such_module.Model")
    refused("cannot build", path, Planted)
    refused("must be a LightningModule", path, nn.Linear(1, 1))
    refused("net.0.weight has the shape", path, Unlucky(hidden=5))
    refused("lacks the captured parameters", path, Classifier(nn.Linear(8, 3)))
    refused("no readable model section", path, config="missing.yaml")
    refused("no model.class_path", path, config="bare.yaml")
    assert nnd.replay(path, Unlucky, config="bare.yaml").repeated
    tensors = path / "tensors.safetensors"
    tensors.write_bytes(tensors.read_bytes()[:-9])
    refused("damaged", path, Unlucky)
    for text, problem in (('{"version": 99}', "version 99"), ("[]", "damaged"), ("{", "damaged")):
        (path / "capture.json").write_text(text)
        refused(problem, path, Unlucky)


Pair = namedtuple("Pair", "x y")


@dataclass(frozen=True, slots=True)
class Record:
    x: torch.Tensor
    y: torch.Tensor

    def both(self):
        return self.x, self.y


def encoding(x, y):
    from transformers import BatchEncoding

    return BatchEncoding({"x": x, "y": y})


@pytest.mark.parametrize(
    ("pack", "unpack"),
    [
        (lambda x, y: (x, y), lambda batch: batch),
        (lambda x, y: {"x": x, "y": y}, lambda batch: (batch.pop("x"), batch.pop("y"))),
        (Pair, lambda batch: (batch.x, batch[1])),
        (Record, lambda batch: batch.both()),
        (encoding, lambda batch: (batch.x, batch["y"])),
    ],
    ids=["tuple", "dict", "namedtuple", "dataclass", "BatchEncoding"],
)
def test_each_kind_of_batch_is_replayed(pack, unpack):
    class Model(Classifier):
        def transfer_batch_to_device(self, batch, device, dataloader_idx):
            return batch

        def training_step(self, batch, batch_idx):
            x, y = unpack(batch)
            return F.cross_entropy(self(x), y)

    x, y = blobs(48)
    x[19] = math.nan
    data = DataLoader(range(48), 16, collate_fn=lambda rows: pack(x[rows], y[rows]))

    assert nnd.replay(capture_of(Model(), data), Model).culprit.samples == [3]


def test_odd_values_survive_json():
    encoder = Encoder("batch")
    value = {1: -math.inf, "z": torch.tensor([1j]), "s": torch.eye(2).to_sparse(), "f": print}
    value |= {"a": np.arange(3), "1": ("text", None)}

    back = decode(json.loads(json.dumps(encoder.encode(value), allow_nan=False)), encoder.tensors)

    assert (back[1], back["1"], back["f"]) == (-math.inf, ("text", None), None)
    assert_identical([back["z"], back["s"].to_dense()], [value["z"], torch.eye(2)])
    assert back["a"].tolist() == [0, 1, 2]
    assert encoder.lost == ["builtin_function_or_method"]


def test_names_in_a_capture_are_neither_imported_nor_called(tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(tmp_path)
    Path("planted.py").write_text("open('imported', 'w')")

    for name in (["planted", "Batch"], ["io", "FileIO"]):
        batch = decode({"object": {"file": "called", "mode": "w"}, "class": name}, {})
        assert batch.file == "called"
    assert not Path("imported").exists() and not Path("called").exists()


def test_captures_are_off_unless_asked_for():
    for model, guard in (
        (Planted(log_of_zero), nnd.NonFiniteGuard()),
        (Scaled(), nnd.GradSpikeGuard(max_norm=1000)),
    ):
        assert finding_of(model, guard=guard).evidence["capture"] is None
    assert not list(Path().rglob("step-*"))


def test_each_fit_has_its_own_allowance_and_overwrites_nothing():
    for _ in range(4):
        finding_of(Classifier(), loader(), nnd.GradSpikeGuard(max_norm=1e-9, capture=True))

    names = {path.name for path in Path("nndebug").glob("step-*")}
    assert names == {f"step-{step}{again}" for step in range(3) for again in ("", "-2", "-3", "-4")}


def test_hyperparameters_that_the_user_keeps_from_the_logger_are_not_captured():
    class Private(Planted):
        def __init__(self, token):
            super().__init__(log_of_zero)
            self.save_hyperparameters(logger=False)

    path = capture_of(Private("a-private-token"))

    assert not any(b"a-private-token" in file.read_bytes() for file in path.iterdir())
    with pytest.raises(InputError, match="name a function that builds the model"):
        nnd.replay(path, Private)
    assert nnd.replay(path, Private("another")).repeated


class OnABase(Classifier):
    """Takes the log of a frozen table's first element, times the flag, plus ``epsilon``."""

    def __init__(self, seed=0, epsilon=0.0, as_buffer=False):
        super().__init__()
        table = torch.rand(500, 500 * 2, generator=torch.Generator().manual_seed(seed))
        if as_buffer:
            self.register_buffer("table", table)
        else:
            self.table = nn.Parameter(table, requires_grad=False)
        self.net[0].bias.requires_grad = False
        self.epsilon = epsilon

    def training_step(self, batch, batch_idx):
        x, y, flag = batch
        return F.cross_entropy(self(x) * (self.table[0, 0] * flag.min() + self.epsilon).log(), y)


@pytest.mark.parametrize("as_buffer", [False, True])
def test_a_large_frozen_base_is_left_out_and_must_be_the_same_to_prove_a_fix(
    as_buffer, monkeypatch
):
    monkeypatch.setattr(scene, "_ROOM_FOR_CONSTANTS", 1000)
    build = partial(OnABase, as_buffer=as_buffer)

    path = capture_of(build())

    assert (path / "tensors.safetensors").stat().st_size < 50_000
    assert list(Capture.load(path).frozen_weights) == ["net.0.bias"]
    again = nnd.replay(path, build())
    assert (again.repeated, again.notes) == (True, [])
    assert not nnd.replay(path, build(epsilon=1.0)).repeated
    assert "table differ from the run's" in nnd.replay(path, build(seed=1)).notes[0]
    with pytest.raises(InputError, match=r"table differ from the run's.*has loaded them"):
        nnd.replay(path, build(seed=1, epsilon=1.0))


def test_a_frozen_average_of_the_weights_is_captured_however_large(monkeypatch):
    monkeypatch.setattr(scene, "_ROOM_FOR_CONSTANTS", 0)
    model = Planted(log_of_zero)
    model.teacher = mlp().requires_grad_(False)

    stored = Capture.load(capture_of(model))

    assert_identical(stored.frozen_weights, dict(model.teacher.named_parameters("teacher")))


def test_a_large_capture_gives_up_the_optimizer_state_first(monkeypatch):
    monkeypatch.setattr(capture_module, "MOST_BYTES", 9000)

    result = nnd.replay(capture_of(Planted(log_of_zero)), Planted(log_of_zero))

    assert result.repeated
    assert result.notes == ["The capture lacks the optimizer state (too large)."]


@contextmanager
def files_limited_to(size):
    handler = signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (size, limits[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
        signal.signal(signal.SIGXFSZ, handler)


def test_a_write_that_fails_halfway_leaves_nothing_and_the_fit_goes_on(capsys):
    model = Planted(
        log_of_zero, net=nn.Sequential(nn.Linear(8, 20000), nn.Linear(20000, 3)), lr=1e-5
    )

    with files_limited_to(2**20):
        finding = captured(model)

    assert model.global_step == 6
    assert finding.evidence["capture"] is None and origin(finding)[1] == "log"
    assert not [path for path in Path("nndebug").iterdir() if path.is_dir()]
    assert "could not be saved" in " ".join("".join(capsys.readouterr()).split())
