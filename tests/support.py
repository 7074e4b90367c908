"""A small model, its data, and ways to look at what a fit left behind."""

import random
from collections import defaultdict
from pathlib import Path

import lightning as L
import numpy as np
import pytest
import torch
import torch.nn.functional as F
from lightning_utilities.core.imports import RequirementCache
from tensorboard.backend.event_processing.event_file_loader import LegacyEventFileLoader
from torch import nn
from torch.utils._pytree import tree_flatten
from torch.utils.data import DataLoader, TensorDataset

import lightning_nndebug as nnd
from lightning_nndebug.integrations.lightning.driver import driver_of
from lightning_nndebug.output.console import summary_lines

ROOT = Path(__file__).parent.parent


def script(module):
    if not hasattr(torch.jit, "script"):
        pytest.skip("this torch has no TorchScript")
    return torch.jit.script(module)


def skip_unless_transformers_compiles():
    if not hasattr(torch.compiler, "is_exporting"):
        pytest.skip("transformers' own code does not compile on this torch")


def blobs(samples=256, seed=0):
    """Eight features, and one of three classes that a linear map decides."""
    generator = torch.Generator().manual_seed(seed)
    x = torch.randn(samples, 8, generator=generator)
    rule = torch.randn(8, 3, generator=torch.Generator().manual_seed(99))
    return x, (x @ rule).argmax(1)


def loader(*columns, batch_size=16, **options):
    return DataLoader(TensorDataset(*(columns or blobs())), batch_size, **options)


class Classifier(L.LightningModule):
    """By default an MLP with BatchNorm and dropout, the same on every call."""

    def __init__(self, net=None, optimizer=torch.optim.Adam, lr=1e-2):
        super().__init__()
        torch.manual_seed(0)
        self.net = net if net is not None else mlp()
        self.optimizer_class, self.lr = optimizer, lr

    def forward(self, x):
        return self.net(x)

    def training_step(self, batch, batch_idx):
        x, y = batch
        loss = F.cross_entropy(self(x), y)
        self.log("loss", loss)
        return loss

    def configure_optimizers(self):
        return self.optimizer_class(self.parameters(), lr=self.lr)


def mlp(norm=True, dropout=0.1):
    torch.manual_seed(0)
    middle = nn.BatchNorm1d(32) if norm else nn.Identity()
    return nn.Sequential(nn.Linear(8, 32), middle, nn.ReLU(), nn.Dropout(dropout), nn.Linear(32, 3))


def make_trainer(callbacks=(), **options):
    """A quiet CPU Trainer that writes under the current folder."""
    defaults = {
        "accelerator": "cpu",
        "max_epochs": -1 if "max_steps" in options else 2,
        "logger": False,
        "enable_checkpointing": False,
        "enable_progress_bar": False,
        "enable_model_summary": False,
    }
    return L.Trainer(callbacks=list(callbacks), **{**defaults, **options})


def fit(model, data=None, callbacks=(), val=None, ckpt_path=None, **options):
    L.seed_everything(0, verbose=False)
    trainer = make_trainer(callbacks, **options)
    trainer.fit(model, loader() if data is None else data, val, ckpt_path=ckpt_path)
    return trainer


needs_duck_callbacks = pytest.mark.skipif(
    not RequirementCache("lightning>=2.6"), reason="it refuses a foreign callback before we can act"
)


def suite_in_full():
    """The default suite, with the whole pre-flight before the first update."""
    return [*nnd.default_callbacks(preflight=False), nnd.OverfitBatchSanity(on_failure="warn")]


def alarms(trainer):
    return [finding for finding in nnd.findings(trainer) if finding.severity != "info"]


def rules(trainer):
    return [finding.rule for finding in alarms(trainer)]


def told(trainer, rule):
    """The findings of one rule, also as information or as another's symptom."""
    found = (each for cause in nnd.findings(trainer) for each in (cause, *cause.symptoms))
    return [finding for finding in found if finding.rule == rule]


def whole_summary(trainer):
    """With the notes and the reasons that a fit leaves to its report."""
    return "\n".join(summary_lines(driver_of(trainer).summary))


def training_state(trainer):
    """Weights, buffers and optimizer state."""
    optimizers = [optimizer.state_dict()["state"] for optimizer in trainer.optimizers]
    return [dict(trainer.lightning_module.state_dict()), optimizers]


def random_state():
    return [
        torch.get_rng_state(),
        np.random.get_state()[1].tolist(),
        np.random.get_state()[2],
        random.getstate(),
    ]


def assert_identical(left, right):
    """Bit for bit, through any nesting."""
    (lefts, left_shape), (rights, right_shape) = tree_flatten(left), tree_flatten(right)
    assert left_shape == right_shape
    for a, b in zip(lefts, rights, strict=True):
        assert torch.equal(a, b) if isinstance(a, torch.Tensor) else a == b


def events(folder):
    """Per tag, the (step, value) pairs in the TensorBoard files. Values are protobuf messages."""
    found = defaultdict(list)
    for path in sorted(Path(folder).rglob("events.out.tfevents.*")):
        for event in LegacyEventFileLoader(str(path)).Load():
            for value in event.summary.value:
                found[value.tag].append((event.step, value))
    return dict(found)


def scalars(folder):
    """Per tag, the (step, number) pairs in the TensorBoard files."""
    return {
        tag: [(step, value.simple_value) for step, value in pairs]
        for tag, pairs in events(folder).items()
        if pairs[0][1].HasField("simple_value")
    }
