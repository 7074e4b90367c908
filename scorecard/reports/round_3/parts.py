"""Data and models that the round's programs share."""

from itertools import pairwise

import lightning as L
import torch
import torch.nn.functional as F
from sklearn.datasets import load_digits
from torch import nn
from torch.utils.data import DataLoader, TensorDataset


def loader(*tensors, batch_size=64, **arguments):
    return DataLoader(TensorDataset(*tensors), batch_size=batch_size, **arguments)


def loaders(*tensors, train, batch_size=64):
    """A shuffled loader of the first ``train`` rows, and an ordered one of the rest."""
    return (
        loader(*(t[:train] for t in tensors), batch_size=batch_size, shuffle=True),
        loader(*(t[train:] for t in tensors), batch_size=batch_size),
    )


def digits():
    """The 8x8 digits in random order, as flat rows in [0, 1], and their labels."""
    x, y = load_digits(return_X_y=True)
    order = torch.randperm(len(y))
    return torch.tensor(x / 16, dtype=torch.float32)[order], torch.tensor(y)[order]


def digit_loaders():
    """Standardised digits: 20 batches for training and 517 rows for validation."""
    x, y = digits()
    return loaders((x - x[:1280].mean()) / x[:1280].std(), y, train=1280)


def regression(rows, features=8):
    """Normal features and a noisy, mildly nonlinear target of about unit variance."""
    x = torch.randn(rows, features)
    y = x @ F.normalize(torch.randn(features), dim=0) + 0.5 * torch.sin(2 * x[:, 0])
    return x, y + 0.2 * torch.randn(rows)


def mlp(*widths):
    layers = []
    for n_in, n_out in pairwise(widths):
        layers += [nn.Linear(n_in, n_out), nn.ReLU()]
    return nn.Sequential(*layers[:-1])


def logged(trainer, *names):
    """The last logged value of each name."""
    return {name: float(trainer.callback_metrics[name]) for name in names}


class Classifier(L.LightningModule):
    """Trains a network of logits with cross-entropy and Adam."""

    def __init__(self, net, lr=3e-3):
        super().__init__()
        self.net = net
        self.lr = lr

    def forward(self, x):
        return self.net(x)

    def step(self, batch, stage):
        x, y = batch
        logits = self(x)
        loss = F.cross_entropy(logits, y)
        self.log(f"{stage}_loss", loss)
        self.log(f"{stage}_acc", (logits.argmax(1) == y).float().mean())
        return loss

    def training_step(self, batch, batch_idx):
        return self.step(batch, "train")

    def validation_step(self, batch, batch_idx):
        self.step(batch, "val")

    def test_step(self, batch, batch_idx):
        self.step(batch, "test")

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters(), lr=self.lr)
