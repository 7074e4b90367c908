"""What a guard keeps of the current accumulation window, to undo it or run it again."""

import copy
from collections.abc import MutableMapping
from typing import Any

import torch
from torch import Tensor

from lightning_nndebug.cadence import OPENING_STEPS
from lightning_nndebug.fit import Fit
from lightning_nndebug.measure.batch import tensors
from lightning_nndebug.measure.buffers import BufferSnapshot

_MOST_BYTES = 2**28

WindowBatch = tuple[Any, int, tuple[Tensor, Tensor | None]]


class Window:
    """The batches since the last update, and the state before the first of them.

    Attributes:
        batches: Each batch with its index in the epoch and the random state before it: the CPU
            generator's and, on an accelerator, the device's.
        is_whole: False if early batches were let go because they took too much memory.
    """

    def __init__(self, fit: Fit) -> None:
        self.buffers = BufferSnapshot(fit)
        self.batches: list[WindowBatch] = []
        self.is_whole = True
        self._history = fit.history
        self._device = fit.device
        self._accelerator = (
            None if self._device.type == "cpu" else torch.get_device_module(self._device)
        )
        self._most_batches: int | None = None

    def open(self) -> None:
        self.batches, self.is_whole = [], True
        self.buffers.take(everything=self._history.age < OPENING_STEPS)

    def add(self, batch: Any, index: int) -> None:
        if self._most_batches is None:
            size = sum(tensor.numel() * tensor.element_size() for tensor in tensors(batch))
            self._most_batches = min(max(1, _MOST_BYTES // max(size, 1)), 1024)
        if len(self.batches) >= self._most_batches:
            del self.batches[0]
            self.is_whole = False
        on_device = self._accelerator and self._accelerator.get_rng_state(self._device)
        # Steps often pop the labels out of a dict.
        if type(batch) not in (list, tuple) and isinstance(batch, MutableMapping):
            batch = copy.copy(batch)
        self.batches.append((batch, index, (torch.default_generator.get_state(), on_device)))
