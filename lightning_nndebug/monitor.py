"""One per fit: takes the loop's events and drives the checks, whichever loop it is."""

from collections.abc import Sequence
from math import isfinite
from time import perf_counter
from typing import Any

from torch import Tensor

from lightning_nndebug.backends.distributed import Distributed
from lightning_nndebug.cadence import next_due
from lightning_nndebug.check import Check
from lightning_nndebug.diagnosis import fold
from lightning_nndebug.finding import Findings, Summary
from lightning_nndebug.fit import Fit
from lightning_nndebug.lockstep import Conference, LockstepSampler, Together, alone
from lightning_nndebug.measure.probe import Probe
from lightning_nndebug.measure.steps import Reading, StepMeter
from lightning_nndebug.measure.window import Window
from lightning_nndebug.output.sink import Sink
from lightning_nndebug.publisher import Publisher
from lightning_nndebug.record import APPLIED, EMPTY
from lightning_nndebug.reporter import Reporter
from lightning_nndebug.roster import Roster
from lightning_nndebug.sampler import Sampler

_MOST_LOSSES = 1024
# However rare the samples, the rules must see each step before it leaves the history.
_LONGEST_UNJUDGED = 500


class Monitor:
    """The events of a batch, in order: ``begin_batch``, ``before_backward``, at the end of a
    window ``before_update`` and ``after_update`` for each optimizer, and ``end_batch``.

    Attributes:
        window: What the guards keep of the current window. None without a guard.
        summary: Set when the fit is over.
    """

    def __init__(
        self,
        fit: Fit,
        checks: Sequence[Check],
        sinks: Sequence[Sink] = (),
    ) -> None:
        self.fit = fit
        self.history = fit.history
        self.history.ignore = tuple(entry for check in checks for entry in check.ignore)
        self.reporter = Reporter(self.history, sinks)
        self.roster = Roster(checks, self.reporter)
        for check in checks:
            check.reset(fit)
            self.reporter.diagnosis.add(check.rules, check.thresholds)
        backend, on_error = fit.backend, self.reporter.probe_failed
        for rule_id, reason in backend.cannot_check.items():
            self.reporter.diagnosis.switch_off(rule_id, reason)
        if isinstance(backend, Distributed):
            self.sampler: Sampler = LockstepSampler(fit, checks, on_error, backend)
            self._together: Together = Conference(backend, self.reporter, self.roster).hold
        else:
            self.sampler = Sampler(fit, checks, on_error)
            self._together = alone
        self.meter = StepMeter(fit, self._record)
        self.window = Window(fit) if self.roster.guards else None
        self.summary: Summary | None = None
        self._postpones = False
        # Without a guard a device need not be waited for. On a CPU, looking costs nothing.
        self._looks_first = bool(self.roster.guards) or fit.device.type == "cpu"
        self._begun = self._is_first_batch = self._in_step = self._window_is_open = False
        self._sampled = self._skipped = self._unusual = self._bad_on_all_ranks = False
        self._next_sample = 0
        self._updating: list[Probe] | None = None
        self._publisher = Publisher(fit, self.sampler, self.reporter)
        self._began_at = self._ended_at = self._waited = 0.0

    @property
    def findings(self) -> Findings:
        return fold(self.reporter.diagnosis.found.values())

    def begin_batch(self, batch: Any, step: int, batch_index: int = 0) -> None:
        self._began_at = now = perf_counter()
        self._waited = now - self._ended_at if self._ended_at else 0.0
        history, sampler = self.history, self.sampler
        history.step = step
        if not self._begun:
            self._begin(batch)
        if sampler.forward is not None:  # The last batch was cut short.
            sampler.end_forward()
        if sampler.every_batch:
            sampler.each_batch(batch)
        window = self.window
        if window is not None:
            if not self._window_is_open:
                self._window_is_open = True
                window.open()
            window.add(batch, batch_index)
        if not self._in_step:
            self._in_step = True
            if history.age >= self._next_sample:
                self._sampled = True
                sampler.begin(batch)

    def _begin(self, batch: Any) -> None:
        self._begun = self._is_first_batch = True
        self.fit.refresh()
        self.history.plan = self.fit.plan()
        self.history.resumed = self.history.step > 0
        self.reporter.emit("begin", self.history)

        def begin_checks() -> None:
            self.roster.each("begin", self, batch)
            self.reporter.judge()

        self._together(begin_checks)
        self._review()

    def _review(self) -> None:
        for check in self.roster.reviewers:
            check.review(self)

    def before_backward(self, loss: Tensor, original: Tensor | None = None) -> None:
        """Takes the loss as backward gets it: divided by ``fit.loss_factor``, and scaled.

        Args:
            original: The user's own tensor, from a loop that passes a copy as ``loss``.
        """
        self.meter.losses.append(loss.detach())
        if self.sampler.forward is not None:
            self.sampler.note_loss(loss, original)

    def _after_first_backward(self) -> None:
        self._is_first_batch = False

        def experiment() -> None:
            self.roster.each("after_first_backward", self)
            self.reporter.judge()

        self._together(experiment)
        self._review()

    def before_update(self, index: int, earlier: Reading | None = None) -> bool:
        """Measure the gradients of optimizer ``index``. True if its step must be skipped.

        Args:
            earlier: Their measurement, from a loop that may have clipped them since.
        """
        sampler = self.sampler
        if sampler.forward is not None:
            sampler.pause()
        if self._is_first_batch:
            self._after_first_backward()
        self._window_is_open = False
        probes = None
        if sampler.owed and not (earlier and earlier.is_joint):
            probes = sampler.owed.pop(index, None)
        if probes is not None:
            self.fit.backend.compare_norms(self.fit.optimized[index])
        reading = (
            self.meter.redate(earlier) if earlier else self.meter.measure(index, probes is None)
        )
        if probes is None and self._postpones and self.meter.postpone(reading, self._looks_first):
            return False
        self.meter.drain()
        self.meter.resolve(reading, gradients_at_hand=earlier is None)
        if probes is not None:
            self.meter.refine(reading)
            sampler.call(probes, "before_update", index, reading.step, self.meter.by_name(reading))
        reason = None
        for guard in self.roster.guards:
            reason = guard.veto(self, reading) or reason
        if self.roster.guards and not isfinite(reading.step.norm):
            self._bad_on_all_ranks = True
        if reason is not None:
            reading.step = reading.step._replace(outcome=reason)
            self._skipped = True
        elif probes is not None:
            self._updating = probes
        self._record(reading)
        return reason is not None

    def _record(self, reading: Reading) -> None:
        step = reading.step
        self.history.tracks[reading.index].add(step)
        if reading.loss_is_bad or step.outcome not in (APPLIED, EMPTY) or not isfinite(step.norm):
            self._unusual = True
        for check in self.roster.recorders:
            check.record_step(reading.index, step)

    def after_update(self, index: int) -> None:
        """After the optimizer's step, or after it was skipped."""
        self.meter.losses = []  # LBFGS runs backward again within its step.
        if self._updating is not None:
            probes, self._updating = self._updating, None
            self.sampler.call(probes, "after_update", index)
        if self.sampler.forward is not None:
            self.sampler.forward.paused = False

    def end_batch(self, ends_step: bool) -> None:
        """``ends_step`` says whether the loggers' x axis moves on after this batch."""
        if self.sampler.forward is not None:
            self.sampler.end_forward()
        if self._is_first_batch:
            self._after_first_backward()
        if self._skipped and self.window is not None:
            # Not sooner: a later backward in this batch may have saved these buffers.
            self.window.buffers.restore()
            self._skipped = False
        history = self.history
        if ends_step:
            self._in_step = False
            if self._sampled or self._unusual or history.age % _LONGEST_UNJUDGED == 0:
                self._end_notable_step()
            else:
                history.age += 1
            spacing = self.fit.log_every_n_steps
            if spacing and (history.step + 1) % spacing == 0:
                self._log()
        self._ended_at = now = perf_counter()
        if self._waited:
            history.timings.append((self._waited, now - self._began_at))

    def _end_notable_step(self) -> None:
        history, sampler, reporter = self.history, self.sampler, self.reporter
        sampled, unusual, self._sampled, self._unusual = self._sampled, self._unusual, False, False
        self.meter.drain()
        if sampled:
            sampler.end()
            self._publisher.note_sample()
            del self.meter.losses[:-_MOST_LOSSES]  # They pile up if no optimizer ever steps.
        history.age += 1
        self._postpones = not any(guard.may_veto_finite_steps for guard in self.roster.guards)
        self._next_sample = history.age + next_due(history.age, history.step + 1, sampler.spacings)

        def judge_and_react() -> None:
            if unusual or reporter.is_time_to_judge() or history.ruined:
                self._judge()
            for guard in self.roster.guards:
                guard.react(self)

        if sampled or self._bad_on_all_ranks:
            self._bad_on_all_ranks = False
            self._together(judge_and_react)
            self._review()
        else:  # A bad loss may be this rank's alone, and then the others do not come here.
            judge_and_react()

    def _judge(self) -> None:
        self.meter.drain()
        self.sampler.call(self.sampler.probes, "settle")
        if any(track.count for track in self.history.tracks):
            self.history.touch("steps")
        self.history.changed.add("steps")
        self.reporter.judge()

    def _log(self) -> None:
        self.meter.drain()
        self._emit_scalars("window_scalars")
        self._publisher.log()

    def _emit_scalars(self, method: str) -> None:
        values = {k: v for part in self.roster.each(method, self.fit) for k, v in part.items()}
        if values:
            self.reporter.emit("scalars", self.history.step, values)

    def begin_validation_batch(self, batch: Any) -> None:
        self.sampler.call(self.sampler.probes, "begin_validation_batch", batch)

    def end_validation_batch(self, loss: Any) -> None:
        self.sampler.call(self.sampler.probes, "end_validation_batch", loss)

    def end_validation(self, logged: dict[str, float]) -> None:
        self._ended_at = 0.0
        self.meter.drain()
        self.sampler.call(self.sampler.probes, "end_validation", logged)
        self.reporter.judge()
        self._review()

    def end_epoch(self) -> None:
        self._ended_at = 0.0
        self.history.epochs += 1
        self.meter.drain()
        self.sampler.call(self.sampler.probes, "end_epoch")
        if self.fit.log_every_n_steps:
            self._emit_scalars("epoch_scalars")

    def finish(self, error: BaseException | None = None) -> Summary:
        """End the fit, remove every hook and write the summary. May be called twice."""
        if self.summary is not None:
            return self.summary
        notes: list[str] = []
        try:
            # After an error the other ranks may be gone, so nothing is measured any more.
            if error is None:
                self.sampler.end_forward()
                self.sampler.call(self.sampler.probes, "finish")
                self.history.finished = True
                self._together(self._flush, is_last=True)
            else:
                self._flush()
            concluded = self.roster.each("conclude", self)
            notes = list(dict.fromkeys(line for lines in concluded for line in lines))
        finally:
            self.sampler.close()
            self.window = None
            self.summary = self.reporter.summarise(notes, error)
            self.reporter.emit("finish", self.summary)
        if error is None:
            self._review()
        return self.summary

    def _flush(self) -> None:
        self._judge()
        if self.fit.log_every_n_steps:
            self._log()
