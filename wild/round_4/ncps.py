"""The liquid recurrent networks of ncps."""

from functools import partial

import torch
from lightning import seed_everything
from ncps.torch import LTC, CfC
from ncps.wirings import AutoNCP, FullyConnected
from torch.nn import functional as F

from wild.round_3._data import digits
from wild.round_3._training import Plain, accuracy, fit, loaders, split, squared_error


class Tracker(Plain):
    def loss(self, x, y):
        return F.mse_loss(self.model(x)[0], y)


class Reader(Plain):
    def loss(self, x, y):
        return F.cross_entropy(self.model(x)[0][:, -1], y)


def track(build, seed, epochs, lr=0.01):
    """The target is a smoothed copy of the first input, less half of the second."""
    seed_everything(seed)
    x = torch.randn(800, 10, 2)
    lag = torch.arange(10)[:, None] - torch.arange(10)
    y = (0.4 * 0.7**lag).tril() @ (x[..., :1] - 0.5 * x[..., 1:])
    training, held_out = split(x, y)
    model = build()
    fit(Tracker(model, lr), *loaders(training, held_out, 32), epochs=epochs, gradient_clip_val=1)
    return squared_error(model(held_out[0])[0], held_out[1])


def rows_of_digits(batch_first=True):
    seed_everything(2)
    x, y = digits()
    training, held_out = split(x.view(-1, 8, 8), y)
    model = CfC(8, 48, proj_size=10, batch_first=batch_first)
    fit(Reader(model, lr=3e-3), *loaders(training, held_out, 32), epochs=7)
    return accuracy(model(held_out[0])[0][:, -1].argmax(1), held_out[1])


HEALTHY = {
    "ltc": partial(track, lambda: LTC(2, FullyConnected(8, 1)), 0, epochs=12, lr=0.03),
    "wired_cfc": partial(track, lambda: CfC(2, AutoNCP(16, 1)), 1, epochs=10),
    "rows_of_digits": rows_of_digits,
}
PLANTED = {"rows_time_first": (("batch-mixing",), partial(rows_of_digits, batch_first=False))}
