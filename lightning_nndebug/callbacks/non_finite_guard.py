"""NonFiniteGuard."""

from collections.abc import Iterable
from dataclasses import replace
from math import isfinite
from typing import Any, Literal

from torch import nn

from lightning_nndebug.callbacks.base import DebugCallback
from lightning_nndebug.callbacks.guard import Guard
from lightning_nndebug.checks.non_finite.culprit import epsilon_vanishes, update_culprit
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
from lightning_nndebug.core.undo.rollback import Marks
from lightning_nndebug.errors import NonFiniteError
from lightning_nndebug.names import some
from lightning_nndebug.thresholds import Thresholds, require_choice

_UNSEEN_UPDATES = (
    "the weights are updated without a step of the fit's optimizers, so no step can be skipped"
)
_STRAY_UPDATES = "they are updated by something other than the fit's optimizers"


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
        """The marks refer to the model and the process group."""
        return {**super().__getstate__(), "_marks": None, "_strays": None}

    def probes(self, fit: Fit) -> list[Probe]:
        return [RuinProbe(fit)]

    def reset(self, fit: Fit) -> None:
        super().reset(fit)
        # These follow from shared decisions alone, so all ranks enter a collective or none does.
        self._explained_step = -1
        self._updates_to_try: dict[int, int] = {}
        self._ruined_by_update: list[str] = []
        # These are this rank's own.
        self._has_harmless_nans = self._misses_updates = False
        self._marks: Marks | None = None
        self._strays: Marks | None = None
        self._nans = fit.facts[NonFinite]

    def begin(self, monitor: Monitor) -> None:
        assert monitor.window is not None
        monitor.window.mends = True
        if not monitor.fit.backend.cannot_copy:
            self._marks = Marks(list(monitor.fit.parameters.values()), monitor.fit.backend)
            self._strays = Marks(_in_no_optimizer(monitor.fit), monitor.fit.backend)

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
            self._file(monitor, bad)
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
        self._ruined_by_update = self._inquiry(monitor, reading).update_would_ruin()
        self._updates_to_try[index] -= not self._ruined_by_update
        return bool(self._ruined_by_update)

    def explain(self, monitor: Monitor, reading: Reading) -> None:
        fit = monitor.fit
        by_update, self._ruined_by_update = self._ruined_by_update, []
        was_ruined, is_checked = self._nans.ruined is not None, self._check_weights(monitor)
        ruined = None if was_ruined else self._nans.ruined
        if self._deserves_explaining(monitor, reading) or ruined is not None:
            bad, inquiry = ruined or _symptoms(monitor, reading), self._inquiry(monitor, reading)
            if by_update:
                bad = BadStep(reading.step.step, None, by_update, len(fit.optimized[reading.index]))
                update_culprit(fit.optimizers[reading.index]).describe(bad)
            self._file(monitor, bad)

            def find_origin() -> None:
                saved = inquiry.save(NON_FINITE) if by_update else inquiry.explain(bad)
                self._saved.append(saved)
                bad.capture = saved.path

            self._attempt(monitor, "The search for a NaN's origin", find_origin)
        if self._nans.first_bad_step is not None:
            evidence = self._nans.first_bad_step.evidence
            if not is_checked:
                evidence["weights_unchecked"] = True
            if reading.weights_moved:
                evidence["weights_moved"] = True
        monitor.facts.touch(NonFinite)

    def _check_weights(self, monitor: Monitor) -> bool:
        """Has the probe note ruined weights. False if that cannot be told."""
        probe = monitor.sampler.probe(RuinProbe)

        return probe in monitor.sampler.members and self._attempt(monitor, "RuinProbe", probe.check)

    def _deserves_explaining(self, monitor: Monitor, reading: Reading) -> bool:
        """The first bad step, and the one that ends the fit unless it continues the first."""
        step = reading.step.step
        in_a_row = failures_in_a_row(monitor.run.tracks[reading.index]) + 1
        ends_fit = in_a_row >= self._patience and step - in_a_row >= self._explained_step
        if self._explained_step >= 0 and not ends_fit:
            return False
        self._explained_step = step
        return True

    def _file(self, monitor: Monitor, bad: BadStep) -> None:
        self._nans.first_bad_step = bad
        monitor.facts.touch(NonFinite)

    def _review_buffers(self, monitor: Monitor, looks_for_nan: bool) -> None:
        """Say what was put back outside a skipped step, and what could not be."""
        run, window = monitor.run, monitor.window
        assert window is not None
        mended, window.buffers.mended = window.buffers.mended, []
        spoiled = window.buffers.spoiled() if looks_for_nan or mended else []
        bad = self._nans.first_bad_step
        if looks_for_nan and bad is not None and (run.finished or bad.step == run.step):
            spoiled += window.buffers.spoiled_frozen_weights()
        if self._nans.first_bad_step is None:
            # With no bad step to go by, any other buffer may hold NaN on purpose.
            spoiled = [name for name in spoiled if name.endswith(("running_mean", "running_var"))]
            if not (mended or spoiled):
                return
            self._nans.first_bad_step = BadStep(run.step, None, [], 0)
            self._nans.first_bad_step.evidence["outcome"] = "no-update"
        evidence = self._nans.first_bad_step.evidence
        if mended and "outcome" in evidence:
            evidence.setdefault("buffers_put_back", mended)
        if spoiled:
            evidence["buffers_spoiled"] = spoiled
        if mended or spoiled:
            monitor.facts.touch(NonFinite)
            monitor.reporter.judge()

    def _notice_unseen_updates(self, monitor: Monitor) -> None:
        if self._marks is None or any(track.count for track in monitor.run.tracks):
            self._marks = None
        elif self._marks.have_moved():
            self._marks, self._misses_updates = None, True
            monitor.facts.unmeasured[NonFinite] = _UNSEEN_UPDATES
            monitor.reporter.status(f"NonFiniteGuard cannot guard: {_UNSEEN_UPDATES}")

    def _notice_stray_updates(self, monitor: Monitor) -> None:
        """By an optimizer that the fit was not given. An average moves too, without a gradient."""
        if self._strays is None:
            return
        if self._misses_updates or monitor.run.age > OPENING_STEPS:
            self._strays = None
        elif self._marks is None and self._strays.have_moved():
            fit, self._strays = monitor.fit, None
            trained = [p for p in _in_no_optimizer(fit) if p.grad is not None]
            if names := [fit.names.of_parameter[id(parameter)] for parameter in trained]:
                text = f"NonFiniteGuard cannot guard {some(names)}: {_STRAY_UPDATES}"
                monitor.reporter.status(text)
                monitor.reporter.notes.append(f"{text}.")

    def finish(self, monitor: Monitor) -> None:
        self._review_buffers(monitor, looks_for_nan=True)

    def conclude(self, monitor: Monitor) -> list[str]:
        lines, repaired = super().conclude(monitor), monitor.updates.repaired
        if repaired:
            lines.append(f"Steps whose gradients your own code made finite: {repaired}.")
        if self._misses_updates:
            lines.append(f"NonFiniteGuard could not guard: {_UNSEEN_UPDATES}.")
        return lines

    def react(self, monitor: Monitor) -> None:
        run = monitor.run
        assert monitor.window is not None
        self._review_buffers(monitor, looks_for_nan=monitor.window.is_discarded)
        self._notice_unseen_updates(monitor)
        self._notice_stray_updates(monitor)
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


def _in_no_optimizer(fit: Fit) -> list[nn.Parameter]:
    optimized = {id(parameter) for parameters in fit.optimized for parameter in parameters}
    return [parameter for parameter in fit.parameters.values() if id(parameter) not in optimized]


def _symptoms(monitor: Monitor, reading: Reading) -> BadStep:
    step = reading.step
    norms = {name: n for name, n in monitor.meter.by_name(reading).items() if n is not None}
    bad = [name for name, norm in reversed(norms.items()) if not isfinite(norm)]
    loss = step.loss if reading.loss_is_bad or isfinite(step.loss) else None
    return BadStep(step.step, loss, bad, len(norms))
