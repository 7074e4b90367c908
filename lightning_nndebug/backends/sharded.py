"""Engines under which each rank holds a part of the weights or gradients."""

from collections.abc import Callable
from typing import TypeVar

import numpy as np
from torch import nn

from lightning_nndebug.backends.distributed import Distributed

T = TypeVar("T")

FLAT_SHARDS = {"symmetric-init": "the shards of a weight matrix do not keep its rows"}
HIDDEN_BACKWARD = {"gradients-not-zeroed": "backward reaches the gathered weights, not the shards"}


class Sharded(Distributed):
    """Norms and verdicts on weights are put together from all ranks' parts."""

    reduces_norms = True
    cannot_copy: str | None = "a sharded model cannot be copied"

    def addresses(self, parameters: list[nn.Parameter]) -> list[int]:
        return [self.local(parameter).data_ptr() for parameter in parameters]

    def sum_over_shards(self, parameters: list[nn.Parameter], values: np.ndarray) -> np.ndarray:
        copies = np.array([self.part(parameter).copies for parameter in parameters])
        return np.sum(self.all_gather(values / copies), axis=0)

    def combine(self, value: T, reduce: Callable[[list[T]], T]) -> T:
        return reduce(self.all_gather(value))
