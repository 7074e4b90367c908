"""GradNormAggregator."""

from dataclasses import astuple, dataclass
from math import isfinite
from typing import TYPE_CHECKING, Any

from lightning_nndebug.callbacks.base import DebugCallback
from lightning_nndebug.core.fit import Fit
from lightning_nndebug.core.probe import Probe
from lightning_nndebug.core.run import APPLIED, EMPTY, Step
from lightning_nndebug.measure.arrivals import ArrivalProbe
from lightning_nndebug.measure.gradients import ClippingProbe, GradientProbe
from lightning_nndebug.measure.graph import GraphProbe
from lightning_nndebug.measure.initial import InitialWeightsProbe
from lightning_nndebug.measure.objective import ObjectiveProbe
from lightning_nndebug.measure.repeats import FingerprintProbe
from lightning_nndebug.measure.wiring import WiringProbe
from lightning_nndebug.names import optimizer_prefix
from lightning_nndebug.rules.gradients import exploding_gradient, vanishing_gradient
from lightning_nndebug.rules.reach import no_gradient
from lightning_nndebug.rules.spikes import gradient_spike

if TYPE_CHECKING:
    from lightning_nndebug.core.monitor import Monitor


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
        kinds = (
            *(WiringProbe, GraphProbe, ArrivalProbe, InitialWeightsProbe, ObjectiveProbe),
            *(GradientProbe, ClippingProbe, FingerprintProbe),
        )
        return [kind(fit) for kind in kinds]

    def reset(self, fit: Fit) -> None:
        self._history = fit.history
        self._windows: dict[int, _Totals] = {}
        self._epochs: dict[int, _Totals] = {}

    def record_step(self, index: int, step: Step) -> None:
        if step.outcome == EMPTY:
            return
        limit = self._history.plan.clip_norm
        clipped = limit is not None and step.outcome == APPLIED and step.norm > limit
        for totals in (self._windows, self._epochs):
            if index not in totals:
                totals[index] = _Totals()
            totals[index].add(step.norm, clipped)

    def window_scalars(self, fit: Fit) -> dict[str, float]:
        values: dict[str, float] = {}
        windows, self._windows = self._windows, {}
        for index, totals in windows.items():
            prefix, latest = optimizer_prefix(index), fit.history.tracks[index].recent[-1]
            values.update(totals.scalars(prefix, fit.history.plan.clip_norm))
            if isfinite(latest.rate):
                values[f"{prefix}/learning_rate"] = latest.rate
            if latest.scale:
                values["nndebug/loss_scale"] = latest.scale
        return values

    def epoch_scalars(self, fit: Fit) -> dict[str, float]:
        epochs, self._epochs = self._epochs, {}
        return {
            tag: value
            for index, totals in epochs.items()
            for tag, value in totals.scalars(
                f"{optimizer_prefix(index)}_epoch", fit.history.plan.clip_norm
            ).items()
        }

    def conclude(self, monitor: "Monitor") -> list[str]:
        note = (
            "With several processes and no DDP wrapper, gradient norms were taken at the "
            "optimizer's step, after any averaging and clipping by hand."
        )
        return [note] if monitor.fit.backend.may_average_by_hand else []

    def state(self) -> dict[str, Any]:
        # The open window is not stored: the fit that saved it writes it when it ends.
        return {"epochs": [[index, *astuple(totals)] for index, totals in self._epochs.items()]}

    def restore(self, state: dict[str, Any]) -> None:
        self._epochs = {index: _Totals(*totals) for index, *totals in state["epochs"]}
