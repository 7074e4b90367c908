"""Runs with a fault in the gradients."""

from functools import partial

import torch
from torch import nn
from torch.optim import SGD
from torch.utils.data import DataLoader, TensorDataset

from scorecard.architectures import RecurrentClassifier
from scorecard.data import digits, loaders, surface, topics, waves
from scorecard.losses import classify, regress
from scorecard.modules import Classifier, ManualTask, Task
from scorecard.networks import mlp
from scorecard.registry import case, make_run


@case("gradients-not-zeroed", "net.0")
def only_the_head_is_cleared(mended):
    """zero_grad is still called on the head alone, as when the body was frozen."""

    class Model(ManualTask):
        def training_step(self, batch, batch_idx):
            (self.net if mended else self.net[-1]).zero_grad()
            self.manual_backward(super().training_step(batch, batch_idx))
            self.optimizers().step()

    return make_run(Model(mlp(64, 32, 10), classify, SGD, lr=0.5), loaders(*digits()), 120)


@case("exploding-gradient", "net.rnn")
def relu_recurrence_with_too_much_gain(mended):
    """A ReLU recurrence starts with a gain of 2.5, so its state grows at every one of 24 steps."""

    class Net(nn.Module):
        def __init__(self):
            super().__init__()
            self.rnn = nn.RNN(1, 24, nonlinearity="relu", batch_first=True)
            self.head = nn.Linear(24, 4)
            nn.init.orthogonal_(self.rnn.weight_hh_l0, gain=1.0 if mended else 2.5)

        def forward(self, x):
            return self.head(self.rnn(x.transpose(1, 2))[0][:, -1])

    return make_run(Classifier(Net()), loaders(*waves()), 60)


@case("vanishing-gradient", "net.rnn")
def last_state_read_after_long_padding(mended):
    """Short texts are padded on the right, and the last state has forgotten them."""

    class Net(RecurrentClassifier):
        def forward(self, tokens):
            states = self.rnn(self.embed(tokens))[0]
            last = (tokens != 0).sum(1) - 1 if mended else -1
            return self.head(states[torch.arange(len(tokens)), last])

    x, y = topics(length=6)
    data = loaders(nn.functional.pad(x, (0, 34)), y)
    return make_run(Classifier(Net(nn.RNN, width=12)), data, 100)


@case("gradient-spike")
def outlier_target_throws_sgd_for_good(mended):
    """After the batch with one huge target, the gradient stays almost as large."""
    x, y = surface()
    if not mended:
        y[100] = 5000.0
    model = Task(mlp(8, 32, 1, act=nn.Tanh), regress, partial(SGD, momentum=0.9), 0.02)
    return make_run(model, loaders(x, y), 165)


@case("gradient-spike")
def late_outlier_after_large_first_updates(mended):
    """SGD's first updates are large and harmless. The fortieth batch holds a missing-value code."""
    x, y = surface(2400)
    y = 3 + 0.3 * y
    if not mended:
        y[1280] = 999.0
    data = DataLoader(TensorDataset(x[:2000], y[:2000]), 32), loaders(x, y)[1]
    model = Task(mlp(8, 16, 1, act=nn.Tanh), regress, partial(SGD, momentum=0.9), 0.05)
    return make_run(model, data, 62)
