"""Miniatures of common model families, each correct as it stands."""

import torch
import torch.nn.functional as F
from torch import nn

from scorecard.data import VOCAB
from scorecard.networks import encoder_layer, mlp


def wave_convnet(depth=2, width=12, act=nn.ReLU):
    """Classifies ``data.waves``, without normalisation."""
    net = nn.Sequential()
    for i in range(depth):
        net.extend([nn.Conv1d(width if i else 1, width, 5, padding=2), act()])
    return net.extend([nn.AdaptiveAvgPool1d(1), nn.Flatten(), nn.Linear(width, 4)])


class RecurrentClassifier(nn.Module):
    """Classifies ``data.topics`` from the last state."""

    def __init__(self, cell=nn.LSTM, width=24, vocab=VOCAB, batch_first=True):
        super().__init__()
        self.embed = nn.Embedding(vocab, width)
        self.rnn = cell(width, width, batch_first=batch_first)
        self.head = nn.Linear(width, 4)

    def forward(self, tokens):
        return self.head(self.rnn(self.embed(tokens))[0][:, -1])


class RecurrentLanguageModel(nn.Module):
    """Takes tokens of shape (time, batch)."""

    def __init__(self, width=24, bidirectional=False):
        super().__init__()
        self.embed = nn.Embedding(VOCAB, width)
        self.rnn = nn.LSTM(width, width, bidirectional=bidirectional)
        self.head = nn.Linear(width * (1 + bidirectional), VOCAB)

    def forward(self, tokens):
        return self.head(self.rnn(self.embed(tokens))[0])


class TemporalConvNet(nn.Module):
    """A next-token model; all of its padding must go on the left."""

    def __init__(self, padding=(2, 0), width=24):
        super().__init__()
        self.padding = padding
        self.embed = nn.Embedding(VOCAB, width)
        self.conv = nn.Conv1d(width, width, 3)
        self.head = nn.Linear(width, VOCAB)

    def forward(self, tokens):
        h = self.embed(tokens).transpose(1, 2)
        h = h + F.gelu(self.conv(F.pad(h, self.padding)))
        return self.head(h.transpose(1, 2))


class Seq2Seq(nn.Module):
    def __init__(self, width=32):
        super().__init__()
        self.embed = nn.Embedding(VOCAB, width)
        self.encoder = nn.GRU(width, width, batch_first=True)
        self.decoder = nn.GRU(width, width, batch_first=True)
        self.head = nn.Linear(width, VOCAB)

    def encode(self, source):
        return self.encoder(self.embed(source))[1]

    def forward(self, source, previous):
        return self.head(self.decoder(self.embed(previous), self.encode(source))[0])


class UNet(nn.Module):
    def __init__(self, width=6, outputs=1):
        super().__init__()
        self.stem = nn.Conv2d(1, width, 3, padding=1)
        self.down = nn.Conv2d(width, 2 * width, 2, stride=2)
        self.up = nn.ConvTranspose2d(2 * width, width, 2, stride=2)
        self.head = nn.Conv2d(2 * width, outputs, 1)

    def forward(self, image):
        skip = F.relu(self.stem(image))
        coarse = F.relu(self.up(F.relu(self.down(skip))))
        return self.head(torch.cat([skip, coarse], 1))


class VisionTransformer(nn.Module):
    def __init__(self, width=24, patch=4):
        super().__init__()
        self.patches = nn.Conv2d(1, width, patch, stride=patch)
        self.position = nn.Parameter(0.02 * torch.randn((8 // patch) ** 2, width))
        self.block = encoder_layer(width, batch_first=True, norm_first=True, activation="gelu")
        self.head = nn.Linear(width, 10)

    def forward(self, image):
        h = self.patches(image).flatten(2).transpose(1, 2) + self.position
        return self.head(self.block(h).mean(1))


class GraphNet(nn.Module):
    def __init__(self, features=12, width=16, act=nn.ReLU):
        super().__init__()
        self.first = nn.Linear(features, width)
        self.act = act()
        self.second = nn.Linear(width, 3)

    def forward(self, x, adjacency):
        return self.second(adjacency @ self.act(self.first(adjacency @ x)))


class Denoiser(nn.Module):
    """Predicts the noise in 2-D points. The last layer starts at zero, as is usual."""

    def __init__(self, width=48):
        super().__init__()
        self.register_buffer("frequencies", torch.logspace(-3, -1.5, 4))
        self.body = mlp(10, width, width, 2, act=nn.SiLU)
        nn.init.zeros_(self.body[-1].weight)
        nn.init.zeros_(self.body[-1].bias)

    def forward(self, x, t):
        phase = t[:, None] * self.frequencies
        return self.body(torch.cat([x, phase.sin(), phase.cos()], 1))


class Residual(nn.Sequential):
    def forward(self, x):
        return x + super().forward(x)


def layers_of(net, kind=(nn.Linear, nn.Conv1d, nn.Conv2d, nn.ConvTranspose2d)):
    return [module for module in net.modules() if isinstance(module, kind)]


def pretrained(net, loss, *columns, steps=80, lr=1e-2):
    """Train ``net`` on the first 1,000 rows, standing in for a downloaded checkpoint."""
    optimizer = torch.optim.Adam(net.parameters(), lr)
    for rows in torch.randint(1000, (steps, 32)):
        loss(net, [column[rows] for column in columns]).backward()
        optimizer.step()
        optimizer.zero_grad()
    return net
