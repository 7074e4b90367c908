"""A copy of the buffers that a forward pass changes, so that a skipped step can be undone."""

from collections import defaultdict
from collections.abc import Iterator
from itertools import starmap
from operator import attrgetter, getitem, is_not
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.parameter import is_lazy

from lightning_nndebug.backends import private
from lightning_nndebug.fit import Fit

_Slot = tuple[nn.Module, str]
_SHAPE = attrgetter("shape")


class BufferSnapshot:
    """Copies every buffer at first, then only normalisation statistics and those seen to change."""

    def __init__(self, fit: Fit) -> None:
        self._fit = fit
        self._changing: set[tuple[int, str]] = set()
        self._slots: list[_Slot] = []
        self._tables: list[tuple[dict[str, Any], str]] = []
        self._originals: list[Tensor] = []
        self._shapes: list[torch.Size] = []
        # Buffers of one type and device are copied end to end, by one kernel.
        self._kinds: list[dict[int, Tensor]] = []
        self._flats: list[Tensor] = []
        self._planned: tuple[int, bool] | None = None

    def take(self, everything: bool) -> None:
        if everything or self._planned != (self._fit.layout, everything):
            self._plan(everything)
        elif not self._slots:
            return
        elif any(map(is_not, starmap(getitem, self._tables), self._originals)):
            self._plan(everything)
        self._shapes = list(map(_SHAPE, self._originals))
        self._flats = [_copy_of(list(kind.values())) for kind in self._kinds]

    def _plan(self, everything: bool) -> None:
        if self._planned is not None and self._planned[1]:
            self._learn()
        self._planned = self._fit.layout, everything
        self._slots = [
            (module, key)
            for module in self._fit.modules.values()
            for key, buffer in private.own_buffers(module).items()
            if buffer is not None and not is_lazy(buffer) and buffer.layout is torch.strided
            if everything or hasattr(module, "running_mean") or (id(module), key) in self._changing
        ]
        self._tables = [(private.own_buffers(module), key) for module, key in self._slots]
        self._originals = [table[key] for table, key in self._tables]
        kinds: dict[Any, dict[int, Tensor]] = defaultdict(dict)
        for position, buffer in enumerate(self._originals):
            is_plain = type(buffer) is Tensor and not buffer.requires_grad
            kinds[(buffer.device, buffer.dtype) if is_plain else position][position] = buffer
        self._kinds = list(kinds.values())

    def _copies(self) -> Iterator[tuple[_Slot, Tensor, Tensor]]:
        """Each buffer's place, the tensor that was there, and its values at the time."""
        for kind, flat in zip(self._kinds, self._flats, strict=True):
            shapes = [self._shapes[position] for position in kind]
            pieces = flat.split([s.numel() for s in shapes]) if len(kind) > 1 else [flat]
            for (position, original), piece, shape in zip(
                kind.items(), pieces, shapes, strict=True
            ):
                yield self._slots[position], original, piece.view(shape)

    def _learn(self) -> None:
        for (module, key), original, copy in self._copies():
            table = private.own_buffers(module)  # A ScriptModule's has no ``get``.
            if key not in table or table[key] is not original or not original.equal(copy):
                self._changing.add((id(module), key))

    def restore(self) -> None:
        with torch.no_grad():
            for (module, key), original, copy in self._copies():
                if original.shape == copy.shape:
                    private.own_buffers(module)[key] = original.copy_(copy)

    def by_name(self) -> dict[str, Tensor]:
        """The buffers as they were, by their names in the model. Others have not changed."""
        names = self._fit.module_names
        return {
            f"{names[id(module)]}.{key}".lstrip("."): copy.clone()
            for (module, key), _, copy in self._copies()
        }


def _copy_of(buffers: list[Tensor]) -> Tensor:
    return private.flatten(buffers) if len(buffers) > 1 else buffers[0].detach().clone()
