"""Makes a check usable in ``Trainer(callbacks=[...])``."""

from typing import Any

from lightning_nndebug.check import Check
from lightning_nndebug.loops.trainer import AnyCallback, Driver, driver_of

_PER_BATCH_HOOKS = (
    *("on_train_batch_start", "on_before_zero_grad", "on_before_backward", "on_after_backward"),
    *("on_before_optimizer_step", "on_train_batch_end"),
    *("on_validation_batch_start", "on_validation_batch_end"),
)


class DebugCallback(Check, AnyCallback):
    """Puts the shared driver among the Trainer's callbacks, and then stays out of the way.

    Attributes:
        is_default: Whether it came with a suite, and so gives way to one of the user's own.
    """

    is_default = False

    def setup(self, trainer: Any, pl_module: Any, stage: str) -> None:
        for hook in _PER_BATCH_HOOKS:
            if getattr(type(self), hook) is getattr(AnyCallback, hook):
                setattr(self, hook, None)  # Lightning passes over a hook that is not callable.
        driver = driver_of(trainer)
        if driver is None:
            driver = Driver()
            # A new list, because Lightning is iterating over the old one.
            position = trainer.callbacks.index(self)
            trainer.callbacks = [
                *trainer.callbacks[:position],
                driver,
                *trainer.callbacks[position:],
            ]
        ours = [callback for callback in trainer.callbacks if isinstance(callback, DebugCallback)]
        driver.checks = list(one_of_each(ours))


def one_of_each(callbacks: list[DebugCallback]) -> list[DebugCallback]:
    """The user's own instance of a callback replaces the suite's."""
    chosen: dict[type, DebugCallback] = {}
    for callback in sorted(callbacks, key=lambda callback: not callback.is_default):
        kind = next(k for k in type(callback).__mro__ if DebugCallback in k.__bases__)
        if kind in chosen and not chosen[kind].is_default:
            raise ValueError(f"{kind.__name__} is in the list of callbacks twice. Keep one.")
        chosen[kind] = callback
    return list(chosen.values())
