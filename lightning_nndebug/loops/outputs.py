"""Where a fit's results go, whichever loop runs it."""

from collections.abc import Iterable
from pathlib import Path
from typing import Any


def run_folder(log_dir: str) -> Path:
    """For the record, the captures and the report. They stay local when the logs are remote."""
    return Path("." if "://" in log_dir else log_dir) / "nndebug"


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
