"""Every strategy measures the whole model, and its ranks decide together."""

from functools import partial
from math import hypot, nan
from pathlib import Path
from unittest.mock import patch

import lightning as L
import numpy as np
import pytest
import torch
import torch.distributed as dist
from safetensors.torch import load_file

import lightning_nndebug as nnd
from tests.backends.distributed.engines import ENGINES
from tests.backends.distributed.fitting import BATCH, Net, rank_data, train

every_engine = pytest.mark.parametrize("engine", ENGINES)


def reference(engine, batches, accumulation=1, divided_by=1, ranks=2):
    """One process on all ranks' data: each step's norms per tensor, and the final weights."""
    model = Net()
    optimizer = model.configure_optimizers()
    shares = [rank_data(rank, batches) for rank in range(ranks // (2 if engine == "tp" else 1))]
    steps, size = [], BATCH * accumulation
    for start in range(0, batches * BATCH, size):
        x, y = (torch.cat([share[i][start : start + size] for share in shares]) for i in (0, 1))
        optimizer.zero_grad()
        (model.loss(x, y) / divided_by).backward()
        steps.append({name: p.grad.norm().item() for name, p in model.named_parameters()})
        optimizer.step()
    return steps, model.state_dict()


def assert_norms(seen, expected):
    totals = [hypot(*step.values()) for step in expected]
    assert [step.norm for step in seen.steps] == pytest.approx(totals, rel=1e-5)
    assert len(seen.layers) >= min(len(expected), 10)
    for layers, wanted in zip(seen.layers[:10], expected, strict=False):
        assert layers == pytest.approx(wanted, rel=1e-5)


def suite_that_saves():
    return [*nnd.default_callbacks(), nnd.WeightDeltaCheck(save_weights=True)]


@every_engine
def test_a_healthy_run_is_silent_and_measured_as_one_model(on_both_ranks, engine):
    expected, weights = reference(engine, 24)
    options = {"batches": 24, "validate": True, "val_check_interval": 4}

    ranks = on_both_ranks(train, engine, callbacks=suite_that_saves, **options)
    unwatched = on_both_ranks(train, engine, callbacks=list, **options)

    for seen, bare in zip(ranks, unwatched, strict=True):
        assert seen.alarms == []
        assert_norms(seen, expected)
        assert seen.states == bare.states
        assert seen.weights.names == list(weights)
        assert seen.weights.changed.all()
        first = [value.square().mean().sqrt().item() for value in Net().state_dict().values()]
        np.testing.assert_allclose(seen.weights.first_scale, first, rtol=1e-5)
    torch.testing.assert_close(load_file("nndebug/weights-0001/end.safetensors"), dict(weights))
    assert len(list(Path("nndebug").glob("record-*"))) == 1
    assert "no problem found" in Path("rank0.log").read_text()
    assert "nndebug:" not in Path("rank1.log").read_text()
    unchecked = ranks[0].summary.not_checked
    assert ("batch-mixing" in unchecked) == (engine != "ddp")
    assert ("rank-loss" in unchecked) == (engine not in ("ddp", "zero1", "zero2"))
    assert ("symmetric-init" in unchecked) == (engine in ("fsdp", "zero3"))
    assert ("gradients-not-zeroed" in unchecked) == (engine in ("fsdp", "fsdp2"))


@every_engine
def test_accumulated_windows_are_measured_once(on_both_ranks, engine):
    # Lightning and DeepSpeed both divide the loss.
    is_deepspeed = engine.startswith("zero")
    expected, _ = reference(engine, 12, accumulation=3, divided_by=3 if is_deepspeed else 1)

    for seen in on_both_ranks(train, engine, accumulate_grad_batches=3):
        assert seen.alarms == []
        assert_norms(seen, expected)
        notes = " ".join(seen.summary.notes)
        assert f"Effective batch size: {BATCH * 3 * (1 if engine == 'tp' else 2)}," in notes
        assert ("both divide the loss" in notes) == is_deepspeed


@pytest.mark.parametrize(
    ("engine", "strategy"),
    [
        ("zero0", {}),
        ("fsdp", {"sharding_strategy": "NO_SHARD"}),
        ("fsdp", {"sharding_strategy": "SHARD_GRAD_OP"}),
        ("ddp", {"gradient_as_bucket_view": True, "static_graph": True}),
    ],
)
@pytest.mark.slow
def test_variants_give_the_same_norms(on_both_ranks, engine, strategy):
    for seen in on_both_ranks(train, engine, strategy=strategy):
        assert seen.alarms == []
        assert_norms(seen, reference(engine, 12)[0])


class TwoDimensional(Net):
    always_shards = True


def test_fsdp2_on_top_of_tensor_parallel_gives_the_same_norms(on_both_ranks):
    for seen in on_both_ranks(train, "tp", TwoDimensional):
        assert seen.alarms == []
        assert_norms(seen, reference("tp", 12)[0])
        assert f"Effective batch size: {BATCH}," in " ".join(seen.summary.notes)


class Tiny(Net):
    def loss(self, x, y):
        return super().loss(x, y) * 1e-25


@pytest.mark.parametrize("engine", ["fsdp", "zero2"])
def test_norms_whose_squares_underflow_are_not_zero(on_both_ranks, engine):
    seen, _ = on_both_ranks(train, engine, Tiny, batches=1)

    unscaled = {name: norm * 1e25 for name, norm in seen.layers[0].items()}
    assert unscaled == pytest.approx(reference(engine, 1)[0][0], rel=1e-5)


def test_flat_parameters_give_the_global_norm(on_both_ranks):
    totals = [hypot(*step.values()) for step in reference("fsdp", 12)[0]]

    for seen in on_both_ranks(train, "fsdp", strategy={"use_orig_params": False}):
        assert seen.alarms == []
        assert [step.norm for step in seen.steps] == pytest.approx(totals, rel=1e-5)


class BadBatches(Net):
    """Multiplies the loss of some batches, on rank 1 only."""

    def __init__(self, factors):
        super().__init__()
        self.factors = factors

    def training_step(self, batch, batch_idx):
        return self.loss(*batch) * (self.factors.get(batch_idx, 1) if self.is_second else 1)

    def on_fit_start(self):
        self.is_second = self.global_rank == 1


def with_spike_guard():
    return [*nnd.default_callbacks(preflight=False), nnd.GradSpikeGuard()]


@pytest.mark.parametrize("engine", [*ENGINES, "zero0"])
def test_a_nan_and_a_spike_on_one_rank_are_skipped_on_all(on_both_ranks, engine):
    model = partial(BadBatches, {12: nan, 26: 1e4})

    for seen in on_both_ranks(train, engine, model, with_spike_guard, batches=30):
        skipped = {step.step: step.outcome for step in seen.steps if step.outcome != "applied"}
        assert skipped == {12: "non-finite", 26: "spike"}
        assert [i for i in range(1, 30) if seen.states[i] == seen.states[i - 1]] == [12, 26]
        assert all(step.norm < 5 for step in seen.steps if step.step not in skipped)
        (found,) = (finding for finding in seen.alarms if finding.rule == "non-finite")
        assert found.evidence["ranks"] == [1]
        assert "on rank 1" in found.message


@pytest.mark.parametrize("engine", ["ddp", "fsdp", "fsdp2", "zero1", "zero2", "zero3"])
def test_a_nan_in_mid_window_costs_that_window_only(on_both_ranks, engine):
    model = partial(BadBatches, {4: nan})

    for seen in on_both_ranks(train, engine, model, with_spike_guard, accumulate_grad_batches=3):
        assert [step.outcome for step in seen.steps] == ["applied", "non-finite", *["applied"] * 2]
        assert seen.states[2] == seen.states[5] != seen.states[8]


@pytest.mark.parametrize("engine", ["ddp", "fsdp2", "zero2"])
def test_lasting_nan_on_one_rank_stops_all(on_both_ranks, engine):
    model = partial(BadBatches, dict.fromkeys(range(3, 20), nan))

    for seen in on_both_ranks(train, engine, model, with_spike_guard, batches=20):
        assert isinstance(seen.error, nnd.NonFiniteError)
        assert len(seen.steps) == 13
        assert seen.summary.error is not None


@pytest.mark.parametrize("engine", ["zero2", "zero3"])
@pytest.mark.slow
def test_small_updates_to_master_weights_are_not_taken_for_lost(on_both_ranks, engine):
    for seen in on_both_ranks(train, engine, Slow, batches=32, precision="bf16-true"):
        assert not {"updates-rounded-away", "weights-frozen"} & set(seen.rules)
        assert seen.weights.changed.all()
        assert seen.weights.moved_share.min() > 0.5


class Slow(Net):
    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters(), lr=1e-5)


def count_collectives(engine, callbacks):
    """Per batch, how many collectives ran. They are counted below Python's wrappers."""
    counts = []

    class Counter(L.Callback):
        def on_train_batch_start(self, *args):
            counts.append(dist.group.WORLD._get_sequence_number_for_group())

    with patch("tests.backends.distributed.fitting.States", lambda states: Counter()):
        train(engine, callbacks=callbacks, batches=14)
    return np.diff(counts)


@every_engine
def test_an_ordinary_step_adds_one_collective_when_sharded_and_else_none(on_both_ranks, engine):
    watched, _ = on_both_ranks(count_collectives, engine, with_spike_guard)
    bare, _ = on_both_ranks(count_collectives, engine, list)

    added = watched - bare
    assert added[11:13].tolist() == [int(engine != "ddp")] * 2
    assert added[5] > 1
