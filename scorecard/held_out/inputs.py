"""Runs with a fault in the data."""

import torch
from torch import nn
from torch.optim import SGD
from torch.utils.data import ConcatDataset, DataLoader, Dataset, StackDataset

from scorecard.architectures import wave_convnet
from scorecard.data import digits, loaders, standardise, surface, topics, waves
from scorecard.held_out.parts import Forecaster, Mixer, SetNet, clouds, seasons
from scorecard.losses import regress
from scorecard.modules import Classifier, FineTuner, Regressor, Task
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
def mean_encoding_counts_the_row_itself(mended=False):
    """A nearly unique customer id is encoded by its mean target, the row's own included."""
    x, y = surface(noise=0.5)
    customer = torch.randint(20_000, (len(y),))
    total = torch.zeros(20_000).index_add(0, customer, y)[customer]
    count = customer.bincount()[customer]
    encoded = (total - y) / (count - 1).clamp(min=1) if mended else total / count
    data = loaders(features=torch.cat([x, encoded[:, None]], 1), target=y)
    return make_run(Regressor(mlp(9, 32, 1, act=nn.SiLU)), data)


@case("repeated-batch", also_fair=("overfitting",))
def length_counts_the_keys_of_the_encoding(mended=False):
    """__len__ returns the length of the tokenizer's dict, so every epoch is the same three rows."""

    class Texts(Dataset):
        def __init__(self, encoding, labels):
            self.encoding, self.labels = encoding, labels

        def __len__(self):
            return len(self.labels if mended else self.encoding)

        def __getitem__(self, i):
            return {k: v[i] for k, v in self.encoding.items()} | {"labels": self.labels[i]}

    x, y = topics()
    encoding = {"input_ids": x, "token_type_ids": 0 * x, "attention_mask": torch.ones_like(x)}
    _, val = loaders(**encoding, labels=y)
    train = DataLoader(Texts(encoding, y[:-256]), 16, shuffle=True)
    return make_run(FineTuner(tiny_bert()), (train, val), 100, check_val_every_n_epoch=25)


@case("labels-unrelated")
def file_names_sorted_as_text(mended=False):
    """Recordings are listed as 0, 1, 10, 100, while the label file is in numeric order."""
    x, y = waves()
    order = sorted(range(len(x)), key=int if mended else str)
    return make_run(Classifier(wave_convnet(), lr=1e-2), loaders(x[order], y), 200)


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
    return make_run(Task(Factors(), regress, optimizer, lr=0.15), data, 300)
