"""How far the values of two tensors of one shape lie apart."""

import math
import sys
from collections.abc import Iterator
from fractions import Fraction
from typing import NamedTuple

import numpy as np

from lightning_nndebug.tools.diff.tensors import PIECE_ELEMENTS, Reader, Stored, numbers

_LARGEST_EXACT_INTEGER = 2**53


class Distance(NamedTuple):
    """``largest`` covers the places that are finite in both; the rest describes the others."""

    largest: float = 0.0
    non_finite_before: int = 0
    non_finite_after: int = 0
    newly_non_finite: int = 0
    non_finite_differ: bool = False


class Comparer:
    """Compares pairs of tensors. Call it with NumPy's floating-point warnings off."""

    def __init__(self) -> None:
        self._before, self._after = Reader(), Reader()
        self._scratch = np.empty(PIECE_ELEMENTS, np.float32)

    def distance(self, before: Stored, after: Stored) -> Distance:
        """NaN equals NaN in the same place, and -0.0 equals 0.0."""
        largest = 0.0
        unusual = []
        for old, new in self._pairs(before, after):
            if old.dtype == new.dtype == np.float32:
                change = np.subtract(new, old, self._scratch[: old.size])
                # argmax costs less per call than max, and also stops at a NaN. So a finite
                # result shows that both sides are finite.
                size = max(change.item(change.argmax()), -change.item(change.argmin()))
                if math.isfinite(size):
                    largest = max(largest, size)
                    continue
            unusual.append(_careful_distance(old, new))
        if not unusual:
            return Distance(largest)
        sizes, old_bad, new_bad, newly_bad, differ = zip(*unusual, strict=True)
        return Distance(
            max(largest, *sizes), sum(old_bad), sum(new_bad), sum(newly_bad), any(differ)
        )

    def count_non_finite(self, tensor: Stored) -> int:
        pieces = (numbers(piece, tensor.dtype) for piece in self._after.pieces(tensor))
        return sum(piece.size - int(np.count_nonzero(np.isfinite(piece))) for piece in pieces)

    def is_cast(self, before: Stored, after: Stored) -> bool:
        """Whether ``after`` is just ``before`` rounded to another floating-point type."""
        if before.dtype == after.dtype or not ("float" in before.dtype and "float" in after.dtype):
            return False
        import torch

        dtype = getattr(torch, after.dtype)
        return all(
            np.array_equal(torch.tensor(old).to(dtype).double().numpy(), new, equal_nan=True)
            for old, new in self._pairs(before, after)
        )

    def _pairs(self, before: Stored, after: Stored) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        for old, new in zip(self._before.pieces(before), self._after.pieces(after), strict=True):
            yield numbers(old, before.dtype), numbers(new, after.dtype)


def _careful_distance(old: np.ndarray, new: np.ndarray) -> Distance:
    old_finite, new_finite = np.isfinite(old), np.isfinite(new)
    finite = old_finite & new_finite
    if finite.all():
        return Distance(_largest_change(old, new))
    odd_old, odd_new = old[~finite], new[~finite]
    return Distance(
        _largest_change(old[finite], new[finite]),
        int(np.count_nonzero(~old_finite)),
        int(np.count_nonzero(~new_finite)),
        int(np.count_nonzero(old_finite & ~new_finite)),
        not np.array_equal(odd_old.real, odd_new.real, equal_nan=True)
        or not np.array_equal(odd_old.imag, odd_new.imag, equal_nan=True),
    )


def _largest_change(old: np.ndarray, new: np.ndarray) -> float:
    """For finite values. Integers give an exact ``int``."""
    if not old.size:
        return 0.0
    common = np.result_type(old, new)
    if common.kind in "iu":
        # The subtraction may wrap around, but it is right when read as unsigned.
        gaps = np.maximum(old, new) - np.minimum(old, new)
        return int(gaps.view(f"u{common.itemsize}").max())
    wide = np.result_type(common, np.float64)
    changes = np.abs(np.subtract(new, old, dtype=wide))
    for side in (old, new):
        if side.dtype.kind in "iu":
            for at in np.flatnonzero(np.abs(side.astype(np.float64)) >= _LARGEST_EXACT_INTEGER):
                start, end = old[at].item(), new[at].item()
                real = Fraction(end.real) - Fraction(start.real)
                changes[at] = math.hypot(real, end.imag - start.imag)
    # Two finite float64 values can lie further apart than a float64 can say.
    return min(float(changes.max()), sys.float_info.max)
