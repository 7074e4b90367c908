"""Generated and bundled data. The generators draw from torch's global seed."""

import math

import torch
from sklearn import datasets


def standardised(x):
    return (x - x.mean(0)) / x.std(0)


def shuffled(y):
    return y[torch.randperm(len(y))]


def _rows(bunch):
    order = torch.randperm(len(bunch.target))
    return torch.tensor(bunch.data).float()[order], torch.tensor(bunch.target)[order]


def digits(side=None):
    """In [0, 1] and in random order: rows of 64, or one-channel images if given a side."""
    x, y = _rows(datasets.load_digits())
    if side is None:
        return x / 16, y
    return torch.nn.functional.interpolate(x.view(-1, 1, 8, 8) / 16, side, mode="bilinear"), y


def tumours():
    """In their own units, which range from thousandths to thousands."""
    return _rows(datasets.load_breast_cancer())


def friedman(n):
    """Eight standardised columns, of which five matter, and a standardised noisy target."""
    x, y = datasets.make_friedman1(n, n_features=8, noise=1.0, random_state=0)
    return standardised(torch.tensor(x).float()), standardised(torch.tensor(y).float())


def smooth_fields(n, channels, side, coarse=4):
    knots = torch.randn(n, channels, coarse, coarse)
    return torch.nn.functional.interpolate(knots, side, mode="bicubic")


def land(n, side=16):
    """Four bands of reflectance times 10,000, and which of three covers each pixel has."""
    spectra = torch.tensor(
        [[600.0, 800, 500, 300], [400, 900, 600, 3500], [1400, 1700, 2100, 2600]]
    )
    cover = smooth_fields(n, 3, side).argmax(1)
    bands = spectra[cover].permute(0, 3, 1, 2) * (1 + 0.1 * torch.randn(n, 1, 1, 1))
    return (bands + 400 * torch.randn_like(bands)).clamp(min=0), cover


def balls(n, side, dims):
    """A soft ball of random place and size in each image, with its centre in pixels."""
    grid = torch.stack(torch.meshgrid(*[torch.arange(side)] * dims, indexing="ij"), -1)
    centre = side * (0.35 + 0.3 * torch.rand(n, dims))
    radius = side * (0.17 + 0.13 * torch.rand(n, *[1] * dims))
    distance = (grid - centre.view(n, *[1] * dims, dims)).norm(dim=-1)
    return torch.sigmoid(2 * (radius - distance)).unsqueeze(1), centre


def waves(n, length=48):
    """A noisy sine, square or sawtooth of random pitch and phase, and which it is."""
    phase = (2 + 2 * torch.rand(n, 1)) * torch.linspace(0, 1, length) + torch.rand(n, 1)
    sine = torch.sin(2 * math.pi * phase)
    shapes = torch.stack([math.sqrt(2) * sine, sine.sign(), math.sqrt(12) * (phase % 1 - 0.5)])
    kind = torch.randint(3, (n,))
    return (shapes[kind, torch.arange(n)] + 0.3 * torch.randn(n, length)).unsqueeze(1), kind


def chains(n, length, vocabulary):
    """A Markov chain in which each token has three successors, so the best loss is log 3."""
    successors = torch.rand(vocabulary, vocabulary).argsort(1)[:, :3]
    tokens = [torch.randint(vocabulary, (n,))]
    for _ in range(length - 1):
        tokens.append(successors[tokens[-1], torch.randint(3, (n,))])
    return torch.stack(tokens, 1)


def diffused(n, side=16):
    """Random fields on a torus, and the same after drifting and diffusing for a while."""
    kx, ky = torch.fft.fftfreq(side, 1 / side)[:, None], torch.fft.rfftfreq(side, 1 / side)
    squared = kx**2 + ky**2
    start = torch.fft.rfft2(torch.randn(n, 1, side, side)) / (4 + squared)
    end = start * torch.exp(-0.08 * squared - 0.9j * kx)
    fields = [torch.fft.irfft2(spectrum) for spectrum in (start, end)]
    return [field / field.std() for field in fields]
