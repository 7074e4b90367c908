"""The likely reason why one operation turned its arguments into NaN or infinity."""

import re
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from lightning_nndebug.backends.values import computable

_LOGS = {"log", "log2", "log10", "log1p", "xlogy", "logit"}
_DIVISIONS = {"div", "reciprocal", "rsqrt", "remainder", "fmod", "floor_divide", "addcdiv"}
_ROOTS = {"sqrt", "std", "norm", "linalg_vector_norm"}
_BOUNDED = {"acos", "asin", "acosh", "atanh", "erfinv"}
_EXPONENTIALS = {"exp", "exp2", "expm1", "sinh", "cosh"}


def node_operation(name: str) -> str:
    """``sqrt`` for ``SqrtBackward0``."""
    stem = re.sub(r"Backward\d*$", "", name.rpartition("::")[2])
    return re.sub(r"(?<=[a-z0-9])(?=[A-Z])", "_", stem).lower()


def normalises_rows(operation: str) -> bool:
    return "softmax" in operation or "attention" in operation


def forward_cause(operation: str, arguments: Sequence[Any], result: Tensor) -> str:
    """For an operation whose arguments were finite. A key of ``CAUSES``."""
    has_nan = bool(result.isnan().any())
    if operation in _LOGS:
        return "out-of-domain" if has_nan else "log-of-zero"
    if operation in _BOUNDED or (operation in ("sqrt", "rsqrt", "pow") and has_nan):
        return "out-of-domain"
    if operation in _DIVISIONS or operation == "pow":
        divisor = arguments[-1 if operation not in ("pow", "reciprocal", "rsqrt") else 0]
        # An operation in place has overwritten its zeros.
        is_overwritten = divisor is result and operation != "pow"
        if is_overwritten or bool((torch.as_tensor(divisor) == 0).any()):
            return "division-by-zero"
    if operation in _EXPONENTIALS:
        return "exp-overflow"
    if has_nan and re.match(r"mean|var|std|nll_loss|mse_loss", operation):
        return "empty-mean"
    return _range_cause(arguments, result)


def backward_cause(operation: str, arguments: Sequence[Any], result: Tensor) -> str:
    """For one of the operations that make up the derivative of ``operation``."""
    # Such a derivative divides by, or takes a power of, something that is exactly zero.
    at_zero = any(isinstance(value, Tensor) and bool((value == 0).any()) for value in arguments)
    if at_zero and (operation in _ROOTS or operation == "pow"):
        return "sqrt-at-zero"
    if at_zero and operation in _LOGS:
        return "log-of-zero"
    if at_zero and operation in _DIVISIONS:
        return "division-by-zero"
    if operation in _BOUNDED or operation in ("atan2", "angle"):
        return "infinite-derivative"
    return _range_cause(arguments, result)


def _range_cause(arguments: Sequence[Any], result: Tensor) -> str:
    if result.dtype is torch.float16:
        return "float16-range"
    floats = [v for v in arguments if isinstance(v, Tensor) and v.is_floating_point() and v.numel()]
    is_huge = any(computable(value).abs().max() > 1e15 for value in floats)
    return "overflow" if is_huge or not result.isnan().any() else "unknown"
