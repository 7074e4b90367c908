"""GradNormAggregator."""

from dataclasses import astuple, dataclass
from math import isfinite
from typing import Any

from lightning_nndebug.callbacks.base import DebugCallback
from lightning_nndebug.checks.data.repeats import FingerprintProbe
from lightning_nndebug.checks.gradients.flow import no_gradient
from lightning_nndebug.checks.gradients.probes import ClippingProbe
from lightning_nndebug.checks.gradients.rules import exploding_gradient, vanishing_gradient
from lightning_nndebug.checks.gradients.spikes import gradient_spike
from lightning_nndebug.core.events import Load, Save
from lightning_nndebug.core.fit import Fit
from lightning_nndebug.core.monitor import Monitor
from lightning_nndebug.core.probe import Probe
from lightning_nndebug.core.run import APPLIED, EMPTY, Step
from lightning_nndebug.names import optimizer_prefix


@dataclass(slots=True)
class _Totals:
    """The norms of a stretch of steps. One that is not finite is counted and otherwise left out."""

    count: int = 0
    finite: int = 0
    total: float = 0.0
    largest: float = 0.0
    last: float = 0.0
    clipped: int = 0

    def add(self, norm: float, clipped: bool) -> None:
        self.count += 1
        if isfinite(norm):
            self.finite += 1
            self.total += norm
            self.last = norm
            self.clipped += clipped
            if norm > self.largest:
                self.largest = norm

    def scalars(self, prefix: str, clip_norm: float | None) -> dict[str, float]:
        values: dict[str, float] = {"grad_norm_count": self.count}
        if self.finite:
            values["grad_norm_max"] = self.largest
            values["grad_norm_mean"] = self.total / self.finite
            values["grad_norm_last"] = self.last
            if clip_norm is not None:
                values["grad_norm_clipped"] = min(self.last, clip_norm)
                values["clipped_share"] = self.clipped / self.finite
        return {f"{prefix}/{name}": value for name, value in values.items()}


class GradNormAggregator(DebugCallback):
    """Log the true gradient norm of every optimizer step, and report gradients that are off.

    The norm is global, unscaled and taken before clipping. Its max, mean, last value and count
    are logged per logging window and per epoch, so no step is lost between two writes. A short
    accumulation window is logged as it is, and never enters a verdict.

    Logs ``nndebug/grad_norm_*``, ``nndebug_epoch/grad_norm_*`` and ``nndebug_grad_norm/<tensor>``.
    Reports ``no-gradient``, ``vanishing-gradient``, ``exploding-gradient`` and ``gradient-spike``.

    Example:
        >>> trainer = Trainer(callbacks=[GradNormAggregator()], accumulate_grad_batches=8)
    """

    rules = (no_gradient, vanishing_gradient, exploding_gradient, gradient_spike)

    def probes(self, fit: Fit) -> list[Probe]:
        return [ClippingProbe(fit), FingerprintProbe(fit)]

    def reset(self, fit: Fit) -> None:
        self._run = fit.run
        self._windows: dict[int, _Totals] = {}
        self._epochs: dict[int, _Totals] = {}

    def record_step(self, index: int, step: Step) -> None:
        if step.outcome == EMPTY:
            return
        limit = self._run.plan.clip_norm
        clipped = limit is not None and step.outcome == APPLIED and step.norm > limit
        for totals in (self._windows, self._epochs):
            if index not in totals:
                totals[index] = _Totals()
            totals[index].add(step.norm, clipped)

    def window_scalars(self, fit: Fit) -> dict[str, float]:
        values: dict[str, float] = {}
        windows, self._windows = self._windows, {}
        for index, totals in windows.items():
            prefix, latest = optimizer_prefix(index), fit.run.tracks[index].recent[-1]
            values.update(totals.scalars(prefix, fit.run.plan.clip_norm))
            if isfinite(latest.rate):
                values[f"{prefix}/learning_rate"] = latest.rate
            if latest.scale:
                values["nndebug/loss_scale"] = latest.scale
        return values

    def epoch_scalars(self, fit: Fit) -> dict[str, float]:
        values: dict[str, float] = {}
        epochs, self._epochs = self._epochs, {}
        for index, totals in epochs.items():
            values |= totals.scalars(f"{optimizer_prefix(index)}_epoch", fit.run.plan.clip_norm)
        return values

    def conclude(self, monitor: Monitor) -> list[str]:
        note = (
            "With several processes and no DDP wrapper, gradient norms were taken at the "
            "optimizer's step, after any averaging and clipping by hand."
        )
        return [note] if monitor.fit.backend.may_average_by_hand else []

    def on_save(self, save: Save) -> dict[str, Any]:
        # The open window is not stored: the fit that saved it writes it when it ends.
        return {"epochs": [[index, *astuple(totals)] for index, totals in self._epochs.items()]}

    def on_load(self, load: Load) -> None:
        self._epochs = {index: _Totals(*totals) for index, *totals in load.state.get("epochs", ())}
