"""Makes checks usable in ``Trainer(callbacks=[...])``, and chooses between twins."""

from collections.abc import Iterable
from typing import Any

from lightning_nndebug.core.check import Check
from lightning_nndebug.integrations.lightning.any_callback import AnyCallback
from lightning_nndebug.integrations.lightning.driver import Driver, driver_of

_PER_BATCH_HOOKS = (
    *("on_train_batch_start", "on_before_zero_grad", "on_before_backward", "on_after_backward"),
    *("on_before_optimizer_step", "on_train_batch_end"),
    *("on_validation_batch_start", "on_validation_batch_end"),
)


class _Attaching(AnyCallback):
    """Puts the shared driver among the Trainer's callbacks, and then stays out of the way."""

    def __getstate__(self) -> dict[str, Any]:
        """Without what each fit sets anew: its rules, and two methods that hold the module."""
        return {k: v for k, v in vars(self).items() if k not in ("rules", "log", "log_dict")}

    def setup(self, trainer: Any, pl_module: Any, stage: str) -> None:
        for hook in _PER_BATCH_HOOKS:
            if getattr(type(self), hook) is getattr(AnyCallback, hook):
                setattr(self, hook, None)  # Lightning passes over a hook that is not callable.
        checks = checks_of(trainer)
        if not checks:
            return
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
        driver.checks = list(checks)


class DebugCallback(Check, _Attaching):
    """A check that is also a Lightning callback.

    Attributes:
        is_default: Whether it came with a suite, and so gives way to one of the user's own.
    """

    is_default = False


class Bundle(_Attaching):
    """Several checks that enter the Trainer as one callback."""

    def __init__(self, members: Iterable[DebugCallback]) -> None:
        self.members = one_of_each(members)


class FromEnvironment(Bundle):
    """What ``NNDEBUG`` asks for. It gives way to the callbacks that the script names."""


def _unbundle(callbacks: Iterable[object]) -> list[DebugCallback]:
    """The checks among these callbacks, including those in bundles."""
    groups = (each.members if isinstance(each, Bundle) else [each] for each in callbacks)
    return [each for group in groups for each in group if isinstance(each, DebugCallback)]


def one_of_each(callbacks: Iterable[object]) -> list[DebugCallback]:
    """The checks among these callbacks. The user's own instance replaces the suite's."""
    chosen: dict[type, DebugCallback] = {}
    for callback in sorted(_unbundle(callbacks), key=lambda callback: not callback.is_default):
        kind = _kind(callback)
        if kind in chosen and not chosen[kind].is_default:
            raise ValueError(f"{kind.__name__} is in the list of callbacks twice. Keep one.")
        chosen[kind] = callback
    return list(chosen.values())


def _kind(callback: DebugCallback) -> type:
    """Our class behind a callback, which may be the user's subclass of it."""
    return next(kind for kind in type(callback).__mro__ if DebugCallback in kind.__bases__)


def checks_of(trainer: Any) -> list[DebugCallback]:
    written = one_of_each(c for c in trainer.callbacks if not isinstance(c, FromEnvironment))
    # Lightning appends to the user's list, so one that served an earlier Trainer holds two.
    bundles = [c for c in trainer.callbacks if isinstance(c, FromEnvironment)]
    if not bundles or trainer.barebones:
        return written
    named = {_kind(callback) for callback in written if not callback.is_default}
    # A second suite would bring back what the script's own leaves out, such as the pre-flight.
    has_suite = any(callback.is_default for callback in written)
    added = [
        callback
        for callback in bundles[-1].members
        if _kind(callback) not in named and not (callback.is_default and has_suite)
    ]
    return one_of_each([*written, *added])
