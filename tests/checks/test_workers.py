"""Random generators that a loader's workers copy."""

import random

import numpy as np
import pytest
import torch
from lightning.fabric.utilities.seed import pl_worker_init_function
from sklearn.utils import check_random_state
from torch.utils.data import DataLoader, Dataset, Subset, get_worker_info

import lightning_nndebug as nnd
from lightning_nndebug.checks.feeding.workers import unseeded_draw
from tests.support import Classifier, blobs, fit, rules

SHARED = random.Random(0)


class Points(Dataset):
    def __init__(self, transform=None, **attributes):
        self.x, self.y = blobs(64)
        self.rng, self.transform = np.random.default_rng(0), transform
        vars(self).update(attributes)

    def __len__(self):
        return len(self.x)

    def __getitem__(self, index):
        x = self.x[index]
        if self.transform is not None:
            x = self.transform(x)
        return x, self.y[index]


class Noisy(Points):
    augments = True

    def __getitem__(self, index):
        return self.x[index] + self.noise(), self.y[index]

    def noise(self):
        return 0.1 * self.rng.normal()


class Optional(Noisy):
    def noise(self):
        if self.augments:
            return 0.1 * self.rng.normal()
        return 0.0


class ByMode(Noisy):
    def noise(self):
        if self.mode == "train":
            return 0.1 * np.random.normal()
        return 0.1 * self.rng.normal()


class Reseeding(Noisy):
    def noise(self):
        self.rng = np.random.default_rng(torch.randint(2**31, ()).item())
        return super().noise()


class Jitter(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.generator = torch.Generator()

    def forward(self, x):
        return x + torch.randn(x.shape, generator=self.generator)


class Compose:
    def __init__(self, *transforms):
        self.transforms = list(transforms)

    def __call__(self, x):
        for transform in self.transforms:
            x = transform(x)
        return x


def seed_globals(worker):
    np.random.seed(torch.initial_seed() % 2**32)


def seed_own(worker):
    info = get_worker_info()
    info.dataset.rng = np.random.default_rng(info.seed)


@pytest.mark.parametrize(
    ("data", "initialiser", "expected"),
    [
        (Noisy(), None, ("dataset.rng", True)),
        (Subset(Noisy(), [0, 1]), seed_globals, ("dataset.dataset.rng", True)),
        (Noisy(), pl_worker_init_function, ("dataset.rng", True)),
        (Points(Compose(abs, Jitter())), None, ("dataset.transform.transforms[1].generator", True)),
        (Points(lambda x: x + SHARED.random()), None, ("SHARED", True)),
        (Optional(augments=True), None, ("dataset.rng", True)),
        (Optional(augments=False), None, ("dataset.rng", False)),
        (ByMode(mode="train"), None, ("dataset.rng", False)),
        pytest.param(Points(), None, None, id="used-only-to-build"),
        pytest.param(Points(lambda x: x + np.random.normal()), None, None, id="global"),
        pytest.param(Noisy(rng=check_random_state(None)), None, None, id="global-as-attribute"),
        pytest.param(Reseeding(), None, None, id="seeded-for-each-sample"),
        pytest.param(Noisy(), seed_own, None, id="seeded-for-each-worker"),
    ],
)
def test_which_generators_are_copied_unseeded(data, initialiser, expected):
    draw = unseeded_draw(DataLoader(data, num_workers=1, worker_init_fn=initialiser))

    assert (draw and (draw.path, draw.is_certain)) == expected


@pytest.mark.parametrize(
    ("options", "repeats"),
    [
        ({"num_workers": 2}, True),
        ({"num_workers": 1}, True),
        ({"num_workers": 1, "persistent_workers": True}, False),
        ({"num_workers": 2, "worker_init_fn": seed_own}, False),
        ({"num_workers": 0}, False),
    ],
)
def test_workers_that_draw_the_same_numbers(options, repeats):
    data = Noisy()

    trainer = fit(Classifier(), DataLoader(data, 16, **options), [nnd.DataCheck()])

    assert rules(trainer) == ["fixed-randomness"] * repeats
    is_untouched = data.rng.normal() == np.random.default_rng(0).normal()
    assert is_untouched == bool(options["num_workers"])
