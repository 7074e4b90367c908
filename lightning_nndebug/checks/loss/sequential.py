"""Bounds on a mean that may be asked for again and again as a run goes on."""

from collections.abc import Sequence
from math import inf, sqrt
from typing import NamedTuple

import numpy as np

ERROR_RATE = 0.05
"""The most often that a bound is ever wrong in a whole run. The tests simulate it."""
# Means of blocks are nearly normal and independent, also where neighbouring steps are not.
BLOCKS = 8
# Student's t for that many blocks, at 0.05% for one look. The rest of the error rate pays for
# looking throughout the run, and for skewed losses.
_CRITICAL = 5.41


class Bounds(NamedTuple):
    """Without evidence, they rule out nothing."""

    low: float = -inf
    mean: float = 0.0
    high: float = inf


def bounds(values: Sequence[float]) -> Bounds:
    """A trend among the values widens them, so a run that is changing proves less."""
    if len(values) < BLOCKS:
        return Bounds()
    size = len(values) // BLOCKS
    means = np.reshape(values[-size * BLOCKS :], (BLOCKS, size)).mean(1)
    mean, margin = float(means.mean()), _CRITICAL * float(means.std(ddof=1)) / sqrt(BLOCKS)
    return Bounds(mean - margin, mean, mean + margin)
