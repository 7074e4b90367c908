"""NonFiniteGuard."""

from collections.abc import Iterable
from math import isfinite
from typing import TYPE_CHECKING, Literal

from lightning_nndebug.callbacks.base import DebugCallback
from lightning_nndebug.callbacks.guard import Guard
from lightning_nndebug.errors import NonFiniteError
from lightning_nndebug.facts import BadStep
from lightning_nndebug.fit import Fit
from lightning_nndebug.measure.probe import Probe
from lightning_nndebug.measure.ruin import RuinProbe
from lightning_nndebug.measure.steps import Reading
from lightning_nndebug.record import NON_FINITE, OVERFLOW
from lightning_nndebug.rules.non_finite import COLLAPSED_SCALE, failures_in_a_row, non_finite
from lightning_nndebug.thresholds import Thresholds, require_choice

if TYPE_CHECKING:
    from lightning_nndebug.monitor import Monitor


class NonFiniteGuard(Guard, DebugCallback):
    """Keep NaN and infinity out of the weights.

    A step whose loss or gradients are not finite is skipped with its whole accumulation window.
    Weights, optimizer state and buffers stay bit-identical; the schedule still advances. Overflows
    that a loss scaler handles are only counted.

    Logs ``nndebug/skipped_steps`` and ``nndebug/scaler_overflows``. Reports ``non-finite``.

    Args:
        action: ``"skip"`` goes on after a bad step; ``"raise"`` stops at the first.

    Raises:
        NonFiniteError: When skipping cannot help: the weights are ruined, or
            ``max_consecutive_skips`` steps in a row were bad.

    Example:
        >>> trainer = Trainer(callbacks=[NonFiniteGuard(action="raise")])
    """

    rules = (non_finite,)

    def __init__(
        self,
        thresholds: Thresholds | None = None,
        every_n_steps: int | None = None,
        ignore: Iterable[str] = (),
        action: Literal["skip", "raise"] = "skip",
    ) -> None:
        super().__init__(thresholds, every_n_steps, ignore)
        require_choice("action", action, ("skip", "raise"))
        self.action = action

    def probes(self, fit: Fit) -> list[Probe]:
        return [RuinProbe(fit)]

    def veto(self, monitor: "Monitor", reading: Reading) -> str | None:
        step = reading.step
        if isfinite(step.norm) and not reading.loss_is_bad:
            return None
        if step.outcome == OVERFLOW and step.scale >= COLLAPSED_SCALE:
            return None
        # A loss that only this rank sees must not decide, or the ranks would part.
        skips = step.outcome != OVERFLOW and (
            monitor.fit.backend.shares_loss or not isfinite(step.norm)
        )
        if not isfinite(step.norm) or skips:
            monitor.sampler.probe(RuinProbe).check()
        if monitor.history.first_bad_step is None:
            monitor.history.first_bad_step = _describe(monitor, reading)
        monitor.history.touch("non_finite")
        return NON_FINITE if skips else None

    def react(self, monitor: "Monitor") -> None:
        history = monitor.history
        if history.ruined is None and history.first_bad_step is None:
            return
        in_a_row = max(map(failures_in_a_row, history.tracks), default=0)
        limit = 1 if self.action == "raise" else self.thresholds.max_consecutive_skips
        if history.ruined is not None or in_a_row >= limit:
            found = monitor.reporter.diagnosis.found.get(non_finite.id)
            found = found or non_finite.judge(history, self.thresholds)
            cause = next(iter(monitor.findings), None)
            is_symptom = cause is not None and found in cause.symptoms
            raise NonFiniteError(
                f"{found}\nIts likely cause: {cause}" if is_symptom else str(found)
            )


def _describe(monitor: "Monitor", reading: Reading) -> BadStep:
    step = reading.step
    norms = {name: n for name, n in monitor.meter.by_name(reading).items() if n is not None}
    bad = [name for name, norm in reversed(norms.items()) if not isfinite(norm)]
    loss = step.loss if reading.loss_is_bad or isfinite(step.loss) else None
    return BadStep(step.step, loss, bad, len(norms))
