"""Each distributed strategy, made to run on CPU processes."""

import os
from unittest import SkipTest

import torch
import torch.distributed as dist
from lightning.pytorch.strategies import (
    DDPStrategy,
    DeepSpeedStrategy,
    FSDPStrategy,
    ModelParallelStrategy,
)
from torch import nn
from torch.distributed.fsdp import FullyShardedDataParallel

ENGINES = ("ddp", "fsdp", "fsdp2", "tp", "zero1", "zero2", "zero3")


def fully_shard(module, **options):
    if not hasattr(torch.cpu.Stream, "record_event"):
        raise SkipTest("this torch cannot run FSDP2 on a CPU")
    return dist.fsdp.fully_shard(module, **options)


class CpuFsdp(FSDPStrategy):
    def _setup_model(self, model):
        return FullyShardedDataParallel(
            model,
            device_id=torch.device("cpu"),
            sharding_strategy=self.sharding_strategy,
            mixed_precision=self.mixed_precision_config,
            **self.kwargs,
        )


class CpuDeepSpeed(DeepSpeedStrategy):
    root_device = property(lambda self: torch.device("cpu", 0))

    def setup_environment(self):
        DDPStrategy.setup_environment(self)

    def setup_distributed(self):
        self.set_world_ranks()
        self._init_deepspeed_distributed()


def deepspeed_strategy(stage, config=None, **options):
    os.environ["DS_ACCELERATOR"] = "cpu"
    import deepspeed

    deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False  # Spares a C++ build.
    strategy = CpuDeepSpeed(
        stage=stage, reduce_bucket_size=1000, allgather_bucket_size=1000, **options
    )
    if stage == 3:  # Or else every tensor of so small a model stays whole.
        strategy.config["zero_optimization"]["stage3_param_persistence_threshold"] = 0
    strategy.config.update(config or {})
    return strategy


def strategy_for(engine, **options):
    if engine.startswith("zero"):
        return deepspeed_strategy(int(engine[-1]), **options)
    if engine == "fsdp":
        return CpuFsdp(auto_wrap_policy={nn.Linear}, **options)
    if engine == "ddp":
        return DDPStrategy(**options)
    tensor = {"fsdp2": 1, "tp": 2}[engine]
    data = dist.get_world_size() // tensor
    return ModelParallelStrategy(data_parallel_size=data, tensor_parallel_size=tensor)
