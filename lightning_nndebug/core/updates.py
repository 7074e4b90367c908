"""Measures each optimizer step, has the guards decide on it, and books it."""

from contextlib import ExitStack
from copy import copy
from functools import partial
from math import isfinite
from typing import TYPE_CHECKING

import torch
from torch import nn
from torch.optim import Optimizer

from lightning_nndebug.core.check import Check
from lightning_nndebug.core.events import Update
from lightning_nndebug.core.meter import Reading
from lightning_nndebug.core.probe import Probe
from lightning_nndebug.core.run import APPLIED, EMPTY, NON_FINITE, OVERFLOW
from lightning_nndebug.core.undo.on_device import DeviceSkip
from lightning_nndebug.core.undo.window import Window

if TYPE_CHECKING:
    from lightning_nndebug.core.monitor import Monitor


class Updates:
    """A step is measured before any clipping, and decided on just before its update.

    Where a device can skip by itself, the guard sees an ordinary step just before the next update
    at the latest. If it was skipped, the weights are then still those that it had.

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
        self.on_device = DeviceSkip(monitor.fit)
        self._follows_bad_step = False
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
        # A device is waited for once, if at all.
        if monitor.meter.is_on_host or not (will_look_again or self._may_leave_to_device()):
            monitor.meter.settle(reading)
        return reading

    def _may_leave_to_device(self) -> bool:
        monitor, window = self._monitor, self._monitor.window
        # The host judges the step after a bad one, so that a fit which must stop does so in time.
        if window is None or monitor.sampler.is_sampling or self._follows_bad_step:
            return False
        return self.postpones and self.on_device.is_possible(monitor.roster.guards, window)

    def _leave_to_device(self, index: int, earlier: Reading | None, edited: bool) -> bool:
        """False if the host has to decide."""
        monitor, meter, window = self._monitor, self._monitor.meter, self._monitor.window
        meter.catch_up()
        # What the host has seen of this step, it may have acted on.
        if window is None or meter.has_waited or (earlier and earlier.waited):
            return False
        if not (self._may_leave_to_device() and self.on_device.can_skip(window)):
            return False
        first = last = meter.redate(earlier) if earlier else meter.measure(index, True)
        # Clipping by value makes an infinity finite.
        if earlier and (edited or self.repaired or monitor.run.plan.clips_otherwise):
            last = meter.measure(index, True, first.losses)
        self.current[index] = first
        first.is_late = last.is_late = True
        self.on_device.arm(first, last, window)
        for reading in {first, last}:
            reading.send()
        window.unjudged = kept = copy(window)
        modes = [(module, module.training) for module in monitor.fit.modules.values()]
        meter.late = partial(self._judge_late, first, last, kept, modes)
        return True

    def _judge_late(
        self, first: Reading, last: Reading, kept: Window, modes: list[tuple[nn.Module, bool]]
    ) -> None:
        """Tell the guard of a step that was left to the device, as if it were still that step."""
        monitor, window = self._monitor, self._monitor.window
        assert window is not None
        window.unjudged = None
        reading = self._choose(first, last, by_scaler=False)
        if reading.is_ordinary() and not reading.was_repaired:
            monitor.meter.postpone(reading)
        else:
            self._resolve(reading, by_scaler=False)
            with ExitStack() as stack:
                stack.enter_context(torch.inference_mode(False))  # A validation may have begun.
                then: list[tuple[object, str, object]] = [(m, "training", on) for m, on in modes]
                then += [(monitor, "window", kept), (monitor.run, "step", reading.step.step)]
                for owner, name, value in then:
                    stack.callback(setattr, owner, name, getattr(owner, name))
                    setattr(owner, name, value)
                self._ask_guards(reading)
                self._book(reading)
                if self.unusual:
                    monitor.judge()
            window.is_discarded |= kept.is_skipped
            window.is_suspect |= kept.is_suspect  # The device has seen to the copied buffers only.
        kept.batches = []

    def decide(self, index: int, earlier: Reading | None, edited: bool, by_scaler: bool) -> bool:
        """As ``Monitor.before_update``."""
        monitor, backend = self._monitor, self._backend
        sampler, meter, guards = monitor.sampler, monitor.meter, monitor.roster.guards
        if not meter.is_on_host and self._leave_to_device(index, earlier, edited):
            return False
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
        meter = self._monitor.meter
        last = meter.measure(first.index, first.is_joint, first.losses)
        first.transfer_with(last)
        meter.settle(last)
        return self._choose(first, last, by_scaler)

    def _choose(self, first: Reading, last: Reading, by_scaler: bool) -> Reading:
        backend = self._backend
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
        if not monitor.meter.is_on_host:
            monitor.meter.end_step()
            self.on_device.note_step(reading)
            self._follows_bad_step = False
        if reading.is_resolved:
            self._book(reading)
        elif not reading.is_late:
            monitor.meter.postpone(reading)

    def _book(self, reading: Reading) -> None:
        monitor, index = self._monitor, reading.index
        self._follows_bad_step = reading.step.outcome != APPLIED or reading.was_repaired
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
        self._monitor.meter.catch_up()
        if self._monitor.window is not None:
            self._monitor.window.interrupt(self._monitor.meter.losses)

    def record(self, reading: Reading) -> None:
        monitor, step = self._monitor, reading.step
        monitor.run.tracks[reading.index].add(step)
        if reading.loss_is_bad or step.outcome not in (APPLIED, EMPTY) or not isfinite(step.norm):
            self.unusual = True
        monitor.roster.each(Check.record_step, reading.index, step)
