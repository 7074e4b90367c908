"""PEFT's low-rank adapters, which carry a network from upright digits over to transposed ones."""

from functools import partial

import torch
from lightning import seed_everything
from peft import LoraConfig, get_peft_model
from torch import nn

from ._data import digits
from ._training import Plain, accuracy, fit, loaders, split


class Classifier(Plain):
    def loss(self, x, y):
        return nn.functional.cross_entropy(self.model(x), y)


class OnProbabilities(Plain):
    def loss(self, x, y):
        return nn.functional.cross_entropy(self.model(x).softmax(1), y)


def pretrained(x, y):
    """Stands for a downloaded network, so it is trained outside Lightning."""
    layers = [nn.Linear(64, 128), nn.ReLU(), nn.Linear(128, 128), nn.ReLU(), nn.Linear(128, 10)]
    network = nn.Sequential(nn.Flatten(), *layers)
    optimizer = torch.optim.Adam(network.parameters(), lr=3e-3)
    for rows in torch.randint(len(x), (200, 64)):
        nn.functional.cross_entropy(network(x[rows]), y[rows]).backward()
        optimizer.step()
        optimizer.zero_grad()
    return network


def lora(kind=Classifier):
    seed_everything(0)
    images, labels = digits(side=8)
    training, (x, y) = split(images.mT.contiguous(), labels)
    config = LoraConfig(target_modules=["1", "3"], modules_to_save=["5"], lora_dropout=0.05)
    model = get_peft_model(pretrained(training[0].mT, training[1]), config)
    fit(kind(model, lr=2e-3), *loaders(training, (x, y), 32), epochs=10)
    return accuracy(model(x).argmax(1), y)


HEALTHY = {"lora": lora}
PLANTED = {"lora_softmax": (("double-softmax",), partial(lora, OnProbabilities))}
