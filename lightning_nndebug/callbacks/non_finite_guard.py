"""NonFiniteGuard."""

from collections.abc import Iterable
from dataclasses import replace
from math import isfinite
from typing import Any, Literal

from lightning_nndebug.callbacks.base import DebugCallback
from lightning_nndebug.callbacks.guard import Guard
from lightning_nndebug.checks.non_finite.culprit import epsilon_vanishes, update_culprit
from lightning_nndebug.checks.non_finite.gaps import UNSEEN_UPDATES, Bypass, review_buffers
from lightning_nndebug.checks.non_finite.inquiry import Inquiry
from lightning_nndebug.checks.non_finite.probes import RuinProbe
from lightning_nndebug.checks.non_finite.rules import (
    COLLAPSED_SCALE,
    BadStep,
    NonFinite,
    failures_in_a_row,
    non_finite,
)
from lightning_nndebug.core.cadence import OPENING_STEPS
from lightning_nndebug.core.fit import Fit
from lightning_nndebug.core.meter import Reading
from lightning_nndebug.core.monitor import Monitor
from lightning_nndebug.core.probe import Probe
from lightning_nndebug.core.run import NON_FINITE, OVERFLOW
from lightning_nndebug.errors import NonFiniteError
from lightning_nndebug.finding import Notice
from lightning_nndebug.thresholds import Thresholds, require_choice

# Of a step's time. A wait that costs less is not worth a change of optimizer.
_COSTLY_WAIT = 0.03


class NonFiniteGuard(Guard, DebugCallback):
    """Keep NaN and infinity out of the weights.

    A step whose gradients are not finite, once your hooks and any clipping have been, is skipped
    with its whole accumulation window. Weights, optimizer state and buffers stay bit-identical; the
    schedule still advances. The first such step is run again on a copy, to name its origin. A loss
    that is not finite is only reported if its gradients are sound, and overflows that a loss scaler
    handles are only counted.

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

    def __getstate__(self) -> dict[str, Any]:
        """The bypass refers to the model and the process group."""
        return {**super().__getstate__(), "_bypass": None}

    def probes(self, fit: Fit) -> list[Probe]:
        return [RuinProbe(fit)]

    def reset(self, fit: Fit) -> None:
        super().reset(fit)
        # These follow from shared decisions alone, so all ranks enter a collective or none does.
        self._explained_step = -1
        self._updates_to_try: dict[int, int] = {}
        self._ruined_by_update: list[str] = []
        # These are this rank's own.
        self._has_harmless_nans = False
        self._bypass: Bypass | None = None
        self._nans = fit.facts[NonFinite]

    def begin(self, monitor: Monitor) -> None:
        assert monitor.window is not None
        monitor.window.mends = True
        # A subclass may veto for reasons of its own.
        if self._patience > 1 and not self.capture and type(self).veto is NonFiniteGuard.veto:
            monitor.updates.on_device.guard = self
        self._bypass = None if monitor.fit.backend.cannot_copy else Bypass(monitor.fit)

    @property
    def _patience(self) -> int:
        return 1 if self.action == "raise" else self.thresholds.max_consecutive_skips

    @property
    def may_veto_finite_steps(self) -> bool:
        return any(self._updates_to_try.values())

    def veto(self, monitor: Monitor, reading: Reading) -> str | None:
        step = reading.step
        monitor.facts.measured.add(NonFinite)
        if reading.ruins_weights:
            return NON_FINITE
        if isfinite(step.norm):
            tries = self._updates_to_try.get(reading.index)
            if tries != 0 and self._update_would_ruin(monitor, reading):
                return NON_FINITE
            if reading.loss_is_bad:
                self._has_harmless_nans |= not reading.was_repaired
                self._note(monitor, reading)
            return None
        if step.outcome != OVERFLOW or self._is_no_overflow(monitor, reading):
            return NON_FINITE
        if step.scale < COLLAPSED_SCALE:
            if failures_in_a_row(monitor.run.tracks[reading.index]) + 1 >= self._patience:
                return NON_FINITE
            self._note(monitor, reading)
        elif reading.loss_is_bad:
            self._note(monitor, reading)
        return None

    def _is_no_overflow(self, monitor: Monitor, reading: Reading) -> bool:
        """A loss scaler takes every NaN for an overflow, but no scale mends a NaN in the loss.

        If in doubt the scaler has its way: it skips the step too, and must be free to back off.
        """
        backend, track = monitor.fit.backend, monitor.run.tracks[reading.index]
        if backend.may_average_by_hand and backend.world_size == 1:
            return False  # The other processes cannot know of this loss, and their scales fall.
        has_applied = track.count > sum(track.outcomes.values())
        if track.outcomes[NON_FINITE] and not has_applied:
            return False
        return any(backend.all_gather(reading.loss_is_bad and not self._has_harmless_nans))

    def _note(self, monitor: Monitor, reading: Reading) -> None:
        """Report a step that we let pass. It may be this rank's alone, and is not run again."""
        if self._nans.first_bad_step is None:
            bad, backend = _symptoms(monitor, reading), monitor.fit.backend
            bad.ranks = [backend.rank] if backend.world_size > 1 and reading.loss_is_bad else []
            bad.evidence = {"outcome": "repaired" if reading.was_repaired else reading.step.outcome}
            self._nans.first_bad_step = bad
        monitor.facts.touch(NonFinite)

    def _update_would_ruin(self, monitor: Monitor, reading: Reading) -> bool:
        """Try the first updates on a copy, if the optimizer is known to divide by zero."""
        fit, index = monitor.fit, reading.index
        optimizer = fit.optimizers[index]
        if index not in self._updates_to_try:
            # An engine's wrapper keeps float32 weights of its own.
            is_plain = not fit.backend.cannot_copy and fit.backend.inner(optimizer) is optimizer
            self._updates_to_try[index] = OPENING_STEPS * (is_plain and epsilon_vanishes(optimizer))
            if not self._updates_to_try[index]:
                return False
        self._ruined_by_update = Inquiry(monitor, reading, self.capture).update_would_ruin()
        self._updates_to_try[index] -= not self._ruined_by_update
        return bool(self._ruined_by_update)

    def explain(self, monitor: Monitor, reading: Reading) -> None:
        fit = monitor.fit
        by_update, self._ruined_by_update = self._ruined_by_update, []
        was_ruined, probe = self._nans.ruined is not None, monitor.sampler.probe(RuinProbe)
        is_on = probe in monitor.sampler.members
        is_checked = is_on and self._attempt(monitor, "RuinProbe", probe.check)
        ruined = None if was_ruined else self._nans.ruined
        if self._deserves_explaining(monitor, reading) or ruined is not None:
            bad = ruined or _symptoms(monitor, reading)
            if by_update:
                bad = BadStep(reading.step.step, None, by_update, len(fit.optimized[reading.index]))
                update_culprit(fit.optimizers[reading.index]).describe(bad)
            self._nans.first_bad_step = bad

            def find_origin() -> None:
                inquiry = Inquiry(monitor, reading, self.capture)
                saved = inquiry.save(NON_FINITE) if by_update else inquiry.explain(bad)
                self._saved.append(saved)
                bad.capture = saved.path

            self._attempt(monitor, "The search for a NaN's origin", find_origin)
        if (first := self._nans.first_bad_step) is not None:
            if not is_checked:
                first.evidence["weights_unchecked"] = True
            if reading.weights_moved:
                first.evidence["weights_moved"] = True
        monitor.facts.touch(NonFinite)

    def _deserves_explaining(self, monitor: Monitor, reading: Reading) -> bool:
        """The first bad step, and the one that ends the fit unless it continues the first."""
        step = reading.step.step
        in_a_row = failures_in_a_row(monitor.run.tracks[reading.index]) + 1
        ends_fit = in_a_row >= self._patience and step - in_a_row >= self._explained_step
        if self._explained_step >= 0 and not ends_fit:
            return False
        self._explained_step = step
        return True

    def finish(self, monitor: Monitor) -> None:
        review_buffers(monitor, looks_for_nan=True)

    def conclude(self, monitor: Monitor) -> list[str]:
        lines, repaired = super().conclude(monitor), monitor.updates.repaired
        if repaired:
            lines.append(Notice(f"Steps whose gradients your own code made finite: {repaired}."))
        if (share := monitor.updates.on_device.avoidable_share) > _COSTLY_WAIT:
            text = (
                f"NonFiniteGuard's wait for the device cost about {share:.0%} of each step. "
                f"{monitor.run.tracks[0].kind}(..., fused=True) would remove it."
            )
            lines.append(Notice(text))
        if self._bypass is not None and self._bypass.is_total:
            lines.append(f"NonFiniteGuard could not guard: {UNSEEN_UPDATES}.")
        return lines

    def react(self, monitor: Monitor) -> None:
        run = monitor.run
        assert monitor.window is not None
        review_buffers(monitor, looks_for_nan=monitor.window.is_discarded)
        if self._bypass is not None:
            self._bypass.look(monitor)
        if self._nans.ruined is None and self._nans.first_bad_step is None:
            return
        in_a_row = max(map(failures_in_a_row, run.tracks), default=0)
        if self._nans.ruined is None and in_a_row < self._patience:
            return
        monitor.judge()  # For its likely cause.
        # Not from the diagnosis, because ignore= silences the finding and not the guard.
        (found,) = non_finite.judge(monitor.facts, self.thresholds)
        lines = [str(replace(found, severity="error", step=run.step))]
        for cause in monitor.findings:
            if any(symptom.rule == non_finite.id for symptom in cause.symptoms):
                lines.append(f"Its likely cause: {cause}")
        raise NonFiniteError("\n".join(lines))


def _symptoms(monitor: Monitor, reading: Reading) -> BadStep:
    step = reading.step
    norms = {name: n for name, n in monitor.meter.by_name(reading).items() if n is not None}
    bad = [name for name, norm in reversed(norms.items()) if not isfinite(norm)]
    loss = step.loss if reading.loss_is_bad or isfinite(step.loss) else None
    return BadStep(step.step, loss, bad, len(norms))
