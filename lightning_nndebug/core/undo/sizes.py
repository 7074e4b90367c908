"""How much memory a batch holds on to."""

import sys
from collections.abc import Mapping
from typing import Any

from torch import Tensor, nn

from lightning_nndebug.backends.private import coo_parts

_DEEPEST = 6
# Of a long list, such as one of token ids, a few items stand for all.
_MOST_ITEMS = 64


def bytes_of(value: Any, depth: int = 0) -> int:
    """An estimate, for tensors, arrays, images, text and whatever contains them."""
    if isinstance(value, Tensor):
        stored = coo_parts(value)[1] if value.is_sparse else value
        return stored.numel() * stored.element_size()
    if depth >= _DEEPEST or isinstance(value, nn.Module | type):
        return 0
    if hasattr(type(value), "nbytes"):
        return int(value.nbytes)
    if hasattr(type(value), "getbands"):  # Pillow keeps the pixels out of Python's sight.
        return value.width * value.height * len(value.getbands())
    if isinstance(value, Mapping):
        items = list(value.values())
    elif isinstance(value, list | tuple | set):
        items = list(value)
    else:
        names = getattr(value, "__dict__", None) or getattr(type(value), "__slots__", ())
        items = [getattr(value, name, None) for name in list(names)]
    chosen = items[:: max(1, len(items) // _MOST_ITEMS)]
    held = sum(bytes_of(item, depth + 1) for item in chosen)
    return sys.getsizeof(value) + held * len(items) // max(len(chosen), 1)
