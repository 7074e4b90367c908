"""Data and models that the round's programs share."""

from itertools import pairwise

import lightning as L
import torch
import torch.nn.functional as F
from sklearn.datasets import load_digits
from torch import nn
from torch.utils.data import DataLoader, TensorDataset


def digits():
    """Training and validation pairs of flat 8x8 digits, scaled to [0, 1], and their labels."""
    pixels, labels = load_digits(return_X_y=True)
    order = torch.randperm(len(labels), generator=torch.Generator().manual_seed(7))
    x, y = torch.tensor(pixels).float()[order] / 16, torch.tensor(labels)[order]
    return (x[:1280], y[:1280]), (x[1280:], y[1280:])


def loader(tensors, batch_size=64, shuffle=False):
    return DataLoader(TensorDataset(*tensors), batch_size, shuffle=shuffle)


def loaders(train, val, batch_size=64):
    return loader(train, batch_size, shuffle=True), loader(val, batch_size)


def mlp(*widths, dropout=0.0):
    layers = [nn.Linear(*widths[:2])]
    for fan_in, fan_out in pairwise(widths[1:]):
        layers.append(nn.ReLU())
        if dropout:
            layers.append(nn.Dropout(dropout))
        layers.append(nn.Linear(fan_in, fan_out))
    return nn.Sequential(*layers)


def accuracy(scores, labels):
    return (scores.argmax(-1) == labels).float().mean()


def logged(trainer, *names):
    """The last logged value of each name."""
    return {name: trainer.callback_metrics[name] for name in names}


class Learner(L.LightningModule):
    """Minimises ``self.loss(*batch)`` with Adam, and logs it for training and validation."""

    def __init__(self, net, lr=3e-3):
        super().__init__()
        self.net = net
        self.lr = lr

    def forward(self, *inputs):
        return self.net(*inputs)

    def loss(self, x, y):
        return F.cross_entropy(self(x), y)

    def training_step(self, batch, batch_idx):
        loss = self.loss(*batch)
        self.log("train_loss", loss)
        return loss

    def validation_step(self, batch, batch_idx):
        self.log("val_loss", self.loss(*batch))

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters(), self.lr)


class Classifier(Learner):
    """A learner that also logs its validation accuracy."""

    def validation_step(self, batch, batch_idx):
        x, y = batch
        logits = self(x)
        self.log_dict({"val_loss": F.cross_entropy(logits, y), "val_acc": accuracy(logits, y)})

    def test_step(self, batch, batch_idx):
        x, y = batch
        self.log("test_acc", accuracy(self(x), y))
