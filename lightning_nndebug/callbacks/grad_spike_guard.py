"""GradSpikeGuard."""

from collections.abc import Iterable
from math import inf
from typing import TYPE_CHECKING

from lightning_nndebug.callbacks.base import DebugCallback
from lightning_nndebug.callbacks.guard import Guard
from lightning_nndebug.measure.steps import Reading
from lightning_nndebug.record import APPLIED, SPIKE
from lightning_nndebug.rules.spikes import gradient_spike, is_spike
from lightning_nndebug.thresholds import Thresholds, require_positive

if TYPE_CHECKING:
    from lightning_nndebug.monitor import Monitor


class GradSpikeGuard(Guard, DebugCallback):
    """Skip the accumulation windows whose unclipped gradient norm is an outlier.

    Weights, optimizer state and buffers stay bit-identical; the schedule still advances. The usual
    level leaves out skipped steps and short windows, and survives a resume. A norm that stays high
    for three steps is the new level, so the guard cannot starve a run.

    Logs ``nndebug/skipped_steps``. Reports ``gradient-spike``.

    Args:
        max_norm: A fixed limit, in place of ``spike_ratio`` times the usual level.

    Example:
        >>> trainer = Trainer(callbacks=[*default_callbacks(), GradSpikeGuard()])
    """

    rules = (gradient_spike,)

    def __init__(
        self,
        thresholds: Thresholds | None = None,
        every_n_steps: int | None = None,
        ignore: Iterable[str] = (),
        max_norm: float | None = None,
    ) -> None:
        super().__init__(thresholds, every_n_steps, ignore)
        if max_norm is not None:
            require_positive("max_norm", max_norm)
        self.max_norm = max_norm

    def veto(self, monitor: "Monitor", reading: Reading) -> str | None:
        step = reading.step
        if step.outcome != APPLIED or not step.norm < inf:
            return None
        if self.max_norm is not None:
            return SPIKE if step.norm > self.max_norm else None
        track = monitor.history.tracks[reading.index]
        return SPIKE if is_spike(step.norm, track, self.thresholds) else None
