"""Where a tensor's elements lie, and reading them piece by piece in bounded memory."""

import math
import mmap
from collections.abc import Callable, Hashable, Iterator
from functools import cache
from typing import NamedTuple

import numpy as np

# Two pieces and their difference stay in a core's own cache.
PIECE_ELEMENTS = 1 << 16
_REMAP_AFTER_BYTES = 16 << 20
_BYTES_PER_PAGE_FAULT = 64 << 10

_NUMPY_HAS = "bool uint8 int8 uint16 int16 uint32 int32 uint64 int64 float16 float32 float64"
_FLOAT8 = "e4m3fn e4m3fnuz e5m2 e5m2fnuz e8m0fnu"

# How NumPy holds each torch dtype. Those that it lacks are held as their bits.
HELD_AS: dict[str, np.dtype] = {
    **{name: np.dtype(name) for name in [*_NUMPY_HAS.split(), "complex64", "complex128"]},
    **{f"float8_{name}": np.dtype("uint8") for name in _FLOAT8.split()},
    "bfloat16": np.dtype("uint16"),
}


class InFile(NamedTuple):
    """The place of a tensor in a file, in bytes. No strides means row-major order."""

    path: str
    offset: int
    strides: tuple[int, ...] | None = None


class Stored(NamedTuple):
    """A tensor that has not been read yet. Tied tensors share an ``identity``."""

    dtype: str
    shape: tuple[int, ...]
    source: InFile | Callable[[], np.ndarray]
    identity: Hashable = None


class Reader:
    """Reads tensors without copying them, through one mapping of one file at a time.

    Mapped pages count as the process's memory until they are unmapped, so the mapping is
    replaced every few megabytes.
    """

    def __init__(self) -> None:
        self._path: str | None = None
        self._mapping: mmap.mmap | bytes = b""
        self._touched_bytes = 0

    def pieces(self, tensor: Stored) -> Iterator[np.ndarray]:
        """The elements in row-major order, ``PIECE_ELEMENTS`` at a time, as ``HELD_AS`` says."""
        source, dtype, size = tensor.source, HELD_AS[tensor.dtype], math.prod(tensor.shape)
        if not size:
            return
        if not isinstance(source, InFile):
            yield from _split(source())
        elif source.strides:
            mapping = self._map(source.path, size * dtype.itemsize)
            yield from _split(
                np.ndarray(tensor.shape, dtype, mapping, source.offset, source.strides)
            )
        else:
            for start in range(0, size, PIECE_ELEMENTS):
                count = min(PIECE_ELEMENTS, size - start)
                mapping = self._map(source.path, count * dtype.itemsize)
                yield np.frombuffer(mapping, dtype, count, source.offset + start * dtype.itemsize)

    def _map(self, path: str, n_bytes: int) -> mmap.mmap | bytes:
        if path != self._path or self._touched_bytes > _REMAP_AFTER_BYTES:
            with open(path, "rb") as file:
                self._mapping = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
            self._path, self._touched_bytes = path, 0
        self._touched_bytes += max(n_bytes, _BYTES_PER_PAGE_FAULT)
        return self._mapping


def _split(array: np.ndarray) -> Iterator[np.ndarray]:
    for start in range(0, array.size, PIECE_ELEMENTS):
        yield _flat_slice(array, start, min(start + PIECE_ELEMENTS, array.size))


def _flat_slice(array: np.ndarray, start: int, stop: int) -> np.ndarray:
    """``array.reshape(-1)[start:stop]``, without copying all of a transposed array."""
    if array.flags.c_contiguous or array.ndim == 1:
        return np.ascontiguousarray(array.reshape(-1)[start:stop])
    row = array.size // len(array)
    first, last = start // row, (stop - 1) // row
    start, stop = start - first * row, stop - first * row
    if first == last:
        return _flat_slice(array[first], start, stop)
    head = _flat_slice(array[first], start, row)
    tail = _flat_slice(array[last], 0, stop - (last - first) * row)
    return np.concatenate([head, array[first + 1 : last].reshape(-1), tail])


def numbers(piece: np.ndarray, dtype: str) -> np.ndarray:
    """The exact values of a piece, in a type that NumPy can subtract."""
    if dtype == "bfloat16":
        widened = piece.astype(np.uint32)
        widened <<= 16
        return widened.view(np.float32)
    if dtype == "float16":
        return _widen_float16(piece)
    if dtype == "bool":
        return piece.astype(np.uint8)
    if dtype.startswith("float8"):
        return _float8_values(dtype).take(piece)
    return piece


def _widen_float16(piece: np.ndarray) -> np.ndarray:
    """``astype(float32)``, which NumPy does one element at a time, several times faster."""
    bits = piece.view(np.int16)
    exponents = bits & 0x7C00
    has_non_finite = exponents[exponents.argmax()] == 0x7C00
    # After ``torch.set_flush_denormal(True)`` the product below would lose the smallest values.
    flushes_denormals = math.ulp(0.0) * 1 == 0
    if has_non_finite or flushes_denormals:
        return piece.astype(np.float32)
    # Move the fields to where float32 has them, clear the copies of the sign, and re-bias.
    widened = bits.astype(np.int32)
    widened <<= 13
    widened &= ~0x70000000
    values = widened.view(np.float32)
    values *= 2.0 ** (127 - 15)
    return values


@cache
def _float8_values(dtype: str) -> np.ndarray:
    import torch

    return torch.arange(256, dtype=torch.uint8).view(getattr(torch, dtype)).float().numpy()
