"""The copy that finds a NaN's origin reads large data where it lies, and cannot change it."""

import numpy as np
import torch
from torch import nn

import lightning_nndebug as nnd
from tests.support import Classifier, blobs, fit, loader


class Store:
    __slots__ = ("array", "pieces", "table")

    def __init__(self):
        self.table, self.array = torch.zeros(2**19), np.zeros(2**18)
        self.pieces = [torch.zeros(2**17) for _ in range(64)]

    def addresses(self):
        return self.table.data_ptr(), self.array.ctypes.data, *(p.data_ptr() for p in self.pieces)


def test_data_on_any_object_is_neither_copied_nor_written_twice():
    seen = []

    class Retrieves(Classifier):
        def training_step(self, batch, batch_idx):
            self.store.table.add_(1)
            seen.append((self.net[0].weight.data_ptr(), *self.store.addresses()))
            return super().training_step(batch, batch_idx)

    model, (x, y) = Retrieves(nn.Sequential(nn.Linear(8, 8), nn.Linear(8, 3))), blobs()
    model.net[0].requires_grad_(False)
    model.store, x[16, 0] = Store(), 3e38
    model.net[0].weight.data[:, 0] = 10

    fit(model, loader(x, y), [nnd.NonFiniteGuard()], max_steps=3)

    real, _, rerun, _ = seen
    assert rerun[:3] == real[:3]
    assert sum(a != b for a, b in zip(real, rerun, strict=True)) <= 32  # 16 MiB of the pieces.
    assert model.store.table.unique().tolist() == [3]
