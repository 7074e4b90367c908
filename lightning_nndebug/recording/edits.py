"""Changes to the calls of a replay."""

from collections.abc import Mapping
from dataclasses import dataclass
from math import prod
from typing import Any

import torch
from torch import Tensor

from lightning_nndebug.recording.effects import DROPOUT_AMONG_FLOATS
from lightning_nndebug.recording.tape import Call, innermost, map_arguments

_RESHAPING = {"view", "reshape", "unflatten"}
_SIZED = {
    "zeros", "ones", "full", "empty", "new_zeros", "new_ones", "new_full", "new_empty",
    "expand", "repeat", "arange", "eye", "rand", "randn", "randint", "randperm",
}  # fmt: skip


def _set(args: list[Any], kwargs: dict[str, Any], position: int, name: str, value: Any) -> None:
    if position < len(args):
        args[position] = value
    else:
        kwargs[name] = value


def _get(args: list[Any], kwargs: dict[str, Any], position: int, name: str) -> Any:
    return args[position] if position < len(args) else kwargs.get(name)


def without_dropout(call: Call, args: list[Any], kwargs: dict[str, Any]) -> None:
    if call.name == "scaled_dot_product_attention":
        _set(args, kwargs, 4, "dropout_p", 0.0)
    elif call.name in DROPOUT_AMONG_FLOATS:
        args[:] = [0.0 if type(value) is float else value for value in args]
    elif "dropout" in call.name and _get(args, kwargs, 1, "p"):
        _set(args, kwargs, 1, "p", 0.0)


def _normalises_by_the_batch(call: Call, args: list[Any], kwargs: dict[str, Any]) -> bool:
    return call.name == "batch_norm" and bool(_get(args, kwargs, 5, "training"))


def _statistics_at(call: Call) -> int:
    """torch.batch_norm takes the gain and the bias first."""
    return 3 if call.function is torch.batch_norm else 1


def with_running_statistics(call: Call, args: list[Any], kwargs: dict[str, Any]) -> None:
    """BatchNorm as in eval mode."""
    is_normalising = _normalises_by_the_batch(call, args, kwargs)
    if is_normalising and _get(args, kwargs, _statistics_at(call), "running_mean") is not None:
        _set(args, kwargs, 5, "training", False)


class FixedStatistics:
    """Holds each BatchNorm at the statistics of the first batch that it is replayed with."""

    def __init__(self) -> None:
        self._statistics: dict[Call, tuple[Tensor, Tensor]] = {}

    def __call__(self, call: Call, args: list[Any], kwargs: dict[str, Any]) -> None:
        if not _normalises_by_the_batch(call, args, kwargs):
            return
        position = _statistics_at(call)
        if call not in self._statistics:
            values, *others = (v for v in innermost((args, kwargs)) if isinstance(v, Tensor))
            axes = [axis for axis in range(values.ndim) if axis != 1]
            found = torch.var_mean(values.detach().float(), axes, correction=0)
            variance, mean = (part.to([*others, values][0].dtype) for part in found)
            self._statistics[call] = mean, variance
        mean, variance = self._statistics[call]
        _set(args, kwargs, position, "running_mean", mean)
        _set(args, kwargs, position + 1, "running_var", variance)
        _set(args, kwargs, 5, "training", False)


@dataclass(frozen=True)
class FewerRows:
    """Puts another batch size into the shapes that the step wrote out.

    That is a guess where another size is the same number, so it serves only experiments that a
    wrong shape cannot turn into a finding.
    """

    recorded: int
    rows: int

    def __call__(self, call: Call, args: list[Any], kwargs: dict[str, Any]) -> None:
        if call.name not in _RESHAPING and call.name not in _SIZED:
            return
        sizes = [value for value in innermost(args) if type(value) is int]
        candidates = [size for size in sizes if size == self.recorded]
        if call.name in _RESHAPING:
            shape = call.shapes[0]
            if shape is None or args[0].numel() == prod(shape):
                return
            if not candidates and -1 not in sizes:  # Such as the batch times the heads.
                candidates = [size for size in sizes if size % self.recorded == 0]

        def shrink(value: Any) -> Any:
            if type(value) is int and candidates and value == candidates[0]:
                candidates.clear()
                return value // self.recorded * self.rows
            return value

        args[:] = map_arguments(args, shrink)


@dataclass(frozen=True)
class OtherNumbers:
    """Exchanges the Python floats that calls are given."""

    replacements: Mapping[float, float]

    def __call__(self, call: Call, args: list[Any], kwargs: dict[str, Any]) -> None:
        def exchange(value: Any) -> Any:
            return self.replacements.get(value, value) if type(value) is float else value

        args[:], changed = map_arguments((args, kwargs), exchange)
        kwargs.update(changed)
