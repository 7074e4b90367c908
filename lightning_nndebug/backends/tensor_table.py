"""Notes on tensors, which last as long as those do."""

from functools import partial
from typing import Any, Generic, TypeVar
from weakref import ref

from torch import Tensor

T = TypeVar("T")


class TensorTable(Generic[T]):
    """As torch's ``WeakIdKeyDictionary``, whose keys take too long to make for every call."""

    def __init__(self) -> None:
        self._entries: dict[int, tuple[T, Any]] = {}

    def __del__(self) -> None:
        self.clear()  # Each entry points back to the table.

    def __bool__(self) -> bool:
        return bool(self._entries)

    def __contains__(self, tensor: Tensor) -> bool:
        return id(tensor) in self._entries

    def __setitem__(self, tensor: Tensor, value: T) -> None:
        key = id(tensor)
        self._entries[key] = value, ref(tensor, partial(self._entries.pop, key))

    def get(self, tensor: Tensor) -> T | None:
        entry = self._entries.get(id(tensor))
        return None if entry is None else entry[0]

    def discard(self, tensor: Tensor) -> None:
        self._entries.pop(id(tensor), None)

    def clear(self) -> None:
        self._entries.clear()
