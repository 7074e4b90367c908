"""Deeplay's applications, on its own components."""

from functools import partial

import deeplay as dl
import torch
from lightning import seed_everything
from torch.utils.data import DataLoader, TensorDataset

from ._data import balls, digits, friedman, shuffled
from ._training import QUIET, accuracy, loaders, split, squared_error


def train(application, *data, epochs):
    dl.Trainer(max_epochs=epochs, enable_checkpointing=False, **QUIET).fit(application, *data)
    application.eval()


def odd_or_even(relabel=lambda y: y):
    seed_everything(0)
    images, digit = digits(side=8)
    (x, y), held_out = split(images, (digit % 2).float().unsqueeze(1))
    body = dl.ConvolutionalNeuralNetwork(1, [16], 16, out_activation=torch.nn.ReLU)
    head = dl.MultiLayerPerceptron(16 * 64, [32], 1, out_activation=torch.nn.Sigmoid)
    model = dl.Sequential(body, dl.Layer(torch.nn.Flatten), head)
    classifier = dl.BinaryClassifier(model, optimizer=dl.RMSprop(lr=1e-3)).create()
    train(classifier, *loaders((x, relabel(y)), held_out, 32), epochs=8)
    return accuracy(classifier(held_out[0]) > 0.5, held_out[1])


def regressor(mean=0.0, spread=1.0):
    seed_everything(1)
    x, y = friedman(2000)
    training, (x, y) = split(x, mean + spread * y.unsqueeze(1))
    application = dl.Regressor(dl.MultiLayerPerceptron(8, [64, 64], 1)).create()
    train(application, *loaders(training, (x, y), 32), epochs=10)
    return squared_error(application(x), y)


def variational_autoencoder():
    seed_everything(2)
    (x,), (held_out,) = split(balls(1200, 16, dims=2)[0])
    vae = dl.VariationalAutoEncoder((16, 16), channels=[8, 16], latent_dim=4).create()
    train(vae, DataLoader(TensorDataset(x, x), 32, shuffle=True), epochs=14)
    return squared_error(vae(held_out)[0], held_out)


def lodestar():
    """Learns to locate a particle from crops without positions."""
    seed_everything(3)
    images, centre = balls(300, 16, dims=2)
    (x, _), (held_out, centre) = split(images + 0.03 * torch.randn_like(images), centre)
    model = dl.ConvolutionalNeuralNetwork(1, [16, 16, 16, 16], 3)
    locator = dl.LodeSTAR(model, n_transforms=4, optimizer=dl.Adam(lr=1e-3)).build()
    train(locator, DataLoader(TensorDataset(x), 8, shuffle=True), epochs=8)
    return squared_error(locator.pooled(held_out), centre)


HEALTHY = {
    "odd_or_even": odd_or_even,
    "regressor": regressor,
    "variational_autoencoder": variational_autoencoder,
    "lodestar": lodestar,
}
PLANTED = {
    "odd_or_even_shuffled": (("labels-unrelated",), partial(odd_or_even, shuffled)),
    "regressor_raw_targets": (("target-scale",), partial(regressor, 250_000.0, 80_000.0)),
}
