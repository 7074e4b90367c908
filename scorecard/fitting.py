"""Training a run without Lightning's console output."""

import logging
import tempfile
import warnings
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from os import PathLike
from typing import Any

import lightning as L

from lightning_nndebug.errors import NNDebugError
from scorecard.registry import Run

QUIET_TRAINER = {
    "accelerator": "cpu",
    "devices": 1,
    "logger": False,
    "enable_checkpointing": False,
    "enable_progress_bar": False,
    "enable_model_summary": False,
}


@contextmanager
def quiet_lightning() -> Iterator[None]:
    """Hide Lightning's banners and hints, and torch's warnings about the planted mistakes."""
    with ExitStack() as stack:
        for name in ("lightning.pytorch", "lightning.fabric"):
            logger = logging.getLogger(name)
            stack.callback(logger.setLevel, logger.level)
            logger.setLevel(logging.ERROR)
        stack.enter_context(warnings.catch_warnings())
        warnings.filterwarnings("ignore", module=r"(lightning|torch|scorecard)(\.|$)")
        yield


def fit(
    run: Run,
    callbacks: Iterable[L.Callback] = (),
    root: str | PathLike[str] | None = None,
    **overrides: Any,
) -> L.Trainer:
    """Train ``run`` and return its Trainer. An ``NNDebugError`` ends the fit and is not raised.

    Args:
        run: A freshly built run.
        callbacks: Added after the run's own callbacks.
        root: The Trainer's root folder. By default a temporary one, removed after the fit.
        overrides: Trainer arguments, which take precedence over the run's.
    """
    with quiet_lightning(), tempfile.TemporaryDirectory() as scratch:
        arguments = {
            **QUIET_TRAINER,
            "default_root_dir": root or scratch,
            **run.trainer_kwargs,
            "callbacks": [*run.trainer_kwargs.get("callbacks", ()), *callbacks],
            **overrides,
        }
        trainer = L.Trainer(**arguments)
        with suppress(NNDebugError):
            trainer.fit(run.model, run.train, run.val)
    return trainer
