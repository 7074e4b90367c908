"""Stands in front of whatever updates the weights, to see each step and to skip one.

That is the last moment: every hook, any clipping and any averaging by hand have been, so a guard
judges the very gradients that the update would use. To the loop, a skipped step returns like any
other. A step hook could neither skip nor see an overflow.
"""

from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch.optim import LBFGS, Optimizer

from lightning_nndebug.backends import private
from lightning_nndebug.backends.optimizers import forget_skip, parameters_of
from lightning_nndebug.backends.select import is_named
from lightning_nndebug.core.boundary import Boundary, contained
from lightning_nndebug.core.meter import Reading
from lightning_nndebug.core.monitor import Monitor
from lightning_nndebug.core.undo.rollback import Marks, Rollback, is_known_to_move_first
from lightning_nndebug.integrations.backward import BackwardReadings
from lightning_nndebug.integrations.patch import Patch


class _SkipStep(Exception):
    """Leaves an optimizer's step from within its closure."""


@dataclass(slots=True)
class _Call:
    """One call of ``step``.

    Attributes:
        evaluations: How often its gradients have been ready so far.
        loss: What the closure returned the first time.
        flagged: The optimizer, if it has been told to skip on the device should it have to.
    """

    index: int
    by_scaler: bool
    evaluations: int = 0
    loss: Any = None
    skipped: bool = False
    flagged: Optimizer | None = None
    rollback: Rollback | None = None
    marks: Marks | None = None


def _inner_optimizers(optimizer: Optimizer) -> list[Optimizer]:
    """Those that update its parameters for it. SAM's ``second_step`` goes straight to one."""
    own = set(map(id, parameters_of(optimizer)))
    held = (value for value in vars(optimizer).values() if isinstance(value, Optimizer))
    return [inner for inner in held if set(map(id, parameters_of(inner))) == own]


class Gate:
    """Replaces ``step`` on the optimizers and the loss scaler, or on DeepSpeed's engine.

    Attributes:
        calls: Per optimizer, the step that it is in.
    """

    def __init__(self, boundary: Boundary, monitor: Monitor) -> None:
        self.boundary = boundary
        self.readings = BackwardReadings(monitor)
        self.calls: dict[int, _Call] = {}
        self._monitor = monitor
        self._fit = monitor.fit
        self._scaler: Any = monitor.fit.backend.scaler
        self._patches = ExitStack()
        self._moves_first: set[int] = set()
        # Since the scaler's last update: per optimizer that came to its step, whether it skipped.
        self._skipped: dict[int, bool] = {}
        self._stepped_unwatched = False

    def open(self) -> None:
        """Also after the fit's optimizers have been replaced."""
        self.close()
        engine = self._fit.backend.engine
        if engine is not None:
            self._patch(engine, "step", self._engine_step)
            return
        self._moves_first = set()
        is_wrapped = any(map(private.has_foreign_step, self._fit.optimizers))
        self._monitor.updates.on_device.suits_loop = self.can_learn_late() and not is_wrapped
        for index, optimizer in enumerate(self._fit.optimizers):
            if is_known_to_move_first(optimizer):
                self._moves_first.add(index)
            for each in (optimizer, *_inner_optimizers(optimizer)):
                self._patch(each, "step", partial(self._optimizer_step, index, each))
        if self._scaler is not None:
            self._patch(self._scaler, "unscale_", self._unscale)
            self._patch(self._scaler, "step", self._scaler_step)
            self._patch(self._scaler, "update", self._scaler_update)

    def _patch(self, owner: Any, name: str, replacement: Any) -> None:
        self._patches.callback(Patch(owner, name, replacement).close)

    def close(self) -> None:
        self._patches.close()
        self.readings.clear()

    def is_listening(self) -> bool:
        """For a loop's adapter: False while the optimizers serve another loop than ours."""
        return True

    def can_learn_late(self) -> bool:
        """For a loop's adapter: False if it must know of a skip before the step returns."""
        return True

    def begin_step(self, index: int) -> None:
        """For a loop's adapter: ``step`` has been called. Its closure has not."""

    def earlier_reading(self, index: int) -> tuple[Reading | None, bool]:
        """The gradients from before any clipping, and whether they may have been edited since."""
        return self.readings.latest(index)

    def end_step(self, index: int, skipped: bool) -> None:
        """For a loop's adapter: the step is over."""

    def before_unscaling(self, index: int) -> None:
        """For a loop's adapter: the scaler is about to unscale or to step."""

    def _engine_step(self, step: Any, *args: Any, **kwargs: Any) -> Any:
        is_ours = not self.calls and self.is_listening()
        if not (is_ours and self.boundary.run(self._fit.backend.is_updating)):
            return step(*args, **kwargs)
        return self._run(_Call(0, by_scaler=True), partial(step, *args, **kwargs))

    def _optimizer_step(
        self, index: int, optimizer: Optimizer, step: Any, /, *args: Any, **kwargs: Any
    ) -> Any:
        if index in self.calls or not self.is_listening():
            return step(*args, **kwargs)
        call, closure = _Call(index, by_scaler=False), args[0] if args else kwargs.get("closure")
        if not callable(closure):
            if private.has_step_pre_hooks(optimizer):
                return self._run_after_hooks(call, optimizer, partial(step, *args, **kwargs))
            return self._run(call, partial(step, *args, **kwargs))

        def evaluate(*args: Any, **kwargs: Any) -> Any:
            loss = closure(*args, **kwargs)
            if not call.evaluations:
                call.loss = loss
            if self._must_skip(call):
                raise _SkipStep
            return loss

        if args:
            return self._run(call, partial(step, evaluate, *args[1:], **kwargs), True)
        return self._run(call, partial(step, **{**kwargs, "closure": evaluate}), True)

    def _run_after_hooks(self, call: _Call, optimizer: Optimizer, step: Any) -> Any:
        """The optimizer's own hooks may repair or spoil the gradients, so ours comes last."""

        def decide(*_: Any) -> None:
            if not call.evaluations and self._must_skip(call):
                raise _SkipStep

        with optimizer.register_step_pre_hook(decide):
            return self._run(call, step, decides_within=True)

    def _run(self, call: _Call, step: Any, decides_within: bool = False) -> Any:
        self._begin(call, decides_within)
        self.calls[call.index] = call
        try:
            try:
                result = step() if decides_within or not self._must_skip(call) else None
            except _SkipStep:
                result = call.loss
            self._conclude(call)
        finally:
            del self.calls[call.index]
            if call.flagged is not None:
                forget_skip(call.flagged)
        return result

    @torch.compiler.disable
    @contained
    def _begin(self, call: _Call, decides_within: bool) -> None:
        index, fit = call.index, self._fit
        self.begin_step(index)
        if decides_within and self._monitor.roster.guards:
            optimizer = fit.optimizers[index]
            if index in self._moves_first:
                call.rollback = Rollback(optimizer, fit.optimized[index])
            elif self._monitor.sampler.is_sampling and not type(optimizer).__module__.startswith(
                "torch."
            ):
                call.marks = Marks(fit.optimized[index], fit.backend)

    @torch.compiler.disable
    @contained
    def _must_skip(self, call: _Call) -> bool:
        index, monitor = call.index, self._monitor
        call.evaluations += 1
        has_moved = call.marks is not None and call.marks.have_moved()
        if has_moved:
            self._moves_first.add(index)
        if call.evaluations == 1:
            earlier, edited = self.earlier_reading(index)
            try:
                call.skipped = monitor.before_update(index, earlier, edited, call.by_scaler)
            finally:  # A flag that was left behind might skip every step to come.
                if (reading := monitor.updates.current.get(index)) and reading.is_late:
                    call.flagged = self._fit.optimizers[index]
        # A line search may step back from a bad point, so LBFGS is judged by where it ends.
        elif not isinstance(self._fit.optimizers[index], LBFGS):
            call.skipped = monitor.updates.decide_again(index)
        if call.skipped and has_moved:
            monitor.updates.current[index].weights_moved = True
        return call.skipped

    @torch.compiler.disable
    @contained
    def _conclude(self, call: _Call) -> None:
        if not call.evaluations:  # The optimizer has ignored its closure.
            return
        index, monitor = call.index, self._monitor
        optimizer, rollback = self._fit.optimizers[index], call.rollback
        if rollback is not None and isinstance(optimizer, LBFGS) and not call.skipped:
            call.skipped = rollback.is_ruined() and monitor.updates.decide_again(index, True)
        if call.skipped:
            if rollback is not None:
                rollback.restore()
            self.readings.rescue(index)
            if call.by_scaler and self._scaler is not None and self._fit.backend.engine is None:
                self._satisfy_scaler(optimizer)
            self._fit.backend.discard_gradients(optimizer)
        self.readings.end_window(index)
        if call.by_scaler:
            self._skipped[index] = call.skipped
        monitor.after_update(index)
        self.end_step(index, call.skipped)

    def _satisfy_scaler(self, optimizer: Optimizer) -> None:
        """Its ``update`` insists on a check for overflows, should we be gone by then."""
        if self._fit.backend.gradients_are_scaled(optimizer):
            self._scaler.unscale_(optimizer)

    def _index(self, optimizer: Any) -> int | None:
        optimizers = self._fit.optimizers
        if optimizer not in optimizers and is_named(optimizer, "LightningOptimizer"):
            optimizer = optimizer.optimizer
        return optimizers.index(optimizer) if optimizer in optimizers else None

    def _unscale(self, unscale: Any, optimizer: Any) -> None:
        index = self._index(optimizer)
        is_untouched = index is not None and index not in self.calls and self._announce(index)
        unscale(optimizer)
        if is_untouched:
            self.boundary.run(self.readings.overlook_write, index)

    @contained
    def _announce(self, index: int) -> bool:
        """Returns whether the gradients are still as backward left them."""
        self.before_unscaling(index)
        return not self.readings.latest(index)[1]

    def _scaler_step(self, step: Any, optimizer: Any, *args: Any, **kwargs: Any) -> Any:
        index = self._index(optimizer)
        self._stepped_unwatched |= index is None
        if index is None or index in self.calls or not self.is_listening():
            return step(optimizer, *args, **kwargs)
        self.boundary.run(self.before_unscaling, index)
        return self._run(_Call(index, by_scaler=True), partial(step, optimizer, *args, **kwargs))

    def _scaler_update(self, update: Any, new_scale: Any = None) -> None:
        only_skips = self._skipped and all(self._skipped.values()) and not self._stepped_unwatched
        self._skipped, self._stepped_unwatched = {}, False
        # Passing the scale keeps it and its growth count, as if the window had never been.
        update(self._scaler.get_scale() if only_skips and new_scale is None else new_scale)
