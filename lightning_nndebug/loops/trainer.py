"""The one callback that Lightning really calls, on behalf of all of ours."""

from collections.abc import Mapping
from contextlib import ExitStack
from typing import Any

from torch import Tensor
from torch.optim import Optimizer

from lightning_nndebug.check import Check
from lightning_nndebug.finding import Findings, Summary
from lightning_nndebug.loops.any_callback import AnyCallback
from lightning_nndebug.loops.spawn import hand_over, handed_over, ignore_termination, is_spawned
from lightning_nndebug.loops.trainer_fit import (
    TrainerFit,
    ends_window,
    logger_step,
    validation_metrics,
)
from lightning_nndebug.monitor import Monitor
from lightning_nndebug.stored_state import restore, state_of


class _SkipStep(Exception):
    """Leaves the optimizer's step before clipping, the user's hooks and the update."""


class Driver(AnyCallback):
    """Turns the Trainer's hooks into the monitor's events, and holds the checkpointed state.

    Lightning takes microseconds per callback and hook. With one listener, ten callbacks cost no
    more than one, and their order cannot matter.
    """

    on_before_zero_grad = on_after_backward = None  # type: ignore[assignment]

    def __init__(self) -> None:
        self.checks: list[Check] = []
        self.summary: Summary | None = None
        self._monitor: Monitor | None = None
        self._state: dict[str, Any] = {}
        self._undo = ExitStack()
        self._in_batch = self._in_plugin = self._stepped = False
        self._updating: int | None = None

    @property
    def state_key(self) -> str:
        return "lightning_nndebug"

    @property
    def findings(self) -> Findings:
        if self._monitor is not None:
            return self._monitor.findings
        return Findings(self.summary.findings if self.summary else ())

    def state_dict(self) -> dict[str, Any]:
        return self._state if self._monitor is None else state_of(self._monitor)

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self._state = state_dict

    def on_fit_start(self, trainer: Any, pl_module: Any) -> None:
        self.summary = None
        if not self.checks:
            return
        fit = TrainerFit(trainer)
        sinks = []
        if trainer.is_global_zero:
            from lightning_nndebug.output.sinks import standard_sinks  # Keeps our import quick.

            sinks = standard_sinks(fit.folder, self.checks, fit.settings(), *fit.outputs())
        self._monitor = Monitor(fit, self.checks, sinks)
        if is_spawned(trainer):
            self._finish_before_exit(trainer)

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
                hand_over(trainer, self.findings, failed=True)
                raise
            hand_over(trainer, self.findings, failed=False)

        loop.run = run

    def on_train_start(self, trainer: Any, pl_module: Any) -> None:
        if self._monitor is None:
            return
        self._monitor.fit.optimizers = list(trainer.optimizers)
        if self._state and logger_step(trainer):
            restore(self._monitor, self._state)
        self._intercept_steps(trainer.precision_plugin, pl_module, self._monitor)
        if self._monitor.fit.several_passes:
            for index, optimizer in enumerate(trainer.optimizers):
                self._intercept_raw_steps(optimizer, index, self._monitor)

    def _intercept_raw_steps(self, optimizer: Any, index: int, monitor: Monitor) -> None:
        """With ``use_pl_optimizer=False`` a step passes none of Lightning's hooks."""

        def is_raw(args: Any, kwargs: Any) -> bool:
            # With a closure, the gradients do not exist yet.
            return not (self._in_plugin or any(args[1:]) or kwargs.get("closure"))

        def before(optimizer: Any, args: Any, kwargs: Any) -> None:
            if is_raw(args, kwargs) and monitor.before_update(index):
                optimizer.zero_grad(set_to_none=True)

        def after(optimizer: Any, args: Any, kwargs: Any) -> None:
            if is_raw(args, kwargs):
                monitor.after_update(index)

        if isinstance(optimizer, Optimizer) and monitor.fit.backend.inner(optimizer) is optimizer:
            self._undo.enter_context(optimizer.register_step_pre_hook(before))
            self._undo.enter_context(optimizer.register_step_post_hook(after))

    def _intercept_steps(self, plugin: Any, module: Any, monitor: Monitor) -> None:
        """Clearing the gradients would skip too, but crashes clipping by value and user hooks."""
        step = plugin.optimizer_step

        def optimizer_step(optimizer: Any, *args: Any, **kwargs: Any) -> Any:
            self._updating, running_hook, result = None, module._current_fx_name, None
            self._in_plugin = True
            try:
                result = step(optimizer, *args, **kwargs)
            except _SkipStep:
                module._current_fx_name = running_hook
                monitor.fit.backend.discard_gradients(optimizer)
            finally:
                self._in_plugin = False
            if self._updating is not None:
                monitor.after_update(self._updating)
            return result

        if "optimizer_step" in vars(plugin):
            self._undo.callback(setattr, plugin, "optimizer_step", step)
        else:
            self._undo.callback(delattr, plugin, "optimizer_step")
        plugin.optimizer_step = optimizer_step

    def on_train_batch_start(
        self, trainer: Any, pl_module: Any, batch: Any, batch_idx: int
    ) -> None:
        if self._monitor is not None:
            self._in_batch, self._stepped = True, False
            self._monitor.begin_batch(batch, logger_step(trainer), batch_idx)

    def on_before_backward(self, trainer: Any, pl_module: Any, loss: Tensor) -> None:
        if self._in_batch and self._monitor is not None:
            self._monitor.before_backward(loss)

    def on_before_optimizer_step(self, trainer: Any, pl_module: Any, optimizer: Any) -> None:
        monitor = self._monitor
        # LBFGS comes here once per evaluation. The first is the gradient at the current weights.
        if monitor is None or self._updating is not None:
            return
        fit: TrainerFit = monitor.fit  # type: ignore[assignment]
        if not fit.backend.is_updating():
            return
        fit.read_accumulation()
        self._stepped = True
        self._updating = fit.index_of(optimizer)
        if self._updating is not None and monitor.before_update(self._updating):
            raise _SkipStep

    def on_train_batch_end(self, trainer: Any, pl_module: Any, *args: Any, **kwargs: Any) -> None:
        monitor = self._monitor
        if self._in_batch and monitor is not None:
            self._in_batch = False
            monitor.end_batch(self._stepped or monitor.fit.several_passes or ends_window(trainer))

    def on_validation_batch_start(
        self, trainer: Any, pl_module: Any, batch: Any, *args: Any, **kwargs: Any
    ) -> None:
        if self._monitor is not None:
            self._monitor.begin_validation_batch(batch)

    def on_validation_batch_end(
        self, trainer: Any, pl_module: Any, outputs: Any, *args: Any, **kwargs: Any
    ) -> None:
        if self._monitor is not None:
            loss = outputs.get("loss") if isinstance(outputs, Mapping) else outputs
            self._monitor.end_validation_batch(None if trainer.sanity_checking else loss)

    def on_validation_end(self, trainer: Any, pl_module: Any) -> None:
        if self._monitor is not None and not trainer.sanity_checking:
            self._monitor.end_validation(validation_metrics(trainer))

    def on_train_epoch_end(self, trainer: Any, pl_module: Any) -> None:
        if self._monitor is not None:
            self._monitor.end_epoch()

    def on_train_end(self, trainer: Any, pl_module: Any) -> None:
        self._finish()

    def on_fit_end(self, trainer: Any, pl_module: Any) -> None:
        self._finish()

    def on_exception(self, trainer: Any, pl_module: Any, exception: BaseException) -> None:
        self._finish(exception)

    def _finish(self, error: BaseException | None = None) -> None:
        self._undo.close()
        monitor, self._monitor, self._in_batch = self._monitor, None, False
        if monitor is not None:
            self._state = state_of(monitor)
            try:
                monitor.finish(error)
            finally:
                self.summary = monitor.summary


def driver_of(trainer: Any) -> Driver | None:
    return next((callback for callback in trainer.callbacks if isinstance(callback, Driver)), None)


def findings(trainer: Any) -> Findings:
    """What the latest fit of this Trainer has found, root cause first.

    Works during the fit and after it, also if it raised or ran in spawned processes. Also takes
    what ``watch`` returned.
    """
    if not hasattr(trainer, "callbacks"):
        return trainer.findings
    driver = driver_of(trainer)
    if driver is not None:
        return driver.findings
    return handed_over(trainer) if is_spawned(trainer) else Findings()
