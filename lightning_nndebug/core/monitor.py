"""One per loop: takes its events, keeps track of where it is, and drives the checks."""

from collections.abc import Callable, Sequence
from contextlib import nullcontext
from enum import Enum, auto
from time import perf_counter

from lightning_nndebug.backends.distributed import Distributed
from lightning_nndebug.core import cadence
from lightning_nndebug.core.check import Check, Roster
from lightning_nndebug.core.diagnosis import Order
from lightning_nndebug.core.events import Batch, Evaluation, EvaluationBatch, Loss
from lightning_nndebug.core.fit import Fit
from lightning_nndebug.core.meter import Reading, StepMeter
from lightning_nndebug.core.probe import Probe
from lightning_nndebug.core.publisher import Publisher
from lightning_nndebug.core.rank_sync import RankSync, SyncedSampler
from lightning_nndebug.core.reporter import Reporter
from lightning_nndebug.core.run import Run
from lightning_nndebug.core.sampler import Sampler, probes_for
from lightning_nndebug.core.sink import Sink
from lightning_nndebug.core.undo.window import Window
from lightning_nndebug.core.updates import Updates
from lightning_nndebug.finding import Findings, Summary

_MOST_LOSSES = 1024


class Phase(Enum):
    """Where the training loop is."""

    NEW = auto()
    FIRST_BATCH = auto()  # Until its backward is over.
    BATCH = auto()
    BETWEEN_BATCHES = auto()


_BEFORE_BACKWARD = Phase.NEW, Phase.FIRST_BATCH
_IN_BATCH = Phase.FIRST_BATCH, Phase.BATCH


def _merged(parts: list[dict[str, float]]) -> dict[str, float]:
    return {tag: value for part in parts for tag, value in part.items()}


class Monitor:
    """The events of a batch, in order: ``begin_batch``, ``before_backward``, at the end of a
    window ``before_update`` and ``after_update`` for each optimizer, and ``end_batch``.

    Any of them may raise. A loop's adapter calls them from behind a ``Boundary``.

    Attributes:
        updated: The optimizers whose step in the current batch is over.
        window: What the guards keep of the current window. None without a guard.
        summary: Set when the loop is over.
    """

    def __init__(
        self, fit: Fit, checks: Sequence[Check], order: Order, sinks: Sequence[Sink] = ()
    ) -> None:
        self.fit, self.run, self.facts = fit, fit.run, fit.facts
        self.run.ignore = tuple(entry for check in checks for entry in check.ignore)
        checks = [check for check in checks if fit.trains or check.rules_in(fit)]
        self.reporter = Reporter(fit.facts, order, sinks)
        self.diagnosis = self.reporter.diagnosis
        self.roster = Roster(checks, self.reporter, fit.backend)
        # A rule that a guard shares judges by the guard's limits, in whatever order they come.
        for check in sorted(checks, key=lambda check: check not in self.roster.guards):
            check.reset(fit)
            self.diagnosis.add(check.rules_in(fit), check.thresholds)
        if fit.trains and not fit.optimizers:
            idle = [r for r in self.diagnosis.in_force() if r.works == "with an optimizer"]
            self.diagnosis.switch_off(idle, "the fit has no optimizer")
        for capability, reason in fit.backend.lacks.items():
            self.diagnosis.do_without(capability, reason)
        sampler = SyncedSampler if isinstance(fit.backend, Distributed) else Sampler
        self.sampler = sampler(fit, probes_for(fit, checks), self.reporter.probe_failed)
        self.ranks = RankSync(fit.backend, self.reporter, self.roster)
        self.updates = Updates(self)
        self.meter = StepMeter(fit, self.updates.record)
        self.window = Window(fit) if self.roster.guards else None
        self.phase = Phase.NEW
        self.updated: set[int] = set()
        self.summary: Summary | None = None
        self._next_sample, self._epoch = 0, -1
        self._judging = cadence.judging()
        self._publisher = Publisher(fit, self.sampler, self.reporter)
        self._began_at = self._ended_at = self._waited = 0.0

    @property
    def findings(self) -> Findings:
        return self.reporter.findings

    @property
    def in_batch(self) -> bool:
        return self.phase in _IN_BATCH

    def begin_batch(self, batch: Batch, step: int) -> None:
        """``step`` is on the loggers' x axis."""
        self._began_at = now = perf_counter()
        self._waited = now - self._ended_at if self._ended_at else 0.0
        run, sampler, before = self.run, self.sampler, self.phase
        run.step = step
        self.phase = Phase.FIRST_BATCH if before in _BEFORE_BACKWARD else Phase.BATCH
        if before is Phase.NEW:
            self._begin()
        if sampler.forward is not None:  # The last batch was cut short.
            sampler.end_forward()
        if run.epochs != self._epoch:
            self._epoch = run.epochs
            sampler.each(Probe.begin_epoch, batch)
        if sampler.every_batch:
            sampler.on_batch(batch)
        is_due = run.age >= self._next_sample
        if self.window is not None:
            self.window.add(batch.data, batch.index, is_due)
        if is_due and not sampler.is_sampling:
            self.meter.catch_up()  # While nothing watches, since it may run a step again.
            sampler.begin(batch)

    def _begin(self) -> None:
        self.fit.refresh()
        self.run.plan, self.run.resumed = self.fit.plan(), self.run.step > 0
        self.reporter.each(Sink.begin)
        self._call_and_judge(Check.begin)

    def _call_and_judge(self, hook: Callable[[Check, "Monitor"], None]) -> None:
        with self.ranks.together():
            self.roster.in_turn(hook, self)
            self.reporter.judge()
        self.review()

    def review(self) -> None:
        """Where all ranks arrive and the rules have run. May raise a verdict."""
        if self.roster.listening(Check.review):
            with self.ranks.together():
                self.roster.in_turn(Check.review, self)

    def before_backward(self, loss: Loss) -> None:
        if self.window is not None and loss.original is None:
            self.window.note_backward()
        value = self.fit.backend.local(loss.value)
        self.meter.losses.append(value.mean() if value.numel() != 1 else value)
        if self.sampler.is_sampling:
            self.sampler.on_loss(loss)

    def _after_backward(self) -> None:
        if self.sampler.forward is not None:
            self.sampler.pause()
        if self.phase is Phase.FIRST_BATCH:
            self.phase = Phase.BATCH
            if self.fit.optimizers:
                self._call_and_judge(Check.after_first_backward)

    def before_clipping(self, index: int, will_be_edited: bool) -> Reading:
        """For a loop that says when the gradients are complete: measure them there."""
        self._after_backward()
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
        self._after_backward()
        if self.window is not None:
            self.window.is_open = False
        return self.updates.decide(index, earlier, edited, by_scaler)

    def after_update(self, index: int) -> None:
        """After the optimizer's step, or after it was skipped."""
        self.meter.losses = []  # LBFGS runs backward again within its step.
        self.updates.conclude(index)
        self.updated.add(index)
        if self.sampler.forward is not None:
            self.sampler.resume()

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
        run, updates, window = self.run, self.updates, self.window
        if self.sampler.forward is not None:
            self.sampler.end_forward()
        if self.phase is Phase.FIRST_BATCH:
            self._after_backward()
        self.phase = Phase.BETWEEN_BATCHES
        self.updated.clear()
        if window is not None:
            window.end_batch()
            if window.buffers.mended and window.mends:
                updates.unusual = True
        if ends_step:
            is_overdue = run.age % cadence.LONGEST_UNJUDGED == 0
            if self.sampler.is_sampling or updates.unusual or is_overdue:
                self._end_notable_step()
            else:
                run.age += 1
            spacing = self.fit.log_every_n_steps
            if spacing and (run.step + 1) % spacing == 0:
                self._log()
        self._ended_at = now = perf_counter()
        if self._waited:
            run.timings.append((self._waited, now - self._began_at))

    def _end_notable_step(self) -> None:
        run, sampler, updates = self.run, self.sampler, self.updates
        sampled, unusual = sampler.is_sampling, updates.unusual
        updates.unusual = False
        self.meter.drain()
        if sampled:
            sampler.end()
            self._publisher.note_sample()
            del self.meter.losses[:-_MOST_LOSSES]  # They pile up if no optimizer ever steps.
        run.age += 1
        updates.postpones = not any(guard.may_veto_finite_steps for guard in self.roster.guards)
        self._next_sample = run.age + cadence.next_due(run.age, run.step + 1, sampler.spacings)
        # A bad loss may be this rank's alone, and then the others do not come here.
        on_all_ranks, updates.bad_on_all_ranks = sampled or updates.bad_on_all_ranks, False
        with self.ranks.together() if on_all_ranks else nullcontext():
            if unusual or run.age <= cadence.OPENING_STEPS or self._judging.admits(run.age):
                self.judge()
            self.roster.in_turn(Check.react, self)
        if on_all_ranks:
            self.review()

    def judge(self) -> None:
        """Run the rules on all that has been measured."""
        self.meter.drain()
        self.sampler.each(Probe.settle)
        if any(track.count for track in self.run.tracks):
            self.facts.touch(Run)
        self.facts.changed.add(Run)
        self.reporter.judge()

    def _log(self) -> None:
        self.meter.drain()
        self.reporter.log(_merged(self.roster.each(Check.window_scalars, self.fit)))
        self._publisher.log()

    def begin_evaluation_batch(self, batch: EvaluationBatch) -> None:
        self.sampler.begin_evaluation_batch(batch)

    def end_evaluation_batch(self, batch: EvaluationBatch) -> None:
        self.sampler.end_evaluation_batch(batch)

    def end_evaluation(self, evaluation: Evaluation) -> None:
        self._interrupt()
        self.sampler.each(Probe.end_evaluation, evaluation)
        if evaluation.stage != "sanity_check":
            self.reporter.judge()
            self.review()

    def _interrupt(self) -> None:
        self._ended_at = 0.0
        self.meter.drain()
        if self.window is not None:
            self.window.buffers.interrupt()

    def end_epoch(self) -> None:
        self.undo()
        self._interrupt()
        self.run.epochs += 1
        self.sampler.each(Probe.end_epoch)
        if self.fit.log_every_n_steps and (
            values := _merged(self.roster.each(Check.epoch_scalars, self.fit))
        ):
            self.reporter.each(Sink.scalars, self.run.step, values)

    def finish(self, error: BaseException | None = None) -> None:
        """Take the last measurements, run the rules once more and remove every hook."""
        # After an error the other ranks may be gone, so nothing is measured any more.
        if error is None:
            self.sampler.end_forward()
            self.sampler.each(Probe.finish)
            self.run.finished = True
        with self.ranks.together(is_last=True) if error is None else nullcontext():
            self.undo()
            self.roster.in_turn(Check.finish, self)
            self.judge()
            if self.fit.log_every_n_steps:
                self._log()
            for lines in self.roster.in_turn(Check.conclude, self):
                self.reporter.notes += lines
        self.close()

    def close(self) -> None:
        """Remove every hook, whatever state the monitor is in. May be called twice."""
        window, self.window = self.window, None
        try:
            self.sampler.close()
        finally:
            if window is not None and window.is_skipped:
                window.undo()
