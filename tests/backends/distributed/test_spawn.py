"""The parent of spawned processes gets the findings of its own fit."""

import csv
import json
import os
import subprocess
import sys
from math import hypot
from pathlib import Path

import pytest
from torch.utils.data import DistributedSampler

from tests.backends.distributed.conftest import LOOPBACK
from tests.backends.distributed.fitting import BATCH, Net
from tests.support import ROOT, blobs


def first_norms():
    x, y = blobs(640)
    rows = [list(DistributedSampler(x, 2, rank))[:BATCH] for rank in range(2)]
    model = Net()
    model.loss(x[rows[0] + rows[1]], y[rows[0] + rows[1]]).backward()
    norms = {f"nndebug_grad_norm/{n}": p.grad.norm().item() for n, p in model.named_parameters()}
    return {**norms, "nndebug/grad_norm_last": hypot(*norms.values())}


@pytest.mark.slow
def test_findings_reach_the_parent_whether_or_not_the_fit_raised(tmp_path):
    (tmp_path / "temp").mkdir()
    environment = {**os.environ, **LOOPBACK, "PYTHONPATH": str(ROOT), "TMPDIR": f"{tmp_path}/temp"}
    environment.pop("PL_GLOBAL_SEED", None)

    done = subprocess.run(
        [sys.executable, "-m", "tests.backends.distributed.spawning"],
        env=environment,
        capture_output=True,
        text=True,
        timeout=240,
    )

    assert done.returncode == 0, done.stderr
    report = json.loads(Path("report.json").read_text())
    for name in "lasting", "once", "forked":
        assert report[name]["alarms"]["non-finite"] == [1]
    assert list(report["crash"]["alarms"]) == ["double-softmax"]
    assert report["healthy"]["alarms"] == {}
    assert [name for name, fit in report.items() if fit["error"]] == ["lasting", "crash"]
    assert all(fit["asked_again"] == fit["alarms"] for fit in report.values())
    assert "NonFiniteError" in report["lasting"]["error"]
    assert done.stdout.count(" found in ") == len(report)
    assert not list(Path("temp").glob("nndebug-*"))
    with open("logs/lightning_logs/version_0/metrics.csv") as file:
        rows = [row for row in csv.DictReader(file) if row["step"] == "0"]
    expected = first_norms()
    logged = {tag: float(row[tag]) for row in rows for tag in expected if row[tag]}
    assert logged == pytest.approx(expected, rel=1e-5)
