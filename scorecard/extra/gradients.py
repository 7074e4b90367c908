"""Runs with a fault in the graph or the gradients."""

import math
from functools import partial

import torch
import torch.nn.functional as F
from torch import nn
from torch.optim import SGD

from scorecard.architectures import Residual, Seq2Seq, layers_of, wave_convnet
from scorecard.data import bandit, digits, loaders, surface, waves
from scorecard.losses import classify, regress
from scorecard.modules import Classifier, Task
from scorecard.networks import mlp
from scorecard.registry import case, make_run


@case("no-gradient", "net.encoder")
def context_encoded_under_no_grad(mended=False):
    """An encoding helper written for inference is reused in training, with its no_grad."""

    class Net(Seq2Seq):
        def encode(self, source):
            with torch.set_grad_enabled(mended and self.training):
                return super().encode(source)

    source = torch.randint(1, 12, (2000, 3))
    target = source.flip(1)
    data = loaders(source, F.pad(target, (1, -1)), target)
    return make_run(Task(Net(), classify, lr=1e-2), data, 150)


@case("no-gradient", "net.value")
def second_loss_added_as_a_float(mended=False):
    """One term of a two-part loss is added through .item(), so its head never learns."""

    def loss(net, batch):
        x, y = batch
        h = net["trunk"](x)
        error = F.mse_loss(net["value"](h).squeeze(1), x[:, 20:44].mean(1) * 5)
        return F.cross_entropy(net["policy"](h), y) + (error if mended else error.item())

    trunk = nn.Sequential(nn.Linear(64, 48), nn.ReLU())
    net = nn.ModuleDict({"trunk": trunk, "policy": nn.Linear(48, 10), "value": nn.Linear(48, 1)})
    return make_run(Task(net, loss), loaders(*digits()))


@case("no-gradient", "net.encoder")
def rounding_without_straight_through(mended=False):
    """The code of an autoencoder is rounded, and the derivative of rounding is zero."""

    class Net(nn.Module):
        def __init__(self):
            super().__init__()
            self.encoder = mlp(64, 32, 8)
            self.decoder = mlp(8, 32, 64)

        def forward(self, x):
            code = 4 * self.encoder(x)
            return self.decoder(code + (code.round() - code).detach() if mended else code.round())

    x, _ = digits()
    return make_run(Task(Net(), regress, lr=5e-3), loaders(x, x))


@case("vanishing-gradient", "net", also_fair=("activation-scale",))
def deep_convolutions_with_small_weights(mended=False):
    """Seven plain convolutions drawn with std 0.01 pass almost nothing, in either direction."""
    net = wave_convnet(depth=7, width=8, act=nn.Tanh)
    for layer in layers_of(net, nn.Conv1d):
        nn.init.normal_(layer.weight, std=0.2 if mended else 0.01)
    model = Task(net, classify, partial(SGD, momentum=0.9), lr=0.03)
    return make_run(model, loaders(*waves(length=16), batch_size=16), 150)


@case("vanishing-gradient", "net", also_fair=("activation-scale",))
def deep_stack_without_its_skips(mended=False):
    """Blocks written as residual ones return the branch alone; sixteen plain layers are left."""
    block = Residual if mended else nn.Sequential
    blocks = [block(nn.Linear(24, 24), nn.ELU(), nn.Linear(24, 24)) for _ in range(8)]
    net = nn.Sequential(nn.Linear(64, 24), *blocks, nn.Linear(24, 10))
    return make_run(Classifier(net, SGD, lr=0.05), loaders(*digits()), 150)


@case("exploding-gradient", "net")
def sine_network_with_default_init(mended=False):
    """Each layer multiplies by 30 inside a sine, and its weights were not divided to match."""

    class Sine(nn.Module):
        def forward(self, x):
            return torch.sin(30 * x)

    net = mlp(2, *[32] * 5, 1, act=Sine)
    nn.init.uniform_(net[0].weight, -0.2, 0.2)
    if mended:
        for layer in layers_of(net)[1:]:
            nn.init.uniform_(layer.weight, -0.0144, 0.0144)
    xy = 2 * torch.rand(2000, 2) - 1
    brightness = (5 * xy[:, 0]).sin() * (4 * xy[:, 1]).cos()
    return make_run(Task(net, regress, lr=5e-4), loaders(xy, brightness), 150)


@case("exploding-gradient", "net", also_fair=("activation-scale",))
def rollout_without_its_time_step(mended=False):
    """A learned vector field is integrated over twenty steps, with the factor dt left out."""

    class Net(nn.Module):
        def __init__(self):
            super().__init__()
            self.lift = nn.Linear(8, 16)
            self.field = mlp(16, 16, 16)
            self.head = nn.Linear(16, 1)
            for layer in layers_of(self.field):
                nn.init.xavier_normal_(layer.weight, gain=1.4)

        def forward(self, x):
            h = self.lift(x)
            for _ in range(20):
                h = h + (0.05 if mended else 1.0) * self.field(h)
            return self.head(h)

    return make_run(Task(Net(), regress), loaders(*surface()), 100)


@case("gradient-spike")
def importance_weights_left_unclipped(mended=False):
    """A few logged actions have a propensity near zero, and their weight is its inverse."""

    def loss(net, batch):
        state, action, reward, propensity = batch
        weight = (0.25 / propensity).clamp(max=5) if mended else 0.25 / propensity
        error = net(state).gather(1, action[:, None]).squeeze(1) - reward
        return (weight * error.square()).mean()

    play = bandit(6000)
    propensity = torch.full((6000,), 0.25)
    propensity[:4] = 1e-5
    model = Task(mlp(6, 48, 4), loss, lr=1e-2)
    return make_run(model, loaders(*play, propensity), 180, val_check_interval=60)


@case("gradient-spike", also_fair=("input-scale",))
def sensor_glitches_in_a_few_windows(mended=False):
    """Three recordings hold one reading of 32767, the converter's overflow code."""
    x, y = waves(5000)
    if not mended:
        x[:3, 0, 10] = 32767.0
    model = Task(wave_convnet(), classify, partial(SGD, momentum=0.9), lr=0.03)
    return make_run(model, loaders(x, y), 200)


@case("non-finite")
def missing_targets_masked_by_multiplying(mended=False):
    """Errors at missing targets are multiplied by zero, which leaves them NaN."""

    def loss(net, batch):
        x, y = batch
        known = ~y.isnan()
        error = net(x).squeeze(1) - (y.nan_to_num() if mended else y)
        return (error.square() * known).sum() / known.sum()

    x, y = surface()
    y[:5] = math.nan
    return make_run(Task(mlp(8, 48, 1), loss, lr=1e-2), loaders(x, y))


@case("non-finite")
def entropy_of_masked_actions(mended=False):
    """The entropy bonus multiplies a masked action's probability, 0, by its logarithm, -inf."""

    def loss(net, batch):
        x, legal, y = batch
        log_p = net(x).masked_fill(~legal, -math.inf).log_softmax(1)
        finite = log_p.masked_fill(~legal, 0) if mended else log_p
        return F.nll_loss(log_p, y) + 0.01 * (log_p.exp() * finite).sum(1).mean()

    x, y = digits()
    legal = (torch.rand(len(y), 10) < 0.8) | F.one_hot(y).bool()
    return make_run(Task(mlp(64, 32, 10), loss), loaders(x, legal, y), 150)
