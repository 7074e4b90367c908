"""Pythae's autoencoders, with their default networks and losses."""

from functools import partial

from lightning import seed_everything
from pythae import models

from wild.data import digits
from wild.round_3._training import Plain, fit, squared_error

from ._training import feed

SIDE = 16


class Autoencoder(Plain):
    def loss(self, x):
        return self.model({"data": x}, epoch=self.current_epoch, dataset_size=1600).loss


def encode(model, config, seed, lr=1e-3, **settings):
    seed_everything(seed)
    module = Autoencoder(model(config(input_dim=(1, SIDE, SIDE), **settings)), lr)
    x, held_out = digits(1600, SIDE)[0], digits(256, SIDE, held_out=True)[0]
    fit(module, *feed([x], [held_out], 64), epochs=14)
    return squared_error(module.model({"data": held_out}).recon_x, held_out)


variational = partial(encode, models.VAE, models.VAEConfig, 0, reconstruction_loss="bce")

HEALTHY = {
    "variational": variational,
    "total_correlation": partial(
        encode, models.BetaTCVAE, models.BetaTCVAEConfig, 1, reconstruction_loss="bce", beta=2.0
    ),
    "wasserstein": partial(encode, models.WAE_MMD, models.WAE_MMD_Config, 2),
    "quantised": partial(
        encode, models.VQVAE, models.VQVAEConfig, 3, latent_dim=16, num_embeddings=128, use_ema=True
    ),
    "planar_flows": partial(
        encode, models.VAE_LinNF, models.VAE_LinNF_Config, 4, reconstruction_loss="bce"
    ),
}
PLANTED = {"variational_high_rate": (("lr-too-high",), partial(variational, lr=0.05))}
