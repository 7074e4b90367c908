"""Where a hand-written loop's results go."""

from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any

from lightning_nndebug.core.fit import Fit
from lightning_nndebug.integrations.outputs import loggers_and_writers, run_folder
from lightning_nndebug.storage.folders import FOLDER, numbered
from lightning_nndebug.storage.location import locate


def open_outputs(
    fit: Fit, log_dir: str | Path | None, loggers: list[Any]
) -> tuple[list[Any], list[tuple[Any, str]], Callable[[], None]]:
    """Set ``fit.folder``. Returns the loggers to call, the writers, and how to close our own."""
    from torch.utils.tensorboard import SummaryWriter  # Slow to import.

    known = (log_dir, *(getattr(logger, "log_dir", None) for logger in loggers))
    log_dir = next(filter(None, known), None)
    if log_dir is None and any(getattr(logger, "save_dir", None) for logger in loggers):
        folder = run_folder(loggers, ".")
    else:
        folder = locate(log_dir or _next_version()) / FOLDER
    # Rank 0's choice, since the others may number the version after it has made the folder.
    fit.folder = fit.backend.all_gather(folder)[0]
    if fit.backend.rank:
        return [], [], lambda: None
    if not loggers:
        # That must not cost the guards. The run record goes to the same place, and will say why.
        with suppress(OSError, ImportError, ValueError):
            own = SummaryWriter(str(folder.parent))
            return [], [(own, "")], own.close
    return *loggers_and_writers(loggers), lambda: None


def _next_version() -> Path:
    """Where Lightning's own logger would write."""
    root = Path("lightning_logs")
    return root / f"version_{max(numbered(root, 'version_'), default=-1) + 1}"
