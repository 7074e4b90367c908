"""Inputs far from unit scale, and raw inputs that the model rescales itself."""

from dataclasses import dataclass

import torch
import torch.nn.functional as F
from sklearn.datasets import load_breast_cancer
from torch import nn
from torch.optim import SGD

from scorecard.architectures import UNet, VisionTransformer
from scorecard.data import (
    as_dataclass,
    digits,
    loaders,
    shuffled,
    standardise,
    strokes,
    surface,
    waves,
)
from scorecard.losses import regress, segment
from scorecard.modules import Classifier, Regressor, Task
from scorecard.networks import mlp
from scorecard.registry import case, make_run


@dataclass
class Recording:
    signal: torch.Tensor
    label: torch.Tensor


@case(
    "input-scale",
    also_fair=("activation-scale", "dead-units", "exploding-gradient"),
    essential=True,
)
def raw_tabular_features(mended=False):
    """Columns that reach the thousands go into the network unscaled."""
    x, y = shuffled(load_breast_cancer())
    model = Classifier(mlp(30, 32, 32, 2), SGD, lr=0.02)
    return make_run(model, loaders(standardise(x) if mended else x, y))


@case()
def raw_columns_into_batchnorm():
    """Columns reach the thousands, and the first layer normalises them."""
    net = nn.Sequential(nn.BatchNorm1d(30), *mlp(30, 16, 2))
    return make_run(Classifier(net), loaders(*shuffled(load_breast_cancer()), batch_size=24), 100)


@case("input-scale", also_fair=("saturated-units",))
def year_column_left_raw(mended=False):
    """One column among standardised ones holds the calendar year."""
    x, y = surface()
    year = torch.randint(1990, 2025, (len(x), 1)).float()
    features = torch.cat([x, standardise(year) if mended else year], 1)
    return make_run(Regressor(mlp(9, 48, 48, 1, act=nn.Tanh)), loaders(features=features, target=y))


@case()
def counts_with_a_poisson_loss():
    """Inputs are raw integer ids and counts, logged inside the model, and targets are skewed."""

    class Net(nn.Module):
        def __init__(self):
            super().__init__()
            self.store = nn.Embedding(2000, 4)
            self.body = mlp(5, 24, 1)

        def forward(self, store, visits):
            return self.body(torch.cat([self.store(store), visits.log1p()[:, None] - 5], 1))

    def loss(net, batch):
        rate = net(batch["store"], batch["visits"]).squeeze(1)
        return F.poisson_nll_loss(rate, batch["sales"], full=True)

    store, visits = 100 * torch.randint(20, (2400,)), (5 + torch.randn(2400)).exp().round()
    sales = torch.poisson(visits**0.7 * (0.03 + store / 20_000))
    return make_run(Task(Net(), loss, lr=5e-3), loaders(store=store, visits=visits, sales=sales))


@case("input-scale", also_fair=("activation-scale", "exploding-gradient"))
def unet_on_raw_pixel_values(mended=False):
    """Images stay in 0..255 because the array was wrapped in a tensor without a transform."""
    image, mask = strokes()
    pixels = (255 * (image + 1) / 3).clamp(0, 255).round()
    data = loaders(image=(pixels - 85) / 70 if mended else pixels, mask=mask, batch_size=16)
    return make_run(Task(UNet(), segment, lr=5e-3), data, 150)


@case()
def raw_pixels_rescaled_in_the_model():
    """Batches hold bytes in 0..255, and the model's first step rescales them."""

    class Net(VisionTransformer):
        def forward(self, image):
            return super().forward(image / 127.5 - 1)

    x, y = digits(1, 8, 8)
    return make_run(Classifier(Net(), lr=5e-3), loaders(((x + 0.6) * 127).byte(), y), 150)


@case("input-scale")
def pixels_divided_twice(mended=False):
    """The transform already gave 0..1, and the data set divides by 255 again."""
    x, y = digits(1, 8, 8)
    x = (x + 0.6) / 2
    net = nn.Sequential(nn.Conv2d(1, 8, 3), nn.ReLU(), nn.Flatten(), nn.Linear(288, 10))
    return make_run(Classifier(net), loaders(x if mended else x / 255, y), 150)


@case("input-scale", also_fair=("activation-scale",))
def byte_statistics_applied_to_unit_images(mended):
    """Images in 0..1 are normalised with a mean and deviation meant for 0..255."""
    x, y = digits(1, 8, 8)
    mean, std = (0.3, 0.38) if mended else (77.0, 97.0)
    return make_run(Classifier(VisionTransformer()), loaders(((x + 0.6) / 2 - mean) / std, y), 120)


@case("input-scale", also_fair=("saturated-units", "activation-scale"))
def audio_in_integer_units(mended=False):
    """16-bit samples are cast to float without being divided, and go into a GRU."""

    class Net(nn.Module):
        def __init__(self):
            super().__init__()
            self.rnn = nn.GRU(4, 24, batch_first=True)
            self.head = nn.Linear(24, 4)

        def forward(self, signal):
            return self.head(self.rnn(signal.view(len(signal), -1, 4))[1][0])

    def loss(net, batch):
        return F.cross_entropy(net(batch.signal), batch.label)

    x, y = waves()
    data = loaders(x if mended else (8000 * x).round(), y, collate=as_dataclass(Recording))
    return make_run(Task(Net(), loss, lr=1e-2), data, 150)


@case()
def series_normalised_per_window():
    """Levels in the hundreds are removed inside the model and added back to its forecast."""

    class Net(nn.Sequential):
        def forward(self, window):
            mean, std = window.mean(1, keepdim=True), window.std(1, keepdim=True)
            return super().forward((window - mean) / std) * std + mean

    series = 5 * waves(noise=0.2)[0][:, 0] + 100 + 400 * torch.rand(1600, 1)
    return make_run(Task(Net(mlp(20, 48, 4)), regress), loaders(series[:, :20], series[:, 20:]))
