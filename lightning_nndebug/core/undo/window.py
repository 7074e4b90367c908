"""What a guard keeps of the current accumulation window, to undo it or run it again."""

import copy
from collections.abc import MutableMapping, Sequence
from typing import Any

import torch
from torch import Tensor

from lightning_nndebug.core.fit import Fit
from lightning_nndebug.core.undo.buffers import BufferSnapshot
from lightning_nndebug.core.undo.sizes import bytes_of

_MOST_BYTES = 2**28
_MOST_BATCHES = 1024

WindowBatch = tuple[Any, int, tuple[Tensor, Tensor | None]]


class Window:
    """The batches since the last update, and the state before the first of them.

    Attributes:
        batches: Each batch with its index in the epoch and the random state before it: the CPU
            generator's and, on an accelerator, the device's.
        is_whole: False if early batches were let go because they took too much memory.
        is_open: Whether the next batch will belong to it.
        is_skipped: Whether a guard has skipped it, and the buffers have yet to go back.
        is_suspect: Whether the current batch may have put NaN into the buffers.
        is_discarded: Whether a step of it was skipped, or a NaN loss is waiting for one.
        mends: Whether NaN is kept out of the buffers also where no step is skipped.
        unjudged: A copy of the latest window, if its step was left to the device and the host has
            yet to learn the verdict. That will be in the copy's ``is_skipped``.
    """

    def __init__(self, fit: Fit) -> None:
        self.buffers = BufferSnapshot(fit)
        self.batches: list[WindowBatch] = []
        self.is_whole = True
        self.is_open = self.is_skipped = self.is_suspect = self.is_discarded = False
        self.mends = False
        self.unjudged: Window | None = None
        self._device = fit.device
        # The CPU's module has no such function, and XLA has no module.
        self._device_state = getattr(getattr(torch, fit.device.type, None), "get_rng_state", None)
        self._sizes: list[int] = []
        # A loop that runs backward itself need not tell us.
        self._hears_of_backward = fit.accumulation is not None
        self._lacks_backward = False

    def add(self, batch: Any, index: int, is_sampled: bool) -> None:
        if self.is_suspect or self.is_skipped:  # Code may have run, or stepped, between batches.
            self.undo()
            self.is_suspect = False
        self._lacks_backward = self._hears_of_backward
        if not self.is_open:
            self.batches, self._sizes = [], []
            self.is_open = self.is_whole = True
            self.is_discarded = False
            self.buffers.take(compares=is_sampled)
        elif self.batches:
            self._make_room(batch)
        on_device = self._device_state and self._device_state(self._device)
        # Steps often pop the labels out of a dict.
        if type(batch) not in (list, tuple) and isinstance(batch, MutableMapping):
            batch = copy.copy(batch)
        self.batches.append((batch, index, (torch.default_generator.get_state(), on_device)))

    def _make_room(self, batch: Any) -> None:
        """Sizes are taken from the second batch on, since the loop holds one in any case."""
        sizes = self._sizes = self._sizes or [bytes_of(self.batches[0][0])]
        sizes.append(bytes_of(batch))
        while self.batches and (sum(sizes) > _MOST_BYTES or len(sizes) > _MOST_BATCHES):
            del self.batches[0], sizes[0]
            self.is_whole = False

    def note_backward(self) -> None:
        """A batch has none in SWA's last pass, or when the user's code drops it."""
        self._hears_of_backward, self._lacks_backward = True, False

    def undo(self, ends_batch: bool = False, losses: Sequence[Tensor] = ()) -> None:
        """Put back the buffers: all after a skip, and otherwise those that a NaN has reached.

        Args:
            ends_batch: Whether the batch has had every backward that it will have.
            losses: Of a window that is not complete. Looking at them waits for the device.
        """
        self.is_suspect |= ends_batch and self._lacks_backward
        if losses and not self.buffers.is_empty:
            self.is_suspect |= not all(loss.isfinite().all() for loss in losses)
        if self.is_skipped:
            self.is_skipped, self.is_discarded = False, True
            self.buffers.restore()
        elif self.is_suspect and self.mends:
            self.buffers.mend()

    def interrupt(self, losses: Sequence[Tensor]) -> None:
        """Others are about to look, and the step that would judge these batches has yet to come."""
        if self.is_open:
            self.is_suspect = True
            self.is_discarded |= self.mends and not all(loss.isfinite().all() for loss in losses)
        self.undo()

    def end_batch(self) -> None:
        self.undo(ends_batch=True)
        if self._lacks_backward:
            self.is_discarded |= bool(self.buffers.mended)
            self.is_open &= len(self.batches) > 1  # With no gradients yet, the next batch is first.
        if not self.is_open:
            self.batches = []
