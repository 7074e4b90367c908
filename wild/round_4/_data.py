"""Generated tables, series and visits. The generators draw from torch's global seed."""

import math

import torch


def households(n):
    """Six numbers in their own units, three categories, and a standardised score of them."""
    z = torch.randn(n, 6)
    categories = torch.stack([torch.randint(size, (n,)) for size in (3, 5, 12)], 1)
    effect = torch.randn(5)[categories[:, 1]] + 0.5 * torch.randn(12)[categories[:, 2]]
    score = z[:, 0] + z[:, 1].abs() - 0.7 * z[:, 2] * (categories[:, 0] - 1) + 0.6 * effect
    score += torch.sin(2 * z[:, 3]) + 0.5 * torch.randn(n)
    numbers = z * torch.tensor([15_000, 12, 1.1, 300, 0.05, 8])
    numbers += torch.tensor([52_000, 45, 3, 1200, 0.3, 30])
    return numbers, categories, (score - score.mean()) / score.std()


def drifting(length, memory=0.9):
    """Noise of unit variance in which each value recalls the last."""
    values = [torch.randn(())]
    for shock in torch.randn(length - 1):
        values.append(memory * values[-1] + math.sqrt(1 - memory**2) * shock)
    return torch.stack(values)


def cycle(length, period):
    return torch.sin(2 * math.pi * torch.arange(length) / period)


def windows(series, length):
    """Overlapping stretches of a series, and the same one step later."""
    stretches = series.unfold(0, length + 1, 4)
    return stretches[:, :-1], stretches[:, 1:]


def patients(n):
    """Covariates in their own units, whether the event was seen, and the years of follow-up."""
    x = torch.randn(n, 9)
    risk = 0.9 * x[:, 0] - 0.6 * x[:, 1] + 0.5 * x[:, 2].abs() + 0.4 * x[:, 3] * x[:, 4]
    event_time = 4 * (torch.empty(n).exponential_() / risk.exp()) ** (1 / 1.5)
    last_visit = 0.5 + 7 * torch.rand(n)
    x = x * torch.tensor([10, 14, 5, 40, 25, 1, 0.5, 3, 60])
    x += torch.tensor([55, 80, 26, 200, 130, 4, 1.5, 12, 250])
    return x, event_time <= last_visit, torch.minimum(event_time, last_visit)
