"""Mistakes in the graph and its gradients."""

from functools import partial

import torch
from torch import nn
from torch.optim import SGD

from scorecard.architectures import RecurrentClassifier, UNet, layers_of
from scorecard.data import VOCAB, bandit, digits, loaders, strokes, topics, waves
from scorecard.losses import action_value, classify
from scorecard.modules import Classifier, ManualTask, Task
from scorecard.networks import mlp
from scorecard.registry import case, make_run


@case("no-gradient", "net.cell")
def state_detached_after_the_last_step(mended):
    """Truncated backpropagation detaches the state after each chunk, the last one included."""

    class Net(nn.Module):
        def __init__(self):
            super().__init__()
            self.cell, self.head = nn.GRUCell(8, 24), nn.Linear(24, 10)

        def forward(self, rows):
            state = None
            for i, row in enumerate(rows.unbind(1), 1):
                state = self.cell(row, state)
                if i == 4 or (i == 8 and not mended):
                    state = state.detach()
            return self.head(state)

    return make_run(Classifier(Net(), lr=1e-2), loaders(*digits(8, 8)), 100)


@case("non-finite")
def dice_loss_without_smoothing(mended):
    """A Dice loss with no smoothing term divides zero by zero for the few empty masks."""

    def dice(net, batch):
        p, mask = net(batch["image"]).sigmoid(), batch["mask"]
        smooth = 1.0 if mended else 0.0
        overlap = (p * mask).sum((1, 2, 3)) + smooth
        recall = overlap / (mask.sum((1, 2, 3)) + smooth)
        precision = overlap / (p.sum((1, 2, 3)) + smooth)
        return (1 - 2 * precision * recall / (precision + recall)).mean()

    image, mask = strokes()
    image[[200, 900]], mask[[200, 900]] = -0.6, 0
    return make_run(Task(UNet(), dice, lr=1e-2), loaders(image=image, mask=mask), 100)


@case("vanishing-gradient", "net", also_fair=("activation-scale",))
def output_gain_given_to_every_layer(mended):
    """The orthogonal gain of 0.01, meant for a policy's last layer, is used for all five."""
    net = mlp(6, 32, 32, 32, 32, 4, act=nn.Tanh)
    for layer in layers_of(net):
        nn.init.orthogonal_(layer.weight, 1.0 if mended and layer is not net[-1] else 0.01)
        nn.init.zeros_(layer.bias)
    task = Task(net, action_value, partial(SGD, momentum=0.9), 0.02)
    return make_run(task, loaders(*bandit()))


@case("exploding-gradient", "net", also_fair=("saturated-units",))
def hand_written_recurrence_from_randn(mended):
    """A hand-written recurrence has unscaled weights, and is chaotic over 24 steps."""

    class Net(nn.Module):
        def __init__(self):
            super().__init__()
            self.read, self.head = nn.Linear(1, 32), nn.Linear(32, 4)
            self.recurrent = nn.Parameter(torch.randn(32, 32) * (0.15 if mended else 1.0))

        def forward(self, wave):
            state = wave.new_zeros(len(wave), 32)
            for drive in self.read(wave.transpose(1, 2)).unbind(1):
                state = torch.tanh(drive + state @ self.recurrent)
            return self.head(state)

    return make_run(Classifier(Net(), lr=2e-3), loaders(*waves()), 180)


@case("unregistered-parameter", "net.factors")
def parameter_scaled_after_wrapping(mended):
    """nn.Parameter(...) * 0.1 is a plain tensor, so the token factors are never trained."""

    class Net(nn.Module):
        def __init__(self):
            super().__init__()
            start = torch.randn(VOCAB, 8)
            self.factors = nn.Parameter(start * 0.1) if mended else nn.Parameter(start) * 0.1
            self.head = nn.Linear(8, 4)

        def forward(self, tokens):
            return self.head(self.factors[tokens].mean(1))

    class Model(Classifier):
        def backward(self, loss):
            # The usual answer to "trying to backward through the graph a second time".
            loss.backward(retain_graph=True)

    return make_run(Model(Net(), lr=1e-2), loaders(*topics()), 150)


@case("gradients-not-zeroed")
def accumulation_clears_on_an_impossible_remainder(mended):
    """Hand-written accumulation steps every second batch, and its test for clearing never holds."""

    class Model(ManualTask):
        def training_step(self, batch, batch_idx):
            self.manual_backward(self.loss(self.net, batch) / 2)
            if batch_idx % 2 == 1:
                self.optimizers().step()
            if batch_idx % 2 + 1 == (2 if mended else 0):
                self.optimizers().zero_grad()

    model = Model(RecurrentClassifier(nn.RNN), classify, partial(SGD, momentum=0.9), 0.05)
    return make_run(model, loaders(*topics()), 100)
