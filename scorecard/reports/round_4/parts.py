"""Data and models that the round's programs share."""

from itertools import pairwise

import lightning as L
import torch
import torch.nn.functional as F
from sklearn.datasets import load_digits
from torch import nn
from torch.utils.data import DataLoader, TensorDataset


def loader(*tensors, batch_size=64, shuffle=False):
    return DataLoader(TensorDataset(*tensors), batch_size=batch_size, shuffle=shuffle)


def loaders(*tensors, train_size, batch_size=64):
    """A shuffled loader of the first ``train_size`` rows, and an ordered one of the rest."""
    train = loader(*(t[:train_size] for t in tensors), batch_size=batch_size, shuffle=True)
    return train, loader(*(t[train_size:] for t in tensors), batch_size=batch_size)


def whole(*tensors):
    """A loader whose only batch is the given tensors, for full-graph training."""
    return DataLoader([tensors], batch_size=None)


def mlp(*sizes):
    layers = []
    for before, after in pairwise(sizes):
        layers += [nn.Linear(before, after), nn.ReLU()]
    return nn.Sequential(*layers[:-1])


def digits():
    """The 8x8 digits in random order, as flat rows in [0, 1], with their labels."""
    images, labels = load_digits(return_X_y=True)
    order = torch.randperm(len(labels))
    return torch.tensor(images / 16, dtype=torch.float32)[order], torch.tensor(labels)[order]


def accuracy(logits, labels):
    return (logits.argmax(-1) == labels).float().mean()


def logged(trainer, *names):
    return {name: trainer.callback_metrics[name] for name in names}


class WithAdam(L.LightningModule):
    lr = 3e-3

    def configure_optimizers(self):
        return torch.optim.Adam([p for p in self.parameters() if p.requires_grad], lr=self.lr)


class Classifier(WithAdam):
    def __init__(self, net):
        super().__init__()
        self.net = net

    def forward(self, x):
        return self.net(x)

    def training_step(self, batch, batch_idx):
        x, y = batch
        loss = F.cross_entropy(self(x), y)
        self.log("train_loss", loss)
        return loss

    def validation_step(self, batch, batch_idx):
        x, y = batch
        logits = self(x)
        self.log_dict({"val_loss": F.cross_entropy(logits, y), "val_acc": accuracy(logits, y)})

    def test_step(self, batch, batch_idx):
        x, y = batch
        self.log("test_acc", accuracy(self(x), y))


def pretrain(net, x, y, steps, lr=1e-2):
    """Stand in for downloaded weights: fit ``net`` as a classifier, and return it."""
    optimizer = torch.optim.Adam(net.parameters(), lr=lr)
    for rows in torch.randint(len(x), (steps, 64)):
        F.cross_entropy(net(x[rows]), y[rows]).backward()
        optimizer.step()
        optimizer.zero_grad()
    return net


def markov_text(rows, length, vocab, sharpness=2.5):
    """Token rows from a random first-order chain, all of which start from the same state."""
    table = (sharpness * torch.randn(vocab, vocab)).softmax(-1)
    tokens = [torch.zeros(rows, dtype=torch.long)]
    for _ in range(length):
        tokens.append(torch.multinomial(table[tokens[-1]], 1).squeeze(1))
    return torch.stack(tokens[1:], 1)


def eeg_trials(count, mixing, noise):
    """Four-class trials: each class strengthens one rhythm, which ``mixing`` spreads to 8 leads."""
    labels = torch.randint(4, (count,))
    phase = 2 * torch.pi * torch.rand(count, 4, 1)
    rhythms = torch.sin(0.8 * torch.arange(32) + phase) * (0.6 + F.one_hot(labels, 4)[..., None])
    trials = mixing @ rhythms + noise * torch.randn(count, 8, 32)
    return trials / trials.std(), labels


class BandPower(nn.Module):
    """Learned space-time filters, and the log power behind each."""

    def __init__(self, filters=16):
        super().__init__()
        self.filters = nn.Conv1d(8, filters, 5)

    def forward(self, trials):
        return self.filters(trials).square().mean(-1).add(0.1).log()


def community_graph(nodes, groups, inside, outside, signal):
    """Noisy node features, a symmetric adjacency matrix and each node's community."""
    group = torch.randint(groups, (nodes,))
    chance = torch.where(group[:, None] == group, inside, outside)
    upper = torch.bernoulli(chance).triu(1)
    features = signal * torch.randn(groups, 32)[group] + torch.randn(nodes, 32)
    return features / features.std(), upper + upper.T, group


def edge_list(adjacency):
    """Each undirected edge once, in random order."""
    edges = adjacency.triu(1).nonzero()
    return edges[torch.randperm(len(edges))]


def adjacency_of(edges, nodes):
    upper = torch.zeros(nodes, nodes)
    upper[edges[:, 0], edges[:, 1]] = 1
    return upper + upper.T


def normalized(adjacency):
    looped = adjacency + torch.eye(len(adjacency))
    scale = looped.sum(1).rsqrt()
    return scale[:, None] * looped * scale


class GCN(nn.Module):
    def __init__(self, *sizes):
        super().__init__()
        self.layers = nn.ModuleList(nn.Linear(*pair) for pair in pairwise(sizes))

    def forward(self, x, adjacency):
        for layer in self.layers[:-1]:
            x = layer(adjacency @ x).relu()
        return self.layers[-1](adjacency @ x)
