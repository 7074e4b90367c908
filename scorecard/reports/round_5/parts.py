"""Data and models that several programs of this round share."""

from itertools import pairwise

import lightning as L
import torch
from sklearn.datasets import load_digits
from torch import nn
from torch.utils.data import DataLoader, TensorDataset


def digits():
    """Return the 8x8 digits in random order, flat and scaled to [-1, 1], and their labels."""
    images, labels = load_digits(return_X_y=True)
    order = torch.randperm(len(labels))
    return torch.tensor(images, dtype=torch.float32)[order] / 8 - 1, torch.tensor(labels)[order]


def loaders(*tensors, train_size, batch_size=32, val_batch_size=128):
    """Split the rows at ``train_size`` into a shuffled training loader and a validation loader."""
    train = TensorDataset(*(tensor[:train_size] for tensor in tensors))
    val = TensorDataset(*(tensor[train_size:] for tensor in tensors))
    return DataLoader(train, batch_size, shuffle=True), DataLoader(val, val_batch_size)


def mlp(*widths, activation=nn.ReLU):
    layers = []
    for fan_in, fan_out in pairwise(widths):
        layers += [nn.Linear(fan_in, fan_out), activation()]
    return nn.Sequential(*layers[:-1])


def attention_block(width):
    return nn.TransformerEncoderLayer(
        width, 4, 2 * width, dropout=0.0, batch_first=True, norm_first=True
    )


def accuracy(logits, labels):
    return (logits.argmax(-1) == labels).float().mean()


def pretrain(network, loss_of_rows, rows, steps, lr=3e-3):
    """Stand in for a downloaded checkpoint: fit ``network`` on random batches of row numbers."""
    optimizer = torch.optim.Adam(network.parameters(), lr)
    for _ in range(steps):
        loss_of_rows(torch.randint(rows, (64,))).backward()
        optimizer.step()
        optimizer.zero_grad()
    return network


def frozen(network):
    return network.requires_grad_(False).eval()


class AdamModule(L.LightningModule):
    """A module whose trainable parameters are all optimized by one Adam."""

    lr = 3e-3

    def configure_optimizers(self):
        return torch.optim.Adam([p for p in self.parameters() if p.requires_grad], self.lr)


class TokenEncoder(nn.Module):
    """Token and position embeddings, followed by bidirectional attention blocks."""

    def __init__(self, vocabulary, length, width=32, depth=1):
        super().__init__()
        self.tokens = nn.Embedding(vocabulary, width)
        self.positions = nn.Parameter(torch.randn(length, width))
        self.blocks = nn.Sequential(*(attention_block(width) for _ in range(depth)))
        self.norm = nn.LayerNorm(width)

    def forward(self, tokens):
        return self.norm(self.blocks(self.tokens(tokens) + self.positions))
