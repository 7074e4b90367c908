"""Stands between a hand-written loop and its optimizers and scaler, to see and skip their steps."""

from collections.abc import Callable
from contextlib import ExitStack
from functools import partial, wraps
from types import MethodType
from typing import Any

import torch
from torch.optim import Optimizer

from lightning_nndebug.backends import private
from lightning_nndebug.loops.watch_audit import LoopCheck
from lightning_nndebug.loops.watch_gradients import Accumulation
from lightning_nndebug.monitor import Monitor

_MARK = "_watched_by_nndebug"


class _SkipStep(Exception):
    """Leaves an optimizer's step from within its closure."""


def is_watched(optimizer: Optimizer) -> bool:
    return _MARK in vars(optimizer)


class Steps:
    """Replaces ``step`` on the instances. A step hook could neither skip nor see an overflow.

    Args:
        begin: Called with the optimizer's index before its step is measured.
        end: Called with that index after the step, and with whether a guard skipped it.
    """

    def __init__(
        self,
        monitor: Monitor,
        accumulation: Accumulation,
        audit: LoopCheck,
        begin: Callable[[int], None],
        end: Callable[[int, bool], None],
    ) -> None:
        self._monitor = monitor
        self._optimizers = monitor.fit.optimizers
        self._scaler: Any = monitor.fit.backend.scaler
        self._accumulation = accumulation
        self._audit = audit
        self._begin, self._end = begin, end
        self._undo = ExitStack()
        self._is_open = True
        self._in_step = False
        # Since the scaler's last update: per optimizer that came to its step, whether it skipped.
        self._skipped: dict[int, bool] = {}
        self._stepped_unwatched = False
        for index, optimizer in enumerate(self._optimizers):
            self._replace(optimizer, "step", partial(self._optimizer_step, index))
            vars(optimizer)[_MARK] = True
            self._undo.callback(vars(optimizer).pop, _MARK)
        if self._scaler is not None:
            self._replace(self._scaler, "unscale_", self._unscale)
            self._replace(self._scaler, "step", self._scaler_step)
            self._replace(self._scaler, "update", self._scaler_update)

    def _replace(self, owner: Any, name: str, replacement: Callable[..., Any]) -> None:
        original, own = getattr(owner, name), vars(owner).get(name)

        # A scheduler wraps `step` too: it needs a bound method, and looks for its own mark.
        @wraps(getattr(type(owner), name))
        def method(_: Any, *args: Any, **kwargs: Any) -> Any:
            if self._in_step or not self._is_open:
                return original(*args, **kwargs)
            return replacement(original, *args, **kwargs)

        def undo() -> None:
            # Whoever wrapped it after us keeps the wrapper, through which calls now just pass.
            if vars(owner).get(name) is bound:
                del vars(owner)[name]
                vars(owner).update({} if own is None else {name: own})

        vars(method).update(getattr(original, "__dict__", {}), __wrapped__=method.__wrapped__)
        bound = vars(owner)[name] = MethodType(method, owner)
        self._undo.callback(undo)

    def close(self) -> None:
        self._is_open = False
        self._undo.close()

    def _optimizer_step(self, index: int, step: Any, *args: Any, **kwargs: Any) -> Any:
        self._require_update(index)
        closure = args[0] if args else kwargs.get("closure")
        if not callable(closure):
            return self._run(index, partial(step, *args, **kwargs))
        kwargs.pop("closure", None)
        return self._run(index, lambda closure: step(closure, *args[1:], **kwargs), closure)

    def _run(self, index: int, step: Any, closure: Any = None) -> Any:
        losses: list[Any] = []

        def first_evaluation_decides() -> Any:
            loss = closure()
            if not losses:
                losses.append(loss)
                self._decide(index)
            return loss

        self._begin(index)
        self._in_step, skipped = True, False
        try:
            if closure is None:
                self._decide(index)
            result = step() if closure is None else step(first_evaluation_decides)
        except _SkipStep:
            result, skipped = losses[0] if losses else None, True
        finally:
            self._in_step = False
        self._conclude(index, skipped)
        return result

    @torch.compiler.disable
    def _conclude(self, index: int, skipped: bool) -> None:
        self._accumulation.take(index)  # LBFGS has run backward again since it was measured.
        if skipped:
            self._optimizers[index].zero_grad(set_to_none=True)
            private.mark_as_stepped(self._optimizers[index])
        if self._scaler is not None:
            self._skipped[index] = skipped
            self._monitor.history.touch("scaler")
        self._monitor.after_update(index)
        self._end(index, skipped)

    @torch.compiler.disable
    def _decide(self, index: int) -> None:
        reading = self._accumulation.take(index)
        self._audit.before_step(self._monitor, index, reading)
        if self._monitor.before_update(index, reading):
            raise _SkipStep

    def _before_unscaling(self, index: int) -> None:
        self._require_update(index)
        if self._monitor.fit.backend.gradients_are_scaled(self._optimizers[index]):
            self._audit.before_unscaling(self._monitor, index, self._accumulation.latest(index))

    def _require_update(self, index: int) -> None:
        history = self._monitor.history
        if index in self._skipped and "scaler-not-updated" not in history.loop_faults:
            history.loop_faults["scaler-not-updated"] = {"scale": self._scaler.get_scale()}
            history.touch("scaler")
            self._monitor.reporter.judge()  # Now, because the scaler is about to raise.

    def _unscale(self, unscale: Any, optimizer: Any) -> None:
        if optimizer in self._optimizers:
            self._before_unscaling(self._optimizers.index(optimizer))
        unscale(optimizer)

    def _scaler_step(self, step: Any, optimizer: Any, *args: Any, **kwargs: Any) -> Any:
        if optimizer not in self._optimizers:
            self._stepped_unwatched = True
            return step(optimizer, *args, **kwargs)
        index = self._optimizers.index(optimizer)
        self._before_unscaling(index)
        return self._run(index, partial(step, optimizer, *args, **kwargs))

    def _scaler_update(self, update: Any, new_scale: Any = None) -> None:
        only_skips = self._skipped and all(self._skipped.values()) and not self._stepped_unwatched
        self._skipped, self._stepped_unwatched = {}, False
        # Passing the scale keeps it and its growth count, as if the window had never been.
        update(self._scaler.get_scale() if only_skips and new_scale is None else new_scale)
