"""Holds detached values still, so that finite differences see what autograd is meant to see."""

import inspect
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from lightning_nndebug.measure.lineage import copies_only_shape, operands
from lightning_nndebug.measure.source import calling_line

_APPLY = inspect.unwrap(torch.autograd.Function.apply).__code__


def _in_custom_function() -> bool:
    """Autograd is off there too, but its hand-written backward answers for what happens."""
    frame = inspect.currentframe()
    while frame is not None and frame.f_code is not _APPLY:
        frame = frame.f_back
    return frame is not None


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
        is_tensor = isinstance(result, Tensor)
        is_constant = is_tensor and result.is_floating_point() and not result.requires_grad
        if not (is_constant or isinstance(result, float)):
            return result
        given = operands(args, kwargs)
        if (
            not any(tensor.requires_grad for tensor in given)
            or any(tensor is result for tensor in given)
            or copies_only_shape(getattr(func, "__name__", ""))
            or _in_custom_function()
        ):
            return result
        if self._passes == 1:
            self._values.append(result.clone() if is_tensor else result)
            self.lines.append(calling_line())
        value = self._values[self._position]
        self._position += 1
        return value.clone() if is_tensor else value
