"""Looks at what a hand-written loop does to its gradients between backward and the step."""

from math import isclose, isfinite
from statistics import median
from typing import TYPE_CHECKING

from lightning_nndebug.core.check import Check
from lightning_nndebug.core.fit import Fit
from lightning_nndebug.core.meter import Reading
from lightning_nndebug.rules.plain_loop import LOOP_RULES
from lightning_nndebug.rules.rule import counted

if TYPE_CHECKING:
    from lightning_nndebug.core.monitor import Monitor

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

    def conclude(self, monitor: "Monitor") -> list[str]:
        note = (
            f"The gradients of {counted(self._late, 'step')} were measured after any clipping. "
            "Call watcher.loss(loss) before backward."
        )
        return [note] if self._late else []

    def before_unscaling(self, monitor: "Monitor", index: int, reading: Reading | None) -> None:
        seen, history = self._before_unscaling.setdefault(index, []), self._fit.history
        norms = self._compare(monitor, index, reading, len(seen))
        if norms is None or reading is None:
            return
        seen.append((norms[0], norms[1] * reading.step.scale, reading.step.scale))
        if len(seen) < _AUDITED_STEPS:
            return
        before, after, scales = zip(*seen, strict=True)
        found = {
            "optimizer": index,
            "norm_before": median(before),
            "scaled_norm_after": median(after),
            "scale": median(scales),
            "spread_before": max(before) / min(before) - 1,
            "spread_after": max(after) / min(after) - 1,
        }
        known = history.loop_faults.setdefault("clipped-before-unscaling", found)
        if found["scaled_norm_after"] < known["scaled_norm_after"]:
            known.update(found)
        history.touch("unscaling")

    def note_late_step(self, index: int) -> None:
        """A step whose backward we have not seen."""
        self._late += any(p.grad is not None for p in self._fit.optimized[index])

    def before_step(self, monitor: "Monitor", index: int, reading: Reading | None) -> None:
        norms = None if index else self._compare(monitor, index, reading, len(self._at_step))
        if norms is None:
            return
        self._at_step.append(norms)
        cut = [after for before, after in self._at_step if after < 0.99 * before]
        plan = self._fit.history.plan
        if len(cut) == _AUDITED_STEPS and isclose(min(cut), max(cut), rel_tol=1e-4):
            plan.clip_norm, plan.clips_otherwise = float(f"{median(cut):.4g}"), False

    def _compare(
        self, monitor: "Monitor", index: int, reading: Reading | None, count: int
    ) -> tuple[float, float] | None:
        """The unscaled norm when backward ended and now, if both are of use."""
        if reading is None or count >= _AUDITED_STEPS or self._fit.history.age > _LAST_AUDIT:
            return None
        now = monitor.meter.measure(index, is_ordinary=True, losses=[])
        for each in (reading, now):
            monitor.meter.resolve(each)
        norms = reading.step.norm, now.step.norm
        return norms if all(norm > 0 and isfinite(norm) for norm in norms) else None


class ScalerCheck(LoopCheck):
    """With a loss scaler there are two more ways to go wrong."""

    rules = LOOP_RULES

    def reset(self, fit: Fit) -> None:
        super().reset(fit)
        fit.history.unmeasured["scaler"] = "no optimizer step was taken"
        fit.history.unmeasured["unscaling"] = "too few finite steps followed watcher.loss()"
