"""Runs in which gradients are missing, badly scaled or not finite."""

import torch
import torch.nn.functional as F
from torch import nn
from torch.optim import SGD
from torch.utils.checkpoint import checkpoint

from scorecard.data import digits, loaders, surface
from scorecard.held_out.parts import Mixer, records, seasons
from scorecard.losses import regress
from scorecard.modules import Classifier, Task
from scorecard.networks import mlp
from scorecard.registry import case, make_run


@case("no-gradient", "net.body")
def reentrant_checkpoint_on_the_raw_input(mended=False):
    """A reentrant checkpoint wraps the first layers, whose input requires no gradient."""

    class Net(Mixer):
        def forward(self, rows):
            return self.head(checkpoint(self.body, rows, use_reentrant=not mended).mean(1))

    return make_run(Classifier(Net(), lr=1e-2), loaders(*digits(8, 8)), 120)


@case("no-gradient", "net.condition")
def modulation_computed_and_thrown_away(mended=False):
    """Features are modulated with mul, as if it worked in place, and the result is dropped."""

    class Net(nn.Module):
        def __init__(self):
            super().__init__()
            self.features = nn.Linear(6, 24)
            self.condition = nn.Embedding(12, 24)
            self.head = mlp(24, 24, 1, act=nn.GELU)

        def forward(self, x, site):
            h = self.features(x)
            modulated = h.mul(self.condition(site))
            return self.head(modulated if mended else h)

    site, effect = records(fields=1)
    x = torch.randn(len(site), 6)
    data = loaders(x, site[:, 0], x[:, 0] * effect + 0.7 * x[:, 1])
    return make_run(Task(Net(), regress, lr=1e-2), data)


@case("vanishing-gradient", also_fair=("activation-scale",))
def highway_gates_biased_the_wrong_way(mended=False):
    """The transform gates of a deep highway network start at +3, not -3, which shuts the carry."""

    class Highway(nn.Module):
        def __init__(self, width):
            super().__init__()
            self.transform, self.gate = nn.Linear(width, width), nn.Linear(width, width)
            nn.init.constant_(self.gate.bias, -3.0 if mended else 3.0)

        def forward(self, h):
            return torch.lerp(h, self.transform(h).tanh(), self.gate(h).sigmoid())

    net = nn.Sequential(nn.Linear(64, 24), *(Highway(24) for _ in range(20)), nn.Linear(24, 10))
    return make_run(Classifier(net, SGD, lr=0.2), loaders(*digits()), 120)


@case("exploding-gradient", "net.rnn", also_fair=("saturated-units",))
def recurrent_range_misses_a_zero(mended=False):
    """An RNN starts uniform in +-0.8, not +-0.08, and gradients grow back through time."""

    class Net(nn.Module):
        def __init__(self, bound):
            super().__init__()
            self.rnn = nn.RNN(1, 48, batch_first=True)
            self.head = nn.Linear(48, 1)
            for parameter in self.rnn.parameters():
                nn.init.uniform_(parameter, -bound, bound)

        def forward(self, x):
            return self.head(self.rnn(x)[0][:, -1])

    model = Task(Net(0.08 if mended else 0.8), regress)
    return make_run(model, loaders(*seasons(length=48)), 120)


@case("non-finite")
def blank_pixels_divided_by_their_deviation(mended=False):
    """Each pixel is standardised on its own, and those that are always blank become 0 / 0."""
    x, y = digits()
    x = (8 * (x + 0.6)).round()
    x = (x - x.mean(0)) / (x.std(0) + (1.0 if mended else 0.0))
    return make_run(Classifier(mlp(64, 32, 10, act=nn.Mish), SGD, lr=0.1), loaders(x, y), 120)


@case("non-finite")
def variance_head_without_softplus(mended=False):
    """A predicted variance is unconstrained, and its logarithm is NaN once it turns negative."""

    def loss(net, batch):
        x, y = batch
        mean, raw = net(x).unbind(1)
        variance = F.softplus(raw + 1) if mended else raw + 1
        return (variance.log() + (y - mean).square() / variance).mean() / 2

    model = Task(mlp(8, 48, 2), loss, lr=1e-2)
    return make_run(model, loaders(*surface(noise=0.2)), 250)
