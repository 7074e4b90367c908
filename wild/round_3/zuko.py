"""Zuko's density models, trained by maximum likelihood."""

from functools import partial

import torch
import zuko
from lightning import seed_everything
from sklearn.datasets import make_moons

from ._data import standardised
from ._training import Plain, fit, loaders, split


class Density(Plain):
    def loss(self, x, context=None):
        return -self.model(context).log_prob(x).mean()


def train(model, *tensors, epochs, lr=1e-3):
    training, held_out = split(*tensors)
    module = Density(model, lr)
    fit(module, *loaders(training, held_out, 64), epochs=epochs)
    gaussian = torch.distributions.Normal(training[0].mean(0), training[0].std(0))
    guessing = -gaussian.log_prob(held_out[0]).sum(1).mean()
    return {"loss": module.loss(*held_out).item(), "guessing": guessing.item()}


def splines(lr=1e-3):
    seed_everything(0)
    x = standardised(torch.tensor(make_moons(4000, noise=0.05, random_state=0)[0]).float())
    flow = zuko.flows.NSF(2, transforms=3, hidden_features=(64, 64))
    return train(flow, x, epochs=6, lr=lr)


def posterior():
    """Of a simulator's three parameters, given what it put out."""
    seed_everything(1)
    theta = 2 * torch.rand(5000, 3) - 1
    a, b, c = theta.T
    seen = torch.stack([a + b * c, b**2, torch.sin(2 * c), a - b], 1) + 0.05 * torch.randn(5000, 4)
    return train(zuko.flows.MAF(3, context=4), theta, seen, epochs=7)


HEALTHY = {"splines": splines, "posterior": posterior}
PLANTED = {"splines_high_rate": (("lr-too-high",), partial(splines, lr=0.2))}
