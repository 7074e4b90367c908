"""Where a fit's results go, whichever loop runs it."""

import re
from collections.abc import Iterable, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from lightning_nndebug.backends.select import is_named
from lightning_nndebug.core.sink import Sink
from lightning_nndebug.storage.folders import FOLDER, beside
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


def loggers_and_writers(outputs: Iterable[Any]) -> tuple[list[Any], list[tuple[Any, str]]]:
    """The loggers to call, and the TensorBoard writers to write to, each with its prefix."""
    loggers, writers = [], []
    for output in outputs:
        if not hasattr(output, "log_metrics"):
            writers.append((output, ""))
        elif _only_writes_to_torchs_writer(output):
            prefix = output._prefix and output._prefix + output.LOGGER_JOIN_CHAR
            writers.append((output.experiment, prefix))
        else:
            loggers.append(output)
    return loggers, writers


def _only_writes_to_torchs_writer(logger: Any) -> bool:
    is_stock = getattr(logger.log_metrics, "__qualname__", "") == "TensorBoardLogger.log_metrics"
    return is_stock and type(logger.experiment).__module__.startswith("torch.")


def console_only(prints: bool = True, summarises: bool = True) -> list[Sink]:
    from lightning_nndebug.output.console import ConsoleSink  # Keeps our import quick.

    return [ConsoleSink(summarises=summarises)] if prints else []
