"""DeepSpeed's two loss scalers: its own, and the GradScaler of its ``torch_autocast``."""

from math import hypot, nan
from unittest.mock import patch

import lightning as L
import pytest

from lightning_nndebug.callbacks.base import DebugCallback
from lightning_nndebug.callbacks.guard import Guard
from tests.backends.distributed.engines import deepspeed_strategy
from tests.backends.distributed.fitting import Net, train
from tests.backends.distributed.test_strategies import reference

pytestmark = pytest.mark.slow
AUTOCAST = {"strategy": {"config": {"torch_autocast": {"enabled": True, "dtype": "float16"}}}}
KINDS = {
    "autocast": AUTOCAST,
    "fp16": {"precision": "16-true", "strategy": {"initial_scale_power": 8, "hysteresis": 1}},
    "bf16": {"precision": "bf16-true"},
}


def train_in(kind, engine, *args, **options):
    deepspeed_strategy(0)
    from deepspeed.accelerator import get_accelerator

    # DeepSpeed asks for hardware support, but torch can compute in float16 without.
    with patch.object(get_accelerator(), "is_fp16_supported", lambda: True):
        return train(engine, *args, **KINDS[kind], **options)


class Large(Net):
    def training_step(self, batch, batch_idx):
        return self.loss(*batch) * (1e4 if batch_idx == 11 else 1)


@pytest.mark.parametrize("engine", ["zero0", "zero1", "zero2", "zero3"])
def test_under_autocast_norms_are_unscaled_and_an_overflow_is_routine(on_both_ranks, engine):
    expected = [hypot(*step.values()) for step in reference(engine, 4)[0]]

    for seen in on_both_ranks(train_in, "autocast", engine, Large, batches=13):
        assert seen.alarms == []
        assert [step.norm for step in seen.steps[:4]] == pytest.approx(expected, rel=2e-2)
        assert seen.steps[0].scale == 2**16
        assert [step.outcome for step in seen.steps[10:]] == ["applied", "overflow", "applied"]


class Vetoing(Guard, DebugCallback):
    """Skips a step with NaN gradients and a sound one, as the two guards would."""

    may_veto_finite_steps = True

    def __init__(self):
        super().__init__(None, None, (), False)

    def veto(self, monitor, reading):
        return "spike" if reading.step.step in (2, 4) else None


class NanAtTwo(Net):
    def training_step(self, batch, batch_idx):
        return self.loss(*batch) * (nan if batch_idx == 2 else 1)


def scaler_states(kind, engine):
    states = []

    class Noting(L.Callback):
        def on_train_batch_end(self, trainer, *args):
            optimizer = trainer.model.optimizer
            own = getattr(optimizer, "loss_scaler", getattr(optimizer, "loss_scale_config", None))
            torchs = trainer.model.torch_autocast_z0_gradscaler or getattr(
                optimizer, "torch_autocast_gradscaler", None
            )
            states.append((own and dict(vars(own)), torchs and torchs.state_dict()))

    seen = train_in(kind, engine, NanAtTwo, lambda: [Vetoing(), Noting()], batches=6)
    return states, seen.states


@pytest.mark.parametrize("engine", ["zero0", "zero1", "zero2", "zero3"])
@pytest.mark.parametrize("kind", KINDS)
def test_a_skip_leaves_the_scale_and_its_counters(on_both_ranks, kind, engine):
    for scalers, weights in on_both_ranks(scaler_states, kind, engine):
        assert [i for i in range(1, 6) if weights[i] == weights[i - 1]] == [2, 4]
        still = [i for i in range(1, 6) if scalers[i] == scalers[i - 1]]
        # In bfloat16, most stages keep no count on any step.
        assert still == [2, 4] or (kind == "bf16" and len(still) == 5)
