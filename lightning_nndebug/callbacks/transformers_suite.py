"""``transformers_callback``: the callbacks' checks for transformers' Trainer."""

from collections.abc import Iterable, Sequence
from importlib.util import find_spec
from typing import TYPE_CHECKING

from lightning_nndebug.callbacks.base import Bundle, DebugCallback, require_ours
from lightning_nndebug.callbacks.suite import default_callbacks
from lightning_nndebug.thresholds import Thresholds, listed

if TYPE_CHECKING:
    from lightning_nndebug.callbacks.for_transformers import NNDebugCallback


def transformers_callback(
    thresholds: Thresholds | None = None,
    every_n_steps: int | None = None,
    preflight: bool = True,
    ignore: Iterable[str] = (),
    *,
    callbacks: DebugCallback | Bundle | Sequence[DebugCallback | Bundle] | None = None,
) -> "NNDebugCallback":
    """The default suite as one callback for ``transformers.Trainer`` and its subclasses.

    Args:
        thresholds: The limits that the rules judge by.
        every_n_steps: Optimizer steps between samples. None samples densely at first, then every
            50.
        preflight: Whether to run the pre-flight. Here it warns and does not raise.
        ignore: Rule ids, and module or parameter names or glob patterns, not to report.
        callbacks: The callbacks to run in place of the suite. They take their own settings.

    Example:
        >>> trainer = Trainer(model, args, train_dataset=data, callbacks=[transformers_callback()])
    """
    if callbacks is None:
        callbacks = default_callbacks(thresholds, every_n_steps, preflight, ignore)
    elif thresholds is not None or every_n_steps is not None or preflight is not True or ignore:
        raise ValueError(
            "With callbacks=, give the other arguments to those callbacks, as in "
            "callbacks=[*default_callbacks(ignore=...), GradSpikeGuard()]."
        )
    if not require_ours(listed(callbacks)):
        raise ValueError("callbacks must not be empty. Leave it out for the default suite.")
    if find_spec("transformers") is None:
        raise ModuleNotFoundError(
            "transformers_callback() needs transformers: pip install 'transformers[torch]'.",
            name="transformers",
        )
    from lightning_nndebug.callbacks import for_transformers

    for_transformers.require_supported_release()
    return for_transformers.NNDebugCallback(Bundle(listed(callbacks)))
