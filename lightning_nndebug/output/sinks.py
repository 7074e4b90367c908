"""The sinks that every loop gets."""

from collections.abc import Sequence
from dataclasses import asdict
from typing import Any

from lightning_nndebug.core.check import Check
from lightning_nndebug.core.sink import Sink
from lightning_nndebug.output.console import ConsoleSink
from lightning_nndebug.output.loggers import LoggerSink
from lightning_nndebug.output.report_file import ReportSink
from lightning_nndebug.output.run_record import RecordSink
from lightning_nndebug.output.trackers import tracker_sinks
from lightning_nndebug.storage.location import Location


def standard_sinks(
    folder: Location | None,
    checks: Sequence[Check],
    settings: dict[str, Any],
    loggers: Sequence[Any] = (),
    writers: Sequence[tuple[Any, str]] = (),
    trackers: Sequence[Any] = (),
) -> list[Sink]:
    """Loggers, TensorBoard, record, report, trackers and console.

    Args:
        loggers: Each has ``log_metrics(values, step=)``. Lightning's for W&B, MLflow and Comet also
            get the verdict and the report.
        writers: TensorBoard's, each with its prefix.
        trackers: Runs that get only the verdict and the report: ``wandb.run``,
            ``mlflow.active_run()`` or a Comet experiment. None among them is passed over.
    """
    thins = all(check.every_n_steps is None for check in checks)
    # One sink each, so that a logger that fails does not take the others with it.
    sinks: list[Sink] = [LoggerSink(logger, thins) for logger in loggers]
    if writers:
        from lightning_nndebug.output.tensorboard import TensorBoardSink  # Slow to import.

        sinks += [TensorBoardSink(writer, prefix, thins) for writer, prefix in writers]
    tracked = [*loggers, *trackers]
    if folder is None:
        return [*sinks, *tracker_sinks(tracked, None), ConsoleSink()]
    described = {
        "checks": [type(check).__name__ for check in checks],
        "thresholds": asdict(checks[0].thresholds),
        "ignore": sorted({entry for check in checks for entry in check.ignore}),
    }
    record = RecordSink(folder, {**settings, **described})
    report = ReportSink(record)
    return [*sinks, record, report, *tracker_sinks(tracked, report), ConsoleSink(report)]
