"""The one callback that Lightning really calls, on behalf of all of ours."""

from contextlib import suppress
from functools import partial
from typing import Any

from torch import Tensor

from lightning_nndebug.checks.causes import RULES
from lightning_nndebug.core.boundary import Boundary, contained
from lightning_nndebug.core.check import Check
from lightning_nndebug.core.events import Batch, Evaluation, EvaluationBatch, Load, Loss, Save
from lightning_nndebug.core.facts import Fact
from lightning_nndebug.core.monitor import Monitor
from lightning_nndebug.core.stored_state import load, save
from lightning_nndebug.finding import Finding, Findings, Notice, Summary
from lightning_nndebug.integrations.lightning import private
from lightning_nndebug.integrations.lightning.any_callback import AnyCallback
from lightning_nndebug.integrations.lightning.fit import EvaluationFit, TrainerFit, stage_of
from lightning_nndebug.integrations.lightning.logged import LoggedValues
from lightning_nndebug.integrations.lightning.spawn import hand_over, ignore_termination, is_spawned
from lightning_nndebug.integrations.lightning.steps import TrainerSteps, real_optimizers
from lightning_nndebug.integrations.outputs import console_only, loggers_and_writers

_NO_LOGGED_VALUES = Notice(
    "This release of Lightning keeps what self.log gets out of our sight: it was not checked, and "
    "keeps the NaN of a skipped step."
)


def _evaluation_batch(
    trainer: Any, outputs: Any, data: Any, index: int, loader: int | None = None
) -> EvaluationBatch:
    return EvaluationBatch(data, index, stage_of(trainer), loader, outputs)


def _is_stopping(trainer: Any) -> bool:
    return trainer.should_stop or trainer.global_step == trainer.max_steps


class Driver(AnyCallback):
    """Turns the Trainer's hooks into the monitor's events, and holds the checkpointed state.

    Lightning takes microseconds per callback and hook. With one listener, ten callbacks cost no
    more than one, and their order cannot matter.

    Attributes:
        summary: Of the latest fit.
        evaluated: What ``validate`` and ``test`` have found since, by rule and place.
    """

    on_before_zero_grad = None  # type: ignore[assignment]
    state_key = "lightning_nndebug"
    # These three are set by the time that the boundary lets a hook through to them.
    _monitor: Monitor
    _fit: TrainerFit
    _steps: TrainerSteps

    def __init__(self) -> None:
        self.checks: list[Check] = []
        self.summary: Summary | None = None
        self.evaluated: dict[tuple[str, str | None], Finding] = {}
        self._state: dict[str, Any] = {}
        self._outliving: list[Fact] = []
        self._let_go()

    def _let_go(self) -> None:
        self.boundary = Boundary([], RULES, list, is_on=False)
        self._logged: LoggedValues | None = None
        self._only_evaluates = False
        for name in ("on_after_backward", "_monitor", "_fit", "_steps"):
            vars(self).pop(name, None)

    def __getstate__(self) -> dict[str, Any]:
        """A copy that is made in mid-fit has no part in that fit."""
        return {name: vars(self)[name] for name in ("checks", "summary", "evaluated", "_state")}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state, _outliving=[])
        self._let_go()

    @property
    def findings(self) -> Findings:
        of_fit = self.summary.findings if self.summary else []
        return Findings([*of_fit, *self.evaluated.values(), *self.boundary.findings])

    def state_dict(self) -> dict[str, Any]:
        return self._state

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self._state = state_dict

    def on_save_checkpoint(self, trainer: Any, pl_module: Any, checkpoint: dict[str, Any]) -> None:
        """Replaces what ``state_dict`` gave, unless an earlier callback has stripped that."""
        if (state := self._save(Save(checkpoint))) and "callbacks" in checkpoint:
            checkpoint["callbacks"][self.state_key] = state

    @contained
    def _save(self, event: Save) -> dict[str, Any] | None:
        return None if self._only_evaluates else save(self._monitor, event)

    def _open(self, trainer: Any, is_on: bool) -> None:
        console = partial(console_only, trainer.is_global_zero)
        self.boundary = Boundary(self.checks, RULES, console, is_on)
        self._sees_logged = is_on and private.shows_logged_values(trainer)

    def on_fit_start(self, trainer: Any, pl_module: Any) -> None:
        self.summary, self.evaluated = None, {}
        self._open(trainer, is_on=bool(self.checks))
        self._build(trainer)

    @contained
    def _build(self, trainer: Any) -> None:
        if is_spawned(trainer):
            self._finish_before_exit(trainer)
        fit = self._fit = self.boundary.begin_together(
            partial(TrainerFit, trainer), trainer.world_size
        )
        fit.optimizers = real_optimizers(trainer)
        fit.refresh()
        sinks = []
        if trainer.is_global_zero:
            from lightning_nndebug.output.sinks import standard_sinks  # Keeps our import quick.

            loggers, writers = loggers_and_writers(trainer.loggers, are_borrowed=True)
            sinks = standard_sinks(fit.folder, self.checks, fit.settings(), loggers, writers)
        self._monitor = self.boundary.monitor = Monitor(fit, self.checks, RULES, sinks)

    def _finish_before_exit(self, trainer: Any) -> None:
        """In a spawned process ``on_exception`` never runs, and the callbacks do not return."""
        loop = trainer.fit_loop

        def run() -> None:
            del loop.run
            try:
                loop.run()
                self._finish()
            except BaseException as error:
                ignore_termination()
                self._finish(error)
                with suppress(Exception):  # It must not take the place of the fit's own.
                    hand_over(trainer, self.findings, failed=True)
                raise
            hand_over(trainer, self.findings, failed=False)

        loop.run = run

    @contained
    def on_train_start(self, trainer: Any, pl_module: Any) -> None:
        self._steps = TrainerSteps(self.boundary, self._monitor, trainer, self)
        if not self._steps.needs_after_backward:
            vars(self)["on_after_backward"] = None  # Lightning passes over it then.
        self._load(trainer, self._state if private.logger_step(trainer) else {})
        if not self._sees_logged:
            self._monitor.reporter.notes.append(_NO_LOGGED_VALUES)
        elif self._monitor.window is not None:
            self._logged = LoggedValues(trainer, self._fit, self._monitor.window)

    def _load(self, trainer: Any, state: dict[str, Any]) -> None:
        if state or trainer.ckpt_path:
            load(self._monitor, Load(trainer.ckpt_path and str(trainer.ckpt_path), state))

    @contained
    def on_train_batch_start(
        self, trainer: Any, pl_module: Any, batch: Any, batch_idx: int
    ) -> None:
        self._steps.stepped = False
        self._steps.follow_optimizers()
        self._fit.read_accumulation()
        self._fit.run.epoch = trainer.current_epoch
        window = self._monitor.window
        if self._logged is not None and window is not None:
            self._mend_logged()
            if not (window.is_open and batch_idx):  # A new epoch has reset what was logged.
                window.is_discarded = False
                self._logged.take()
        self._monitor.begin_batch(Batch(batch, batch_idx), private.logger_step(trainer))

    def _mend_logged(self) -> None:
        window = self._monitor.window
        if self._logged is not None and window is not None and window.is_discarded:
            self._logged.mend()

    @contained
    def on_before_backward(self, trainer: Any, pl_module: Any, loss: Tensor) -> None:
        if self._monitor.in_batch:
            self._steps.before_backward(loss)
            self._monitor.before_backward(Loss(loss))

    @contained
    def on_after_backward(self, trainer: Any, pl_module: Any) -> None:
        if self._monitor.in_batch:
            self._steps.after_backward()

    @contained
    def on_before_optimizer_step(self, trainer: Any, pl_module: Any, optimizer: Any) -> None:
        self._steps.before_clipping(optimizer)

    @contained
    def on_train_batch_end(self, trainer: Any, pl_module: Any, *args: Any, **kwargs: Any) -> None:
        if self._monitor.in_batch:
            self._steps.end_batch()
            has_stepped = self._steps.stepped or self._fit.several_passes
            self._monitor.end_batch(has_stepped or private.ends_window(trainer))
            if trainer.is_last_batch:  # By our hook for the epoch's end, its means may be cached.
                self._monitor.updates.pause()
            elif self._monitor.meter.late and _is_stopping(trainer):
                self._monitor.meter.catch_up()
            self._mend_logged()

    @contained
    def on_train_epoch_end(self, trainer: Any, pl_module: Any) -> None:
        self._pause()
        if self._monitor.window is not None:
            self._monitor.window.is_discarded = False
        self._monitor.end_epoch()

    def _pause(self) -> None:
        self._monitor.updates.pause()
        self._mend_logged()

    def on_validation_start(self, trainer: Any, pl_module: Any) -> None:
        if not self.boundary.has_begun and trainer.state.fn != "fit":
            rules = (rule for check in self.checks for rule in check.rules)
            self._only_evaluates = any(rule.works == "without training" for rule in rules)
            self._open(trainer, is_on=self._only_evaluates)
            self._build_for_evaluation(trainer)
        self.boundary.run(self._pause)

    @contained
    def _build_for_evaluation(self, trainer: Any) -> None:
        fit = self.boundary.begin_together(partial(EvaluationFit, trainer), trainer.world_size)
        for fact in self._outliving:
            fit.facts.put(fact)
        sinks = console_only(trainer.is_global_zero, summarises=False)
        self._monitor = self.boundary.monitor = Monitor(fit, self.checks, RULES, sinks)
        self._load(trainer, {})

    @contained
    def on_validation_batch_start(self, trainer: Any, pl_module: Any, *args: Any, **_: Any) -> None:
        self._monitor.begin_evaluation_batch(_evaluation_batch(trainer, None, *args))

    @contained
    def on_validation_batch_end(self, trainer: Any, pl_module: Any, *args: Any, **_: Any) -> None:
        batch = _evaluation_batch(trainer, *args)
        if self._sees_logged:
            batch.logged = partial(private.evaluation_totals, trainer)
        self._monitor.end_evaluation_batch(batch)

    def on_validation_end(self, trainer: Any, pl_module: Any) -> None:
        self._end_evaluation(trainer)
        if self._only_evaluates:
            self._finish()

    @contained
    def _end_evaluation(self, trainer: Any) -> None:
        is_seen = self._sees_logged and not trainer.sanity_checking
        logged = private.evaluation_metrics(trainer) if is_seen else {}
        given = trainer.test_dataloaders if trainer.testing else trainer.val_dataloaders
        loaders = list(given) if isinstance(given, list | tuple) else [given]
        self._monitor.end_evaluation(Evaluation(stage_of(trainer), logged, loaders))

    on_test_start, on_test_end = on_validation_start, on_validation_end
    on_test_batch_start, on_test_batch_end = on_validation_batch_start, on_validation_batch_end

    def on_train_end(self, trainer: Any, pl_module: Any) -> None:
        self._finish()

    on_fit_end = on_train_end

    def on_exception(self, trainer: Any, pl_module: Any, exception: BaseException) -> None:
        self._finish(exception)

    def _finish(self, error: BaseException | None = None) -> None:
        boundary = self.boundary
        if not boundary.has_begun:
            return
        try:
            self._state = self._save(Save()) or self._state
            boundary.finish(error)
        finally:
            if self._only_evaluates:
                self.evaluated |= {(found.rule, found.where): found for found in boundary.findings}
            else:
                self.summary = boundary.summary
                self._outliving = boundary.monitor.facts.outliving() if boundary.monitor else []
            self._let_go()


def driver_of(trainer: Any) -> Driver | None:
    return next((callback for callback in trainer.callbacks if isinstance(callback, Driver)), None)
