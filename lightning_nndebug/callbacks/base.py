"""Makes checks usable in ``Trainer(callbacks=[...])``, and keeps one of each kind."""

import re
from collections.abc import Iterable
from difflib import get_close_matches
from typing import Any

from lightning_nndebug.checks.causes import RULES
from lightning_nndebug.core.check import Check
from lightning_nndebug.errors import InputError
from lightning_nndebug.finding import Findings
from lightning_nndebug.integrations.lightning.any_callback import AnyCallback
from lightning_nndebug.integrations.lightning.driver import Driver, driver_of
from lightning_nndebug.integrations.lightning.spawn import handed_over, is_spawned
from lightning_nndebug.thresholds import Thresholds, require_positive

_PER_BATCH_HOOKS = (
    "on_train_batch_start", "on_before_zero_grad", "on_before_backward", "on_after_backward",
    "on_before_optimizer_step", "on_train_batch_end",
    "on_validation_batch_start", "on_validation_batch_end",
)  # fmt: skip


class _Attaching(AnyCallback):
    """Puts the shared driver among the Trainer's callbacks, and then stays out of the way."""

    def __getstate__(self) -> dict[str, Any]:
        """Without what each fit sets anew: two methods that hold the module."""
        return {k: v for k, v in vars(self).items() if k not in ("log", "log_dict")}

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
            trainer.callbacks = list(trainer.callbacks)  # Lightning is iterating over the old one.
            trainer.callbacks.insert(trainer.callbacks.index(self), driver)
        driver.checks = list(checks)

    def on_init_end(self, *args: Any, **kwargs: Any) -> None:
        """Only transformers' Trainer has this hook and the three below."""
        raise TypeError(
            f"{type(self).__name__} is a callback for Lightning. Give transformers.Trainer "
            "callbacks=[lightning_nndebug.transformers_callback()], which takes a list of ours "
            "as its own callbacks=."
        )

    # What reaches one that came through ``add_callback``, in ``train``, ``evaluate`` and ``log``.
    on_train_begin = on_prediction_step = on_log = on_init_end


class DebugCallback(Check, _Attaching):
    """A check that is also a Lightning callback.

    Args:
        thresholds: The limits that its rules judge by.
        every_n_steps: Optimizer steps between samples. None samples densely at first, then every
            50. The first ten steps of a fit are always measured.
        ignore: Rule ids, and module or parameter names or glob patterns, not to report. They
            apply to the whole fit.

    Attributes:
        is_default: Whether it came with a suite, and so gives way to one of the user's own.
    """

    is_default = False

    def __init__(
        self,
        thresholds: Thresholds | None = None,
        every_n_steps: int | None = None,
        ignore: Iterable[str] = (),
    ) -> None:
        if not isinstance(thresholds, Thresholds | None):
            raise TypeError(f"thresholds must be a Thresholds, got {thresholds!r}.")
        if every_n_steps is not None:
            require_positive("every_n_steps", every_n_steps, whole=True)
        super().__init__(thresholds, every_n_steps, validate_ignore(ignore))


def validate_ignore(ignore: Iterable[str]) -> tuple[str, ...]:
    entries = (ignore,) if isinstance(ignore, str) else ignore
    if not isinstance(entries, Iterable):
        raise TypeError(f"ignore must be a list of rule ids and names, got {ignore!r}.")
    entries = tuple(entries)
    for entry in entries:
        if not isinstance(entry, str) or not entry:
            raise TypeError(f"ignore must hold rule ids and names, got {entry!r}.")
        # Rule ids have hyphens, which attribute names cannot.
        if re.fullmatch(r"[a-z]+(-[a-z]+)+", entry) and entry not in RULES:
            nearest = get_close_matches(entry, RULES, n=1, cutoff=0.0)[0]
            raise ValueError(f"ignore names the unknown rule {entry!r}. Did you mean {nearest!r}?")
    return entries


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


def require_ours(callbacks: list[Any]) -> list[Any]:
    for callback in callbacks:
        if not isinstance(callback, DebugCallback | Bundle):
            raise TypeError(f"callbacks must be this package's, got {type(callback).__name__}.")
    return callbacks


def checks_of(trainer: Any) -> list[DebugCallback]:
    return checks_among(trainer.callbacks, with_environment=not trainer.barebones)


def checks_among(callbacks: list[Any], with_environment: bool = True) -> list[DebugCallback]:
    written = one_of_each(c for c in callbacks if not isinstance(c, FromEnvironment))
    # Lightning appends to the user's list, so one that served an earlier Trainer holds two.
    bundles = [c for c in callbacks if isinstance(c, FromEnvironment)]
    if not (bundles and with_environment):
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


def findings(trainer: Any) -> Findings:
    """What the latest fit of this Trainer has found, root cause first.

    Works during the fit and after it, also if it raised or ran in spawned processes. Also takes
    transformers' Trainer, and what ``watch`` returned.

    Raises:
        ValueError: If the Trainer has none of our callbacks, so that nothing was checked.
    """
    if hasattr(trainer, "callback_handler"):
        return _findings_under_transformers(trainer)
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


def _findings_under_transformers(trainer: Any) -> Findings:
    from lightning_nndebug.integrations.transformers import driver  # Keeps our import quick.

    if (found := driver.driver_of(trainer)) is None or not found.is_watching:
        raise InputError(
            "No callback of lightning_nndebug has watched this Trainer, so nothing was checked. "
            "Pass callbacks=[transformers_callback()], or start the script with nndebug run."
        )
    return found.findings
