"""The sinks that every loop gets."""

from collections.abc import Sequence
from dataclasses import asdict
from pathlib import Path
from typing import Any

from lightning_nndebug.check import Check
from lightning_nndebug.output.console import ConsoleSink
from lightning_nndebug.output.loggers import LoggerSink
from lightning_nndebug.output.run_record import RecordSink
from lightning_nndebug.output.sink import Sink


def standard_sinks(
    folder: Path | None,
    checks: Sequence[Check],
    settings: dict[str, Any],
    loggers: Sequence[Any] = (),
    writers: Sequence[tuple[Any, str]] = (),
) -> list[Sink]:
    """The console, the record, Lightning loggers, and TensorBoard writers with their prefixes."""
    # One sink each, so that a logger that fails does not take the others with it.
    sinks: list[Sink] = [LoggerSink(logger) for logger in loggers]
    if writers:
        from lightning_nndebug.output.tensorboard import TensorBoardSink  # Slow to import.

        sinks += [TensorBoardSink(writer, prefix) for writer, prefix in writers]
    if folder is not None:
        described = {
            "checks": [type(check).__name__ for check in checks],
            "thresholds": asdict(checks[0].thresholds),
            "ignore": sorted({entry for check in checks for entry in check.ignore}),
        }
        sinks.append(RecordSink(folder, {**settings, **described}))
    return [*sinks, ConsoleSink(folder)]
