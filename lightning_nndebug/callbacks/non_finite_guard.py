"""NonFiniteGuard."""

from collections.abc import Iterable
from dataclasses import replace
from math import isfinite
from typing import TYPE_CHECKING, Literal

from lightning_nndebug.cadence import OPENING_STEPS
from lightning_nndebug.callbacks.base import DebugCallback
from lightning_nndebug.callbacks.guard import Guard
from lightning_nndebug.errors import NonFiniteError
from lightning_nndebug.facts.run import BadStep
from lightning_nndebug.fit import Fit
from lightning_nndebug.forensics.culprit import epsilon_vanishes, update_culprit
from lightning_nndebug.forensics.inquiry import Saved
from lightning_nndebug.measure.probe import Probe
from lightning_nndebug.measure.ruin import RuinProbe
from lightning_nndebug.measure.steps import Reading
from lightning_nndebug.record import NON_FINITE, OVERFLOW
from lightning_nndebug.rules.non_finite import COLLAPSED_SCALE, failures_in_a_row, non_finite
from lightning_nndebug.thresholds import Thresholds, require_choice

if TYPE_CHECKING:
    from lightning_nndebug.monitor import Monitor

# How many overflows may be run again, only to turn out routine.
_FREE_RERUNS = 10
_STEPS_PER_RERUN = 200


class NonFiniteGuard(Guard, DebugCallback):
    """Keep NaN and infinity out of the weights.

    A step whose loss or gradients are not finite is skipped with its whole accumulation window.
    Weights, optimizer state and buffers stay bit-identical; the schedule still advances. Overflows
    that a loss scaler handles are only counted. The first bad step is run again on a copy, to name
    its origin.

    Logs ``nndebug/skipped_steps`` and ``nndebug/scaler_overflows``. Reports ``non-finite``.

    Args:
        action: ``"skip"`` goes on after a bad step; ``"raise"`` stops at the first.
        capture: Whether to save that step for ``nndebug replay``. A capture holds training data.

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
        capture: bool = False,
    ) -> None:
        super().__init__(thresholds, every_n_steps, ignore, capture)
        require_choice("action", action, ("skip", "raise"))
        self.action = action

    def probes(self, fit: Fit) -> list[Probe]:
        return [RuinProbe(fit)]

    def reset(self, fit: Fit) -> None:
        super().reset(fit)
        # These follow from shared decisions alone, so all ranks enter a collective or none does.
        self._explained_step = -1
        self._routine_overflows = 0
        self._updates_to_try: dict[int, int] = {}

    @property
    def _patience(self) -> int:
        return 1 if self.action == "raise" else self.thresholds.max_consecutive_skips

    @property
    def may_veto_finite_steps(self) -> bool:
        return any(self._updates_to_try.values())

    def veto(self, monitor: "Monitor", reading: Reading) -> str | None:
        step = reading.step
        if isfinite(step.norm):
            # A loss that only this rank sees must not decide, or the ranks would part.
            if reading.loss_is_bad and monitor.fit.backend.shares_loss:
                self._report(monitor, reading)
                return NON_FINITE
            if reading.loss_is_bad and monitor.history.first_bad_step is None:
                self._explain(monitor, reading, _symptoms(monitor, reading), shared=False)
            tries = self._updates_to_try.get(reading.index)
            return NON_FINITE if tries != 0 and self._update_would_ruin(monitor, reading) else None
        if step.outcome != OVERFLOW or self._is_no_overflow(monitor, reading):
            self._report(monitor, reading)
            return NON_FINITE
        if step.scale < COLLAPSED_SCALE:
            self._report(monitor, reading)
        return None

    def _is_no_overflow(self, monitor: "Monitor", reading: Reading) -> bool:
        """A loss scaler takes every NaN for an overflow. A run without the scale tells."""
        history = monitor.history
        is_searching = not history.tracks[reading.index].typical
        allowed = _FREE_RERUNS + history.age // _STEPS_PER_RERUN
        may_rerun = not is_searching and self._routine_overflows < allowed
        fails = self._inquiry(monitor, reading).fails_unscaled(may_rerun)
        self._routine_overflows += may_rerun and not fails
        return fails

    def _update_would_ruin(self, monitor: "Monitor", reading: Reading) -> bool:
        """Try the first updates on a copy, if the optimizer is known to divide by zero."""
        fit, index = monitor.fit, reading.index
        optimizer = fit.optimizers[index]
        if index not in self._updates_to_try:
            # An engine's wrapper keeps float32 weights of its own.
            is_plain = not fit.backend.cannot_copy and fit.backend.inner(optimizer) is optimizer
            self._updates_to_try[index] = OPENING_STEPS * (is_plain and epsilon_vanishes(optimizer))
            if not self._updates_to_try[index]:
                return False
        inquiry = self._inquiry(monitor, reading)
        ruined = inquiry.update_would_ruin()
        self._updates_to_try[index] -= not ruined
        if ruined and self._deserves_explaining(monitor, reading):
            bad = BadStep(reading.step.step, None, ruined, len(fit.optimized[index]))
            update_culprit(optimizer).describe(bad)
            self._file(monitor, bad, inquiry.save(NON_FINITE))
        return bool(ruined)

    def _report(self, monitor: "Monitor", reading: Reading) -> None:
        ruined = monitor.sampler.probe(RuinProbe).check()
        if self._deserves_explaining(monitor, reading) or ruined is not None:
            self._explain(monitor, reading, ruined or _symptoms(monitor, reading), shared=True)
        monitor.history.touch("non_finite")

    def _deserves_explaining(self, monitor: "Monitor", reading: Reading) -> bool:
        """The first bad step, and the one that ends the fit unless it continues the first."""
        step = reading.step.step
        in_a_row = failures_in_a_row(monitor.history.tracks[reading.index]) + 1
        ends_fit = in_a_row >= self._patience and step - in_a_row >= self._explained_step
        if self._explained_step >= 0 and not ends_fit:
            return False
        self._explained_step = step
        return True

    def _explain(self, monitor: "Monitor", reading: Reading, bad: BadStep, shared: bool) -> None:
        self._file(monitor, bad, self._inquiry(monitor, reading).explain(bad, shared))

    def _file(self, monitor: "Monitor", bad: BadStep, saved: Saved) -> None:
        self._saved.append(saved)
        bad.capture = saved.path
        monitor.history.first_bad_step = bad
        monitor.history.touch("non_finite")

    def react(self, monitor: "Monitor") -> None:
        history = monitor.history
        if history.ruined is None and history.first_bad_step is None:
            return
        in_a_row = max(map(failures_in_a_row, history.tracks), default=0)
        if history.ruined is None and in_a_row < self._patience:
            return
        # Judged here, because ignore= silences the finding and not the guard.
        found = non_finite.judge(history, self.thresholds)
        assert found is not None
        lines = [str(replace(found, rule=non_finite.id, severity="error", step=history.step))]
        for cause in monitor.findings:
            if any(symptom.rule == non_finite.id for symptom in cause.symptoms):
                lines.append(f"Its likely cause: {cause}")
        raise NonFiniteError("\n".join(lines))


def _symptoms(monitor: "Monitor", reading: Reading) -> BadStep:
    step = reading.step
    norms = {name: n for name, n in monitor.meter.by_name(reading).items() if n is not None}
    bad = [name for name, norm in reversed(norms.items()) if not isfinite(norm)]
    loss = step.loss if reading.loss_is_bad or isfinite(step.loss) else None
    return BadStep(step.step, loss, bad, len(norms))
