"""``watch`` cannot follow DeepSpeed's engine, and says so."""

import os

import pytest
import torch

import lightning_nndebug as nnd
from tests.support import mlp

pytestmark = pytest.mark.slow


def watch_an_engine(stage):
    os.environ["DS_ACCELERATOR"] = "cpu"
    import deepspeed

    deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False  # Spares a C++ build.
    model = mlp()
    zero = {"stage": stage, "reduce_bucket_size": 1000, "allgather_bucket_size": 1000}
    engine, optimizer, *_ = deepspeed.initialize(
        model=model,
        optimizer=torch.optim.Adam(model.parameters()),
        config={"train_micro_batch_size_per_gpu": 16, "zero_optimization": zero},
    )
    # Without ZeRO, DeepSpeed hands back the user's own optimizer, and only the model shows it.
    for given in (engine, model) if stage else (engine,):
        with pytest.raises(TypeError, match="cannot follow DeepSpeed"):
            nnd.watch(given, optimizer)
    assert "step" not in vars(optimizer)


@pytest.mark.parametrize("stage", [0, 2])
def test_an_engine_or_its_optimizer_is_refused(stage, on_both_ranks):
    on_both_ranks(watch_an_engine, stage)
