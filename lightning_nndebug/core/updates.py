"""Measures each optimizer step, has the guards decide on it, and books it."""

from math import isfinite
from typing import TYPE_CHECKING

from torch.optim import Optimizer

from lightning_nndebug.core.check import Check
from lightning_nndebug.core.events import Update
from lightning_nndebug.core.meter import Reading
from lightning_nndebug.core.probe import Probe
from lightning_nndebug.core.run import APPLIED, EMPTY, NON_FINITE, OVERFLOW

if TYPE_CHECKING:
    from lightning_nndebug.core.monitor import Monitor


class Updates:
    """A step is measured before any clipping, and decided on just before its update.

    Attributes:
        current: Per optimizer, the step that has been decided on and is not over.
        repaired: How many steps had gradients that the user's own code made finite.
        postpones: Whether an ordinary step may pass the guards unseen.
        unusual: Whether a step has been out of the ordinary since this was last cleared.
        bad_on_all_ranks: The same, for what every rank is sure to have seen.
    """

    def __init__(self, monitor: "Monitor") -> None:
        self._monitor = monitor
        self._backend = monitor.fit.backend
        self.current: dict[int, Reading] = {}
        self.repaired = 0
        self.postpones = self.unusual = self.bad_on_all_ranks = False
        self._sampled: dict[int, tuple[list[Probe], Update]] = {}
        self._vetoes: dict[int, Check] = {}

    def measure(self, index: int, will_look_again: bool) -> Reading:
        """Where the loop says that the gradients are complete, and not yet clipped."""
        monitor = self._monitor
        is_sampled = index in monitor.sampler.pending
        if is_sampled:
            self._backend.compare_norms(monitor.fit.optimized[index])
        reading = monitor.meter.measure(index, not is_sampled)
        if monitor.meter.is_on_host or not will_look_again:  # Or it would wait for a device twice.
            monitor.meter.settle(reading)
        return reading

    def decide(self, index: int, earlier: Reading | None, edited: bool, by_scaler: bool) -> bool:
        """As ``Monitor.before_update``."""
        monitor, backend = self._monitor, self._backend
        sampler, meter, guards = monitor.sampler, monitor.meter, monitor.roster.guards
        probes = None
        if sampler.pending and not (earlier and earlier.is_joint):
            probes = sampler.pending.pop(index, None)
        losses = earlier.losses if earlier else None
        compares = probes is not None and (earlier is None or edited)
        if compares and backend.compare_norms(monitor.fit.optimized[index]):
            earlier = None  # It was this rank's own, and the others' differ.
        looks = bool(guards) or meter.is_on_host
        if earlier is None:
            reading = meter.measure(index, probes is None, losses)
            if looks or probes is not None or not self.postpones:
                meter.settle(reading)
        else:
            reading = meter.redate(earlier)
            reading.is_resolved = False  # The loop's adapter may have had a look.
            if (guards and edited) or (looks and not reading.has_finite_gradients()):
                reading = self._look_again(reading, by_scaler)
        self.current[index] = reading
        may_wait = probes is None and self.postpones and not reading.was_repaired
        if may_wait and (not looks or reading.is_ordinary()):
            return False
        self._resolve(reading, by_scaler)
        if probes is not None:
            meter.refine(reading)
            update = Update(index, reading.step, meter.by_name(reading))
            sampler.among(probes, Probe.before_update, update)
            self._sampled[index] = probes, update
        return self._ask_guards(reading)

    def _look_again(self, first: Reading, by_scaler: bool) -> Reading:
        """The reading that counts, given what the user's code has made of the gradients since."""
        meter, backend = self._monitor.meter, self._backend
        last = meter.measure(first.index, first.is_joint, first.losses)
        first.transfer_with(last)
        meter.settle(last)
        was_finite, is_finite = first.has_finite_gradients(), last.has_finite_gradients()
        if backend.may_average_by_hand:
            return last
        # Clipping shrinks a norm, and spreads a NaN to every tensor. The first one tells more.
        if was_finite == is_finite:
            return first
        if is_finite and by_scaler and backend.has_found_overflow(self._optimizer(first)):
            return first  # The scaler saw them before the repair, and skips all the same.
        last.was_repaired = is_finite
        self.repaired += is_finite
        return last

    def _optimizer(self, reading: Reading) -> Optimizer:
        return self._monitor.fit.optimizers[reading.index]

    def _resolve(self, reading: Reading, by_scaler: bool) -> None:
        self._monitor.meter.drain()
        self._monitor.meter.resolve(reading)
        if reading.step.outcome != OVERFLOW:
            return
        if not (by_scaler and self._backend.skips_overflow(self._optimizer(reading))):
            reading.step = reading.step._replace(outcome=APPLIED)

    def _ask_guards(self, reading: Reading) -> bool:
        monitor = self._monitor
        if not monitor.roster.guards:
            return False
        self.bad_on_all_ranks |= not isfinite(reading.step.norm)
        veto = monitor.roster.veto(monitor, reading)
        if veto is None:
            return False
        # A rank whose monitor is off will apply this step, and then all have to.
        self._backend.meet()
        self._vetoes[reading.index], reason = veto
        self.bad_on_all_ranks |= reason == NON_FINITE
        reading.step = reading.step._replace(outcome=reason)
        return True

    def decide_again(self, index: int, weights_are_ruined: bool = False) -> bool:
        """After a later evaluation of a closure. True if the step must be taken back after all."""
        monitor, first = self._monitor, self.current[index]
        if not monitor.roster.guards:
            return False
        reading = monitor.meter.measure(index, True, monitor.meter.losses[-1:])
        monitor.meter.settle(reading)
        if reading.has_finite_gradients() and not weights_are_ruined:
            return False
        self._resolve(reading, by_scaler=False)
        reading.ruins_weights = weights_are_ruined
        skips = self._ask_guards(reading)
        self.current[index] = reading if skips else first
        return skips

    def conclude(self, index: int) -> None:
        """After the optimizer's step, or after it was skipped."""
        monitor, reading = self._monitor, self.current.pop(index)
        if not reading.is_resolved:
            monitor.meter.postpone(reading)
            return
        sampled, guard = self._sampled.pop(index, None), self._vetoes.pop(index, None)
        if monitor.window is not None:
            is_sound = isfinite(reading.step.norm) and not reading.was_repaired
            monitor.window.is_suspect |= reading.loss_is_bad or not is_sound
            monitor.window.is_skipped |= guard is not None
            monitor.window.is_discarded |= reading.loss_is_bad and reading.step.outcome == OVERFLOW
        if guard is not None:
            with monitor.roster.stage_of(guard):
                monitor.roster.among([guard], Check.explain, monitor, reading)
        self.record(reading)
        if sampled is not None and guard is None:
            probes, update = sampled
            monitor.sampler.among(probes, Probe.after_update, update)

    def pause(self) -> None:
        """Before a validation, and when an epoch or the fit ends. That may be in mid-window."""
        if self._monitor.window is not None:
            self._monitor.window.interrupt(self._monitor.meter.losses)

    def record(self, reading: Reading) -> None:
        monitor, step = self._monitor, reading.step
        monitor.run.tracks[reading.index].add(step)
        if reading.loss_is_bad or step.outcome not in (APPLIED, EMPTY) or not isfinite(step.norm):
            self.unusual = True
        monitor.roster.each(Check.record_step, reading.index, step)
