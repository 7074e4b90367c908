"""The sweep's runner, on sources that are made here."""

import os
import re
import subprocess
import sys

import pytest
import torch

from tests.support import ROOT
from wild.report import wilson

TINY = """
import os
import torch
from torch import nn

def fit(lightning, head=nn.Identity):
    class Model(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.net = nn.Sequential(nn.Linear(4, 3), head())

        def training_step(self, batch, index):
            return nn.functional.cross_entropy(self.net(batch[0]), batch[1])

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), lr=0.5)

    assert os.listdir() == [] and torch.get_num_threads() == 1
    torch.manual_seed(0)
    x = torch.randn(320, 4)
    data = torch.utils.data.TensorDataset(x, x[:, :3].argmax(1))
    trainer = lightning.Trainer(max_epochs=1, logger=False, accelerator="cpu")
    trainer.fit(Model(), torch.utils.data.DataLoader(data, 32))

def softmax():
    return nn.Softmax(1)
"""
NEW = """
import os
import lightning
from ._tiny import fit, softmax

HEALTHY = {"quiet": lambda: fit(lightning), "raises": lambda: 1 / 0, "dies": lambda: os._exit(3)}
PLANTED = {"softmax": (("double-softmax",), lambda: fit(lightning, softmax))}
"""
OLD = """
import pytorch_lightning
from ._tiny import fit, softmax

HEALTHY = {"mislabelled": lambda: fit(pytorch_lightning, softmax)}
"""
# Another checkout, whose one finding stands for a single batch, and only as a symptom.
FICKLE = """
from types import SimpleNamespace as Finding

def findings(trainer):
    shared = dict(step=3, where=None, message="Seen once.", fix="Wait.")
    symptom = Finding(rule="fleeting", severity="warning", symptoms=(), **shared)
    cause = Finding(rule="cause", severity="error", symptoms=(symptom,), **shared)
    return [cause] if trainer.global_step == 3 else []
"""
MEDDLING = """
import os
import torch

def callbacks_from_environment():
    if os.environ["NNDEBUG"] == "1":
        torch.rand(1)
    return []
"""


@pytest.fixture
def sweep(tmp_path):
    for name, text in {"_tiny": TINY, "new": NEW, "old": OLD}.items():
        (tmp_path / f"{name}.py").write_text(text)

    def run(*options, package=ROOT):
        command = [sys.executable, "-m", "wild", tmp_path / "new.py", tmp_path / "old.py", *options]
        environment = {**os.environ, "PYTHONPATH": str(package)}
        done = subprocess.run(command, cwd=ROOT, env=environment, capture_output=True, text=True)
        return done.returncode, re.sub(" +", " ", done.stdout + done.stderr)

    return run


def test_each_run_is_judged_and_counted(sweep):
    status, printed = sweep("--weights")

    assert status == 1
    assert re.search(r"ok healthy new.quiet 10 batches .*same weights", printed)
    assert re.search(r"CRASH healthy new.raises .*\n raised: ZeroDivisionError", printed)
    assert re.search(r"CRASH healthy new.dies .*\n raised: the process ended with 3", printed)
    assert re.search(r"named planted new.softmax .*first: double-softmax", printed)
    assert re.search(r"ALARM healthy old.mislabelled .*\n \w+ \[double-softmax\]", printed)
    assert "Healthy runs with a warning or error: 1 of 4 (25%, 95% interval 5% to 70%)" in printed
    assert "Healthy runs with batch-mixing checked: 2 of 4" in printed
    assert "Planted faults named first: 1 of 1" in printed


@pytest.mark.slow
def test_a_bare_run_gives_the_losses_of_a_plain_loop(sweep):
    torch.manual_seed(0)
    x, net, losses = torch.randn(320, 4), torch.nn.Linear(4, 3), []
    optimizer = torch.optim.SGD(net.parameters(), lr=0.5)
    for rows in x.split(32):
        losses.append(torch.nn.functional.cross_entropy(net(rows), rows[:, :3].argmax(1)))
        optimizer.zero_grad()
        losses[-1].backward()
        optimizer.step()

    status, printed = sweep("--bare", "--only", "quiet", "old")

    assert status == 0
    assert f"loss {losses[0].item():.4g} -> {losses[-1].item():.4g}" in printed
    assert "ok healthy old.mislabelled" in printed


@pytest.mark.slow
def test_another_checkouts_withdrawn_symptom_and_changed_weights_count(sweep, tmp_path):
    package = tmp_path / "checkout/lightning_nndebug"
    package.mkdir(parents=True)
    (package / "__init__.py").write_text(FICKLE)
    (package / "entry_point.py").write_text(MEDDLING)

    status, printed = sweep("--only", "new.quiet", "--weights", "--verbose", package=package.parent)

    assert status == 1
    assert f"Watched by {package}" in printed
    assert "warning [fleeting], step 3, under cause, withdrawn\n Seen once." in printed
    assert "other weights than a bare run" in printed


@pytest.mark.parametrize(("hits", "count"), [(1, 40), (18, 73), (5, 8)])
def test_the_interval_ends_where_the_score_test_rejects(hits, count):
    scores = [(hits / count - p) / (p * (1 - p) / count) ** 0.5 for p in wilson(hits, count)]

    assert scores == pytest.approx([1.959964, -1.959964])
