"""TabM, whose k members share weights and are each trained on the target."""

from functools import partial

import torch
from lightning import seed_everything
from rtdl_num_embeddings import LinearReLUEmbeddings, PiecewiseLinearEmbeddings, compute_bins
from tabm import TabM
from torch.nn import functional as F

from wild.round_3._data import digits, friedman, standardised
from wild.round_3._training import Plain, accuracy, fit, loaders, split, squared_error

from ._data import households

SIZES = {"k": 8, "d_block": 96}


class Members(Plain):
    def loss(self, *batch):
        out = self.model(*batch[:-1]).flatten(0, 1)
        y = batch[-1].repeat_interleave(self.model.k)
        return F.mse_loss(out[:, 0], y) if y.is_floating_point() else F.cross_entropy(out, y)

    def configure_optimizers(self):
        return torch.optim.AdamW(self.parameters(), lr=2e-3, weight_decay=3e-4)


class Unsqueezed(Members):
    def loss(self, *batch):
        out = self.model(*batch[:-1]).flatten(0, 1)
        return F.mse_loss(out, batch[-1].repeat_interleave(self.model.k))


def train(module, *tensors, epochs):
    training, held_out = split(*tensors)
    fit(module, *loaders(training, held_out, 128), epochs=epochs, gradient_clip_val=1.0)
    return module.model(*held_out[:-1]).mean(1), held_out[-1]


def classifier():
    seed_everything(0)
    model = TabM.make(n_num_features=64, d_out=10, **SIZES)
    logits, y = train(Members(model), *digits(), epochs=20)
    return accuracy(logits.argmax(1), y)


def embedded(kind=Members):
    seed_everything(1)
    model = TabM.make(n_num_features=8, num_embeddings=LinearReLUEmbeddings(8), d_out=1, **SIZES)
    return squared_error(*train(kind(model), *friedman(5000), epochs=8))


def piecewise_mini():
    seed_everything(2)
    numbers, categories, y = households(5000)
    numbers = standardised(numbers)
    pieces = PiecewiseLinearEmbeddings(
        compute_bins(numbers[:4000]), 16, activation=False, version="B"
    )
    model = TabM.make(
        n_num_features=6,
        cat_cardinalities=[3, 5, 12],
        num_embeddings=pieces,
        d_out=1,
        arch_type="tabm-mini",
        **SIZES,
    )
    return squared_error(*train(Members(model), numbers, categories, y, epochs=9))


HEALTHY = {"classifier": classifier, "embedded": embedded, "piecewise_mini": piecewise_mini}
PLANTED = {"embedded_unsqueezed": (("loss-broadcast",), partial(embedded, Unsqueezed))}
