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

from lightning_nndebug.backends.values import computable, is_dense, pieces, stored

_DEEPEST = 6
_FEWEST_TURNS = 3  # Up and down, each. Sorted labels tell no batch from another.


def named_tensors(value: Any) -> Iterator[tuple[str, Tensor]]:
    """Each dense tensor, with the Python expression that leads to it, such as ``[0].image``."""
    return ((where, t) for where, t in of_any_layout(value) if is_dense(t))


def of_any_layout(value: Any, path: str = "", depth: int = 0) -> Iterator[tuple[str, Tensor]]:
    """Like ``named_tensors``, with the sparse and the nested ones."""
    if isinstance(value, Tensor):
        yield path, value
    elif depth >= _DEEPEST or isinstance(value, nn.Module | type):
        return
    elif isinstance(value, Mapping):
        for key, item in list(value.items()):
            yield from of_any_layout(item, f"{path}[{key!r}]", depth + 1)
    elif isinstance(value, list | tuple):
        for index, item in enumerate(value):
            yield from of_any_layout(item, f"{path}[{index}]", depth + 1)
    else:
        fields = getattr(type(value), "__dataclass_fields__", None)
        for name in list(fields or getattr(value, "__dict__", ())):
            yield from of_any_layout(getattr(value, name, None), f"{path}.{name}", depth + 1)


def tensors(value: Any) -> list[Tensor]:
    return [tensor for _, tensor in named_tensors(value)]


def all_tensors(value: Any) -> list[Tensor]:
    """Those of ``tensors``, in the same places, and then the sparse and the nested ones."""
    return sorted((tensor for _, tensor in of_any_layout(value)), key=is_dense, reverse=True)


def main_output(value: Any) -> Tensor | None:
    """The first float tensor of a module that may return a tuple or a dict, in any layout."""
    for tensor in (value,) if type(value) is Tensor else (t for _, t in of_any_layout(value)):
        if tensor.is_floating_point() and tensor.ndim and tensor.numel():
            return tensor
    return None


def first_float(value: Any) -> Tensor | None:
    """The main output, if it is dense."""
    output = main_output(value)
    return output if output is not None and is_dense(output) else None


def map_tensors(batch: Any, change: Callable[[Tensor], Tensor] = torch.clone) -> Any:
    """A copy of the batch with each dense tensor changed. A step may edit it in place."""
    copies = {
        id(t): change(t.detach()) if is_dense(t) else t.detach().clone() for t in all_tensors(batch)
    }
    return copy.deepcopy(batch, copies)


def row_count(batch: Any) -> int | None:
    """The length that all tensors of the batch share, if they do."""
    lengths = {len(tensor) for tensor in tensors(batch) if tensor.ndim}
    return lengths.pop() if len(lengths) == 1 else None


def telling_labels(batch: Any) -> list[Tensor]:
    """The tensors with one label a row, if they vary enough to tell this batch from another."""
    labels = [t for t in tensors(batch) if t.ndim == 1 and type(t) is Tensor]
    labels = [t for t in labels if not (t.is_floating_point() or t.is_complex())]
    is_varied = (
        min((t[1:] > t[:-1]).sum(), (t[1:] < t[:-1]).sum()) >= _FEWEST_TURNS for t in labels
    )
    return labels if any(is_varied) else []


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
    stride = _stride(count, most)
    if not tensor.is_contiguous():
        tensor = tensor.permute(tensor.dim_order())
    if tensor.is_contiguous():
        return tensor.as_strided((-(-count // stride),), (stride,))
    # A slice or an expansion, which may be far too large to copy.
    indices = np.unravel_index(np.arange(0, count, stride), tuple(tensor.shape))
    return tensor[tuple(torch.tensor(index, device=tensor.device) for index in indices)]


def to_host(parts: list[Tensor]) -> np.ndarray:
    """Flat tensors joined into one array of at least float32, with one transfer."""
    try:
        values = torch.cat(parts)
    except RuntimeError:  # A model that is split over devices, or has float8 beside other types.
        values = torch.cat([computable(part.cpu()) for part in parts])
    return (values if values.element_size() >= 4 else values.float()).numpy(force=True)


def as_bytes(tensor: Tensor) -> np.ndarray:
    flat = tensor.detach().resolve_conj().resolve_neg().reshape(-1).contiguous().cpu()
    # A single element counts as contiguous, whatever its stride.
    return flat.as_strided(flat.shape, (1,)).view(torch.uint8).numpy()


def digest(tensor: Tensor) -> int:
    """A 64-bit hash of every bit, taken in pieces so that no second copy exists at any time."""
    hasher = xxhash.xxh3_64()
    for part in stored(tensor):
        for piece in pieces(part):
            hasher.update(as_bytes(piece).data)
    return hasher.intdigest()


def fingerprint(batch: Any) -> str | None:
    """A hash of a bounded sample of the batch, or None if it has no tensors."""
    found = [part for tensor in all_tensors(batch) for part in stored(tensor) if part.numel()]
    hasher = xxhash.xxh3_64()
    for tensor in found:
        hasher.update(as_bytes(thin(tensor, 2**11)).data)
    return hasher.hexdigest() if found else None
