"""DeepInverse's networks, physics and losses, with and without clean images."""

from functools import partial

import deepinv as dinv
import torch
from lightning import seed_everything

from wild.data import digits
from wild.round_3._training import Plain, fit

from ._training import feed, restoration

SIDE = 16


class Reconstructor(Plain):
    def __init__(self, model, physics, terms, lr):
        super().__init__(model, lr)
        self.physics, self.terms = physics, terms

    def loss(self, x, y):
        parts = {"x": x, "y": y, "physics": self.physics, "model": self.model}
        x_net = self.model(y, self.physics)
        return sum(term(x_net=x_net, **parts).mean() for term in self.terms)


def reconstruct(model, physics, *terms, epochs=4, lr=1e-3):
    x, clean = digits(400, SIDE)[0], digits(64, SIDE, held_out=True)[0]
    seen = physics(clean)
    module = Reconstructor(model, physics, terms, lr)
    fit(module, *feed((x, physics(x)), (clean, seen), 8), epochs=epochs)
    return restoration(model(seen, physics), physics.A_adjoint(seen), clean)


def small_dncnn(depth=5):
    return dinv.models.DnCNN(1, 1, depth=depth, nf=16, pretrained=None)


def small_unet():
    return dinv.models.ArtifactRemoval(dinv.models.UNet(channels_per_scale=[8, 16], scales=2))


def inpainting(lr=1e-3):
    seed_everything(0)
    physics = dinv.physics.Inpainting((1, SIDE, SIDE), mask=0.5)
    return reconstruct(small_unet(), physics, dinv.loss.SupLoss(), epochs=6, lr=lr)


def equivariant():
    seed_everything(1)
    physics = dinv.physics.Inpainting((1, SIDE, SIDE), mask=0.7)
    terms = dinv.loss.MCLoss(), dinv.loss.EILoss(dinv.transform.Shift())
    return reconstruct(dinv.models.ArtifactRemoval(small_dncnn()), physics, *terms, epochs=5)


def stein():
    seed_everything(2)
    physics = dinv.physics.Denoising(dinv.physics.GaussianNoise(0.2))
    model = dinv.models.ArtifactRemoval(small_dncnn())
    return reconstruct(model, physics, dinv.loss.SureGaussianLoss(0.2), epochs=5)


def unfolded():
    seed_everything(3)
    kernel = torch.full((1, 1, 3, 3), 1 / 9)
    physics = dinv.physics.Blur(kernel, "circular", noise_model=dinv.physics.GaussianNoise(0.05))
    model = dinv.optim.PGD(
        data_fidelity=dinv.optim.L2(),
        prior=dinv.optim.PnP(small_dncnn(depth=3)),
        stepsize=[1.0] * 3,
        sigma_denoiser=0.05,
        max_iter=3,
        unfold=True,
        trainable_params=["stepsize"],
    )
    return reconstruct(model, physics, dinv.loss.SupLoss())


HEALTHY = {
    "inpainting": inpainting,
    "equivariant": equivariant,
    "stein": stein,
    "unfolded": unfolded,
}
PLANTED = {"inpainting_low_rate": (("lr-too-low",), partial(inpainting, lr=1e-7))}
