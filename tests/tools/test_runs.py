"""``nndebug report`` on a folder of runs."""

import json
import re
import shutil
from pathlib import Path
from statistics import fmean
from uuid import uuid4

import fsspec
import pytest
import torch.nn.functional as F
from lightning.pytorch.loggers import CSVLogger
from torch import nn

import lightning_nndebug as nnd
from lightning_nndebug.cli import main
from tests.storage.test_folders import Tracker, short_fit
from tests.support import Classifier, blobs, fit, loader, mlp


class Trial(Classifier):
    def __init__(self, net, lr):
        super().__init__(net, lr=lr)
        self.losses = []

    def training_step(self, batch, batch_idx):
        loss = super().training_step(batch, batch_idx)
        self.losses.append(loss.item())
        return loss

    def validation_step(self, batch, batch_idx):
        self.log("val_loss", F.cross_entropy(self(batch[0]), batch[1]))


@pytest.fixture(scope="module")
def sweep(tmp_path_factory):
    folder, finals = tmp_path_factory.mktemp("sweep"), []
    trials = {
        2: (mlp(), 0.01, 16),
        9: (mlp(), 0.03, 8),
        10: (mlp().append(nn.Softmax(1)), 0.01, 16),
    }
    for version, (net, rate, size) in trials.items():
        model, logger = Trial(net, rate), CSVLogger(folder, version=version)
        data, held_out = loader(batch_size=size), loader(*blobs(16, seed=1))
        trainer = fit(model, data, [nnd.LossCheck()], held_out, logger=logger)
        finals.append((fmean(model.losses[-20:]), trainer.callback_metrics["val_loss"].item()))
    return folder, finals


def command(capsys, *arguments):
    capsys.readouterr()
    return main(["report", *map(str, arguments)]), capsys.readouterr().out


def cells(text):
    return [re.split(" {2,}", line) for line in text.splitlines()]


def test_each_run_has_a_row_with_the_settings_that_differ(sweep, capsys):
    folder, finals = sweep

    status, text = command(capsys, folder)

    head, *rows = cells(text)
    assert (status, head[6:]) == (0, ["learning_rate", "batch_size"])
    assert [row[:4] + row[6:] for row in rows] == [
        ["version_2", "no problem", "-", "32", "0.01", "16"],
        ["version_9", "no problem", "-", "64", "0.03", "8"],
        ["version_10", "1 problem", "double-softmax", "32", "0.01", "16"],
    ]
    for row, losses in zip(rows, finals, strict=True):
        assert tuple(map(float, row[4:6])) == pytest.approx(losses, rel=1e-3)


def test_the_gate_fails_if_it_does_for_one_run(sweep, capsys):
    status, text = command(capsys, sweep[0], "--json", "--fail-on", "error")

    assert (status, [run["fails"] for run in json.loads(text)["runs"]]) == (1, [False, False, True])


def test_a_run_that_was_killed_or_cannot_be_read_hides_no_other(sweep, capsys):
    runs = Path(shutil.copytree(sweep[0] / "lightning_logs", "runs"))
    killed, empty, _ = (runs / f"version_{n}/nndebug/record-0001.jsonl" for n in (2, 9, 10))
    killed.write_text("".join(killed.read_text().splitlines(keepends=True)[:-1]))
    empty.write_text("")
    (runs / "version_10").rename(runs / "x|<b>")
    (runs / "latest").symlink_to("version_2")

    rows = command(capsys, runs, "--markdown")[1].splitlines()[2:]

    assert [row.split(" | ")[:2] for row in rows] == [
        ["| version_2", "incomplete"],
        ["| version_9", "unreadable"],
        [r"| x\|&lt;b&gt;", "1 problem"],
    ]


def test_the_folder_may_be_a_url(sweep, capsys):
    url = f"memory://{uuid4()}"
    fsspec.filesystem("memory").put(str(sweep[0]), url, recursive=True)

    assert command(capsys, url) == command(capsys, sweep[0])


def test_a_trackers_folder_gives_its_latest_run_and_lists_all(capsys):
    for steps, name in enumerate(("first", "second"), 2):
        short_fit(steps, logger=Tracker(name))

    latest, table = command(capsys, "shared")[1].split("\n\n")

    assert latest.startswith("nndebug: no problem found in 3 steps")
    assert [row[0] for row in cells(table)] == ["Run", "first", "second"]
    assert json.loads(command(capsys, "shared", "--json")[1])["steps"] == 3


def test_all_lists_the_earlier_fits_of_a_folder_too(capsys):
    short_fit(2), short_fit(3)

    rows = cells(command(capsys, ".", "--all")[1])[1:]

    assert [(r[0], r[3]) for r in rows] == [("record-0001.jsonl", "2"), ("record-0002.jsonl", "3")]
