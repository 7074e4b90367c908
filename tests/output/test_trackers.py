"""The real clients of W&B, MLflow and Comet, offline or on a local store."""

import json
import struct
import zipfile
from collections import defaultdict
from dataclasses import dataclass, field
from pathlib import Path
from uuid import uuid4

import pytest
from lightning.pytorch.loggers import CometLogger, MLFlowLogger, WandbLogger
from torch import nn

import lightning_nndebug as nnd
from lightning_nndebug.checks.causes import RULES
from lightning_nndebug.core.facts import Facts
from lightning_nndebug.core.reporter import Reporter
from lightning_nndebug.core.run import Run
from lightning_nndebug.core.sink import Sink
from lightning_nndebug.output.sinks import standard_sinks
from lightning_nndebug.output.trackers import TrackerSink
from lightning_nndebug.storage.location import locate
from tests.support import Classifier, fit, mlp

pytestmark = pytest.mark.slow


@dataclass
class Stored:
    labels: dict = field(default_factory=dict)
    series: dict = field(default_factory=lambda: defaultdict(list))
    reports: list = field(default_factory=list)


class Wandb:
    def __init__(self):
        self.client = pytest.importorskip("wandb")
        # So that it does not explore the machine.
        self.settings = self.client.Settings(
            x_disable_stats=True, x_disable_meta=True, x_disable_machine_info=True, console="off"
        )

    def logger(self):
        return WandbLogger(settings=self.settings)

    def run(self):
        return self.client.init(settings=self.settings)

    def close(self):
        self.client.finish()
        self.client.teardown()

    def stored(self):
        self.close()
        found = Stored()
        for record in self._records():
            for item in record.summary.update:
                found.labels[item.key or item.nested_key[0]] = json.loads(item.value_json)
            row = {i.key or i.nested_key[0]: json.loads(i.value_json) for i in record.history.item}
            for name, value in row.items():
                found.series[name].append((row["trainer/global_step"], value))
            entries = record.artifact.manifest.contents
            found.reports += [Path(entry.local_path).read_bytes() for entry in entries]
        return found

    def _records(self):
        """The file is a LevelDB log: a header, then blocks of 32 kB with records in pieces."""
        (file,) = Path("wandb").glob("offline-run-*/*.wandb")
        data, at, pieces = file.read_bytes(), 7, b""
        while at + 7 <= len(data):
            if (left := -at % 2**15) and left < 7:
                at += left
            _, length, kind = struct.unpack_from("<IHB", data, at)
            pieces += data[at + 7 : at + 7 + length]
            at += 7 + length
            if kind in (1, 4):
                yield self.client.proto.wandb_internal_pb2.Record.FromString(pieces)
                pieces = b""


class Mlflow:
    def __init__(self):
        self.client = pytest.importorskip("mlflow")
        self.store = Path("mlruns").absolute().as_uri()

    def logger(self):
        return MLFlowLogger(tracking_uri=self.store)

    def run(self):
        self.client.set_tracking_uri(self.store)
        self.client.start_run()
        return self.client.active_run()

    def close(self):
        self.client.end_run()
        self.client.set_tracking_uri(None)

    def stored(self):
        client = self.client.MlflowClient(self.store)
        (run,) = client.search_runs([each.experiment_id for each in client.search_experiments()])
        series = {
            name: [(m.step, m.value) for m in client.get_metric_history(run.info.run_id, name)]
            for name in run.data.metrics
        }
        files = Path("mlruns").glob(f"*/{run.info.run_id}/artifacts/nndebug/report.html")
        return Stored(run.data.tags, series, [file.read_bytes() for file in files])


class Comet:
    def __init__(self):
        self.client = pytest.importorskip("comet_ml")
        # With the environment's details, it would look for a cloud's metadata server.
        off = ("log_env_details", "log_code", "log_git_metadata", "log_git_patch", "auto_log_co2")
        self.options = dict.fromkeys(off, False) | {"auto_output_logging": None}
        self.options["offline_directory"] = "comet"

    def logger(self):
        return CometLogger(**self.options)  # With online=False, Lightning would disable it.

    def run(self):
        config = self.client.ExperimentConfig(**self.options)
        return self.client.start(online=False, experiment_config=config)

    def close(self):
        self.client.end()

    def stored(self):
        self.close()
        found = Stored()
        (file,) = Path("comet").glob("*.zip")
        with zipfile.ZipFile(file) as archive:
            for line in archive.read("messages.json").splitlines():
                payload = (message := json.loads(line))["payload"]
                if message["type"] == "log_other":
                    found.labels[payload["key"]] = payload["value"]
                if metric := payload.get("metric"):
                    point = metric["step"], metric["metricValue"]
                    found.series[metric["metricName"]].append(point)
                if payload.get("additional_params", {}).get("fileName") == "nndebug/report.html":
                    found.reports.append(archive.read(payload["file_path"]))
        return found


@pytest.fixture(params=[Wandb, Mlflow, Comet])
def tracker(request, monkeypatch, tmp_path):
    settings = {
        "DO_NOT_TRACK": "true",
        "MLFLOW_DISABLE_TELEMETRY": "true",
        "MLFLOW_ALLOW_FILE_STORE": "true",
        "MLFLOW_TRACKING_URI": (tmp_path / "mlruns").as_uri(),  # The logger would leave it set.
        "COMET_ERROR_TRACKING_ENABLE": "false",
        "COMET_START_ONLINE": "false",
        "COMET_DISABLE_AUTO_LOGGING": "1",
        "WANDB_MODE": "offline",
        "WANDB_ERROR_REPORTING": "false",
        **{f"WANDB_{kind}_DIR": str(tmp_path / kind) for kind in ("DATA", "CACHE", "CONFIG")},
    }
    for name, value in settings.items():
        monkeypatch.setenv(name, value)
    yield (tracker := request.param())
    tracker.close()


class Squashed(Classifier):
    def __init__(self):
        layers = {name: nn.Linear(8, 8) for name in ("μ", "ξ", "a" * 99 + "1", "a" * 99 + "2")}
        super().__init__(nn.Sequential())
        for name, layer in {**layers, "head": mlp(), "softmax": nn.Softmax(1)}.items():
            self.net.add_module(name, layer)


def test_a_faulty_fit_leaves_its_verdict_its_report_and_series_that_stay_apart(tracker):
    callbacks = nnd.default_callbacks(preflight=False)

    fit(Squashed(), None, callbacks, max_steps=44, log_every_n_steps=7, logger=tracker.logger())

    stored = tracker.stored()
    assert stored.labels["nndebug/verdict"] == "1 problem found in 44 steps"
    assert stored.labels["nndebug/first_rule"] == "double-softmax"
    assert "Fix: Remove the softmax" in stored.labels["nndebug/first_finding"]
    assert stored.series["nndebug/problems"] == [(step, 1) for step in (*range(6, 44, 7), 43)]
    assert stored.reports == [file.read_bytes() for file in Path().rglob("nndebug/*/report.html")]
    assert len(stored.reports) == 1
    assert sum(name.startswith("nndebug_grad_norm/") for name in stored.series) == 14


def test_the_verdict_comes_in_mid_fit_and_outlives_no_later_fit(tracker):
    class Raising(Squashed):
        def on_train_epoch_end(self):
            raise ValueError("cannot read Jane Doe")

    logger, said = tracker.logger(), []
    with pytest.MonkeyPatch.context() as patch, pytest.raises(ValueError, match="Jane"):
        label = TrackerSink._label
        patch.setattr(TrackerSink, "_label", lambda *args: (said.append(args[1]), label(*args)))
        fit(Raising(), None, [nnd.LossCheck()], logger=logger)
    fit(Classifier(), None, [nnd.LossCheck()], max_steps=3, logger=logger)

    raised = "1 problem found in 16 steps, until the fit raised ValueError"
    assert said == ["1 problem found so far", raised]
    labels = tracker.stored().labels
    assert labels["nndebug/verdict"] == "no problem found in 3 steps"
    assert labels["nndebug/first_rule"] == labels["nndebug/first_finding"] == "none"


def test_a_bare_run_gets_the_verdict_and_a_report_from_a_url(tracker):
    folder = locate(f"memory://{uuid4()}/nndebug")
    sinks = standard_sinks(folder, [nnd.LossCheck()], {}, trackers=[tracker.run(), None])
    reporter = Reporter(Facts(Run(age=5, step=4)), RULES, sinks)

    reporter.each(Sink.begin)
    reporter.conclude(None)

    stored = tracker.stored()
    assert stored.labels["nndebug/verdict"] == "no problem found in 5 steps"
    assert stored.reports == [(folder / "report.html").read_bytes()]
