"""Where a fit's files go, and that no fit loses its own to another."""

import logging
import math
import os
import signal
import subprocess
import sys
from pathlib import Path
from uuid import uuid4

import fsspec
import lightning as L
import pytest
import torch
from lightning.pytorch.loggers import CSVLogger, Logger
from safetensors.torch import load

import lightning_nndebug as nnd
from lightning_nndebug.cli import main
from lightning_nndebug.output.record_reader import read_run
from lightning_nndebug.storage import growing_file
from lightning_nndebug.storage.drafts import draft_in
from tests.support import ROOT, Classifier, blobs, fit, loader


class Tracker(Logger):
    """Like W&B's and Comet's: an id per run, and one folder for all runs, or none."""

    name = "project"
    version = save_dir = None

    def __init__(self, version, save_dir="shared"):
        super().__init__()
        self.version, self.save_dir = version, save_dir

    def log_metrics(self, metrics, step=None):
        pass

    def log_hyperparams(self, *args, **kwargs):
        pass


def short_fit(steps=2, callbacks=(), **options):
    checks = [nnd.GradNormAggregator(), *callbacks]
    return fit(Classifier(), callbacks=checks, max_steps=steps, **options)


def with_a_nan():
    x, y = blobs(48)
    x[20] = math.nan
    return loader(x, y)


def reports():
    """Per page under the current folder, the number of steps that it tells of."""
    pages = {str(path): path.read_text(encoding="utf-8") for path in Path().rglob("*report.html")}
    return {
        name: next(n for n in range(2, 9) if f"in {n} steps" in page)
        for name, page in pages.items()
    }


@pytest.fixture
def bucket():
    url = f"memory://{uuid4().hex}"
    yield url
    fsspec.filesystem("memory").rm(url, recursive=True)


def test_each_run_of_a_tracker_has_a_folder_and_the_latest_is_found():
    for steps, run in enumerate(["zebra", "../a/b", 7], 2):
        trainer = short_fit(steps, logger=Tracker(run))

        assert read_run(trainer.log_dir).summary.steps == steps

    assert reports() == {
        "shared/nndebug/zebra/report.html": 2,
        "shared/nndebug/_._a_b/report.html": 3,
        "shared/nndebug/version_7/report.html": 4,
    }
    assert read_run("shared/nndebug").summary.steps == 4
    assert read_run("shared/nndebug/zebra").summary.steps == 2


def test_the_first_logger_that_has_files_decides():
    short_fit(2, logger=[Tracker("online", None), CSVLogger("csv")])
    short_fit(3, logger=[Tracker("offline"), CSVLogger("csv")])
    short_fit(4, logger=Tracker("online", None), default_root_dir="root")

    assert reports() == {
        "csv/lightning_logs/version_0/nndebug/report.html": 2,
        "shared/nndebug/offline/report.html": 3,
        "root/nndebug/online/report.html": 4,
    }


def test_fits_in_one_folder_keep_their_reports():
    trainer = short_fit(2)
    trainer.fit_loop.epoch_loop.max_steps = 5
    trainer.fit(Classifier(), loader())
    short_fit(4)

    assert reports() == {
        "nndebug/record-0001.report.html": 2,
        "nndebug/record-0002.report.html": 3,
        "nndebug/report.html": 4,
    }


def test_fits_that_overlap_keep_their_reports():
    class StartsAnother(L.Callback):
        def on_train_batch_end(self, trainer, pl_module, outputs, batch, batch_idx):
            if batch_idx == 0:
                short_fit(3)

    short_fit(2, [StartsAnother()])

    assert reports() == {"nndebug/record-0001.report.html": 2, "nndebug/report.html": 3}


@pytest.mark.parametrize("has_logger", [True, False])
def test_everything_goes_to_the_url_of_the_logs(bucket, has_logger):
    options = {"logger": CSVLogger(bucket)} if has_logger else {"default_root_dir": bucket}
    callbacks = [nnd.NonFiniteGuard(capture=True), nnd.WeightDeltaCheck(save_weights=True)]
    model = Classifier()

    trainer = fit(model, with_a_nan(), callbacks, max_epochs=1, **options)

    store, folder = fsspec.filesystem("memory"), f"{trainer.log_dir}/nndebug"
    assert not os.listdir()
    assert b"non-finite" in store.cat(f"{folder}/report.html")
    weights = load(store.cat(f"{folder}/weights-0001/end.safetensors"))
    torch.testing.assert_close(weights, dict(model.named_parameters()), rtol=0, atol=0)
    (finding,) = nnd.findings(trainer)
    assert finding.evidence["capture"] == f"{folder}/step-1"
    assert nnd.replay(finding.evidence["capture"], Classifier).culprit.samples == [4]
    assert main(["report", trainer.log_dir, "--fail-on", "warning"]) == 1
    saved = [f"{folder}/weights-0001/{name}.safetensors" for name in ("start", "end")]
    assert main(["diff", *saved, "--expect", "changed"]) == 0
    assert not os.listdir()


def test_fits_at_one_url_keep_their_files_and_can_be_compared(bucket):
    for steps in (2, 3):
        short_fit(steps, default_root_dir=bucket)

    store = fsspec.filesystem("memory")
    assert b"in 2 steps" in store.cat(f"{bucket}/nndebug/record-0001.report.html")
    assert b"in 3 steps" in store.cat(f"{bucket}/nndebug/report.html")
    comparison = nnd.compare(f"{bucket}/nndebug/record-0001.jsonl", bucket)
    assert (comparison.same, comparison.agreed_until) == (True, 1)


@pytest.mark.parametrize(("pause", "is_current"), [(0.0, True), (3600.0, False)])
def test_a_record_at_a_url_is_sent_during_the_fit(bucket, monkeypatch, pause, is_current):
    monkeypatch.setattr(growing_file, "UPLOAD_PAUSE_SECONDS", pause)
    monkeypatch.setattr(growing_file, "_LARGEST_SHARE_OF_TIME", math.inf)
    seen = []

    class Looks(L.Callback):
        def on_train_batch_start(self, trainer, pl_module, batch, batch_idx):
            if batch_idx == 2:
                seen.extend(read_run(bucket).steps.get(0, ()))

    short_fit(3, [Looks()], default_root_dir=bucket)

    assert seen == ([0, 1] if is_current else [])
    assert list(read_run(bucket).steps[0]) == [0, 1, 2]


def test_a_file_url_is_a_local_folder(tmp_path):
    short_fit(logger=CSVLogger(f"file://{tmp_path}/logs"))

    assert reports() == {"logs/lightning_logs/version_0/nndebug/report.html": 2}


def test_a_plain_loop_writes_to_a_url_and_to_a_trackers_folder(bucket):
    x, y = blobs(16)
    for options in ({"log_dir": bucket}, {"logger": Tracker("run", bucket)}):
        model = Classifier()
        optimizer = model.configure_optimizers()
        with nnd.watch(model, optimizer, callbacks=[nnd.GradNormAggregator()], **options):
            torch.nn.functional.cross_entropy(model(x), y).backward()
            optimizer.step()

    pages = fsspec.filesystem("memory").glob(f"{bucket}/**/report.html")
    assert [page.partition("nndebug/")[2] for page in pages] == ["report.html", "run/report.html"]
    assert not os.listdir()


@pytest.mark.slow
def test_mlflows_store_stays_its_own(monkeypatch, caplog):
    for name in ("MLFLOW_ALLOW_FILE_STORE", "MLFLOW_DISABLE_TELEMETRY", "DO_NOT_TRACK"):
        monkeypatch.setenv(name, "true")
    monkeypatch.setenv("MLFLOW_TRACKING_URI", "file:./mlruns")  # The logger would leave it set.
    pytest.importorskip("mlflow")
    loggers = [L.pytorch.loggers.MLFlowLogger(tracking_uri="file:./mlruns") for _ in range(2)]

    for steps, logger in enumerate(loggers, 2):
        trainer = short_fit(steps, logger=logger, default_root_dir="mlruns")
    short_fit(4)

    assert not [*Path("mlruns").rglob("*.jsonl"), *Path("mlruns").glob("nndebug")]
    artifacts = {path: steps for path, steps in reports().items() if "/artifacts/" in path}
    assert sorted(artifacts.values()) == [2, 3]
    assert reports() == artifacts | {
        f"nndebug/{loggers[0].run_id}/report.html": 2,
        f"nndebug/{loggers[1].run_id}/report.html": 3,
        "nndebug/report.html": 4,
    }
    assert read_run(trainer.log_dir).summary.steps == 3
    with caplog.at_level(logging.WARNING):
        loggers[0].experiment.search_experiments()
    assert "Malformed" not in caplog.text


KILLED_WHILE_WRITING = """
import os, signal, sys
from pathlib import Path
from lightning_nndebug.storage.drafts import draft_in

with draft_in(Path(sys.argv[1])) as draft:
    (draft / "tensors.safetensors").write_text("training data")
    os.kill(os.getpid(), signal.SIGKILL)
"""


@pytest.mark.parametrize(
    ("folder", "logger"),
    [
        ("nndebug", lambda: False),
        ("shared/nndebug/killed", lambda: Tracker("next")),
        ("logs/lightning_logs/version_0/nndebug", lambda: CSVLogger("logs")),
    ],
    ids=["same-folder", "tracker", "next-version"],
)
def test_the_next_fit_removes_a_killed_fits_draft_and_spares_a_live_one(folder, logger):
    Path(folder).mkdir(parents=True)
    child = subprocess.run(
        [sys.executable, "-c", KILLED_WHILE_WRITING, folder],
        env={**os.environ, "PYTHONPATH": str(ROOT)},
    )
    assert (child.returncode, len(os.listdir(folder))) == (-signal.SIGKILL, 1)

    with draft_in(Path(folder)) as live:
        short_fit(logger=logger())

        assert [draft.name for draft in Path().rglob(".*")] == [live.name]
