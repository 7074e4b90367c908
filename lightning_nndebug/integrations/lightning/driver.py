"""The one callback that Lightning really calls, on behalf of all of ours."""

from collections.abc import Mapping
from contextlib import suppress
from typing import Any

import torch.distributed as dist
from torch import Tensor

from lightning_nndebug.backends.roll_call import agree_to_begin
from lightning_nndebug.core.boundary import Boundary, contained
from lightning_nndebug.core.check import Check
from lightning_nndebug.core.monitor import Monitor
from lightning_nndebug.core.stored_state import restore, state_of
from lightning_nndebug.errors import InputError, describe
from lightning_nndebug.finding import Findings, Summary
from lightning_nndebug.integrations.lightning.any_callback import AnyCallback
from lightning_nndebug.integrations.lightning.fit import (
    TrainerFit,
    ends_window,
    logger_step,
    validation_metrics,
)
from lightning_nndebug.integrations.lightning.logged import LoggedValues
from lightning_nndebug.integrations.lightning.spawn import (
    hand_over,
    handed_over,
    ignore_termination,
    is_spawned,
)
from lightning_nndebug.integrations.lightning.steps import TrainerSteps, real_optimizers

# The other rules are about learning by gradients.
_NEED_NO_OPTIMIZER = frozenset({"non-finite", "repeated-batch", "data-wait", "graph-retained"})


class Driver(AnyCallback):
    """Turns the Trainer's hooks into the monitor's events, and holds the checkpointed state.

    Lightning takes microseconds per callback and hook. With one listener, ten callbacks cost no
    more than one, and their order cannot matter.
    """

    on_before_zero_grad = None  # type: ignore[assignment]

    def __init__(self) -> None:
        self.checks: list[Check] = []
        self.summary: Summary | None = None
        self._state: dict[str, Any] = {}
        self._let_go()

    def _let_go(self) -> None:
        self.boundary = Boundary([], is_on=False)
        self._in_batch = False
        vars(self).pop("on_after_backward", None)
        # These three are set by the time that the boundary lets a hook through to them.
        self._monitor: Monitor = None  # type: ignore[assignment]
        self._fit: TrainerFit = None  # type: ignore[assignment]
        self._steps: TrainerSteps = None  # type: ignore[assignment]
        self._logged: LoggedValues | None = None

    def __getstate__(self) -> dict[str, Any]:
        """A copy that is made in mid-fit has no part in that fit."""
        return {"checks": self.checks, "summary": self.summary, "_state": self._state}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        self._let_go()

    @property
    def state_key(self) -> str:
        return "lightning_nndebug"

    @property
    def findings(self) -> Findings:
        return self.boundary.findings if self.summary is None else Findings(self.summary.findings)

    def state_dict(self) -> dict[str, Any]:
        return self.boundary.run(state_of, self._monitor) or self._state

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self._state = state_dict

    def on_fit_start(self, trainer: Any, pl_module: Any) -> None:
        self.summary = None
        self.boundary = Boundary(self.checks, bool(self.checks), trainer.is_global_zero)
        self._build(trainer)

    @contained
    def _build(self, trainer: Any) -> None:
        if is_spawned(trainer):
            self._finish_before_exit(trainer)
        is_shared = trainer.world_size > 1 and dist.is_available() and dist.is_initialized()
        try:
            fit = self._fit = TrainerFit(trainer)
        except Exception as error:
            if is_shared:
                agree_to_begin(describe(error))
            raise
        if is_shared:
            fit.backend.begin_roll_call(agree_to_begin(None))
        self.boundary.backend = fit.backend
        fit.optimizers = real_optimizers(trainer)
        fit.refresh()
        sinks = []
        if trainer.is_global_zero:
            from lightning_nndebug.output.sinks import standard_sinks  # Keeps our import quick.

            sinks = standard_sinks(fit.folder, self.checks, fit.settings(), *fit.outputs())
        self._monitor = self.boundary.monitor = Monitor(fit, self.checks, sinks)
        diagnosis = self._monitor.reporter.diagnosis
        for rule_id in () if fit.optimizers else diagnosis.rules.keys() - _NEED_NO_OPTIMIZER:
            diagnosis.switch_off(rule_id, "the fit has no optimizer")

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
        if self._state and logger_step(trainer):
            restore(self._monitor, self._state)
        if self._monitor.window is not None:
            self._logged = LoggedValues(trainer, self._fit)

    @contained
    def on_train_batch_start(
        self, trainer: Any, pl_module: Any, batch: Any, batch_idx: int
    ) -> None:
        self._in_batch, self._steps.stepped = True, False
        self._steps.follow_optimizers()
        self._fit.read_accumulation()
        window = self._monitor.window
        if self._logged is not None and window is not None:
            self._mend_logged()
            if not (window.is_open and batch_idx):  # A new epoch has reset what was logged.
                window.is_discarded = False
                self._logged.take()
        self._monitor.begin_batch(batch, logger_step(trainer), batch_idx)

    def _mend_logged(self) -> None:
        window = self._monitor.window
        if self._logged is not None and window is not None and window.is_discarded:
            self._logged.mend()

    @contained
    def on_before_backward(self, trainer: Any, pl_module: Any, loss: Tensor) -> None:
        if self._in_batch:
            self._steps.before_backward(loss)
            self._monitor.before_backward(loss)

    @contained
    def on_after_backward(self, trainer: Any, pl_module: Any) -> None:
        if self._in_batch:
            self._steps.after_backward()

    @contained
    def on_before_optimizer_step(self, trainer: Any, pl_module: Any, optimizer: Any) -> None:
        self._steps.before_clipping(optimizer)

    @contained
    def on_train_batch_end(self, trainer: Any, pl_module: Any, *args: Any, **kwargs: Any) -> None:
        if self._in_batch:
            self._in_batch = False
            self._steps.end_batch()
            ends_step = self._steps.stepped or self._fit.several_passes or ends_window(trainer)
            self._monitor.end_batch(ends_step)
            if trainer.is_last_batch:  # By our hook for the epoch's end, its means may be cached.
                self._monitor.updates.pause()
            self._mend_logged()

    @contained
    def on_validation_start(self, trainer: Any, pl_module: Any) -> None:
        self._monitor.updates.pause()
        self._mend_logged()

    @contained
    def on_validation_batch_start(
        self, trainer: Any, pl_module: Any, batch: Any, *args: Any, **kwargs: Any
    ) -> None:
        self._monitor.begin_validation_batch(batch)

    @contained
    def on_validation_batch_end(
        self, trainer: Any, pl_module: Any, outputs: Any, *args: Any, **kwargs: Any
    ) -> None:
        loss = outputs.get("loss") if isinstance(outputs, Mapping) else outputs
        self._monitor.end_validation_batch(None if trainer.sanity_checking else loss)

    @contained
    def on_validation_end(self, trainer: Any, pl_module: Any) -> None:
        if not trainer.sanity_checking:
            self._monitor.end_validation(validation_metrics(trainer))

    @contained
    def on_train_epoch_end(self, trainer: Any, pl_module: Any) -> None:
        self._monitor.updates.pause()
        self._mend_logged()
        if self._monitor.window is not None:
            self._monitor.window.is_discarded = False
        self._monitor.end_epoch()

    def on_train_end(self, trainer: Any, pl_module: Any) -> None:
        self._finish()

    def on_fit_end(self, trainer: Any, pl_module: Any) -> None:
        self._finish()

    def on_exception(self, trainer: Any, pl_module: Any, exception: BaseException) -> None:
        self._finish(exception)

    def _finish(self, error: BaseException | None = None) -> None:
        boundary = self.boundary
        if not boundary.has_begun:
            return
        try:
            self._state = self.state_dict()
            boundary.finish(error)
        finally:
            self.summary = boundary.summary
            self._let_go()


def driver_of(trainer: Any) -> Driver | None:
    return next((callback for callback in trainer.callbacks if isinstance(callback, Driver)), None)


def findings(trainer: Any) -> Findings:
    """What the latest fit of this Trainer has found, root cause first.

    Works during the fit and after it, also if it raised or ran in spawned processes. Also takes
    what ``watch`` returned.

    Raises:
        ValueError: If the Trainer has none of our callbacks, so that nothing was checked.
    """
    from lightning_nndebug.callbacks.base import checks_of  # That module imports this one.

    if not hasattr(trainer, "callbacks"):
        return trainer.findings
    driver = driver_of(trainer)
    if driver is not None:
        return driver.findings
    # What `configure_callbacks` adds in a spawned process is unknown to its parent.
    found = handed_over(trainer) if is_spawned(trainer) else None
    if found is None and not checks_of(trainer):
        raise InputError(
            "This Trainer has no callback of lightning_nndebug, so nothing was checked. Pass "
            "callbacks=default_callbacks(), or set NNDEBUG=1 before the Trainer is built."
        )
    return found or Findings()
