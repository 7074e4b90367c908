"""A copy of the buffers that a forward pass changes, so that a skipped step can be undone."""

from collections import defaultdict
from itertools import starmap
from operator import getitem, is_not
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.parameter import is_lazy

from lightning_nndebug.backends import private
from lightning_nndebug.fit import Fit

_Slot = tuple[nn.Module, str]


class BufferSnapshot:
    """Copies every buffer at first, then only normalisation statistics and those seen to change."""

    def __init__(self, fit: Fit) -> None:
        self._fit = fit
        self._changing: set[tuple[int, str]] = set()
        self._slots: list[_Slot] = []
        self._tables: list[tuple[dict[str, Any], str]] = []
        self._originals: list[Tensor] = []
        self._copies: list[Tensor] = []
        self._by_kind: list[tuple[list[Tensor], list[Tensor]]] = []
        self._planned: tuple[int, bool] | None = None

    def take(self, everything: bool) -> None:
        if everything or self._planned != (self._fit.layout, everything):
            self._plan(everything)
        elif not self._slots:
            return
        elif any(map(is_not, starmap(getitem, self._tables), self._originals)):
            self._plan(everything)
        else:
            with torch.no_grad():
                for copies, originals in self._by_kind:
                    private.foreach_copy(copies, originals)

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
        self._copies = [original.detach().clone() for original in self._originals]
        # The batched copy is one kernel only if its tensors share a device and a type.
        kinds: dict[Any, tuple[list[Tensor], list[Tensor]]] = defaultdict(lambda: ([], []))
        for copy, original in zip(self._copies, self._originals, strict=True):
            kinds[copy.device, copy.dtype][0].append(copy)
            kinds[copy.device, copy.dtype][1].append(original)
        self._by_kind = list(kinds.values())

    def _learn(self) -> None:
        for (module, key), original, copy in zip(
            self._slots, self._originals, self._copies, strict=True
        ):
            table = private.own_buffers(module)  # A ScriptModule's has no ``get``.
            if key not in table or table[key] is not original or not original.equal(copy):
                self._changing.add((id(module), key))

    def restore(self) -> None:
        with torch.no_grad():
            for (table, key), original, copy in zip(
                self._tables, self._originals, self._copies, strict=True
            ):
                if original.shape == copy.shape:
                    table[key] = original.copy_(copy)

    def by_name(self) -> dict[str, Tensor]:
        """The buffers as they were, by their names in the model. Others have not changed."""
        names = self._fit.module_names
        return {
            f"{names[id(module)]}.{key}".lstrip("."): copy
            for (module, key), copy in zip(self._slots, self._copies, strict=True)
        }
