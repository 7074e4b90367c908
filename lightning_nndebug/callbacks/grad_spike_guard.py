"""GradSpikeGuard."""

from collections.abc import Iterable
from math import inf
from typing import Any

from lightning_nndebug.callbacks.base import DebugCallback
from lightning_nndebug.callbacks.guard import Guard
from lightning_nndebug.checks.gradients.spikes import SavedSpike, gradient_spike, is_spike
from lightning_nndebug.checks.non_finite.inquiry import Inquiry
from lightning_nndebug.core.events import Load, Save
from lightning_nndebug.core.fit import Fit
from lightning_nndebug.core.meter import Reading
from lightning_nndebug.core.monitor import Monitor
from lightning_nndebug.core.run import APPLIED, SPIKE
from lightning_nndebug.thresholds import Thresholds, require_positive

_MOST_CAPTURES = 3


class GradSpikeGuard(Guard, DebugCallback):
    """Skip the accumulation windows whose unclipped gradient norm is an outlier.

    Weights, optimizer state and buffers stay bit-identical; the schedule still advances. The usual
    level leaves out skipped steps and short windows, and survives a resume. A high norm that keeps
    coming is the new level, so the guard cannot starve a run. NaN and infinity are left to
    ``NonFiniteGuard``.

    Logs ``nndebug/skipped_steps``. Reports ``gradient-spike``.

    Args:
        max_norm: A fixed limit, in place of ``spike_ratio`` times the usual level.
        capture: Whether to save the first three skipped steps. A capture holds training data.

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
        capture: bool = False,
    ) -> None:
        super().__init__(thresholds, every_n_steps, ignore, capture)
        if max_norm is not None:
            require_positive("max_norm", max_norm)
        self.max_norm = max_norm

    def reset(self, fit: Fit) -> None:
        super().reset(fit)
        self._most_gradients: dict[int, int] = {}

    def begin(self, monitor: Monitor) -> None:
        if monitor.fit.backend.may_average_by_hand:
            monitor.reporter.status(
                "GradSpikeGuard cannot see a spike that is clipped by hand: with several processes "
                "and no DDP wrapper, gradients are judged at the optimizer's step"
            )

    def veto(self, monitor: Monitor, reading: Reading) -> str | None:
        step, index = reading.step, reading.index
        if step.outcome != APPLIED or not step.norm < inf or reading.ruins_weights:
            return None
        if self.max_norm is not None:
            skips = step.norm > self.max_norm
        elif len(reading.present) > self._most_gradients.get(index, 0):
            # Layers that were just unfrozen add their gradients to the norm.
            self._most_gradients[index] = len(reading.present)
            return None
        else:
            skips = is_spike(step.norm, monitor.run.tracks[index], self.thresholds)
        return SPIKE if skips else None

    def explain(self, monitor: Monitor, reading: Reading) -> None:
        def save() -> None:
            inquiry = Inquiry(monitor, reading, self.capture)
            saved = inquiry.save(SPIKE, inquiry.rank_with_highest_loss())
            self._saved.append(saved)
            if saved.path:
                monitor.facts.put(SavedSpike(saved.path))

        if self.capture and len(self._saved) < _MOST_CAPTURES:
            self._attempt(monitor, "Saving a spike", save)

    def react(self, monitor: Monitor) -> None:
        """A skipped step is news at once, also while the fit is too young for the rule."""
        run = monitor.run
        is_young = run.age < gradient_spike.min_steps
        if is_young and any(track.outcomes[SPIKE] for track in run.tracks):
            monitor.reporter.adopt(gradient_spike.judge(monitor.facts, self.thresholds))

    def on_save(self, save: Save) -> dict[str, Any]:
        return {"most_gradients": dict(self._most_gradients)}

    def on_load(self, load: Load) -> None:
        self._most_gradients = dict(load.state.get("most_gradients", {}))
