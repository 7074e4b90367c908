"""Makes finite differences comparable with autograd: in float64, and with detached values held."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from lightning_nndebug.backends import private
from lightning_nndebug.backends.source import calling_line
from lightning_nndebug.backends.values import is_dense
from lightning_nndebug.core.lineage import operands
from lightning_nndebug.errors import Unavailable
from lightning_nndebug.recording.effects import copies_only_shape
from lightning_nndebug.tools.gradcheck.differences import UNREPEATABLE

_NARROW = (torch.float32, torch.float16, torch.bfloat16)


def widen(value: Any) -> Any:
    """A float tensor or dtype as float64. Anything else as it is."""
    if isinstance(value, Tensor):
        return value.double() if value.dtype in _NARROW else value
    return torch.float64 if isinstance(value, torch.dtype) and value in _NARROW else value


class _Widening(private.DispatchMode):
    # Below autograd, so that it also reaches hand-written backward code and recomputation.
    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if not (func.is_view or private.writes_in_place(func)):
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


def _is_constant(value: object) -> bool:
    if isinstance(value, Tensor):
        return value.is_floating_point() and not value.requires_grad and is_dense(value)
    return isinstance(value, float)


class StopGradients(TorchFunctionMode):
    """Records each value that leaves autograd in a first pass, and gives it to later passes.

    Attributes:
        lines: Where values left autograd.
    """

    def __init__(self) -> None:
        super().__init__()
        self.lines: list[str] = []
        self._values: list[Any] = []
        self._passes = self._position = 0

    def __enter__(self) -> "StopGradients":
        self._passes, self._position = self._passes + 1, 0
        return super().__enter__()

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        result = func(*args, **kwargs)
        given = operands(args, kwargs)
        # `constant.to(weight)` may hand the constant back, and takes no value from the weight.
        is_passed_on = torch.is_grad_enabled() and any(tensor is result for tensor in given)
        if is_passed_on or not any(tensor.requires_grad for tensor in given):
            return result
        parts = list(result) if isinstance(result, tuple) else [result]
        if (
            not any(map(_is_constant, parts))
            or copies_only_shape(getattr(func, "__name__", ""))
            or private.in_custom_function()
        ):
            return result
        if self._passes == 1:
            self.lines.append(calling_line())
        held = [self._hold(part, given) if _is_constant(part) else part for part in parts]
        return type(result)(held) if isinstance(result, tuple) else held[0]

    def _hold(self, value: Any, given: list[Tensor]) -> Any:
        if self._passes == 1:
            self._values.append(value.clone() if isinstance(value, Tensor) else value)
        first = self._values[self._position] if self._position < len(self._values) else None
        if first is None or getattr(first, "shape", None) != getattr(value, "shape", None):
            raise Unavailable(UNREPEATABLE)
        self._position += 1
        if not isinstance(value, Tensor):
            return first
        is_in_place = any(tensor is value for tensor in given)
        return value.copy_(first) if is_in_place else first.clone()
