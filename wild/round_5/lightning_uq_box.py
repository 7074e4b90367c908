"""Lightning UQ Box's own modules, around its own perceptron."""

from functools import partial

import torch
from lightning import LightningDataModule, seed_everything
from lightning_uq_box import uq_methods as uq
from lightning_uq_box.models import MLP
from torch import nn
from torch.utils.data import DataLoader, StackDataset

from wild.round_3._data import digits, friedman
from wild.round_3._training import accuracy, fit, split, squared_error


class Rows(LightningDataModule):
    """Several methods ask the Trainer's data module how many rows it has."""

    def __init__(self, *parts):
        super().__init__()
        self.training, self.held_out = (StackDataset(input=x, target=y) for x, y in parts)

    def train_dataloader(self):
        return DataLoader(self.training, 64, shuffle=True)

    def val_dataloader(self):
        return DataLoader(self.held_out, 64)


def train(module, x, y, epochs):
    training, (x, y) = split(x, y)
    fit(module, Rows(training, (x, y)), epochs=epochs)
    return module.predict_step(x)["pred"], y


def regress(module, epochs=20, mean=0.0, spread=1.0):
    x, y = friedman(1600)
    return squared_error(*train(module, x, mean + spread * y.unsqueeze(1), epochs))


def classify(module, epochs=15):
    scores, y = train(module, *digits(), epochs)
    return accuracy(scores.argmax(1), y)


def perceptron(outputs):
    return MLP(n_inputs=8, n_hidden=[50, 50], n_outputs=outputs, activation_fn=nn.Tanh())


def mean_and_variance(**units):
    seed_everything(0)
    return regress(uq.MVERegression(perceptron(2), burnin_epochs=5), **units)


def evidential():
    seed_everything(1)
    return regress(uq.DER(perceptron(4)))


def bayesian():
    seed_everything(2)
    module = uq.BNN_VI_ELBO_Regression(
        perceptron(2),
        uq.NLL(),
        burnin_epochs=5,
        num_mc_samples_train=3,
        num_mc_samples_test=10,
        optimizer=partial(torch.optim.Adam, lr=3e-3),
    )
    return regress(module, epochs=15)


def deep_kernel():
    seed_everything(3)
    optimizer = partial(torch.optim.Adam, lr=1e-2)
    return regress(uq.DKLRegression(perceptron(8), 20, optimizer=optimizer), epochs=12)


def dropout():
    seed_everything(4)
    model = MLP(dropout_p=0.2, n_inputs=64, n_hidden=[100, 100], n_outputs=10)
    return classify(uq.MCDropoutClassification(model, 10, nn.CrossEntropyLoss()))


def spectral_gaussian_process():
    seed_everything(5)
    features = MLP(n_inputs=64, n_hidden=[100], n_outputs=64)
    module = uq.SNGPClassification(
        features, nn.CrossEntropyLoss(), num_targets=10, num_random_features=256
    )
    return classify(module)


HEALTHY = {
    "mean_and_variance": mean_and_variance,
    "evidential": evidential,
    "bayesian": bayesian,
    "deep_kernel": deep_kernel,
    "dropout": dropout,
    "spectral_gaussian_process": spectral_gaussian_process,
}
PLANTED = {
    "mean_and_variance_raw_targets": (
        ("target-scale",),
        partial(mean_and_variance, mean=40_000.0, spread=9_000.0),
    ),
}
