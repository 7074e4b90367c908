"""Which memory a tensor lies in."""

from collections.abc import Hashable

import torch
from torch import Tensor
from torch.multiprocessing.reductions import StorageWeakRef

from lightning_nndebug.backends.values import inner_tensors, is_bare
from lightning_nndebug.errors import Unavailable

# A weak reference lets the values go, and yet keeps another storage from taking its identity.
Memory = StorageWeakRef


def _dense_parts(tensor: Tensor) -> list[Tensor]:
    if is_bare(tensor):
        return [tensor]
    inner = inner_tensors(tensor)
    if inner is None:
        raise Unavailable(f"the step uses a {type(tensor).__name__}, whose memory cannot be seen")
    return [part for each in inner for part in _dense_parts(each)] if inner else [tensor]


def memory_of(tensor: Tensor) -> list[Memory]:
    """The storages behind a tensor of any layout or subclass."""
    return [StorageWeakRef(part.untyped_storage()) for part in _dense_parts(tensor)]


def memory_size(tensor: Tensor) -> int:
    return sum(part.untyped_storage().nbytes() for part in _dense_parts(tensor))


def copy_size(tensor: Tensor) -> int:
    """The bytes that a copy would take."""
    return sum(part.numel() * part.element_size() for part in _dense_parts(tensor))


def shape_of(tensor: Tensor) -> torch.Size | None:
    return None if tensor.is_nested else tensor.shape


def place_of(tensor: Tensor) -> Hashable | None:
    """Equal for two dense tensors that show the same elements in the same way."""
    if not is_bare(tensor) and (tensor.is_nested or inner_tensors(tensor) != []):
        return None
    storage = StorageWeakRef(tensor.untyped_storage())
    return storage, tensor.storage_offset(), tensor.shape, tensor.stride(), tensor.dtype
