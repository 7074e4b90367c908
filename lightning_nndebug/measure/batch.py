"""The tensors inside a batch or a module's output, whatever holds them."""

import copy
from collections.abc import Callable, Iterator, Mapping
from functools import lru_cache
from math import gcd
from typing import Any

import numpy as np
import torch
import xxhash
from torch import Tensor, nn

_DEEPEST = 6
_HASH_CHUNK = 2**22


def named_tensors(value: Any, path: str = "", depth: int = 0) -> Iterator[tuple[str, Tensor]]:
    """Each dense tensor, with the Python expression that leads to it, such as ``[0].image``."""
    if isinstance(value, Tensor):
        if value.layout is torch.strided and not value.is_nested:
            yield path, value
    elif depth >= _DEEPEST or isinstance(value, nn.Module | type):
        return
    elif isinstance(value, Mapping):
        for key, item in list(value.items()):
            yield from named_tensors(item, f"{path}[{key!r}]", depth + 1)
    elif isinstance(value, list | tuple):
        for index, item in enumerate(value):
            yield from named_tensors(item, f"{path}[{index}]", depth + 1)
    else:
        fields = getattr(type(value), "__dataclass_fields__", None)
        for name in list(fields or getattr(value, "__dict__", ())):
            yield from named_tensors(getattr(value, name, None), f"{path}.{name}", depth + 1)


def tensors(value: Any) -> list[Tensor]:
    return [tensor for _, tensor in named_tensors(value)]


def first_float(value: Any) -> Tensor | None:
    """The main output of a module that may return a tuple or a dict."""
    is_plain = type(value) is Tensor and value.layout is torch.strided and not value.is_nested
    for tensor in (value,) if is_plain else (tensor for _, tensor in named_tensors(value)):
        if tensor.is_floating_point() and tensor.ndim and tensor.numel():
            return tensor
    return None


def map_tensors(batch: Any, change: Callable[[Tensor], Tensor] = torch.clone) -> Any:
    """A copy of the batch with each tensor changed. A step may edit it in place."""
    return copy.deepcopy(batch, {id(t): change(t.detach()) for t in tensors(batch)})


def row_count(batch: Any) -> int | None:
    """The length that all tensors of the batch share, if they do."""
    lengths = {len(tensor) for tensor in tensors(batch) if tensor.ndim}
    return lengths.pop() if len(lengths) == 1 else None


def first_rows(batch: Any, count: int) -> Any:
    return map_tensors(batch, lambda t: t[:count].clone() if t.ndim else t.clone())


def leading_rows(tensor: Tensor, most: int) -> Tensor:
    """A view of as many rows as hold ``most`` elements, and at least of two."""
    tensor = torch.atleast_2d(tensor.detach())
    return tensor[: max(2, most // max(tensor.shape[1:].numel(), 1))]


@lru_cache(maxsize=4096)
def _stride(count: int, most: int) -> int:
    stride = -(-count // most)
    # A stride that shares a factor with a dimension would visit only some of its indices.
    while gcd(stride, count) != 1:
        stride += 1
    return stride


def thin(tensor: Tensor, most: int) -> Tensor:
    """At most ``most`` elements, spread over the tensor. A view where the layout allows."""
    count = tensor.numel()
    if count <= most:
        return tensor.reshape(-1)
    if not tensor.is_contiguous():
        tensor = tensor.permute(tensor.dim_order()).contiguous()
    stride = _stride(count, most)
    return tensor.as_strided((-(-count // stride),), (stride,))


def to_host(pieces: list[Tensor]) -> np.ndarray:
    """Flat tensors joined into one array of at least float32, with one transfer."""
    try:
        values = torch.cat(pieces)
    except RuntimeError:  # A model that is split over devices.
        values = torch.cat([piece.cpu() for piece in pieces])
    return (values if values.element_size() >= 4 else values.float()).numpy(force=True)


def as_bytes(tensor: Tensor) -> np.ndarray:
    return tensor.detach().reshape(-1).contiguous().cpu().view(torch.uint8).numpy()


def digest(tensor: Tensor) -> int:
    """A 64-bit hash of every bit, taken in pieces so that no second copy exists at any time."""
    hasher = xxhash.xxh3_64()
    for piece in tensor.detach().reshape(-1).split(_HASH_CHUNK):
        hasher.update(as_bytes(piece).data)
    return hasher.intdigest()


def fingerprint(batch: Any) -> str | None:
    """A hash of a bounded sample of the batch, or None if it has no tensors."""
    found = [tensor for tensor in tensors(batch) if tensor.numel()]
    hasher = xxhash.xxh3_64()
    for tensor in found:
        hasher.update(as_bytes(thin(tensor.detach(), 2**11).clone()).data)
    return hasher.hexdigest() if found else None
