"""Sine networks, which fit one picture or one sound from coordinates."""

import math

import torch
from lightning import seed_everything
from siren_pytorch import SirenNet, SirenWrapper
from sklearn.datasets import load_sample_image
from torch.nn import functional as F

from wild.data import batches
from wild.round_3._training import Plain, fit, split, squared_error

from ._training import OwnLoss, feed


class Field(Plain):
    def loss(self, where, value):
        return F.mse_loss(self.model(where), value)


def picture():
    """The whole picture is the only batch."""
    seed_everything(0)
    pixels = torch.tensor(load_sample_image("flower.jpg")).permute(2, 0, 1)[None] / 255
    image = F.interpolate(pixels, 32, mode="area")
    model = SirenWrapper(SirenNet(2, 64, 3, num_layers=3), 32, 32)
    fit(OwnLoss(model), batches(image, size=1), epochs=300)
    return {"squared error": model(image).item(), "guessing": image.var((2, 3)).mean().item()}


def sound():
    seed_everything(1)
    t = 2 * torch.rand(8000, 1) - 1
    chirp = torch.sin(2 * math.pi * (5 * t + 1.5 * t**2)) * torch.exp(-t.square())
    training, (t, chirp) = split(t, chirp + 0.05 * torch.randn_like(t))
    module = Field(SirenNet(1, 64, 1, num_layers=3))
    fit(module, *feed(training, (t, chirp), 128), epochs=8)
    return squared_error(module.model(t), chirp)


HEALTHY = {"picture": picture, "sound": sound}
