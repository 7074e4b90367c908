"""Four ranks, where a shard is held by some ranks and not by all."""

import pytest
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh

from tests.backends.distributed.engines import fully_shard
from tests.backends.distributed.fitting import BATCH, Net, train
from tests.backends.distributed.test_strategies import TwoDimensional, assert_norms, reference


class Hybrid(Net):
    def configure_model(self):
        mesh = init_device_mesh("cpu", (2, 2), mesh_dim_names=("replicate", "shard"))
        for module in self.first, self.middle, self:
            fully_shard(module, mesh=mesh)


class NudgedHybrid(Hybrid):
    def on_train_batch_start(self, batch, batch_idx):
        if batch_idx == 3 and self.global_rank == 3:
            self.middle.weight.data.to_local()[0, 0] += 1e-6


def train_hybrid_fsdp():
    groups = [dist.new_group(ranks) for ranks in ([0, 1], [2, 3], [0, 2], [1, 3])]
    own = groups[dist.get_rank() // 2], groups[2 + dist.get_rank() % 2]
    return train("fsdp", strategy={"sharding_strategy": "HYBRID_SHARD", "process_group": own})


@pytest.mark.slow
def test_two_dimensional_meshes(on_four_ranks):
    healthy = [
        ("tp", on_four_ranks(train, "tp", TwoDimensional), 2),
        ("fsdp2", on_four_ranks(train, "fsdp2", Hybrid), 4),
        ("fsdp", on_four_ranks(train_hybrid_fsdp), 4),
    ]
    nudged, *_ = on_four_ranks(train, "fsdp2", NudgedHybrid)

    for engine, ranks, replicas in healthy:
        expected, _ = reference(engine, 12, ranks=4)
        for seen in ranks:
            assert seen.alarms == []
            assert_norms(seen, expected)
            assert f"Effective batch size: {BATCH * replicas}," in " ".join(seen.summary.notes)
    assert [(f.rule, f.where) for f in nudged.alarms] == [("rank-divergence", "middle.weight")]
    evidence = nudged.alarms[0].evidence
    assert (evidence["ranks"], evidence["reference_rank"]) == ([3], 1)
