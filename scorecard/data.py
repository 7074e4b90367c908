"""Small data sets and their loaders. All draws follow the seed of the case being built."""

import math

import torch
from sklearn.datasets import load_diabetes, load_digits
from torch.utils.data import (
    DataLoader,
    IterableDataset,
    StackDataset,
    default_collate,
    get_worker_info,
)

VOCAB = 32


def standardise(x):
    return (x - x.mean(0)) / x.std(0)


def shuffled(bunch):
    order = torch.randperm(len(bunch.data))
    return torch.tensor(bunch.data).float()[order], torch.tensor(bunch.target)[order]


def digits(*shape):
    x, y = shuffled(load_digits())
    return (x / 8 - 0.6).view(-1, *(shape or (64,))), y


def diabetes():
    x, y = shuffled(load_diabetes())
    return standardise(x), standardise(y.float())


def surface(n=2000, noise=0.1):
    """A smooth regression target on eight features."""
    x = torch.randn(n, 8)
    y = torch.sin(2 * x[:, 0]) + 0.7 * x[:, 1] * x[:, 2] + 0.5 * x[:, 3]
    return x, standardise(y) + noise * torch.randn(n)


def topics(n=2000, length=10, vocab=VOCAB, signal=0.5):
    """Token sequences in which each of four classes favours its own tokens. Zero is padding."""
    y = torch.randint(4, (n,))
    favoured = 4 * torch.randint(1, vocab // 4, (n, length)) + y[:, None]
    filler = torch.randint(1, vocab, (n, length))
    return torch.where(torch.rand(n, length) < signal, favoured, filler), y


def chain(n=2000, length=13):
    """Walks on a Markov chain with three successors per token: the best loss is about log 3."""
    successors = torch.rand(VOCAB, VOCAB).argsort(1)[:, :3]
    tokens = [torch.randint(VOCAB, (n,))]
    for _ in range(length - 1):
        tokens.append(successors[tokens[-1], torch.randint(3, (n,))])
    return torch.stack(tokens, 1)


def waves(n=1600, length=24, noise=0.5):
    """Noisy sinusoids of shape (n, 1, length) and random phase. The class is the frequency."""
    y = torch.randint(4, (n,))
    angle = 0.35 * (1 + y[:, None]) * torch.arange(length) + 2 * math.pi * torch.rand(n, 1)
    return (angle.sin() + noise * torch.randn(n, length))[:, None], y


def strokes(noise=0.4):
    """Noisy digit images, and the mask of each one's ink."""
    x, _ = digits(1, 8, 8)
    return x + noise * torch.randn_like(x), (x > 0.2).float()


def communities(n=300, features=12):
    """One graph with three communities: node features, row-normalised adjacency, labels."""
    y = torch.randint(3, (n,))
    linked = torch.rand(n, n) < torch.where(y[:, None] == y, 0.04, 0.004)
    adjacency = (linked | linked.T | torch.eye(n, dtype=torch.bool)).float()
    x = 0.35 * torch.randn(3, features)[y] + torch.randn(n, features)
    return x, adjacency / adjacency.sum(1, keepdim=True), y


def ring(n=2000):
    angle = 2 * math.pi * torch.rand(n)
    return 1.4 * torch.stack([angle.cos(), angle.sin()], 1) + 0.05 * torch.randn(n, 2)


def bandit(n=2400, actions=4):
    """Logged play of a random policy: states, the actions taken and their rewards."""
    state, action = torch.randn(n, 6), torch.randint(actions, (n,))
    payoff = (state @ torch.randn(6, actions) / 2).tanh()
    return state, action, payoff[torch.arange(n), action] + 0.1 * torch.randn(n)


def loaders(*columns, batch_size=32, n_train=None, collate=None, **named):
    """Train and validation loaders: tuple batches from columns, dict batches from keywords."""
    n = len(next(iter(columns or named.values())))
    cut = n - min(n // 5, 256)

    def rows(part):
        return StackDataset(*(c[part] for c in columns), **{k: c[part] for k, c in named.items()})

    order = torch.Generator().manual_seed(torch.initial_seed())
    train = DataLoader(
        rows(slice(n_train or cut)), batch_size, shuffle=True, generator=order, collate_fn=collate
    )
    return train, DataLoader(rows(slice(cut, None)), 128, collate_fn=collate)


def time_major(samples):
    """Collate (tokens,) samples into inputs and next tokens, both of shape (time, batch)."""
    tokens = torch.stack([tokens for (tokens,) in samples], 1)
    return tokens[:-1], tokens[1:]


def as_dataclass(batch_class):
    """A collate function that fills the fields of ``batch_class`` with the columns, in order."""
    return lambda samples: batch_class(*default_collate(samples))


class SampleStream(IterableDataset):
    """Endless random draws from two aligned tensors."""

    def __init__(self, x, y, stride):
        self.x, self.y, self.stride = x, y, stride
        self.seed = torch.initial_seed()

    def __iter__(self):
        rng = torch.Generator().manual_seed(self.seed + self.stride * get_worker_info().id)
        while True:
            i = torch.randint(len(self.x), (), generator=rng)
            yield self.x[i], self.y[i]
