"""The verdict and the report, for the page of a run in W&B, MLflow or Comet."""

from collections.abc import Iterable, Sequence
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, Protocol

from lightning_nndebug.backends.select import is_named
from lightning_nndebug.core.sink import Sink
from lightning_nndebug.finding import Finding, Summary, problems
from lightning_nndebug.output.redaction import redacted_finding, redacted_summary
from lightning_nndebug.output.report_file import ReportSink
from lightning_nndebug.output.text import printable

_LONGEST_VALUE = 1000  # Comet cuts a longer one, with a warning.


class Tracker(Protocol):
    """One run of a tracker. A second call replaces what the first has stored."""

    def label(self, values: dict[str, str]) -> None: ...

    def attach(self, file: Path) -> None: ...


class _Wandb:
    def __init__(self, run: Any) -> None:
        self._run = run

    def label(self, values: dict[str, str]) -> None:
        self._run.summary.update(values)

    def attach(self, file: Path) -> None:
        self._run.log_artifact(str(file), name=f"nndebug-{self._run.id}", type="nndebug-report")


class _Mlflow:
    def __init__(self, client: Any, run_id: str) -> None:
        self._client, self._run_id = client, run_id

    def label(self, values: dict[str, str]) -> None:
        for key, value in values.items():
            self._client.set_tag(self._run_id, key, value)

    def attach(self, file: Path) -> None:
        self._client.log_artifact(self._run_id, str(file), "nndebug")


class _Comet:
    def __init__(self, experiment: Any) -> None:
        self._experiment = experiment

    def label(self, values: dict[str, str]) -> None:
        self._experiment.log_others(values)

    def attach(self, file: Path) -> None:
        self._experiment.log_asset(str(file), f"nndebug/{file.name}", overwrite=True)


def _kind(source: Any) -> str | None:
    """Goes by names, so that no client is imported. W&B and MLflow both have a ``Run``."""
    for name in ("WandbLogger", "MLFlowLogger", "CometLogger"):
        if is_named(source, name):
            return name
    packages = {kind.__module__.partition(".")[0] for kind in type(source).__mro__}
    return min(packages & {"wandb", "mlflow", "comet_ml"}, default=None)


def _connect(source: Any) -> Tracker:
    match _kind(source):
        case "WandbLogger":
            return _Wandb(source.experiment)
        case "wandb":
            return _Wandb(source)
        case "MLFlowLogger":
            return _Mlflow(source.experiment, source.run_id)
        case "mlflow":
            from mlflow import MlflowClient

            return _Mlflow(MlflowClient(), source.info.run_id)
        case "CometLogger":
            return _Comet(source.experiment)
        case _:
            return _Comet(source)


def tracker_sinks(sources: Iterable[Any], report: ReportSink | None) -> list[Sink]:
    """One for each of these that is a tracker's logger or run. They go after the report's sink."""
    return [TrackerSink(source, report) for source in sources if _kind(source)]


class TrackerSink(Sink):
    """Labels the run as soon as it has a problem, since a long fit may never see its end."""

    def __init__(self, source: Any, report: ReportSink | None) -> None:
        self._source = source
        self._report = report

    def standing(self, alarms: Sequence[Finding]) -> None:
        self._label(f"{problems(len(alarms))} found so far", list(map(redacted_finding, alarms)))

    def finish(self, summary: Summary) -> None:
        summary = redacted_summary(summary)
        self._label(summary.verdict, summary.alarms)
        if self._report is not None and self._report.path is not None:
            with TemporaryDirectory() as folder:  # The clients take only a local file.
                (copy := Path(folder, "report.html")).write_bytes(self._report.path.read_bytes())
                _connect(self._source).attach(copy)

    def _label(self, verdict: str, alarms: Sequence[Finding]) -> None:
        values = {
            "nndebug/verdict": verdict,
            "nndebug/first_rule": alarms[0].rule if alarms else "none",
            "nndebug/first_finding": alarms[0].in_one_line if alarms else "none",
        }
        values = {key: printable(text)[:_LONGEST_VALUE] for key, text in values.items()}
        _connect(self._source).label(values)
