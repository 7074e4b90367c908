"""The run behind the stored files. Its data and weights are the same on every machine."""

import os
import shutil
import sys
import tempfile
from pathlib import Path

import lightning as L
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader

import lightning_nndebug as nnd
from tests.support import make_trainer

STEPS, BATCH, ACCUMULATION = 32, 8, 2
BLANK_STEP = 6


class Net(L.LightningModule):
    """Has a frozen tensor, buffers, a layer outside the optimizer, and a root that may be of 0."""

    def __init__(self, width: int = 4, epsilon: float = 0.0):
        super().__init__()
        self.save_hyperparameters()
        self.encoder = nn.Linear(4, width, bias=False)
        self.norm = nn.BatchNorm1d(width)
        self.head = nn.Linear(width, 3)
        self.norm.bias.requires_grad = False
        generator = torch.Generator().manual_seed(0)
        for parameter in (self.encoder.weight, *self.head.parameters()):
            parameter.data = torch.randint(-16, 17, parameter.shape, generator=generator) / 32

    def training_step(self, batch, batch_idx):
        features = self.encoder(batch["x"])
        length = (features.square().sum(1) + self.hparams.epsilon).sqrt()
        logits = self.head(self.norm(features).relu())
        return F.cross_entropy(logits, batch["y"]) + 0.01 * length.mean()

    def validation_step(self, batch, batch_idx):
        return self.training_step(batch, batch_idx)

    def configure_optimizers(self):
        return torch.optim.Adam([*self.encoder.parameters(), *self.norm.parameters()], 1e-2)


def loader(steps=STEPS, blank_step=BLANK_STEP):
    window = BATCH * ACCUMULATION
    generator = torch.Generator().manual_seed(1)
    x = (torch.randint(-16, 16, (steps * window, 4), generator=generator) + 0.5) / 8
    y = x[:, :3].argmax(1)
    if blank_step is not None:
        x[blank_step * window + BATCH] = 0
    return DataLoader([{"x": row, "y": label} for row, label in zip(x, y, strict=True)], BATCH)


def trainer_for(folder, more_callbacks=(), **options):
    callbacks = nnd.default_callbacks(nnd.Thresholds(overfit_steps=20))
    return make_trainer(
        [*callbacks, nnd.NonFiniteGuard(capture=True), nnd.GradSpikeGuard(), *more_callbacks],
        **{"max_epochs": 1, "accumulate_grad_batches": ACCUMULATION, **options},
        default_root_dir=folder,
    )


def train(folder):
    """Validates on training rows, which makes a third finding."""
    trainer = trainer_for(folder)
    trainer.fit(Net(width=6), loader(), loader(1, None))
    return trainer


def write(target):
    """From a scratch folder and with a relative log folder, so that the files name no path."""
    target = Path(target).absolute()
    with tempfile.TemporaryDirectory() as scratch:
        os.chdir(scratch)
        train("run").save_checkpoint("last.ckpt")
        shutil.copytree("run/nndebug", target, ignore=shutil.ignore_patterns("*.html"))
        shutil.copy("last.ckpt", target)
        os.chdir(target)


if __name__ == "__main__":
    write(sys.argv[1])
