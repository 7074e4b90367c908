"""The temporal convolutional network of pytorch-tcn."""

from functools import partial

import torch
from lightning import seed_everything
from pytorch_tcn import TCN
from torch import nn
from torch.nn import functional as F

from wild.data import sentences
from wild.round_3._data import waves
from wild.round_3._training import Plain, accuracy, fit, loaders, split, squared_error

from ._data import cycle, drifting, windows


class Forecaster(Plain):
    def loss(self, x, y):
        return F.mse_loss(self.model(x[:, None])[:, 0], y)


class Classifier(Plain):
    def loss(self, x, y):
        return F.cross_entropy(self.model(x).mean(-1), y)


class Speller(Plain):
    def __init__(self, model):
        super().__init__(model, lr=3e-3)
        self.embedding = nn.Embedding(60, 24)

    def forward(self, tokens):
        return self.model(self.embedding(tokens).transpose(1, 2))

    def loss(self, tokens):
        return F.cross_entropy(self(tokens[:, :-1]), tokens[:, 1:])


class Unshifted(Speller):
    def loss(self, tokens):
        return F.cross_entropy(self(tokens), tokens)


def forecaster():
    seed_everything(0)
    series = cycle(8000, 24) + 0.6 * drifting(8000) + 0.3 * torch.randn(8000)
    training, held_out = split(*windows(series, 32))
    model = TCN(1, [16] * 3, output_projection=1)
    fit(Forecaster(model, lr=3e-3), *loaders(training, held_out, 32), epochs=6)
    return squared_error(model(held_out[0][:, None])[:, 0, -1], held_out[1][:, -1])


def classifier():
    seed_everything(1)
    training, held_out = split(*waves(2000))
    model = TCN(1, [16] * 3, causal=False, use_norm="batch_norm", output_projection=3)
    fit(Classifier(model), *loaders(training, held_out, 32), epochs=6)
    return accuracy(model(held_out[0]).mean(-1).argmax(1), held_out[1])


def next_word(output_activation=None, kind=Speller):
    seed_everything(2)
    training, held_out = split(sentences(2000, 21, 60))
    settings = {"output_projection": 60, "output_activation": output_activation}
    module = kind(TCN(24, [32] * 2, use_skip_connections=True, use_gate=True, **settings))
    fit(module, *loaders(training, held_out, 32), epochs=6)
    return accuracy(module(held_out[0][:, :-1]).argmax(1), held_out[0][:, 1:])


HEALTHY = {"forecaster": forecaster, "classifier": classifier, "next_word": next_word}
PLANTED = {
    "next_word_unshifted": (("target-leak", "future-leak"), partial(next_word, kind=Unshifted)),
    "next_word_softmax": (("double-softmax",), partial(next_word, "softmax")),
}
