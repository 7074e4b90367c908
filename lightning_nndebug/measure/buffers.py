"""A copy of the buffers that a forward pass changes, so that a skipped step can be undone."""

from collections import defaultdict
from collections.abc import Callable, Iterator
from itertools import chain, starmap
from operator import getitem, is_not
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.parameter import is_lazy

from lightning_nndebug.backends import private
from lightning_nndebug.fit import Fit

_Slot = tuple[nn.Module, str]
# Both are several times faster than flattening each tensor first.
_JOINS: dict[int, Callable[[list[Tensor]], Tensor]] = {0: torch.stack, 1: torch.cat}


class _Bundle:
    """Buffers of one type, device and rank, which one kernel copies end to end."""

    def __init__(self, slots: list[_Slot]) -> None:
        self._slots = slots
        self._tables = [(private.own_buffers(module), key) for module, key in slots]
        self._originals: list[Tensor] = [table[key] for table, key in self._tables]
        self._shapes = [buffer.shape for buffer in self._originals]
        first = self._originals[0]
        self._join = _JOINS.get(first.ndim, private.flatten) if len(slots) > 1 else _clone_one
        self._copy = self._join(self._originals)

    def copy_again(self) -> bool:
        """False if a buffer has been replaced or resized."""
        if any(map(is_not, starmap(getitem, self._tables), self._originals)):
            return False
        shape = self._copy.shape
        try:
            self._copy = self._join(self._originals)
        except RuntimeError:
            return False
        return self._copy.shape == shape

    def __iter__(self) -> Iterator[tuple[_Slot, Tensor, Tensor]]:
        """Each buffer's place, the tensor that was there, and its values at the time."""
        sizes = [shape.numel() for shape in self._shapes]
        pieces = self._copy.split(sizes) if len(sizes) > 1 else [self._copy]
        copies = [piece.view(shape) for piece, shape in zip(pieces, self._shapes, strict=True)]
        return zip(self._slots, self._originals, copies, strict=True)


def _clone_one(buffers: list[Tensor]) -> Tensor:
    return buffers[0].detach().clone()


class BufferSnapshot:
    """Copies every buffer at first, then only normalisation statistics and those seen to change."""

    def __init__(self, fit: Fit) -> None:
        self._fit = fit
        self._changing: set[tuple[int, str]] = set()
        self._bundles: list[_Bundle] = []
        self._planned: tuple[int, bool] | None = None

    def take(self, everything: bool) -> None:
        is_planned = not everything and self._planned == (self._fit.layout, everything)
        if not (is_planned and all(map(_Bundle.copy_again, self._bundles))):
            self._plan(everything)

    def _plan(self, everything: bool) -> None:
        if self._planned is not None and self._planned[1]:
            self._learn()
        self._planned = self._fit.layout, everything
        kinds: dict[Any, list[_Slot]] = defaultdict(list)
        for module in self._fit.modules.values():
            for key, buffer in private.own_buffers(module).items():
                has_values = (
                    not (buffer is None or is_lazy(buffer)) and buffer.layout is torch.strided
                )
                if has_values and (everything or self._changes(module, key)):
                    is_plain = type(buffer) is Tensor and not buffer.requires_grad
                    kind = (buffer.device, buffer.dtype, buffer.ndim) if is_plain else len(kinds)
                    kinds[kind].append((module, key))
        self._bundles.clear()  # Or two copies would be held at once.
        self._bundles.extend(map(_Bundle, kinds.values()))

    def _changes(self, module: nn.Module, key: str) -> bool:
        return (id(module), key) in self._changing or hasattr(module, "running_mean")

    def _copies(self) -> Iterator[tuple[_Slot, Tensor, Tensor]]:
        return chain.from_iterable(self._bundles)

    def _learn(self) -> None:
        for (module, key), original, copy in self._copies():
            if self._changes(module, key):  # A comparison waits for the device.
                continue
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
