"""Runs with a fault in the graph or the gradients."""

from functools import partial

import torch
import torch.nn.functional as F
from torch import nn
from torch.optim import SGD

from scorecard.architectures import Residual
from scorecard.data import digits, loaders, surface
from scorecard.losses import regress
from scorecard.modules import Classifier, Task
from scorecard.networks import mlp
from scorecard.registry import case, make_run


@case("no-gradient", "net.encoder")
def latent_drawn_with_sample(mended=False):
    """A VAE-like model draws its code with sample(), which unlike rsample() has no gradient."""

    class Net(nn.Module):
        def __init__(self):
            super().__init__()
            self.encoder = mlp(64, 48, 8)
            self.decoder = mlp(8, 48, 64)

        def forward(self, x):
            posterior = torch.distributions.Normal(self.encoder(x), 0.1)
            return self.decoder(posterior.rsample() if mended else posterior.sample())

    x, _ = digits()
    return make_run(Task(Net(), regress), loaders(x, x), 150)


@case("vanishing-gradient", "net", also_fair=("activation-scale",))
def gates_multiplied_through_depth(mended=False):
    """Eight gated layers with no carry path each pass a fraction of the gradient."""

    class Gated(nn.Module):
        def __init__(self):
            super().__init__()
            self.value, self.gate = nn.Linear(24, 24), nn.Linear(24, 24)

        def forward(self, x):
            gate = self.gate(x).sigmoid()
            out = gate * self.value(x).tanh()
            return out + (1 - gate) * x if mended else out

    net = nn.Sequential(nn.Linear(64, 24), *(Gated() for _ in range(8)), nn.Linear(24, 10))
    model = Classifier(net, partial(SGD, momentum=0.9), lr=0.1)
    return make_run(model, loaders(*digits()), 200)


@case("exploding-gradient", "net")
def sixty_batchnorm_layers_without_skips(mended=False):
    """Activations stay at unit scale, but each normalised layer amplifies the gradient."""
    block = Residual if mended else nn.Sequential
    blocks = [block(nn.BatchNorm1d(24), nn.ReLU(), nn.Linear(24, 24)) for _ in range(60)]
    net = nn.Sequential(nn.Linear(64, 24), *blocks, nn.Linear(24, 10))
    return make_run(Classifier(net, lr=2e-3), loaders(*digits(), batch_size=48, n_train=1536), 60)


@case("gradient-spike")
def relative_error_of_tiny_targets(mended=False):
    """The loss divides by the target, and four targets are almost zero."""

    def loss(net, batch):
        x, y = batch
        return ((net(x).squeeze(1) - y).abs() / y.clamp(min=0.5 if mended else 1e-9)).mean()

    x, y = surface(5000)
    y = (0.4 * y + 1).exp()
    y[:4] = 1e-5
    return make_run(Task(mlp(8, 48, 1), loss, lr=1e-2), loaders(x, y), 200)


@case("non-finite")
def unused_branch_of_where(mended=False):
    """torch.where picks the safe branch, but the other one's NaN gradient still comes through."""

    def loss(net, batch):
        out = net(batch["features"]).squeeze(1)
        root = (out.clamp(min=1) if mended else out).sqrt()
        return F.mse_loss(torch.where(out > 1, 2 * root - 1, out), batch["target"])

    x, y = surface()
    return make_run(Task(mlp(8, 32, 1), loss, lr=1e-2), loaders(features=x, target=y), 150)
