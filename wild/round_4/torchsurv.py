"""TorchSurv's losses for censored times, around a small network."""

from functools import partial

from lightning import seed_everything
from torch import nn
from torchsurv.loss.cox import neg_partial_log_likelihood
from torchsurv.loss.weibull import neg_log_likelihood_weibull
from torchsurv.metrics.cindex import ConcordanceIndex

from wild.round_3._training import Plain, fit, loaders, split

from ._data import patients


class Cox(Plain):
    outputs, sign = 1, 1

    def loss(self, x, event, time):
        return neg_partial_log_likelihood(self.model(x), event, time)


class Weibull(Plain):
    outputs, sign = 2, -1  # The first output is the log scale, which falls with risk.

    def loss(self, x, event, time):
        return neg_log_likelihood_weibull(self.model(x), event, time)


class Exponential(Weibull):
    outputs = 1


def train(kind, seed, lr=1e-2, scored_first=False):
    seed_everything(seed)
    training, held_out = split(*patients(3200))
    layers = [nn.BatchNorm1d(9)]
    for inputs, outputs in (9, 32), (32, 64):
        layers += [nn.Linear(inputs, outputs), nn.ReLU(), nn.Dropout(0.2)]
    model = nn.Sequential(*layers, nn.Linear(64, kind.outputs))
    if scored_first:  # For a baseline, and never put back.
        model.eval()(held_out[0])
    fit(kind(model, lr), *loaders(training, held_out, 128), epochs=12)
    x, event, time = held_out
    concordance = ConcordanceIndex()(kind.sign * model(x)[:, 0].detach(), event, time)
    return {"concordance": concordance.item(), "guessing": 0.5}


HEALTHY = {
    "cox": partial(train, Cox, 0),
    "weibull": partial(train, Weibull, 1, lr=3e-3),
    "exponential": partial(train, Exponential, 2),
}
PLANTED = {"weibull_left_in_eval": (("eval-mode",), partial(HEALTHY["weibull"], scored_first=True))}
