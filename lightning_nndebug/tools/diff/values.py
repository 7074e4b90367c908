"""How far the values of two tensors lie apart, read piece by piece in bounded memory."""

import math
import sys
from collections.abc import Iterator
from fractions import Fraction

import numpy as np
import torch
from torch import Tensor

from lightning_nndebug.tools.diff.result import TensorDiff
from lightning_nndebug.tools.diff.tensors import dtype_name

# Two pieces and their difference stay in the processor's cache.
_PIECE_ELEMENTS = 1 << 17
_LARGEST_EXACT_INTEGER = 2**53


def compare_tensors(
    name: str, old: Tensor | None, new: Tensor | None, tolerance: float
) -> TensorDiff:
    """NaN equals NaN in the same place, and -0.0 equals 0.0. ``None`` is a side that lacks it."""
    old_shape, new_shape = (None if t is None else tuple(t.shape) for t in (old, new))
    old_dtype, new_dtype = (None if t is None else dtype_name(t) for t in (old, new))
    result = TensorDiff(name, old_shape, new_shape, old_dtype, new_dtype)
    if old is None or new is None or old_shape != new_shape:
        old_bad, new_bad = _count_non_finite(old), _count_non_finite(new)
        return result._replace(
            non_finite_before=old_bad,
            non_finite_after=new_bad,
            newly_non_finite=0 if old_bad else new_bad,
        )
    largest, changed = 0.0, False
    old_bad = new_bad = newly_bad = 0
    for a, b in zip(_pieces(old), _pieces(new), strict=True):
        # A finite result shows that both sides are finite, so the usual piece takes one pass.
        are_floats = a.is_floating_point() and b.is_floating_point()
        size = (b - a).abs_().amax().item() if are_floats else math.nan
        if not math.isfinite(size):
            a_finite, b_finite = a.isfinite(), b.isfinite()
            if not (finite := a_finite & b_finite).all():
                old_bad += int((~a_finite).sum())
                new_bad += int((~b_finite).sum())
                newly_bad += int((a_finite & ~b_finite).sum())
                changed = changed or not _equal(a[~finite], b[~finite])
                a, b = a[finite], b[finite]
            size = _largest_change(a.numpy(), b.numpy())
        largest = max(largest, size)
    changed = changed or largest > tolerance
    return result._replace(
        changed=changed,
        largest_change=largest,
        only_cast=changed and _is_cast(old, new),
        non_finite_before=old_bad,
        non_finite_after=new_bad,
        newly_non_finite=newly_bad,
    )


def _pieces(tensor: Tensor) -> Iterator[Tensor]:
    """The exact values, on the CPU and in a type that can be subtracted."""
    tensor = tensor.detach()
    tensor = tensor.dequantize() if tensor.is_quantized else tensor.to_dense()
    dtype = torch.uint8 if tensor.dtype == torch.bool else tensor.dtype
    if dtype.is_floating_point and dtype != torch.float64:
        dtype = torch.float32
    for piece in _split(tensor):
        yield piece.cpu().to(dtype).resolve_conj().resolve_neg()


def _split(tensor: Tensor) -> Iterator[Tensor]:
    """By shape alone, so that both sides are cut alike and a transposed one is not copied whole."""
    if tensor.numel() > _PIECE_ELEMENTS:
        rows = _PIECE_ELEMENTS // tensor[0].numel()
        for part in tensor.split(rows) if rows else tensor.unbind():
            yield from _split(part)
    elif tensor.numel():
        yield tensor.reshape(-1)


def _count_non_finite(tensor: Tensor | None) -> int:
    return 0 if tensor is None else sum(int((~p.isfinite()).sum()) for p in _pieces(tensor))


def _equal(a: Tensor, b: Tensor) -> bool:
    """NaN equals NaN. The two parts of a complex number count separately."""
    a, b = (torch.view_as_real(side.to(torch.complex128)) for side in (a, b))
    return bool(((a == b) | (a.isnan() & b.isnan())).all())


def _is_cast(old: Tensor, new: Tensor) -> bool:
    """Whether ``new`` is just ``old`` rounded to another floating-point type."""
    before, after = dtype_name(old), dtype_name(new)
    if before == after or "float" not in before or "float" not in after:
        return False
    pairs = zip(_pieces(old), _pieces(new), strict=True)
    return all(_equal(a.to(getattr(torch, after)), b) for a, b in pairs)


@np.errstate(over="ignore")
def _largest_change(old: np.ndarray, new: np.ndarray) -> float:
    """For finite values. Integers give an exact ``int``; torch cannot subtract the unsigned."""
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
