"""snnTorch's spiking networks, trained through surrogate gradients on digits."""

from functools import partial

import snntorch
import torch
from lightning import seed_everything
from snntorch import functional, spikegen, surrogate
from torch import nn

from wild.round_3._data import digits
from wild.round_3._training import Plain, accuracy, fit, loaders, split

TICKS = 12


class Spiking(nn.Module):
    def __init__(self, first, hidden, neuron, rate_coded=False):
        super().__init__()
        self.first, self.last, self.rate_coded = first, nn.Linear(hidden, 10), rate_coded
        self.hidden_neurons, self.output_neurons = neuron(), neuron()

    def forward(self, x):
        """The output's spikes and potentials, with time first."""
        self.hidden_neurons.reset_mem()
        self.output_neurons.reset_mem()
        ticks = spikegen.rate(x, num_steps=TICKS) if self.rate_coded else [x] * TICKS
        outputs = []
        for tick in ticks:
            spikes = self.hidden_neurons(self.first(tick))[0]
            outputs.append(self.output_neurons(self.last(spikes.flatten(1))))
        spikes, *_, potentials = map(torch.stack, zip(*outputs, strict=True))
        return spikes, potentials


class Classifier(Plain):
    def __init__(self, model, criterion, reads, lr):
        super().__init__(model, lr)
        self.criterion, self.reads = criterion, reads

    def loss(self, x, y):
        return self.criterion(self.model(x)[self.reads], y)


def train(model, criterion, data, lr, reads=0, epochs=10):
    training, held_out = split(*data)
    fit(Classifier(model, criterion, reads, lr), *loaders(training, held_out, 64), epochs=epochs)
    return accuracy(model(held_out[0])[0].sum(0).argmax(1), held_out[1])


def potentials():
    seed_everything(0)
    model = Spiking(nn.Linear(64, 200), 200, partial(snntorch.Leaky, beta=0.95))
    return train(model, functional.ce_rate_loss(), digits(), lr=5e-4, reads=1)


def spike_counts():
    seed_everything(1)
    neuron = partial(snntorch.Synaptic, alpha=0.7, beta=0.8)
    model = Spiking(nn.Linear(64, 128), 128, neuron, rate_coded=True)
    return train(model, functional.mse_count_loss(0.8, 0.2), digits(), lr=2e-3)


def convolutional():
    seed_everything(2)
    neuron = partial(snntorch.Leaky, beta=0.5, spike_grad=surrogate.fast_sigmoid())
    model = Spiking(nn.Conv2d(1, 8, 3), 8 * 36, neuron)
    return train(model, functional.ce_rate_loss(), digits(8), lr=1e-2, epochs=8)


HEALTHY = {"potentials": potentials, "spike_counts": spike_counts, "convolutional": convolutional}
