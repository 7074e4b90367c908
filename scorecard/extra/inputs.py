"""Runs with a fault in the data."""

from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader, Dataset, IterableDataset

from scorecard.architectures import RecurrentClassifier, UNet
from scorecard.data import (
    as_dataclass,
    bandit,
    diabetes,
    digits,
    loaders,
    standardise,
    strokes,
    surface,
    topics,
    waves,
)
from scorecard.losses import action_value, classify, regress, segment
from scorecard.modules import Classifier, FineTuner, Regressor, Task
from scorecard.networks import convnet, mlp, tiny_bert
from scorecard.registry import case, make_run


@dataclass
class Window:
    history: torch.Tensor
    following: torch.Tensor


@case("input-scale", also_fair=("activation-scale", "exploding-gradient"))
def unet_on_raw_pixel_values(mended=False):
    """Images stay in 0..255 because the array was wrapped in a tensor without a transform."""
    image, mask = strokes()
    pixels = (255 * (image + 1) / 3).clamp(0, 255).round()
    data = loaders(image=(pixels - 85) / 70 if mended else pixels, mask=mask, batch_size=16)
    return make_run(Task(UNet(), segment, lr=5e-3), data, 150)


@case("input-scale")
def pixels_divided_twice(mended=False):
    """The transform already gave 0..1, and the data set divides by 255 again."""
    x, y = digits(1, 8, 8)
    x = (x + 0.6) / 2
    net = nn.Sequential(nn.Conv2d(1, 8, 3), nn.ReLU(), nn.Flatten(), nn.Linear(288, 10))
    return make_run(Classifier(net), loaders(x if mended else x / 255, y), 150)


@case("input-scale", also_fair=("saturated-units",))
def year_column_left_raw(mended=False):
    """One column among standardised ones holds the calendar year."""
    x, y = surface()
    year = torch.randint(1990, 2025, (len(x), 1)).float()
    features = torch.cat([x, standardise(year) if mended else year], 1)
    return make_run(Regressor(mlp(9, 48, 48, 1, act=nn.Tanh)), loaders(features=features, target=y))


@case("constant-target")
def mask_truncated_to_zero(mended=False):
    """Masks stored as 0 and 1 are divided by 255 and cast to integers: all is background."""

    def loss(net, batch):
        return F.cross_entropy(net(batch["image"]), batch["mask"])

    image, mask = strokes()
    right = loaders(image=image, mask=mask[:, 0].long(), batch_size=16)
    wrong = loaders(image=image, mask=(mask[:, 0] / 255).long(), batch_size=16)
    model = Task(UNet(outputs=2), loss, lr=1e-2)
    return make_run(model, right if mended else wrong, 120, test=right[1])


@case("constant-target")
def label_lookup_falls_to_default(mended=False):
    """The label table's keys are lower case and the file's are not; every lookup gives class 0."""
    x, y = topics()
    names = ["World", "Sport", "Business", "Science"]
    table = {name if mended else name.lower(): i for i, name in enumerate(names)}
    labels = torch.tensor([table.get(names[i], 0) for i in y.tolist()])
    data = loaders(input_ids=x, labels=labels, batch_size=16)
    return make_run(FineTuner(tiny_bert()), data, 100, test=loaders(input_ids=x, labels=y)[1])


@case("target-leak")
def target_column_among_features(mended=False):
    """The features are the whole table, from which the target was never dropped."""
    x, y = diabetes()
    features = x if mended else torch.cat([x[:, :4], y[:, None], x[:, 4:]], 1)
    model = Regressor(mlp(features.size(1), 16, 1), lr=5e-3)
    return make_run(model, loaders(features=features, target=y), 150)


@case("target-leak")
def oversampled_before_the_split(mended=False):
    """Rows are duplicated first and split afterwards, so validation rows are training rows."""
    x, y = surface(400, noise=0.5)
    rows = torch.randint(400, (2000,))
    if mended:
        rows = torch.cat([torch.randint(300, (1744,)), torch.randint(300, 400, (256,))])
    return make_run(Task(mlp(8, 64, 64, 1), regress, lr=1e-2), loaders(x[rows], y[rows]), 250)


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


@case("repeated-batch", also_fair=("overfitting",))
def generator_reseeded_for_each_batch(mended=False):
    """The function that draws a batch seeds its own generator, so it always draws the same."""

    class Replay(IterableDataset):
        def __iter__(self):
            for step in range(200):
                rng = torch.Generator().manual_seed(step if mended else 42)
                rows = torch.randint(2000, (32,), generator=rng)
                yield tuple(column[rows] for column in play)

    play = bandit()
    data = DataLoader(Replay(), batch_size=None), loaders(*play)[1]
    return make_run(Task(mlp(6, 48, 4), action_value, lr=1e-2), data, val_check_interval=50)


@case("repeated-batch", also_fair=("overfitting",))
def offset_never_advances(mended=False):
    """A data set of ready-made batches divides the index by the batch size to find its offset."""

    class Batches(Dataset):
        def __len__(self):
            return 30

        def __getitem__(self, index):
            start = index * 48 if mended else index // 48
            return x[start : start + 48], y[start : start + 48]

    x, y = digits(1, 8, 8)
    data = DataLoader(Batches(), batch_size=None), loaders(x, y)[1]
    return make_run(Classifier(convnet()), data, 150)


@case("labels-unrelated")
def features_and_targets_shuffled_apart(mended=False):
    """Features and targets are each shuffled by a call of their own."""
    x, y = surface(4000)
    first, second = torch.randperm(4000), torch.randperm(4000)
    data = loaders(features=x[first], target=y[first if mended else second])
    return make_run(Regressor(mlp(8, 32, 32, 1)), data, 250)


@case("labels-unrelated")
def header_row_shifts_the_labels(mended=False):
    """The label file's first row is skipped as a header, so each text has the next one's label."""
    x, y = topics(4000)
    data = loaders(x[:-1], y[:-1] if mended else y[1:])
    return make_run(Task(RecurrentClassifier(), classify), data)
