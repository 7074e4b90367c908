"""mlcolvar's collective variables, on a particle that hops between two wells."""

import torch
from lightning import seed_everything
from mlcolvar.cvs import AutoEncoderCV, DeepLDA, DeepTDA, DeepTICA
from mlcolvar.data import DictDataset, DictModule
from mlcolvar.utils.timelagged import create_timelagged_dataset

from ._training import fit, squared_error


def trajectory(frames=4000):
    """Eight distances in nanometres, which mix the slow coordinate with fast ones, and the well."""
    well = (torch.rand(frames) < 0.02).cumsum(0) % 2
    slow = 2.0 * well - 1 + 0.35 * torch.randn(frames)
    position = torch.stack([slow, torch.randn(frames), 0.5 * torch.randn(frames)], 1)
    distances = 0.3 * torch.cdist(position, 1.5 * torch.randn(8, 3))
    return distances + 0.02 * torch.randn_like(distances), well.float()


def separation(cv, x, well):
    correlation = torch.corrcoef(torch.stack([cv(x)[:, 0], well]))[0, 1]
    return {"correlation with the well": correlation.abs().item(), "guessing": 0.0}


def supervised(cv, batch_size, epochs):
    x, well = trajectory()
    dataset = DictDataset({"data": x[:3000], "labels": well[:3000]})
    fit(cv, DictModule(dataset, batch_size=batch_size), epochs=epochs)
    return separation(cv, x[3000:], well[3000:])


def deep_lda():
    seed_everything(0)
    return supervised(DeepLDA([8, 30, 30, 5], n_states=2), batch_size=0, epochs=400)


def deep_tda():
    seed_everything(1)
    cv = DeepTDA(2, 1, target_centers=[-7, 7], target_sigmas=[0.2, 0.2], layers=[8, 24, 12, 1])
    return supervised(cv, batch_size=256, epochs=50)


def deep_tica():
    seed_everything(2)
    x, well = trajectory()
    cv = DeepTICA([8, 15, 15, 2], n_cvs=1, options={"nn": {"activation": "tanh"}})
    fit(cv, DictModule(create_timelagged_dataset(x[:3000], lag_time=5)), epochs=200)
    return separation(cv, x[3000:], well[3000:])


def autoencoder():
    seed_everything(3)
    x, _ = trajectory()
    cv = AutoEncoderCV([8, 20, 20, 2])
    fit(cv, DictModule(DictDataset({"data": x[:3000]}), batch_size=128), epochs=25)
    return squared_error(cv.encode_decode(x[3000:]), x[3000:])


HEALTHY = {
    "deep_lda": deep_lda,
    "deep_tda": deep_tda,
    "deep_tica": deep_tica,
    "autoencoder": autoencoder,
}
