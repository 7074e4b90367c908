"""Ways to keep a buffer's earlier values, and to put them back."""

from collections.abc import Callable, Iterator
from itertools import starmap
from operator import getitem, is_not
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.parameter import is_lazy

from lightning_nndebug.backends import private
from lightning_nndebug.backends.batch import thin
from lightning_nndebug.backends.private import times_written

Slot = tuple[nn.Module, str]
# Both are several times faster than flattening each tensor first.
_JOINS: dict[int, Callable[[list[Tensor]], Tensor]] = {0: torch.stack, 1: torch.cat}
_SAMPLED_VALUES = 4096
# ``torch.where`` and ``isfinite`` lack kernels for some others.
_COMMON_TYPES = frozenset({
    torch.float16, torch.bfloat16, torch.float32, torch.float64, torch.complex64,
    torch.bool, torch.uint8, torch.int8, torch.int16, torch.int32, torch.int64,
})  # fmt: skip


def is_plain(buffer: Tensor) -> bool:
    return type(buffer) is Tensor and not (buffer.requires_grad or buffer.is_quantized)


def _held(slot: Slot) -> Any:
    table = private.own_buffers(slot[0])  # A ScriptModule's has no ``get``.
    return table[slot[1]] if slot[1] in table else None  # noqa: SIM401


def _distinct(tensor: Tensor, like: Tensor) -> Tensor:
    """Without the repeats that ``expand`` has given to ``like``."""
    if 0 not in like.stride():
        return tensor
    return tensor[tuple(slice(None if stride else 1) for stride in like.stride())]


def _equal(left: Tensor, right: Tensor) -> bool:
    if left.shape != right.shape or left.dtype != right.dtype or left.device != right.device:
        return False
    return bool(((left == right) | ((left != left) & (right != right))).all())


def holds_nan(buffer: Any, or_infinity: bool = False) -> bool:
    if buffer is None or is_lazy(buffer) or type(buffer) is not Tensor:
        return False
    if buffer.layout is not torch.strided or buffer.is_meta or buffer.is_nested:
        return False
    if not (buffer.is_floating_point() and buffer.element_size() > 1 and buffer.numel()):
        return False
    peak = buffer.detach().amax()  # It passes a NaN on, and takes no memory.
    return bool(~peak.isfinite() if or_infinity else peak.isnan())


def put_back(slot: Slot, original: Tensor, copy: Tensor) -> None:
    """Writes only what has changed: a buffer may lie in memory that is read-only."""
    if original.shape != copy.shape:
        original.data = copy.clone()
    elif type(original) is not Tensor:
        original.detach().copy_(copy)
    elif not _equal(original.detach(), copy):
        with torch.inference_mode(original.is_inference()):
            _distinct(original.detach(), original).copy_(_distinct(copy, original))
    private.own_buffers(slot[0])[slot[1]] = original


class Bundle:
    """Buffers of one type, device and rank, which one kernel copies end to end."""

    def __init__(self, slots: list[Slot]) -> None:
        self._slots = slots
        self._tables = [(private.own_buffers(module), key) for module, key in slots]
        self._originals: list[Tensor] = [table[key] for table, key in self._tables]
        self._shapes = [buffer.shape for buffer in self._originals]
        first = self._originals[0]
        self._join = _JOINS.get(first.ndim, private.flatten) if len(slots) > 1 else _clone_one
        self._copy = self._join(self._originals)

    def copy_again(self) -> bool:
        """False if a buffer has been replaced, removed or resized."""
        shape = self._copy.shape
        try:
            if any(map(is_not, starmap(getitem, self._tables), self._originals)):
                return False
            self._copy = self._join(self._originals)
        except (KeyError, RuntimeError):
            return False
        return self._copy.shape == shape and not self._copy.requires_grad

    def can_revert_on(self, device: torch.device) -> bool:
        """Whether writing the copy into the buffers is all that it takes."""
        copy = self._copy
        if copy.device != device or copy.dtype not in _COMMON_TYPES:
            return False
        return all(
            _held(slot) is buffer
            and (buffer.shape, buffer.dtype, buffer.device) == (shape, copy.dtype, device)
            and is_plain(buffer)
            and buffer.is_contiguous()
            and not buffer.is_inference()
            for slot, buffer, shape in zip(self._slots, self._originals, self._shapes, strict=True)
        )

    def revert_unless(self, is_applied: Tensor, is_sound: Tensor) -> None:
        """As ``BufferSnapshot.revert_unless``."""
        now, stays = self._join(self._originals), is_applied
        if now.is_floating_point():
            stays = is_applied & (is_sound | now.isfinite())
        # Through ``data``, so that it does not count as a write.
        targets = [buffer.data for buffer in self._originals]
        private.foreach_copy(targets, self._split(torch.where(stays, now, self._copy)))

    def _split(self, joined: Tensor) -> list[Tensor]:
        sizes = [shape.numel() for shape in self._shapes]
        pieces = joined.split(sizes) if len(sizes) > 1 else [joined]
        return [piece.view(shape) for piece, shape in zip(pieces, self._shapes, strict=True)]

    def __iter__(self) -> Iterator[tuple[Slot, Tensor, Tensor]]:
        """Each buffer's place, the tensor that was there, and its values at the time."""
        return zip(self._slots, self._originals, self._split(self._copy), strict=True)


def _clone_one(buffers: list[Tensor]) -> Tensor:
    return buffers[0].detach().clone()


class Quiet:
    """A large buffer that has not been seen to change.

    Attributes:
        copy: Its values when this was made, if there was room for them.
    """

    def __init__(self, slot: Slot, keeps_copy: bool) -> None:
        self._slot = slot
        self.original: Tensor = _held(slot)
        self.copy = self.original.clone() if keeps_copy else None
        self._version = times_written(self.original)
        self._sample = _sample(self.original)

    def is_replaced(self) -> bool:
        return _held(self._slot) is not self.original

    def was_written(self) -> bool:
        """Does not see a write through ``.data``."""
        return times_written(self.original) != self._version

    def may_have_changed(self) -> bool:
        return self.copy is not None or self.is_replaced() or self.was_written()

    def has_other_values(self) -> bool:
        now = _sample(_held(self._slot))
        return now is not None and self._sample is not None and not _equal(now, self._sample)

    def restore(self) -> None:
        """After a write that was not counted, the copy may be old: it replaces only the NaNs."""
        private.own_buffers(self._slot[0])[self._slot[1]] = self.original
        if self.copy is not None and holds_nan(self.original):
            mended = torch.where(self.original.isnan(), self.copy, self.original)
            put_back(self._slot, self.original, mended)


def _sample(buffer: Any) -> Tensor | None:
    if buffer is None or not is_plain(buffer) or buffer.layout is not torch.strided:
        return None
    values = _distinct(buffer, buffer)
    values = values.permute(values.dim_order())
    return thin(values, _SAMPLED_VALUES).clone() if values.is_contiguous() else None
