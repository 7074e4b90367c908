"""Data and models that the round's programs share."""

from itertools import pairwise

import lightning as L
import torch
import torch.nn.functional as F
from sklearn.datasets import load_digits
from torch import nn
from torch.utils.data import DataLoader, TensorDataset


def loader(*tensors, batch_size=32, **arguments):
    return DataLoader(TensorDataset(*tensors), batch_size=batch_size, **arguments)


def loaders(*tensors, n_train, batch_size=32):
    """A shuffled loader of the first ``n_train`` rows, and an ordered one of the rest."""
    train = loader(*(t[:n_train] for t in tensors), batch_size=batch_size, shuffle=True)
    return train, loader(*(t[n_train:] for t in tensors), batch_size=batch_size)


def digits(size=8):
    """Shuffled digits as (N, 1, size, size) images in [0, 1], and their labels."""
    data = load_digits()
    images = torch.tensor(data.images, dtype=torch.float32)[:, None] / 16
    if size != 8:
        images = F.interpolate(images, size=size, mode="bilinear")
    order = torch.randperm(len(images))
    return images[order], torch.tensor(data.target)[order]


def mlp(*widths, dropout=0.0):
    layers = []
    for n_in, n_out in pairwise(widths[:-1]):
        layers += [nn.Linear(n_in, n_out), nn.ReLU()]
        if dropout:
            layers.append(nn.Dropout(dropout))
    return nn.Sequential(*layers, nn.Linear(*widths[-2:]))


def psnr(image, reference):
    return -10 * F.mse_loss(image, reference).log10()


class AdamModule(L.LightningModule):
    """A module that Adam trains at the rate ``lr``."""

    lr = 3e-3

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters(), lr=self.lr)


class Classifier(AdamModule):
    """Cross-entropy training of ``model``."""

    def __init__(self, model):
        super().__init__()
        self.model = model

    def forward(self, x):
        return self.model(x)

    def training_step(self, batch, _):
        x, y = batch
        loss = F.cross_entropy(self(x), y)
        self.log("train_loss", loss)
        return loss

    def validation_step(self, batch, _):
        x, y = batch
        logits = self(x)
        self.log("val_loss", F.cross_entropy(logits, y))
        self.log("val_acc", (logits.argmax(1) == y).float().mean())
