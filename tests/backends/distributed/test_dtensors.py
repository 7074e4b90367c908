"""Activations and losses that are DTensors, and FSDP2 modules with parameters on two meshes."""

from math import inf, isfinite, log, nan
from unittest import SkipTest

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh
from torch.distributed.tensor import Replicate, Shard
from torch.distributed.tensor.parallel import (
    ColwiseParallel,
    RowwiseParallel,
    loss_parallel,
    parallelize_module,
)

from tests.backends.distributed.engines import fully_shard
from tests.backends.distributed.fitting import BATCH, Net, rank_data, train
from tests.backends.distributed.test_strategies import assert_norms, reference


class LossParallel(Net):
    """Each rank has the logits of some classes, and the whole loss."""

    def configure_model(self):
        plan = {"head": ColwiseParallel(output_layouts=Shard(-1), use_local_output=False)}
        parallelize_module(self, self.device_mesh["tensor_parallel"], plan)

    def loss(self, x, y):
        scores = self(x)
        with loss_parallel():
            return F.cross_entropy(scores, y)

    def backward(self, *args, **kwargs):
        with loss_parallel():
            super().backward(*args, **kwargs)


class Summands(Net):
    """Every activation is a DTensor. Each rank has some samples' losses, and a part of the sum."""

    def configure_model(self):
        plan = {
            "first": ColwiseParallel(use_local_output=False),
            "middle": RowwiseParallel(use_local_output=False),
            "head": ColwiseParallel(output_layouts=Replicate(), use_local_output=False),
        }
        parallelize_module(self, self.device_mesh["tensor_parallel"], plan)

    def loss(self, x, y):
        scores = self(x)
        labels = type(scores).from_local(y, scores.device_mesh, [Replicate()])
        losses = F.cross_entropy(scores, labels, reduction="none")
        loss = (losses / len(y)).redistribute(placements=[Shard(0)]).sum()
        assert loss.placements[0].is_partial()
        return loss


@pytest.mark.parametrize("model", [LossParallel, pytest.param(Summands, marks=pytest.mark.slow)])
def test_a_dtensor_loss_is_read_whole(on_both_ranks, model):
    x, y = rank_data(0, 12)
    first_loss = Net().loss(x[:BATCH], y[:BATCH]).item()

    for seen in on_both_ranks(train, "tp", model, validate=True):
        assert seen.alarms == []
        assert seen.steps[0].loss == pytest.approx(first_loss)
        assert_norms(seen, reference("tp", 12)[0])
        assert "activation-scale" not in seen.summary.not_checked
        assert model is Summands or seen.baseline == pytest.approx(log(3), rel=0.1)


class TwoMeshes(Net):
    def configure_model(self):
        from torch.distributed.fsdp._fully_shard import _fsdp_common as common

        if not hasattr(common, "ShardPlacementResult"):
            raise SkipTest("this torch allows a module one mesh")
        other = common.FSDPMeshInfo(DeviceMesh.from_group(dist.new_group([0, 1]), "cpu"), 0)
        weight = self.head.weight

        def place(parameter):
            return common.ShardPlacementResult(Shard(0), other) if parameter is weight else None

        fully_shard(self, mesh=init_device_mesh("cpu", (2,)), shard_placement_fn=place)
        assert len(self._get_fsdp_state()._fsdp_param_groups) == 2


@pytest.mark.slow
def test_a_module_with_parameters_on_two_meshes_is_measured_as_one(on_both_ranks):
    for seen in on_both_ranks(train, "fsdp2", TwoMeshes):
        assert seen.alarms == []
        assert_norms(seen, reference("fsdp2", 12)[0])
        assert f"Effective batch size: {2 * BATCH}," in " ".join(seen.summary.notes)


class FrozenCodes(Net):
    """A frozen bfloat16 tensor of 4-bit codes, as under QLoRA. Some of them read as NaN."""

    def __init__(self):
        super().__init__()
        codes = torch.arange(-(2**15), 2**15, dtype=torch.int16).view(torch.bfloat16)
        self.base = nn.Linear(1, 1, bias=False)
        self.base.weight = nn.Parameter(codes.view(-1, 1), requires_grad=False)

    def training_step(self, batch, batch_idx):
        return self.loss(*batch) * (nan if batch_idx == 10 else 1)


@pytest.mark.slow
@pytest.mark.parametrize("engine", ["ddp", "fsdp", "fsdp2", "zero3"])
def test_shards_of_frozen_codes_are_no_ruin(on_both_ranks, engine):
    for seen in on_both_ranks(train, engine, FrozenCodes):
        assert [(f.rule, f.severity) for f in seen.alarms] == [("non-finite", "warning")]
        assert seen.error is None


class MaskedLater(Net):
    def __init__(self):
        super().__init__()
        self.head = nn.Linear(16, 4)

    def on_train_batch_end(self, outputs, batch, batch_idx):
        if batch_idx == 3 and self.global_rank == 1:
            self.head.bias.data.to_local()[-1] = -inf


@pytest.mark.slow
def test_a_mask_in_one_shard_is_no_ruin(on_both_ranks):
    for seen in on_both_ranks(train, "fsdp2", MaskedLater):
        assert (seen.alarms, seen.error) == ([], None)
        assert isfinite(seen.weights.scale.sum())
