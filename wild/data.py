"""Small stand-ins for the data sets that other people's code downloads."""

import torch
from sklearn.datasets import load_digits
from torch import Tensor
from torch.nn import functional as F
from torch.utils.data import DataLoader, TensorDataset

_TRAINING_DIGITS = 1500


def digits(count: int, size: int, held_out: bool = False) -> tuple[Tensor, Tensor]:
    """scikit-learn's digits in [0, 1], each drawn anew with a small turn, zoom and shift."""
    pixels, labels = map(torch.as_tensor, load_digits(return_X_y=True))
    first, last = (_TRAINING_DIGITS, len(labels)) if held_out else (0, _TRAINING_DIGITS)
    rows = torch.randint(first, last, (count,))
    zoom_out = 1.3 if size > 16 else 1.0  # MNIST has a blank margin.
    warp = zoom_out * torch.eye(2, 3) + 0.06 * torch.randn(count, 2, 3)
    grid = F.affine_grid(warp, [count, 1, size, size], align_corners=False)
    images = pixels[rows].float().view(count, 1, 8, 8) / 16
    return F.grid_sample(images, grid, align_corners=False).clamp(0, 1), labels[rows]


def colour_digits(count: int, size: int, held_out: bool = False) -> tuple[Tensor, Tensor]:
    """Bright digits on a dark, noisy ground, with three channels in [0, 1]."""
    ink, labels = digits(count, size, held_out)
    ground, pen = 0.4 * torch.rand(count, 3, 1, 1), 0.6 + 0.4 * torch.rand(count, 3, 1, 1)
    images = torch.lerp(ground, pen, ink)
    return (images + 0.03 * torch.randn_like(images)).clamp(0, 1), labels


def standardised(images: Tensor) -> Tensor:
    """By the mean and deviation of ``colour_digits``."""
    return (images - 0.37) / 0.21


def photos(count: int, size: int, held_out: bool = False) -> tuple[Tensor, Tensor]:
    images, labels = colour_digits(count, size, held_out)
    return standardised(images), labels


def scenes(count: int, size: int, classes: int) -> tuple[Tensor, Tensor]:
    """Standardised images of smooth regions, each tinted by its class, and their masks."""
    tints = torch.randn(classes, 3, generator=torch.Generator().manual_seed(classes))
    fields = F.interpolate(torch.randn(count, classes, 3, 3), size, mode="bicubic")
    masks = fields.argmax(1)
    images = tints[masks].permute(0, 3, 1, 2) + 0.3 * torch.randn(count, 3, 1, 1)
    return 0.8 * images + 0.6 * torch.randn(count, 3, size, size), masks


def sentences(count: int, length: int, words: int) -> Tensor:
    """A Markov chain in which each word has four successors, the common words more often."""
    language = torch.Generator().manual_seed(words)
    frequency = torch.arange(1, words + 1).pow(-0.7).expand(words, words)
    successors = torch.multinomial(frequency, 4, generator=language)
    tokens = [torch.randint(words, (count,))]
    while len(tokens) < length:
        tokens.append(successors[tokens[-1], torch.randint(4, (count,))])
    return torch.stack(tokens, 1)


def shuffled(rows: Tensor) -> Tensor:
    return rows[torch.randperm(len(rows))]


def batches(*tensors: Tensor, size: int, shuffle: bool = True) -> DataLoader:
    return DataLoader(TensorDataset(*tensors), size, shuffle=shuffle, drop_last=shuffle)
