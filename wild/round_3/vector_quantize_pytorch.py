"""vector-quantize-pytorch's quantisers, in the middle of a small autoencoder."""

from functools import partial

import torch
from lightning import seed_everything
from torch import nn
from vector_quantize_pytorch import FSQ, VectorQuantize

from ._data import digits
from ._training import Plain, fit, loaders, split, squared_error


class Autoencoder(Plain):
    def __init__(self, quantiser, width):
        super().__init__(quantiser)
        self.encoder = nn.Sequential(
            nn.Conv2d(1, 16, 3, padding=1), nn.MaxPool2d(2), nn.GELU(), nn.Conv2d(16, width, 1)
        )
        self.decoder = nn.Sequential(
            nn.Upsample(scale_factor=2),
            nn.Conv2d(width, 16, 3, padding=1),
            nn.GELU(),
            nn.Conv2d(16, 1, 3, padding=1),
        )

    def forward(self, images):
        quantised, _indices, *commitment = self.model(self.encoder(images))
        return self.decoder(quantised), commitment

    def loss(self, images):
        rebuilt, commitment = self(images)
        return nn.functional.l1_loss(rebuilt, images) + sum(commitment)


class EncoderOnly(Autoencoder):
    def configure_optimizers(self):
        return torch.optim.Adam(self.encoder.parameters(), lr=self.lr)


def train(module):
    training, (x,) = split(2 * digits(side=8)[0] - 1)
    fit(module, *loaders(training, (x,), 32), epochs=12)
    return squared_error(module(x)[0], x)


def moving_codebook():
    seed_everything(0)
    return train(Autoencoder(VectorQuantize(16, codebook_size=64, accept_image_fmap=True), 16))


def finite_scalars(kind=Autoencoder):
    seed_everything(1)
    return train(kind(FSQ([8, 6, 5]), 3))


HEALTHY = {"moving_codebook": moving_codebook, "finite_scalars": finite_scalars}
PLANTED = {
    "finite_scalars_encoder_only": (("not-in-optimizer",), partial(finite_scalars, EncoderOnly))
}
