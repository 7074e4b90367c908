"""One rank's monitor may fail at any point, and gradients may be averaged by hand."""

import math
import os
import pickle
import pkgutil
from functools import partial
from types import SimpleNamespace
from unittest.mock import patch

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.utils.data import DataLoader

import lightning_nndebug as nnd
from lightning_nndebug.core.facts import Facts
from lightning_nndebug.core.probe import Probe
from lightning_nndebug.integrations.lightning.driver import driver_of
from tests.backends.distributed.fitting import BATCH, Net, Spy, local_state, rank_data, train
from tests.core.test_boundary import overridden
from tests.support import fit, loader

# The spy learns of the monitor at the first batch, if there is one by then.
UNBUILT = SimpleNamespace(summary=None, facts=Facts())


def suite():
    return [*nnd.default_callbacks(preflight=False), nnd.GradSpikeGuard(), nnd.StopOnFinding()]


def train_with_broken(engine, target, after, data=None):
    """On rank 1, the function raises from its call number ``after`` on."""
    path, _, name = f"lightning_nndebug.{target}".rpartition(".")
    owner, calls = pkgutil.resolve_name(path), []
    working = getattr(owner, name)

    def broken(*args, **kwargs):
        calls.append(name)
        if dist.get_rank() == 1 and len(calls) > after:
            raise ZeroDivisionError("planted")
        return working(*args, **kwargs)

    with (
        patch.dict(os.environ, NNDEBUG_RAISE_INTERNAL_ERRORS=""),
        patch.object(owner, name, broken),
        patch.object(Spy, "monitor", UNBUILT, create=True),
    ):
        return train(engine, callbacks=suite, batches=14, data=data)


def train_bare(engine, data=None):
    return train(engine, callbacks=list, batches=14, data=data)


def slow(*values):
    return pytest.param(*values, marks=pytest.mark.slow)


@pytest.mark.parametrize(
    ("engine", "target", "after"),
    [
        ("ddp", "core.monitor.Monitor.begin_batch", 11),
        slow("fsdp", "core.meter.StepMeter.measure", 11),
        slow("ddp", "callbacks.diagnostics.DataCheck.probes", 0),
        slow("ddp", "callbacks.non_finite_guard.NonFiniteGuard.veto", 3),
        slow("ddp", "callbacks.stop_on_finding.StopOnFinding.review", 2),
        slow("fsdp", "callbacks.weight_delta.WeightDeltaCheck.conclude", 0),
        slow("fsdp2", "core.monitor.Monitor.after_update", 2),
    ],
)
def test_an_error_on_one_rank_leaves_no_other_waiting(on_both_ranks, engine, target, after):
    broken = on_both_ranks(train_with_broken, engine, target, after)

    for seen, expected in zip(broken, on_both_ranks(train_bare, engine), strict=True):
        assert seen.states == expected.states
        assert seen.rules == ["internal-error"]
        assert "planted" in seen.findings[-1].message


RANK_PROBES = [
    f"{kind.__module__.partition('.')[2]}.{kind.__name__}.{method}"
    for kind, method in (case.values for case in overridden(Probe))
    if "rank" in kind.__module__
]


@pytest.mark.slow
@pytest.mark.parametrize("target", RANK_PROBES)
def test_each_method_of_each_probe_of_the_ranks_may_raise_on_one(on_both_ranks, target):
    broken = on_both_ranks(train_with_broken, "ddp", target, 0)

    for seen, expected in zip(broken, on_both_ranks(train_bare, "ddp"), strict=True):
        assert seen.states == expected.states
    assert broken[1].rules == ["internal-error"]


def with_outlier(factor):
    x, y = rank_data(dist.get_rank(), 14)
    x[BATCH * 12 : BATCH * 13] *= factor if dist.get_rank() == 0 else 1
    return loader(x, y)


def test_no_rank_skips_a_step_once_one_has_given_up(on_both_ranks):
    data = partial(with_outlier, 1e6)

    first, second = on_both_ranks(
        train_with_broken, "ddp", "core.monitor.Monitor.begin_batch", 11, data
    )

    assert first.states == second.states
    assert first.states[12] != first.states[11]


@pytest.mark.slow
def test_all_ranks_skip_although_one_cannot_explain(on_both_ranks):
    data = partial(with_outlier, math.nan)

    for seen in on_both_ranks(train_with_broken, "ddp", "checks.non_finite.inquiry.rerun", 0, data):
        assert seen.states[12] == seen.states[11] != seen.states[13]
        assert seen.rules == ["non-finite", "internal-error"]


class Normalised(Net):
    """Logs an epoch's loss over the ranks, and pickles our callbacks in mid-step."""

    def __init__(self):
        super().__init__()
        self.first = nn.Sequential(self.first, nn.BatchNorm1d(32))

    def training_step(self, batch, batch_idx):
        self.log("loss", loss := self.loss(*batch), on_step=False, on_epoch=True, sync_dist=True)
        return loss

    def on_before_optimizer_step(self, optimizer):
        pickle.dumps([c for c in driver_of(self.trainer).checks if not isinstance(c, Spy)])

    def on_train_epoch_end(self):
        assert self.trainer.callback_metrics["loss"].isfinite()


def test_a_nan_on_one_rank_reaches_neither_buffers_nor_the_shared_epoch_loss(on_both_ranks):
    data = partial(with_outlier, math.nan)

    for seen in on_both_ranks(train, "ddp", Normalised, nnd.default_callbacks, data=data):
        assert seen.rules[0] == "non-finite"
        assert all(math.isfinite(value) for values in seen.states[12] for value in values)


def average(model):
    for parameter in model.parameters():
        dist.all_reduce(parameter.grad)


def spoiled_batches(factor, without=()):
    """Rank 1's batch 12 is an outlier."""
    x, y = rank_data(dist.get_rank(), 14)
    x[BATCH * 12 : BATCH * 13] *= factor if dist.get_rank() == 1 else 1
    pairs = zip(x.split(BATCH), y.split(BATCH), strict=True)
    kept = [pair for index, pair in enumerate(pairs) if index not in without]
    return DataLoader(kept, batch_size=None)


def guards():
    return [nnd.NonFiniteGuard(), nnd.GradSpikeGuard()]


def plain_loop(batches, is_guarded):
    model = Net()
    optimizer = model.configure_optimizers()
    with nnd.watch(model, optimizer, callbacks=guards() if is_guarded else []) as watcher:
        for batch in watcher.batches(batches):
            watcher.loss(model.loss(*batch)).backward()
            average(model)
            optimizer.step()
            optimizer.zero_grad()
    return [parameter.tolist() for parameter in model.parameters()]


class AveragesByHand(Net):
    automatic_optimization = False

    def training_step(self, batch, batch_idx):
        optimizer = self.optimizers()
        with optimizer.toggle_model(sync_grad=False):
            optimizer.zero_grad()
            self.manual_backward(self.loss(*batch))
        average(self)
        optimizer.step()


def manual_under_ddp(batches, is_guarded):
    callbacks = guards if is_guarded else lambda: [nnd.DeadReLU()]
    return train("ddp", AveragesByHand, callbacks, data=lambda: batches).states[-1]


def trainer_per_process(batches, is_guarded):
    with patch.dict(os.environ, LOCAL_RANK="0"):
        trainer = fit(AveragesByHand(), batches, guards() * is_guarded, max_epochs=1, devices=1)
    return local_state(trainer)


def with_and_without(loop, factor):
    return loop(spoiled_batches(factor), True), loop(spoiled_batches(1, [12]), False)


@pytest.mark.parametrize(
    ("loop", "factor"),
    [
        (plain_loop, math.nan),
        slow(plain_loop, 1e6),
        (manual_under_ddp, math.nan),
        slow(manual_under_ddp, 1e6),
        slow(trainer_per_process, math.nan),
    ],
)
def test_gradients_that_are_averaged_by_hand_are_skipped_on_all_ranks(on_both_ranks, loop, factor):
    for found, expected in on_both_ranks(with_and_without, loop, factor):
        assert found == expected


def scales_after_a_nan():
    model, scaler = nn.Linear(8, 3), torch.amp.GradScaler("cpu", 16.0)
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    with nnd.watch(model, optimizer, scaler=scaler, callbacks=guards()) as watcher:
        for x, y in watcher.batches(spoiled_batches(math.nan)):
            scaler.scale(watcher.loss(nn.functional.cross_entropy(model(x), y))).backward()
            average(model)
            scaler.step(optimizer)
            scaler.update()
            optimizer.zero_grad()
    return scaler.get_scale(), bool(model.weight.isfinite().all())


@pytest.mark.slow
def test_loss_scales_stay_equal_when_only_one_process_sees_the_nan_loss(on_both_ranks):
    assert on_both_ranks(scales_after_a_nan) == [(8.0, True)] * 2
