"""Neural ODEs, solved by torchdiffeq."""

from functools import partial

import torch
from lightning import seed_everything
from torch import nn
from torch.nn import functional as F
from torchdiffeq import odeint, odeint_adjoint

from wild.round_3._data import digits
from wild.round_3._training import Plain, accuracy, fit, loaders, split, squared_error


class Field(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.net = nn.Sequential(nn.Linear(width, 50), nn.Tanh(), nn.Linear(50, width))

    def forward(self, _time, state):
        return self.net(state)


def swing(_time, state):
    angle, speed = state.unbind(-1)
    return torch.stack([speed, -2 * angle.sin() - 0.2 * speed], -1)


class Paths(Plain):
    def __init__(self, solve):
        super().__init__(Field(2), lr=3e-3)
        self.solve = solve

    def forward(self, start):
        return self.solve(self.model, start, torch.linspace(0, 1, 5)).transpose(0, 1)

    def loss(self, start, path):
        return F.l1_loss(self(start), path)

    def configure_optimizers(self):
        return torch.optim.RMSprop(self.parameters(), lr=self.lr)


class Classifier(Plain):
    def __init__(self):
        super().__init__(Field(32), lr=3e-3)
        self.encode, self.head = nn.Linear(64, 32), nn.Linear(32, 10)

    def flow(self, x):
        span = torch.tensor([0.0, 1.0])
        return odeint(self.model, self.encode(x), span, rtol=1e-3, atol=1e-3)[-1]

    def loss(self, x, y):
        return F.cross_entropy(self.head(self.flow(x)), y)


class Detached(Classifier):
    def flow(self, x):
        return super().flow(x).detach()


def pendulum(solve, seed, epochs):
    seed_everything(seed)
    start = torch.randn(2000, 2)
    path = odeint(swing, start, torch.linspace(0, 1, 5)).transpose(0, 1)
    training, held_out = split(start, path + 0.03 * torch.randn_like(path))
    module = Paths(solve)
    fit(module, *loaders(training, held_out, 64), epochs=epochs)
    return squared_error(module(held_out[0]), held_out[1])


def classifier(kind=Classifier):
    seed_everything(2)
    training, held_out = split(*digits())
    module = kind()
    fit(module, *loaders(training, held_out, 64), epochs=10)
    return accuracy(module.head(module.flow(held_out[0])).argmax(1), held_out[1])


HEALTHY = {
    "pendulum": partial(pendulum, partial(odeint, method="rk4"), 0, epochs=14),
    "pendulum_adjoint": partial(pendulum, partial(odeint_adjoint, rtol=1e-3, atol=1e-4), 1, 5),
    "classifier": classifier,
}
PLANTED = {"classifier_detached": (("no-gradient",), partial(classifier, Detached))}
