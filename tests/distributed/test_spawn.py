"""The parent of spawned processes gets the findings of its own fit."""

import csv
import json
import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from torch.utils.data import DistributedSampler

from tests.distributed.conftest import LOOPBACK
from tests.distributed.fitting import BATCH, Net
from tests.support import ROOT, blobs


def first_norm():
    x, y = blobs(640)
    rows = [list(DistributedSampler(x, 2, rank))[:BATCH] for rank in range(2)]
    model = Net()
    model.loss(x[rows[0] + rows[1]], y[rows[0] + rows[1]]).backward()
    return torch.cat([p.grad.flatten() for p in model.parameters()]).norm().item()


def test_findings_reach_the_parent_whether_or_not_the_fit_raised(tmp_path):
    (tmp_path / "temp").mkdir()
    environment = {**os.environ, **LOOPBACK, "PYTHONPATH": str(ROOT), "TMPDIR": f"{tmp_path}/temp"}
    environment.pop("PL_GLOBAL_SEED", None)

    done = subprocess.run(
        [sys.executable, "-m", "tests.distributed.spawning"],
        env=environment,
        capture_output=True,
        text=True,
        timeout=240,
    )

    assert done.returncode == 0, done.stderr
    report = json.loads(Path("report.json").read_text())
    assert {name: fit["alarms"] for name, fit in report.items()} == {
        "lasting": [["non-finite", [1]]],
        "once": [["non-finite", [1]]],
        "crash": [["double-softmax", None]],
        "forked": [["non-finite", [1]]],
        "healthy": [],
    }
    assert all(fit["asked_again"] == fit["alarms"] for fit in report.values())
    assert "NonFiniteError" in report["lasting"]["error"]
    assert report["crash"]["error"]
    assert done.stdout.count(" found in ") == len(report)
    assert not list(Path("temp").glob("nndebug-*"))
    with open("logs/lightning_logs/version_0/metrics.csv") as file:
        norms = [norm for row in csv.DictReader(file) if (norm := row["nndebug/grad_norm_last"])]
    assert float(norms[0]) == pytest.approx(first_norm(), rel=1e-5)
