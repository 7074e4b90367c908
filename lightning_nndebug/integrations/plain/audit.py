"""Looks at what a hand-written loop does to its gradients between backward and the step."""

from math import isclose, isfinite
from statistics import median

from lightning_nndebug.checks.optimizer.scaler import LOOP_RULES, Unscaling
from lightning_nndebug.core.check import Check
from lightning_nndebug.core.fit import Fit
from lightning_nndebug.core.meter import Reading
from lightning_nndebug.core.monitor import Monitor
from lightning_nndebug.names import counted

_AUDITED_STEPS = 5
# A scaler's search for its scale is over long before this.
_LAST_AUDIT = 100


class LoopCheck(Check):
    """Takes the norm a second time in the first steps, to learn how and when the loop clips."""

    def reset(self, fit: Fit) -> None:
        self._fit = fit
        self._before_unscaling: dict[int, list[tuple[float, float, float]]] = {}
        self._at_step: list[tuple[float, float]] = []
        self._late = 0

    def conclude(self, monitor: Monitor) -> list[str]:
        note = (
            f"The gradients of {counted(self._late, 'step')} were measured after any clipping. "
            "Call watcher.loss(loss) before backward."
        )
        return [note] if self._late else []

    def before_unscaling(self, monitor: Monitor, index: int, reading: Reading | None) -> None:
        seen = self._before_unscaling.setdefault(index, [])
        norms = self._compare(monitor, index, reading, len(seen))
        if norms is None or reading is None:
            return
        seen.append((norms[0], norms[1] * reading.step.scale, reading.step.scale))
        if len(seen) < _AUDITED_STEPS:
            return
        before, after, scales = zip(*seen, strict=True)
        spreads = max(before) / min(before) - 1, max(after) / min(after) - 1
        found = Unscaling(index, median(before), median(after), median(scales), *spreads)
        known = monitor.facts.get(Unscaling)
        if known is None or found.scaled_norm_after < known.scaled_norm_after:
            monitor.facts.put(found)

    def note_late_step(self, index: int) -> None:
        """A step whose backward we have not seen."""
        self._late += any(p.grad is not None for p in self._fit.optimized[index])

    def before_step(self, monitor: Monitor, index: int, reading: Reading | None) -> None:
        norms = None if index else self._compare(monitor, index, reading, len(self._at_step))
        if norms is None:
            return
        self._at_step.append(norms)
        cut = [after for before, after in self._at_step if after < 0.99 * before]
        plan = self._fit.run.plan
        if len(cut) == _AUDITED_STEPS and isclose(min(cut), max(cut), rel_tol=1e-4):
            plan.clip_norm, plan.clips_otherwise = float(f"{median(cut):.4g}"), False

    def _compare(
        self, monitor: Monitor, index: int, reading: Reading | None, count: int
    ) -> tuple[float, float] | None:
        """The unscaled norm when backward ended and now, if both are of use."""
        if reading is None or count >= _AUDITED_STEPS or self._fit.run.age > _LAST_AUDIT:
            return None
        now = monitor.meter.measure(index, is_ordinary=True, losses=[])
        for each in (reading, now):
            monitor.meter.resolve(each)
        norms = reading.step.norm, now.step.norm
        return norms if all(norm > 0 and isfinite(norm) for norm in norms) else None


class ScalerCheck(LoopCheck):
    """With a loss scaler there are two more ways to go wrong."""

    rules = LOOP_RULES
