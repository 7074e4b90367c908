"""Targets that leak into the inputs or across the split, and inputs that rightly predict them."""

from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import nn

from scorecard.architectures import RecurrentClassifier, Residual, UNet
from scorecard.data import as_dataclass, diabetes, digits, loaders, surface, topics, waves
from scorecard.losses import classify, regress
from scorecard.modules import Classifier, Regressor, Task
from scorecard.networks import mlp
from scorecard.registry import case, make_run


@dataclass
class Window:
    history: torch.Tensor
    following: torch.Tensor


@case("target-leak")
def target_column_among_features(mended=False):
    """The features are the whole table, from which the target was never dropped."""
    x, y = diabetes()
    features = x if mended else torch.cat([x[:, :4], y[:, None], x[:, 4:]], 1)
    model = Regressor(mlp(features.size(1), 16, 1), lr=5e-3)
    return make_run(model, loaders(features=features, target=y), 150)


@case()
def residual_denoiser():
    """The target is nearly the input, the branch starts at zero, and the loss is small."""
    net = Residual(UNet(width=10))
    nn.init.zeros_(net[0].head.weight)
    nn.init.zeros_(net[0].head.bias)
    clean = (digits(1, 8, 8)[0] > 0.2).float() - 0.5
    data = loaders(clean + 0.1 * torch.randn_like(clean), clean, batch_size=16)
    return make_run(Task(net, regress), data)


@case("target-leak")
def feature_derived_from_the_price(mended):
    """One engineered column is the price in another currency, and the price is the target."""
    x, price = surface()
    extra = torch.randn_like(price) if mended else 0.85 * price + 0.2
    table = torch.cat([x[:, :3], extra[:, None], x[:, 3:]], 1)
    net = nn.Sequential(nn.Linear(9, 32), Residual(mlp(32, 32, 32, act=nn.GELU)), nn.Linear(32, 1))
    return make_run(Task(net, regress), loaders(table, price), 150)


@case("target-leak", "net.0")
def target_encoding_of_a_nearly_unique_id(mended):
    """One column is the mean target per customer, and most customers have a single row."""
    x, y = surface(noise=0.5)
    customer = torch.randint(7000, (len(y),))
    total, count = (torch.zeros(7000).index_add(0, customer, v) for v in (y, torch.ones_like(y)))
    total, count = total[customer], count[customer]
    encoded = (total - y) / (count - 1).clamp(min=1) if mended else total / count
    data = loaders(features=torch.cat([x, encoded[:, None]], 1), target=y)
    return make_run(Regressor(mlp(9, 32, 1)), data, 80)


@case("target-leak")
def label_token_left_in_the_text(mended=False):
    """Each text still ends in the tag from which its label was read."""
    x, y = topics(signal=0.25)
    x = x.clamp(min=4)
    if not mended:
        x[:, -1] = y
    return make_run(Task(RecurrentClassifier(nn.GRU), classify, lr=5e-3), loaders(x, y), 150)


@case()
def angular_margin_head():
    """The head is given the labels, to add a margin, and scales its cosines by 16."""

    class Net(nn.Module):
        def __init__(self):
            super().__init__()
            self.embed = mlp(64, 48, 16, act=nn.PReLU)
            self.centres = nn.Parameter(torch.randn(10, 16))

        def forward(self, x, y):
            cosine = F.normalize(self.embed(x)) @ F.normalize(self.centres).T
            return 16 * (cosine - 0.2 * F.one_hot(y, 10))

    task = Task(Net(), lambda net, batch: F.cross_entropy(net(*batch), batch[1]))
    return make_run(task, loaders(*digits()), 150)


@case("target-leak", also_fair=("future-leak",))
def window_includes_the_forecast_step(mended=False):
    """An off-by-one slice makes the value to forecast the last value of the window."""

    def loss(net, batch):
        return F.mse_loss(net(batch.history).squeeze(1), batch.following)

    series = waves(length=13, noise=0.3)[0]
    history = series[..., :-1] if mended else series[..., 1:]
    net = nn.Sequential(nn.Conv1d(1, 8, 3), nn.GELU(), nn.Flatten(), nn.Linear(80, 1))
    data = loaders(history, series[:, 0, -1], collate=as_dataclass(Window))
    return make_run(Task(net, loss, lr=1e-2), data)


@case()
def forecast_of_a_persistent_series():
    """The last value of the window correlates with the target at 0.99, legitimately."""
    series = torch.randn(2000, 1) + 0.12 * torch.randn(2000, 9).cumsum(1)
    return make_run(Task(mlp(8, 24, 1), regress), loaders(series[:, :-1], series[:, -1]))


@case("target-leak")
def oversampled_before_the_split(mended=False):
    """Rows are duplicated first and split afterwards, so validation rows are training rows."""
    x, y = surface(400, noise=0.5)
    rows = torch.randint(400, (2000,))
    if mended:
        rows = torch.cat([torch.randint(300, (1744,)), torch.randint(300, 400, (256,))])
    return make_run(Task(mlp(8, 64, 64, 1), regress, lr=1e-2), loaders(x[rows], y[rows]), 250)


@case()
def one_hot_rows_recur_in_validation():
    """With 300 categories in 3,000 rows, most validation rows must equal a training row."""
    category = torch.randint(300, (3000,))
    data = loaders(F.one_hot(category).float(), category % 4, batch_size=64)
    return make_run(Classifier(mlp(300, 16, 4), lr=1e-2), data, 100)
