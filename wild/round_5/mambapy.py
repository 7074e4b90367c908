"""Mamba blocks, as a language model and as a reader of waveforms."""

from functools import partial

from lightning import seed_everything
from mambapy.mamba import Mamba, MambaConfig, RMSNorm
from torch import nn
from torch.nn import functional as F

from wild.data import sentences
from wild.round_3._data import waves
from wild.round_3._training import Plain, accuracy, fit, split, squared_error

from ._training import feed

WORDS = 64


def blocks(first, outputs):
    body = Mamba(MambaConfig(d_model=24, n_layers=2, d_state=8))
    return nn.Sequential(first, body, RMSNorm(24), nn.Linear(24, outputs))


class NextWord(Plain):
    def loss(self, x, y):
        return F.cross_entropy(self.model(x).flatten(0, 1), y.flatten())


class Loudness(Plain):
    def loss(self, x, y):
        return F.mse_loss(self.model(x)[:, -1], y)


def language(is_shifted=True):
    seed_everything(0)
    text = sentences(1200, 17, WORDS)
    data = split(text[:, :-1], text[:, 1:] if is_shifted else text[:, :-1])
    module = NextWord(blocks(nn.Embedding(WORDS, 24), WORDS), 3e-3)
    fit(module, *feed(*data, 16), epochs=4, gradient_clip_val=1.0)
    return accuracy(module.model(text[-240:, :-1]).argmax(2), text[-240:, 1:])


def loudness(shape=(-1, 1)):
    seed_everything(1)
    x = waves(1200, 16)[0].transpose(1, 2)
    level = x.new_empty(1200, 1, 1).normal_()
    training, (x, y) = split(x * (0.5 * level).exp(), level.view(shape))
    module = Loudness(blocks(nn.Linear(1, 24), 1), 3e-3)
    fit(module, *feed(training, (x, y), 16), epochs=4)
    return squared_error(module.model(x)[:, -1], y)


HEALTHY = {"language": language, "loudness": loudness}
PLANTED = {
    "language_unshifted": (("target-leak", "future-leak"), partial(language, is_shifted=False)),
    "loudness_flat_targets": (("loss-broadcast",), partial(loudness, shape=(-1,))),
}
