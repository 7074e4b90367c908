"""Data sets and networks that this group's cases share, each correct as it stands."""

import torch
import torch.nn.functional as F
from torch import nn

from scorecard.networks import mlp


def clouds(n=1600, points=12):
    """Sets of 3-D points. The class is the axis along which the set is stretched."""
    y = torch.randint(3, (n,))
    return torch.randn(n, points, 3) * (0.5 + F.one_hot(y, 3))[:, None], y


def seasons(n=1600, length=12):
    """Windows of shape (n, length, 1) from noisy cycles, and the value after each."""
    angle = (0.3 + 0.5 * torch.rand(n, 1)) * torch.arange(length + 1) + 6.3 * torch.rand(n, 1)
    series = 1.4 * angle.sin() + 0.1 * torch.randn_like(angle)
    return series[:, :-1, None], series[:, -1]


def records(n=2400, fields=4, levels=12):
    """Categorical columns, and a target that sums one effect from each."""
    codes = torch.randint(levels, (n, fields))
    effects = torch.randn(fields, levels) / fields**0.5
    return codes, effects[torch.arange(fields), codes].sum(1) + 0.1 * torch.randn(n)


def tagged(n=2000, tags=6):
    """Twelve features, and several tags per row, each on about a quarter of the rows."""
    x = torch.randn(n, 12)
    score = x @ F.normalize(torch.randn(12, tags), dim=0) + 0.2 * torch.randn(n, tags)
    return x, (score > 0.7).float()


def reconstruct(net, batch):
    (x,) = batch
    return F.mse_loss(net(x), x)


class SetNet(nn.Module):
    """Classifies ``clouds``."""

    def __init__(self, width=24):
        super().__init__()
        self.point = mlp(3, width, width)
        self.head = mlp(width, width, 3)

    def forward(self, points):
        return self.head(self.point(points).mean(1))


class MixerBlock(nn.Module):
    def __init__(self, tokens, width):
        super().__init__()
        self.token_norm, self.channel_norm = nn.LayerNorm(width), nn.LayerNorm(width)
        self.tokens = mlp(tokens, 16, tokens, act=nn.GELU)
        self.channels = mlp(width, 32, width, act=nn.GELU)

    def forward(self, h):
        h = h + self.tokens(self.token_norm(h).mT).mT
        return h + self.channels(self.channel_norm(h))


class Mixer(nn.Module):
    """An MLP-Mixer over the rows of 8x8 digits."""

    def __init__(self, width=16):
        super().__init__()
        self.body = nn.Sequential(nn.Linear(8, width), MixerBlock(8, width))
        self.head = nn.Linear(width, 10)

    def forward(self, rows):
        return self.head(self.body(rows).mean(1))


class Forecaster(nn.Module):
    """Continues ``seasons``, with an output of shape (n, 1)."""

    def __init__(self, width=16):
        super().__init__()
        self.rnn = nn.GRU(1, width, batch_first=True)
        self.head = nn.Linear(width, 1)

    def forward(self, window):
        return self.head(self.rnn(window)[1][0])


class Autoencoder(nn.Module):
    """Reconstructs 1x8x8 images."""

    def __init__(self, code=12):
        super().__init__()
        self.encoder = nn.Sequential(
            nn.Conv2d(1, 8, 4, 2, 1), nn.ELU(), nn.Flatten(), nn.Linear(128, code)
        )
        self.decoder = nn.Sequential(
            nn.Linear(code, 128),
            nn.ELU(),
            nn.Unflatten(1, (8, 4, 4)),
            nn.ConvTranspose2d(8, 1, 4, 2, 1),
        )

    def forward(self, image):
        return self.decoder(self.encoder(image))


class TabularNet(nn.Module):
    """Regresses on ``records``, with one table per column."""

    def __init__(self, fields=4, levels=12, width=4):
        super().__init__()
        self.tables = nn.ModuleList(nn.Embedding(levels, width) for _ in range(fields))
        self.head = mlp(fields * width, 32, 1)

    def forward(self, codes):
        columns = [table(codes[:, i]) for i, table in enumerate(self.tables)]
        return self.head(torch.cat(columns, 1))
