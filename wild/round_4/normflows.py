"""The normalizing flows of normflows, fitted to samples or to a known density."""

from functools import partial

import normflows as nf
import torch
from lightning import seed_everything
from sklearn.datasets import make_moons
from torch.utils.data import DataLoader

from wild.round_3._data import standardised
from wild.round_3._training import Plain, fit, loaders, split


class Likelihood(Plain):
    def loss(self, x):
        return self.model.forward_kld(x)

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters(), lr=self.lr, weight_decay=1e-5)


class DecayedEachStep(Likelihood):
    """With a factor that was meant for epochs."""

    def configure_optimizers(self):
        optimizer = super().configure_optimizers()
        decay = torch.optim.lr_scheduler.ExponentialLR(optimizer, gamma=0.7)
        return [optimizer], [{"scheduler": decay, "interval": "step"}]


class Variational(Plain):
    def training_step(self, _batch):
        loss = self.model.reverse_kld(256)
        self.log("train_loss", loss)
        return loss


def couplings(count):
    layers = []
    for _ in range(count):
        shift_and_scale = nf.nets.MLP([1, 64, 64, 2], init_zeros=True)
        layers += [nf.flows.AffineCouplingBlock(shift_and_scale), nf.flows.Permute(2, mode="swap")]
    return layers


def moons(layers, kind, epochs):
    x = standardised(torch.tensor(make_moons(4800, noise=0.07, random_state=0)[0]).float())
    training, held_out = split(x)
    module = kind(nf.NormalizingFlow(nf.distributions.DiagGaussian(2), layers))
    fit(module, *loaders(training, held_out, 128), epochs=epochs)
    guessing = -torch.distributions.Normal(0, 1).log_prob(held_out[0]).sum(1).mean()
    return {"loss": module.loss(*held_out).item(), "guessing": guessing.item()}


def real_nvp(kind=Likelihood):
    seed_everything(0)
    return moons(couplings(8), kind, epochs=16)


def splines():
    seed_everything(1)
    layers = []
    for _ in range(3):
        spline = nf.flows.AutoregressiveRationalQuadraticSpline(2, 1, 32)
        layers += [spline, nf.flows.LULinearPermute(2)]
    return moons(layers, Likelihood, epochs=7)


def planar():
    seed_everything(2)
    layers = [nf.flows.Planar((2,)) for _ in range(8)]
    target = nf.distributions.TwoModes(2, 0.1)
    model = nf.NormalizingFlow(nf.distributions.DiagGaussian(2), layers, target)
    guessing = model.reverse_kld(2000).item()
    fit(Variational(model, lr=1e-2), DataLoader(range(400)), epochs=1)
    return {"loss": model.reverse_kld(2000).item(), "guessing": guessing}


HEALTHY = {"real_nvp": real_nvp, "splines": splines, "planar": planar}
PLANTED = {"real_nvp_decayed_each_step": (("lr-schedule",), partial(real_nvp, DecayedEachStep))}
