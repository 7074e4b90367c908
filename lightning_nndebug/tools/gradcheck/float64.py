"""Runs code in float64 even where it asks for less."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode

_NARROW = (torch.float32, torch.float16, torch.bfloat16)


def widen(value: Any) -> Any:
    """A float tensor or dtype as float64. Anything else as it is."""
    if isinstance(value, Tensor):
        return value.double() if value.dtype in _NARROW else value
    return torch.float64 if isinstance(value, torch.dtype) and value in _NARROW else value


class _Widening(TorchDispatchMode):
    # Below autograd, so that it also reaches hand-written backward code and recomputation.
    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if not (func.is_view or func._schema.is_mutable):
            args, kwargs = map(widen, args), {key: widen(value) for key, value in kwargs.items()}
        return func(*args, **kwargs)


@contextmanager
def in_float64() -> Iterator[None]:
    """Turn ``x.float()``, ``softmax(dtype=float32)`` and new tensors into float64."""
    default = torch.get_default_dtype()
    torch.set_default_dtype(torch.float64)
    try:
        with _Widening():
            yield
    finally:
        torch.set_default_dtype(default)
