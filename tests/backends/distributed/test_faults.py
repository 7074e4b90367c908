"""The faults of one process are still named first when there are two."""

from functools import partial

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F

from tests.backends.distributed.fitting import Net, rank_data, train
from tests.support import loader


class DoubleSoftmax(Net):
    def forward(self, x):
        return super().forward(x).softmax(1)


class Broadcast(Net):
    def loss(self, x, y):
        return F.mse_loss(self(x)[:, :1], y.float())


class HeadForgotten(Net):
    def configure_optimizers(self):
        return torch.optim.Adam([*self.first.parameters(), *self.middle.parameters()], lr=1e-2)


class Dead(Net):
    def __init__(self):
        super().__init__()
        self.middle.bias.data[:] = -50


class Unstable(Net):
    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters(), lr=3.0)


class Still(Net):
    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters(), lr=0.0)


class Cut(Net):
    def forward(self, x):
        return self.head(F.relu(self.middle(F.relu(self.first(x)).detach())))


def raw_inputs(ranks=(0, 1)):
    x, y = rank_data(dist.get_rank(), 24)
    return loader(x * 5000 if dist.get_rank() in ranks else x, y)


FAULTS = {
    "double-softmax": ({"model": DoubleSoftmax}, None),
    "loss-broadcast": ({"model": Broadcast}, None),
    "not-in-optimizer": ({"model": HeadForgotten}, "head"),
    "dead-units": ({"model": Dead}, "middle"),
    "weights-frozen": ({"model": Still}, None),
    "no-gradient": ({"model": Cut}, "first"),
    "input-scale": ({"data": raw_inputs}, "first"),
    "lr-too-high": ({"model": Unstable}, None),
}


@pytest.mark.parametrize("rule", FAULTS)
@pytest.mark.parametrize("engine", ["ddp", "fsdp2", "zero2"])
def test_the_fault_is_named_first(on_both_ranks, engine, rule):
    options, where = FAULTS[rule]
    strategy = {"find_unused_parameters": True} if (engine, rule) == ("ddp", "no-gradient") else {}

    seen, _ = on_both_ranks(train, engine, batches=24, strategy=strategy, **options)

    assert seen.rules[:1] == [rule]
    assert where is None or seen.alarms[0].where == where


@pytest.mark.parametrize("rule", ["double-softmax", "not-in-optimizer", "dead-units"])
@pytest.mark.parametrize("engine", ["fsdp", "tp", "zero1", "zero3"])
@pytest.mark.slow
def test_the_other_engines_show_the_loss_the_wiring_and_the_layers(on_both_ranks, engine, rule):
    options, where = FAULTS[rule]

    seen, _ = on_both_ranks(train, engine, batches=24, **options)

    assert seen.rules[:1] == [rule]
    assert where is None or seen.alarms[0].where.partition(".")[0] == where


def test_rank_zero_reports_what_only_rank_one_can_see(on_both_ranks):
    first, second = on_both_ranks(train, "ddp", data=partial(raw_inputs, [1]))

    assert first.rules[0] == second.rules[0] == "input-scale"
    assert first.alarms[0].message == f"On rank 1: {second.alarms[0].message}"
    with open("rank0.log") as log:
        assert "On rank 1:" in log.read()
