"""A failure on one rank leaves no other waiting."""

import os
from functools import partial
from math import inf, nan
from pathlib import Path
from unittest.mock import patch

import pytest
import torch.distributed as dist

import lightning_nndebug as nnd
from lightning_nndebug.checks.activations.probes import ActivationProbe
from lightning_nndebug.checks.parameters.weights import WeightProbe
from lightning_nndebug.checks.ranks.fixed_batch import FixedBatchProbe
from tests.backends.distributed.fitting import Net, train


def train_with_broken(engine, probe, method, rank):
    working = getattr(probe, method)

    def fail(self, *args):
        if dist.get_rank() == rank and self.run.age >= 2:
            raise ZeroDivisionError("planted")
        return working(self, *args)

    with (
        patch.dict(os.environ, NNDEBUG_RAISE_INTERNAL_ERRORS=""),
        patch.object(probe, method, fail),
    ):
        return train(engine, callbacks=partial(nnd.default_callbacks, preflight=False))


@pytest.mark.parametrize(
    ("engine", "probe", "method", "rank", "rule"),
    [
        ("fsdp", WeightProbe, "after_update", 1, "updates-rounded-away"),
        ("fsdp", WeightProbe, "show", 0, "updates-rounded-away"),
        ("fsdp", WeightProbe, "finish", 0, "updates-rounded-away"),
        ("ddp", FixedBatchProbe, "begin_sample", 0, "rank-loss"),
        ("ddp", ActivationProbe, "on_module", 1, "activation-scale"),
    ],
)
def test_a_probe_that_fails_on_one_rank_is_off_on_all(
    on_both_ranks, engine, probe, method, rank, rule
):
    for seen in on_both_ranks(train_with_broken, engine, probe, method, rank):
        assert len(seen.steps) == 12
        assert "planted" in seen.summary.not_checked[rule]
        assert {"rank-divergence", "dead-units"} <= set(seen.summary.checked)
    assert Path("rank0.log").read_text().count("failed and is now off") == 1


class BlindOnRankOne(Net):
    def on_fit_start(self):
        self.weight = float(self.global_rank == 0)

    def forward(self, x):
        return super().forward(x) * self.weight


def preflight_only():
    return [nnd.OverfitBatchSanity()]


def test_a_preflight_that_fails_on_one_rank_stops_all(on_both_ranks):
    first, second = on_both_ranks(train, "ddp", BlindOnRankOne, preflight_only)

    assert isinstance(second.error, nnd.PreflightError)
    assert isinstance(first.error, nnd.PreflightError)
    assert str(first.error) == f"On rank 1: {second.error}"
    assert first.rules == second.rules != []
    assert first.steps == second.steps == []


class RuinedOnRankOne(Net):
    def on_train_batch_start(self, batch, batch_idx):
        if batch_idx == 12 and self.global_rank == 1:
            self.head.bias.data[0] = nan


def test_weights_that_are_ruined_on_one_rank_stop_all(on_both_ranks):
    for seen in on_both_ranks(train, "ddp", RuinedOnRankOne, batches=16):
        assert isinstance(seen.error, nnd.NonFiniteError)
        assert len(seen.steps) == 13


class BadLossOnRankOne(Net):
    def training_step(self, batch, batch_idx):
        return self.loss(*batch) + (inf if (batch_idx, self.global_rank) == (12, 1) else 0)


@pytest.mark.parametrize("engine", ["ddp", "fsdp"])
def test_a_bad_loss_with_sound_gradients_is_reported_and_not_skipped(on_both_ranks, engine):
    for seen in on_both_ranks(train, engine, BadLossOnRankOne, batches=16):
        assert {step.outcome for step in seen.steps} == {"applied"}
        assert seen.rules == ["non-finite"]
        assert "rank 1" in seen.alarms[0].message


def suite_that_saves():
    return [nnd.WeightDeltaCheck(save_weights=True), nnd.GradNormAggregator()]


def test_a_check_that_cannot_write_on_rank_zero_is_off_on_all(on_both_ranks):
    Path("nndebug").write_text("a file where the folder should be")

    for seen in on_both_ranks(train, "fsdp", callbacks=suite_that_saves):
        assert len(seen.steps) == 12
        assert not any("nndebug diff" in note for note in seen.summary.notes)
