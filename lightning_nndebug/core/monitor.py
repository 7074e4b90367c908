"""One per fit: takes the loop's events and drives the checks, whichever loop it is."""

from collections.abc import Sequence
from contextlib import suppress
from time import perf_counter
from typing import Any

from torch import Tensor

from lightning_nndebug.backends.distributed import Distributed
from lightning_nndebug.core.cadence import next_due
from lightning_nndebug.core.check import Check
from lightning_nndebug.core.fit import Fit
from lightning_nndebug.core.meter import Reading, StepMeter
from lightning_nndebug.core.publisher import Publisher
from lightning_nndebug.core.rank_sync import Conference, LockstepSampler, Together, alone
from lightning_nndebug.core.reporter import Reporter
from lightning_nndebug.core.roster import Roster
from lightning_nndebug.core.sampler import Sampler
from lightning_nndebug.core.undo.window import Window
from lightning_nndebug.core.updates import Updates
from lightning_nndebug.finding import Findings, Summary
from lightning_nndebug.output.sink import Sink

_MOST_LOSSES = 1024
# However rare the samples, the rules must see each step before it leaves the history.
_LONGEST_UNJUDGED = 500


class Monitor:
    """The events of a batch, in order: ``begin_batch``, ``before_backward``, at the end of a
    window ``before_update`` and ``after_update`` for each optimizer, and ``end_batch``.

    Any of them may raise. A loop's adapter calls them from behind a ``Boundary``.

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
        self.roster = Roster(checks, self.reporter, fit.backend)
        # A rule that a guard shares judges by the guard's limits, in whatever order they come.
        for check in sorted(checks, key=lambda check: check not in self.roster.guards):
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
        self.updates = Updates(self)
        self.meter = StepMeter(fit, self.updates.record)
        self.window = Window(fit) if self.roster.guards else None
        self.summary: Summary | None = None
        self._begun = self._is_first_batch = self._in_step = self._sampled = False
        self._next_sample = 0
        self._publisher = Publisher(fit, self.sampler, self.reporter)
        self._began_at = self._ended_at = self._waited = 0.0

    @property
    def findings(self) -> Findings:
        return self.reporter.findings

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
        if self.window is not None:
            self.window.add(batch, batch_index, history.age >= self._next_sample)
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
        self.review()

    def review(self) -> None:
        """Where all ranks arrive and the rules have run. May raise a verdict."""
        if self.roster.reviewers:
            self._together(lambda: self._call("review", self.roster.reviewers))

    def _call(self, method: str, checks: Sequence[Check]) -> None:
        self.roster.each(method, self, among=checks)

    def before_backward(self, loss: Tensor, original: Tensor | None = None) -> None:
        """Takes the loss as backward gets it: divided by ``fit.loss_factor``, and scaled.

        Args:
            original: The user's own tensor, from a loop that passes a copy as ``loss``. Such a
                loop tells the window itself whether backward follows.
        """
        if self.window is not None and original is None:
            self.window.note_backward()
        value = self.fit.backend.local(loss)
        self.meter.losses.append(value.mean() if value.numel() != 1 else value)
        if self.sampler.forward is not None:
            self.sampler.note_loss(loss, original)

    def _after_first_backward(self) -> None:
        self._is_first_batch = False
        if not self.fit.optimizers:
            return

        def experiment() -> None:
            self.roster.each("after_first_backward", self)
            self.reporter.judge()

        self._together(experiment)
        self.review()

    def _reach_update(self) -> None:
        if self.sampler.forward is not None:
            self.sampler.pause()
        if self._is_first_batch:
            self._after_first_backward()

    def before_clipping(self, index: int, will_be_edited: bool) -> Reading:
        """For a loop that says when the gradients are complete: measure them there."""
        self._reach_update()
        return self.updates.measure(index, will_be_edited)

    def before_update(
        self,
        index: int,
        earlier: Reading | None = None,
        edited: bool = False,
        by_scaler: bool = True,
    ) -> bool:
        """Just before optimizer ``index`` updates. True if that must be skipped.

        Args:
            earlier: The measurement of its gradients, from a loop that may have clipped them since.
            edited: Whether code of the user's may have written to them since.
            by_scaler: False if the step goes past the loss scaler, which then skips no overflow.
        """
        self._reach_update()
        if self.window is not None:
            self.window.is_open = False
        return self.updates.decide(index, earlier, edited, by_scaler)

    def after_update(self, index: int) -> None:
        """After the optimizer's step, or after it was skipped."""
        self.meter.losses = []  # LBFGS runs backward again within its step.
        self.updates.conclude(index)
        if self.sampler.forward is not None:
            self.sampler.forward.paused = False

    def undo(self, ends_batch: bool = False, checks_loss: bool = False) -> None:
        """Put back what a bad batch has done to the buffers, where no backward can need them.

        Args:
            ends_batch: Whether the batch has had every backward that it will have.
            checks_loss: Whether to wait for the latest loss of a window that is not complete.
        """
        if self.window is not None:
            self.window.undo(ends_batch, self.meter.losses[-1:] if checks_loss else ())

    def end_batch(self, ends_step: bool) -> None:
        """``ends_step`` says whether the loggers' x axis moves on after this batch."""
        if self.sampler.forward is not None:
            self.sampler.end_forward()
        if self._is_first_batch:
            self._after_first_backward()
        updates, window = self.updates, self.window
        if window is not None:
            window.end_batch()
            if window.buffers.mended and window.mends:
                updates.unusual = True
        history = self.history
        if ends_step:
            self._in_step = False
            if self._sampled or updates.unusual or history.age % _LONGEST_UNJUDGED == 0:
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
        updates = self.updates
        sampled, unusual = self._sampled, updates.unusual
        self._sampled = updates.unusual = False
        self.meter.drain()
        if sampled:
            sampler.end()
            self._publisher.note_sample()
            del self.meter.losses[:-_MOST_LOSSES]  # They pile up if no optimizer ever steps.
        history.age += 1
        updates.postpones = not any(guard.may_veto_finite_steps for guard in self.roster.guards)
        self._next_sample = history.age + next_due(history.age, history.step + 1, sampler.spacings)

        def judge_and_react() -> None:
            if unusual or reporter.is_time_to_judge() or history.ruined:
                self._judge()
            self._call("react", self.roster.guards)

        if sampled or updates.bad_on_all_ranks:
            updates.bad_on_all_ranks = False
            self._together(judge_and_react)
            self.review()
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

    def _interrupt(self) -> None:
        self._ended_at = 0.0
        self.meter.drain()
        if self.window is not None:
            self.window.buffers.interrupt()

    def end_validation(self, logged: dict[str, float]) -> None:
        self._interrupt()
        self.sampler.call(self.sampler.probes, "end_validation", logged)
        self.reporter.judge()
        self.review()

    def end_epoch(self) -> None:
        self.undo()
        self._interrupt()
        self.history.epochs += 1
        self.sampler.call(self.sampler.probes, "end_epoch")
        if self.fit.log_every_n_steps:
            self._emit_scalars("epoch_scalars")

    def finish(self, error: BaseException | None = None) -> None:
        """Take the last measurements, run the rules once more and remove every hook."""
        # After an error the other ranks may be gone, so nothing is measured any more.
        if error is None:
            self.sampler.end_forward()
            self.sampler.call(self.sampler.probes, "finish")
            self.history.finished = True
            self._together(self._conclude, is_last=True)
        else:
            self._conclude()
        self.close()

    def _conclude(self) -> None:
        self.undo()
        self._call("finish", self.roster.checks)
        self._judge()
        if self.fit.log_every_n_steps:
            self._log()
        for lines in self.roster.each("conclude", self):
            self.reporter.notes += lines

    def close(self) -> None:
        """Remove every hook, whatever state the monitor is in. May be called twice."""
        window, self.window = self.window, None
        try:
            self.sampler.close()
        except Exception:
            for probe in self.sampler.probes:
                with suppress(Exception):
                    probe.close()
            raise
        finally:
            if window is not None and window.is_skipped:
                window.undo()
