"""Where a fit's results go, whichever loop runs it."""

import re
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from lightning_nndebug.backends.select import is_named
from lightning_nndebug.core.fit import Fit
from lightning_nndebug.core.sink import Sink
from lightning_nndebug.storage.folders import FOLDER, beside, numbered
from lightning_nndebug.storage.location import Location, locate


def run_folder(loggers: Sequence[Any], default: str) -> Location:
    """For the record, the report and the captures: where the first logger that has files puts them.

    Ask on rank 0, since only there does a tracker know its run.

    Args:
        default: The folder to use if no logger has one.
    """
    for logger in loggers:
        if is_named(logger, "TensorBoardLogger", "CSVLogger"):
            return locate(logger.log_dir) / FOLDER
        if shared := getattr(logger, "save_dir", None):
            return _run_within(_outside_mlflow(locate(shared), loggers), logger)
    root = _outside_mlflow(locate(default), loggers)
    return _run_within(root, loggers[0]) if loggers else root / FOLDER


def _run_within(shared: Location, logger: Any) -> Location:
    """All of a tracker's runs have one ``save_dir``."""
    version = None
    with suppress(Exception):  # It may ask a server, and the other ranks are waiting for us.
        version = logger.version
    if version in (None, ""):
        return shared / FOLDER
    name = version if isinstance(version, str) else f"version_{version}"
    return shared / FOLDER / re.sub(r"[^\w.\-]|^\.", "_", name)


def _outside_mlflow(folder: Location, loggers: Sequence[Any]) -> Location:
    """MLflow takes any folder in its file store for an experiment, and calls ours malformed."""
    for logger in loggers:
        if isinstance(folder, Path) and is_named(logger, "MLFlowLogger") and logger.save_dir:
            store = Path(logger.save_dir)
            if folder.resolve().is_relative_to(store.resolve()):
                return beside(store)
    return folder


def loggers_and_writers(
    outputs: Iterable[Any], are_borrowed: bool = False
) -> tuple[list[Any], list[tuple[Any, str]]]:
    """The loggers to call, and the TensorBoard writers to write to, each with its prefix.

    Args:
        are_borrowed: Whether they were made for the user's own logs. A subclass of TensorBoard's
            may then keep a history in its ``log_metrics``, which our series would leave ragged.
    """
    loggers, writers = [], []
    for output in outputs:
        if not hasattr(output, "log_metrics"):
            writers.append((output, ""))
        elif _is_written_directly(output, are_borrowed):
            prefix = output._prefix and output._prefix + output.LOGGER_JOIN_CHAR
            writers.append((output.experiment, prefix))
        else:
            loggers.append(output)
    return loggers, writers


def _is_written_directly(logger: Any, are_borrowed: bool) -> bool:
    is_stock = getattr(logger.log_metrics, "__qualname__", "") == "TensorBoardLogger.log_metrics"
    is_tensorboard = is_stock or (are_borrowed and is_named(logger, "TensorBoardLogger"))
    return is_tensorboard and type(logger.experiment).__module__.startswith("torch.")


def console_only(prints: bool = True, summarises: bool = True) -> list[Sink]:
    from lightning_nndebug.output.console import ConsoleSink  # Keeps our import quick.

    return [ConsoleSink(summarises=summarises)] if prints else []


def open_outputs(
    fit: Fit, log_dir: str | Path | None, loggers: list[Any]
) -> tuple[list[Any], list[tuple[Any, str]], Callable[[], None]]:
    """Sets a plain loop's ``folder``. Returns loggers, writers, and how to close our own writer."""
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
