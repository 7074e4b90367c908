"""Half precision, fused optimizers, host syncs and peak memory, on each device that is there.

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
from lightning.pytorch.plugins import MixedPrecision
from torch import nn
from torch.overrides import TorchFunctionMode
from torch.profiler import ProfilerActivity, profile

import lightning_nndebug as nnd
from tests import test_watch_scaler as plain
from tests.support import (
    Classifier,
    assert_identical,
    blobs,
    fit,
    loader,
    mlp,
    rules,
    training_state,
)
from tests.test_watch import batches, logged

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
def test_an_ordinary_step_costs_one_transfer_with_a_guard_and_none_on_a_gpu_without(device):
    bare = syncs_per_ordinary_step(device, [])

    guarded = syncs_per_ordinary_step(device, nnd.default_callbacks(preflight=False))
    observed = syncs_per_ordinary_step(device, [nnd.GradNormAggregator()])

    assert guarded - bare == pytest.approx(1)
    assert observed - bare == pytest.approx(1 if device == "cpu" else 0)


def peak_bytes(device, work):
    """The most tensor memory that the work held at once."""
    if device == "cuda":
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_allocated()
        work()
        return torch.cuda.max_memory_allocated() - before
    with profile(activities=[ProfilerActivity.CPU], profile_memory=True) as profiler:
        work()
    events = [e for e in profiler.profiler.kineto_results.events() if e.name() == "[memory]"]
    changes = [event.nbytes() for event in sorted(events, key=lambda event: event.start_ns())]
    return torch.tensor(changes).cumsum(0).max().item()


@devices
def test_sampled_steps_hold_no_second_copy_of_the_model(device):
    def run(callbacks):
        hidden = [layer for _ in range(8) for layer in (nn.Linear(512, 512), nn.LayerNorm(512))]
        net = nn.Sequential(nn.Linear(8, 512), *hidden, nn.ReLU(), nn.Linear(512, 3))
        model = Classifier(net, torch.optim.SGD)
        fit(model, None, callbacks, accelerator=device, devices=1, max_steps=4)

    model_bytes = 8 * 512 * 512 * 4
    run([])  # The libraries' workspaces are allocated once.
    bare = peak_bytes(device, lambda: run([]))

    watched = peak_bytes(device, lambda: run(nnd.default_callbacks(preflight=False)))

    assert bare > 2 * model_bytes
    assert watched - bare < model_bytes / 2
