"""Models and loops that are less plain, on two ranks."""

from functools import partial
from math import hypot, nan

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from safetensors.torch import load_file
from torch import nn
from torch.distributed.fsdp import FullyShardedDataParallel
from torch.distributed.tensor import Replicate, Shard
from torch.distributed.tensor.parallel import (
    ColwiseParallel,
    RowwiseParallel,
    SequenceParallel,
    parallelize_module,
)
from torch.utils.checkpoint import checkpoint

import lightning_nndebug as nnd
from tests.backends.distributed.engines import fully_shard
from tests.backends.distributed.fitting import Net, rank_data, train
from tests.backends.distributed.test_strategies import assert_norms, reference, suite_that_saves
from tests.support import loader, scalars


class PartlyFrozen(Net):
    """With a frozen layer, a tied one and activation checkpointing."""

    def __init__(self):
        super().__init__()
        self.first.requires_grad_(False)
        self.again, self.tied = nn.Linear(16, 16), nn.Linear(16, 16)
        self.tied.weight = self.again.weight

    def forward(self, x):
        hidden = checkpoint(self.middle, F.relu(self.first(x)), use_reentrant=False)
        return self.head(self.tied(F.gelu(self.again(F.gelu(hidden)))))

    def configure_optimizers(self):
        trained = [p for p in self.parameters() if p.requires_grad]
        groups = [{"params": trained[:1], "lr": 3e-3}, {"params": trained[1:]}]
        return torch.optim.AdamW(groups, lr=1e-2)


@pytest.mark.slow
def test_frozen_tied_and_checkpointed_layers_measure_alike_everywhere(on_both_ranks):
    expected, _ = on_both_ranks(train, "ddp", PartlyFrozen, suite_that_saves, batches=10)
    weights = load_file("nndebug/weights-0001/end.safetensors")

    for number, engine in enumerate(["fsdp2", "zero2", "zero3"], 2):
        seen, _ = on_both_ranks(train, engine, PartlyFrozen, suite_that_saves, batches=10)

        assert seen.alarms == []
        assert_norms(seen, expected.layers)
        saved = load_file(f"nndebug/weights-{number:04}/end.safetensors")
        torch.testing.assert_close(saved, weights)


class Symmetric(Net):
    def __init__(self):
        super().__init__()
        for layer in self.first, self.middle, self.head:
            nn.init.constant_(layer.weight, 0.1)
            nn.init.zeros_(layer.bias)


@pytest.mark.parametrize("engine", ["ddp", "fsdp2", "tp", "zero1", "zero2"])
def test_equal_rows_show_where_shards_keep_rows(on_both_ranks, engine):
    seen, _ = on_both_ranks(train, engine, Symmetric)

    assert seen.rules[0] == "symmetric-init"


class Sequential(Net):
    """A layer norm that sees a share of the rows on each rank."""

    def __init__(self):
        super().__init__()
        self.norm = nn.LayerNorm(8)

    def forward(self, x):
        return super().forward(self.norm(x))

    def configure_model(self):
        if self.device_mesh is not None:
            plan = {
                "norm": SequenceParallel(sequence_dim=0),
                "first": ColwiseParallel(input_layouts=Shard(0)),
                "middle": RowwiseParallel(output_layouts=Replicate()),
            }
            parallelize_module(self, self.device_mesh["tensor_parallel"], plan)

    def training_step(self, batch, batch_idx):
        return self.loss(batch[0].chunk(2)[self.global_rank], batch[1])


def test_gradients_that_are_partial_sums_are_added_before_their_norm(on_both_ranks):
    model, (x, y) = Sequential(), next(iter(loader(*rank_data(0, 12))))
    model.loss(x, y).backward()

    for seen in on_both_ranks(train, "tp", Sequential):
        assert seen.alarms == []
        expected = {name: p.grad.norm().item() for name, p in model.named_parameters()}
        assert seen.layers[0] == pytest.approx(expected, rel=1e-5)


class Compiled(Net):
    def __init__(self):
        super().__init__()
        self.middle.bias.data[:] = -50
        self.first = torch.compile(self.first, backend="aot_eager", fullgraph=True)


def test_a_compiled_model_under_ddp_is_seen_and_unchanged(on_both_ranks):
    seen, _ = on_both_ranks(train, "ddp", Compiled, batches=24)
    bare, _ = on_both_ranks(train, "ddp", Compiled, list, batches=24)

    assert [(f.rule, f.where) for f in seen.alarms] == [("dead-units", "middle")]
    assert seen.states == bare.states


class ByHand(Net):
    def __init__(self, clears=True):
        super().__init__()
        self.automatic_optimization, self.clears = False, clears

    def training_step(self, batch, batch_idx):
        is_bad = (batch_idx, self.global_rank) == (11, 1)
        if self.clears:
            self.optimizers().zero_grad()
        self.manual_backward(self.loss(*batch) * (nan if is_bad else 1))
        self.optimizers().step()


@pytest.mark.parametrize("engine", ["ddp", "fsdp2", "zero2"])
def test_manual_optimization_is_measured_and_skipped(on_both_ranks, engine):
    for seen in on_both_ranks(train, engine, ByHand):
        assert seen.steps.pop().outcome == "non-finite"
        assert seen.states[11] == seen.states[10]
        assert_norms(seen, reference(engine, 11)[0])
        assert seen.rules == ["non-finite"]


@pytest.mark.parametrize("engine", ["ddp", "tp"])
def test_a_missing_zero_grad_is_named(on_both_ranks, engine):
    seen, _ = on_both_ranks(train, engine, partial(ByHand, clears=False), batches=8)

    assert seen.rules[0] == "gradients-not-zeroed"


def plain_loop(engine):
    model = Net()
    if engine == "fsdp":
        model = FullyShardedDataParallel(model, device_id=torch.device("cpu"), use_orig_params=True)
    else:
        for module in model.first, model.middle, model:
            fully_shard(module)
    optimizer = torch.optim.Adam(model.parameters(), lr=1e-2)
    skipped = []
    with nnd.watch(model, optimizer, log_dir="logs", log_every_n_steps=1) as watcher:
        for step, (x, y) in enumerate(watcher.batches(loader(*rank_data(dist.get_rank(), 12)))):
            factor = nan if (step, dist.get_rank()) == (11, 1) else 1
            watcher.loss(F.cross_entropy(model(x), y) * factor).backward()
            optimizer.step()
            optimizer.zero_grad()
            skipped.append(watcher.skipped)
    return skipped, [finding.rule for finding in watcher.findings if finding.is_alarm]


@pytest.mark.parametrize("engine", ["fsdp", "fsdp2"])
def test_a_plain_loop_on_a_sharded_model(on_both_ranks, engine):
    assert on_both_ranks(plain_loop, engine) == [([False] * 11 + [True], ["non-finite"])] * 2

    logged = [norm for _, norm in scalars("logs")["nndebug/grad_norm_last"]]
    totals = [hypot(*step.values()) for step in reference(engine, 11)[0]]
    assert logged == pytest.approx(totals, rel=1e-5)
