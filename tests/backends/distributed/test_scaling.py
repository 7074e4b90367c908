"""Loss scaling with several ranks, with real float16 overflows on the CPU."""

from math import hypot
from unittest.mock import patch

import pytest
import torch
from lightning.pytorch.plugins import FSDPPrecision, MixedPrecision
from torch.distributed.fsdp.sharded_grad_scaler import ShardedGradScaler

from tests.backends.distributed.engines import deepspeed_strategy
from tests.backends.distributed.fitting import BATCH, Net, rank_data, train

POWER = 21  # High enough to overflow a few times.


def train_in_float16(engine):
    if engine.startswith("zero"):
        deepspeed_strategy(0)
        from deepspeed.accelerator import get_accelerator

        # DeepSpeed asks for hardware support, but torch can compute in float16 without.
        with patch.object(get_accelerator(), "is_fp16_supported", lambda: True):
            return train(engine, precision="16-true", strategy={"initial_scale_power": POWER})
    if engine == "ddp":
        plugin = MixedPrecision("16-mixed", "cpu", torch.amp.GradScaler("cpu", 2.0**POWER))
    else:
        plugin = FSDPPrecision("16-mixed")
        plugin.scaler = ShardedGradScaler("cpu", 2.0**POWER)
        plugin.forward_context = lambda: torch.autocast("cpu", torch.float16)
    return train(engine, plugins=[plugin])


def norm_at_initial_weights(step):
    model, rows = Net(), slice(step * BATCH, (step + 1) * BATCH)
    x, y = (torch.cat([rank_data(rank, 12)[i][rows] for rank in (0, 1)]) for i in (0, 1))
    model.loss(x, y).backward()
    return hypot(*(p.grad.norm().item() for p in model.parameters()))


@pytest.mark.parametrize("engine", ["ddp", "fsdp", "zero1", "zero2", "zero3"])
def test_overflows_are_routine_and_norms_are_unscaled(on_both_ranks, engine):
    first, second = on_both_ranks(train_in_float16, engine)

    assert first.alarms == []
    assert [step.outcome for step in first.steps] == [step.outcome for step in second.steps]
    assert {step.outcome for step in first.steps} == {"overflow", "applied"}
    applied = next(step for step in first.steps if step.outcome == "applied")
    assert 0 < applied.scale < 2.0**POWER
    assert applied.norm == pytest.approx(norm_at_initial_weights(applied.step), rel=1e-2)
