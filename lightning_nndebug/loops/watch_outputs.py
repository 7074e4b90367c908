"""Where a hand-written loop's results go."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

from lightning_nndebug.fit import Fit
from lightning_nndebug.loops.outputs import loggers_and_writers, run_folder


def open_outputs(
    fit: Fit, log_dir: str | Path | None, loggers: list[Any]
) -> tuple[list[Any], list[tuple[Any, str]], Callable[[], None]]:
    """Set ``fit.folder``. Returns the loggers to call, the writers, and how to close our own."""
    # Slow to import.
    from lightning.fabric.loggers import TensorBoardLogger
    from torch.utils.tensorboard import SummaryWriter

    for logger in loggers:
        if not (isinstance(logger, SummaryWriter) or hasattr(logger, "log_metrics")):
            kind = type(logger).__name__
            raise TypeError(f"logger must be a SummaryWriter or a Lightning logger, got {kind}.")
    known = (log_dir, *(getattr(logger, "log_dir", None) for logger in loggers))
    log_dir = next(filter(None, known), None) or TensorBoardLogger(".").log_dir
    # Rank 0's choice, since the others may number the version after it has made the folder.
    log_dir = fit.backend.all_gather(str(log_dir))[0]
    fit.folder = run_folder(log_dir)
    if fit.backend.rank:
        return [], [], lambda: None
    if not loggers:
        own = SummaryWriter(log_dir)
        return [], [(own, "")], own.close
    return *loggers_and_writers(loggers), lambda: None
