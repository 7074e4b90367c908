"""Runs with a fault in the data."""

import torch
from torch import nn
from torch.optim import SGD
from torch.utils.data import ConcatDataset, DataLoader, Dataset, StackDataset

from scorecard.architectures import wave_convnet
from scorecard.data import digits, loaders, standardise, topics, waves
from scorecard.held_out.parts import Forecaster, Mixer, SetNet, clouds, seasons
from scorecard.losses import regress
from scorecard.modules import Classifier, FineTuner, Task
from scorecard.networks import mlp, tiny_bert
from scorecard.registry import case, make_run


@case("input-scale")
def power_spectrum_without_its_logarithm(mended=False):
    """Spectra go in as linear power, with peaks in the tens of thousands."""
    x, y = waves(noise=0.8)
    power = torch.fft.rfft(20 * x[:, 0]).abs().square()
    spectrum = standardise(power.log1p()) if mended else power
    return make_run(Classifier(mlp(13, 32, 32, 4, act=nn.GELU)), loaders(spectrum, y), 150)


@case("input-scale")
def particle_positions_in_metres(mended=False):
    """Point sets a few micrometres across are fed in metres."""
    points, y = clouds()
    return make_run(Classifier(SetNet()), loaders(points if mended else 1e-6 * points, y), 150)


@case("constant-target")
def label_closure_binds_the_last_class(mended=False):
    """Each class's data set labels its rows by a lambda that reads the finished loop's variable."""

    class Folder(Dataset):
        def __init__(self, images, label):
            self.images, self.label = images, label

        def __len__(self):
            return len(self.images)

        def __getitem__(self, i):
            return self.images[i], self.label()

    x, y = digits(8, 8)
    _, test = loaders(x, y)

    def folders(x, y):
        return ConcatDataset(
            Folder(x[y == c], (lambda c=c: c) if mended else (lambda: c))  # noqa: B023
            for c in range(10)
        )

    train = DataLoader(folders(x[:-256], y[:-256]), 32, shuffle=True)
    val = DataLoader(folders(x[-256:], y[-256:]), 128)
    return make_run(Classifier(Mixer(), lr=1e-2), (train, val), 120, test=test)


@case("target-leak")
def gaps_filled_with_the_mean_of_the_class(mended=False):
    """A mostly missing lab value is imputed per diagnosis, so the filler gives the label away."""
    y = torch.randint(2, (2000,))
    x = torch.randn(2000, 8) + 0.5 * (y[:, None] - 0.5)
    lab = torch.randn(2000) + 1.5 * (y - 0.5)
    known = torch.rand(2000) < 0.1
    by_class = torch.stack([lab[known & (y == c)].mean() for c in range(2)])
    filled = torch.where(known, lab, lab[known].mean() if mended else by_class[y])
    data = loaders(torch.cat([x, filled[:, None]], 1), y)
    return make_run(Classifier(mlp(9, 32, 2, act=nn.SiLU)), data)


@case("repeated-batch", also_fair=("overfitting",))
def batch_list_cleared_and_reused(mended=False):
    """A batch sampler stores one list again and again, so each batch holds the last rows."""
    x, y = topics()
    train, val = loaders(input_ids=x, labels=y)
    batches, rows = [], []
    for i in torch.randperm(len(train.dataset)).tolist():
        if len(rows) == 16:
            batches.append(rows.copy() if mended else rows)
            rows.clear()
        rows.append(i)
    train = DataLoader(train.dataset, batch_sampler=[*batches, rows])
    return make_run(FineTuner(tiny_bert()), (train, val), 120)


@case("labels-unrelated")
def clip_labels_tiled_not_interleaved(mended=False):
    """Each recording is cut into four clips, and the labels are stretched with repeat."""
    x, y = waves(600, length=96)
    clips = x.reshape(-1, 1, 24)
    labels = y.repeat_interleave(4) if mended else y.repeat(4)
    return make_run(Classifier(wave_convnet(), lr=1e-2), loaders(clips, labels), 200)


@case("labels-unrelated")
def split_indices_applied_to_the_inputs_only(mended=False):
    """A random split looks up each window by its index, and its target by its position."""
    x, y = seasons()

    def subset(rows):
        return StackDataset(x[rows], y[rows] if mended else y[: len(rows)])

    train, val = torch.randperm(len(x)).split([1344, 256])
    data = DataLoader(subset(train), 32, shuffle=True), DataLoader(subset(val), 128)
    return make_run(Task(Forecaster(), regress, lr=1e-2), data, 200)


@case("overfitting")
def ratings_factorised_without_a_penalty(mended=False):
    """Wide factor tables are fitted to sparse, noisy ratings with no weight decay."""

    class Factors(nn.Module):
        def __init__(self):
            super().__init__()
            self.users, self.items = nn.Embedding(50, 24), nn.Embedding(50, 24)
            nn.init.normal_(self.users.weight, std=0.1)
            nn.init.normal_(self.items.weight, std=0.1)

        def forward(self, user, item):
            return (self.users(user) * self.items(item)).sum(1)

    def optimizer(parameters, lr):
        return SGD(parameters, lr, momentum=0.9, weight_decay=8e-3 if mended else 0.0)

    pairs = torch.randperm(2500)[:1280]
    user, item = pairs // 50, pairs % 50
    taste = torch.randn(50, 2)[user] * torch.randn(50, 2)[item]
    data = loaders(user, item, 0.7 * taste.sum(1) + 0.8 * torch.randn(1280), batch_size=64)
    return make_run(Task(Factors(), regress, optimizer, lr=0.15), data, 480)
