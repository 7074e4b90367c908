"""A conditional random field on top of a tagger, with padded sentences."""

from functools import partial

import torch
from lightning import seed_everything
from torch import nn
from torchcrf import CRF

from wild.data import sentences
from wild.round_3._training import Plain, accuracy, fit, split

from ._training import feed

WORDS, TAGS, LENGTH = 100, 5, 16


class Tagger(Plain):
    def __init__(self, lr, only_the_field=False, batch_first=True):
        super().__init__(nn.LSTM(32, 32, batch_first=batch_first, bidirectional=True), lr)
        self.words = nn.Embedding(WORDS + 1, 32, padding_idx=0)
        self.emit = nn.Sequential(nn.Dropout(0.2), nn.Linear(64, TAGS))
        self.field = CRF(TAGS, batch_first=True)
        self.only_the_field = only_the_field

    def forward(self, words):
        return self.emit(self.model(self.words(words))[0])

    def loss(self, words, tags):
        return -self.field(self(words), tags, words > 0, reduction="mean")

    def configure_optimizers(self):
        trained = self.field if self.only_the_field else self
        return torch.optim.Adam(trained.parameters(), self.lr)


class SummedTagger(Tagger):
    """With the field's default reduction, and plain gradient descent."""

    def loss(self, words, tags):
        return -self.field(self(words), tags, words > 0)

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), self.lr, weight_decay=1e-4)


def tag(kind, seed, lr, **mistake):
    """A quarter of the vocabulary has no tag of its own, and continues the one before."""
    seed_everything(seed)
    words = sentences(2000, LENGTH, WORDS) + 1
    tags = torch.randint(TAGS, (WORDS + 1,))[words]
    for i in range(1, LENGTH):
        tags[:, i] = torch.where(words[:, i] % 4 == 0, tags[:, i - 1], tags[:, i])
    present = torch.arange(LENGTH) < torch.randint(6, LENGTH + 1, (2000, 1))
    training, (words, tags) = split(words * present, tags * present)
    module = kind(lr, **mistake)
    fit(module, *feed(training, (words, tags), 32), epochs=6)
    paths = module.field.decode(module(words), words > 0)
    return accuracy(torch.cat([torch.tensor(path) for path in paths]), tags[words > 0])


tagger = partial(tag, Tagger, 0, 3e-3)

HEALTHY = {"tagger": tagger, "summed": partial(tag, SummedTagger, 1, 0.01)}
PLANTED = {
    "tagger_time_first": (("batch-mixing",), partial(tagger, batch_first=False)),
    "tagger_only_the_field": (("not-in-optimizer",), partial(tagger, only_the_field=True)),
}
