"""Half precision, fused optimizers, random streams and host syncs, on each device that is there.

Every body also runs on the CPU, so that a machine without a GPU still keeps them working.
"""

import copy
import math
import warnings
from contextlib import contextmanager
from functools import partial

import lightning as L
import pytest
import torch
import torch.nn.functional as F
from lightning.pytorch.plugins import MixedPrecision
from torch import nn
from torch.overrides import TorchFunctionMode

import lightning_nndebug as nnd
from lightning_nndebug.backends import norms
from tests.integrations import test_watch_scaler as plain
from tests.integrations.test_watch import batches, logged
from tests.support import (
    Classifier,
    assert_identical,
    blobs,
    fit,
    loader,
    mlp,
    rules,
    suite_in_full,
    training_state,
)

CUDA = pytest.param("cuda", marks=pytest.mark.gpu)
devices = pytest.mark.parametrize("device", ["cpu", CUDA])
both_kinds = pytest.mark.parametrize("fused", [False, True])
precisions = pytest.mark.parametrize("precision", ["16-mixed", "bf16-mixed"])


class Norms(Classifier):
    """Takes its own unscaled norms."""

    def __init__(self, fused):
        super().__init__(mlp(dropout=0), partial(torch.optim.AdamW, fused=fused))
        self.norms = []

    def on_after_backward(self):
        scaler = self.trainer.precision_plugin.scaler
        norm = math.hypot(*(p.grad.double().norm() for p in self.parameters()))
        self.norms.append(norm / (scaler.get_scale() if scaler else 1))


def mixed_fit(device, precision, fused, data, callbacks=(), scale=2.0**10, **options):
    scaler = torch.amp.GradScaler(device, init_scale=scale) if precision == "16-mixed" else None
    trainer = fit(
        Norms(fused),
        loader(*map(torch.cat, zip(*data, strict=True))),
        callbacks,
        accelerator=device,
        devices=1,
        plugins=[MixedPrecision(precision, device, scaler)],
        max_epochs=1,
        **options,
    )
    return trainer, copy.deepcopy([training_state(trainer), scaler and scaler.state_dict()])


@devices
@precisions
@both_kinds
def test_a_mixed_precision_fit_is_unchanged_and_its_norms_are_true(device, precision, fused):
    run = partial(mixed_fit, device, precision, fused, batches(30), scale=2.0**21)
    logger = L.pytorch.loggers.TensorBoardLogger(".")

    trainer, found = run(nnd.default_callbacks(), logger=logger, log_every_n_steps=1)

    finite = [norm for norm in trainer.lightning_module.norms if math.isfinite(norm)]
    assert_identical(found, run()[1])
    assert (len(finite) < 30) == (precision == "16-mixed")
    assert logged("grad_norm_last") == pytest.approx(finite, rel=1e-4)
    assert rules(trainer) == []


@devices
@precisions
@both_kinds
def test_a_nan_batch_is_skipped_in_mixed_precision(device, precision, fused):
    run, data = partial(mixed_fit, device, precision, fused), batches(16, spoil=[12])

    trainer, found = run(data, nnd.default_callbacks())

    assert_identical(found, run(data[:12] + data[13:])[1])
    assert rules(trainer) == ["non-finite"]


@pytest.mark.gpu
@both_kinds
@pytest.mark.parametrize(
    "body",
    [
        plain.test_overflows_are_counted_and_the_other_norms_are_unscaled,
        plain.test_a_nan_loss_leaves_the_scaler_untouched_too,
    ],
)
def test_a_plain_loop_in_float16(body, fused):
    body(fused, clip=0.1, device="cuda")


class _HostReads(TorchFunctionMode):
    """On a CPU, the calls that would wait for a GPU."""

    def __init__(self, seen):
        super().__init__()
        self.seen = seen

    def __torch_function__(self, func, types, args=(), kwargs=None):
        if func.__name__ in {"item", "tolist", "numpy", "equal", "__bool__", "__float__"}:
            self.seen.append(func.__name__)
        return func(*args, **(kwargs or {}))


@contextmanager
def host_syncs(device):
    if device == "cpu":
        with _HostReads([]) as mode:
            yield mode.seen
        return
    with warnings.catch_warnings(record=True) as seen:
        warnings.simplefilter("ignore")
        warnings.filterwarnings("always", "called a synchronizing CUDA operation")
        torch.cuda.set_sync_debug_mode("warn")
        try:
            yield seen
        finally:
            torch.cuda.set_sync_debug_mode("default")


class During(L.Callback):
    """Runs a context manager from the start of one step to the start of another."""

    def __init__(self, manager, first, last):
        self.manager, self.first, self.last = manager, first, last

    def on_train_batch_start(self, trainer, *args):
        if trainer.global_step == self.first:
            self.result = self.manager.__enter__()
        elif trainer.global_step == self.last:
            self.manager.__exit__(None, None, None)


def syncs_per_ordinary_step(device, callbacks):
    # Past the opening, the hashing of batches and the sample at step 99, and before that at 149.
    counter = During(host_syncs(device), 110, 130)
    data = loader(*blobs(16 * 131))
    fit(Classifier(), data, [counter, *callbacks], accelerator=device, devices=1, max_epochs=1)
    return len(counter.result) / 20


@devices
def test_an_ordinary_step_costs_one_transfer_with_a_guard_and_none_on_a_gpu_without(
    device, monkeypatch
):
    monkeypatch.setattr(norms, "plan_bundles", lambda tensors: [])  # A CPU takes a GPU's way.
    bare = syncs_per_ordinary_step(device, [])

    guarded = syncs_per_ordinary_step(device, nnd.default_callbacks(preflight=False))
    observed = syncs_per_ordinary_step(device, [nnd.GradNormAggregator()])

    assert guarded - bare == pytest.approx(1)
    assert observed - bare == pytest.approx(1 if device == "cpu" else 0)


class MovesItsBatch(Classifier):
    """Two mistakes, and a batch that is still on the host when the step begins."""

    def transfer_batch_to_device(self, batch, device, dataloader_idx):
        return batch

    def training_step(self, batch, batch_idx):
        x, y = (tensor.to(self.device) for tensor in batch)
        return F.cross_entropy(self(x).softmax(0), y)


@devices
def test_a_step_may_move_its_batch_to_the_device_itself(device):
    trainer = fit(MovesItsBatch(), None, nnd.default_callbacks(), accelerator=device, devices=1)

    assert {"batch-mixing", "double-softmax"} <= set(rules(trainer))


class Recurrent(nn.Module):
    """cuDNN keeps the state of its dropout to itself, apart from torch's generator."""

    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.cells = nn.LSTM(4, 16, num_layers=2, dropout=0.2, batch_first=True)
        self.head = nn.Sequential(nn.Dropout(0.1), nn.Linear(16, 3))

    def forward(self, x):
        return self.head(self.cells(x.view(-1, 2, 4))[0][:, -1])


@devices
def test_the_preflight_leaves_the_dropout_of_a_recurrence_as_it_was(device):
    def run(callbacks):
        return fit(Classifier(Recurrent()), None, callbacks, accelerator=device, devices=1)

    suite = suite_in_full()

    assert_identical(training_state(run(suite)), training_state(run([])))
    assert suite[-1].result.passed
    assert suite[-1].result.not_checked == {}


@pytest.mark.gpu
def test_routine_overflows_leave_the_dropout_of_a_recurrence_as_it_was():
    def run(callbacks):
        scaler = torch.amp.GradScaler("cuda", 2.0**14, growth_interval=2)
        options = {"accelerator": "cuda", "plugins": [MixedPrecision("16-mixed", "cuda", scaler)]}
        trainer = fit(Classifier(Recurrent()), None, callbacks, devices=1, **options)
        assert scaler.get_scale() < 2.0**29
        return training_state(trainer)

    assert_identical(run(nnd.default_callbacks()), run([]))


class RootOfDropped(Classifier):
    """At step 5 it takes a root at zero, but only where dropout has put one."""

    def training_step(self, batch, batch_idx):
        scores = self(batch[0])
        rate = 0.1 if self.global_step == 5 else 0.0
        penalty = F.dropout(scores.square() + 1, rate).sqrt().mean()
        return F.cross_entropy(scores, batch[1]) + 1e-3 * penalty


@devices
def test_a_nan_in_backward_is_traced_and_replayed_with_the_same_noise(device):
    guard = nnd.NonFiniteGuard(capture=True)
    trainer = fit(RootOfDropped(), None, [guard], accelerator=device, devices=1)

    (finding,) = nnd.findings(trainer)
    replayed = nnd.replay(finding.evidence["capture"], RootOfDropped)

    assert (finding.step, finding.evidence["stage"]) == (5, "backward")
    assert "sqrt" in finding.message
    assert replayed.repeated and replayed.culprit.stage == "backward"
    assert replayed.loss == pytest.approx(replayed.capture.loss, rel=1e-6)
