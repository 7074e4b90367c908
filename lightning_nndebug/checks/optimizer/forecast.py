"""The learning rates that one of torch's schedulers is going to set, from a copy of it.

A function of the user's is rebuilt so that calling it can have no effect outside itself. The copy
has the same code, and globals, closure and builtins of its own, which hold only what is listed
here. Whatever else the function would reach makes it ``Unavailable``.
"""

import bisect
import builtins
import dis
import math
from collections import Counter
from collections.abc import Iterator
from contextlib import suppress
from functools import partial
from types import CellType, CodeType, FunctionType, ModuleType, SimpleNamespace
from typing import Any

import numpy as np
from torch import Tensor
from torch.optim import lr_scheduler

from lightning_nndebug.errors import Unavailable

_BUILTINS = (
    "abs all any bool divmod enumerate float int len list max min pow range reversed round sorted "
    "sum tuple zip AssertionError ValueError"
)
_NUMPY = (
    "abs ceil clip cos e exp floor inf interp log log10 log1p log2 maximum minimum pi power round "
    "sin sqrt tanh where"
)
_MODULES: dict[ModuleType, dict[str, Any]] = {
    module: {name: getattr(module, name) for name in names}
    for module, names in (
        (math, [name for name in dir(math) if not name.startswith("_")]),
        (np, _NUMPY.split()),
        (bisect, ["bisect", "bisect_left", "bisect_right"]),
    )
}
_ATTRIBUTES = {name for members in _MODULES.values() for name in members}
_SAFE_BUILTINS = {name: getattr(builtins, name) for name in _BUILTINS.split()}
_SAFE = {id(each) for table in (_SAFE_BUILTINS, *_MODULES.values()) for each in table.values()}
_CONSTANTS = (bool, int, float, str, range, type(None), np.int32, np.int64, np.float32, np.float64)


def _instructions(code: CodeType) -> Iterator[dis.Instruction]:
    """With those of the comprehensions and functions inside it."""
    yield from dis.get_instructions(code)
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _instructions(constant)


def _sealed(value: Any, copies: dict[int, Any] | None = None) -> Any:
    """A copy that shares nothing mutable with ``value``. Types are exact: a subclass has code.

    Args:
        copies: The functions that are done, by identity, since one may call itself.

    Raises:
        Unavailable: If it is, or reaches, anything but numbers and functions of them.
    """
    copies = {} if copies is None else copies
    kind = type(value)
    if kind in _CONSTANTS or id(value) in _SAFE:
        return value
    if kind in (list, tuple):
        return kind(_sealed(item, copies) for item in value)
    if kind is np.ndarray and value.dtype.kind in "biuf":
        return value.copy()
    if kind is ModuleType and value in _MODULES:
        return SimpleNamespace(**_MODULES[value])
    if kind is partial:
        function, arguments = _sealed((value.func, value.args), copies)
        return partial(function, *arguments, **_sealed_values(value.keywords, copies))
    if kind is FunctionType:
        return copies.get(id(value)) or _sealed_function(value, copies)
    raise Unavailable(f"it reaches a {kind.__name__}")


def _sealed_values(table: dict[str, Any], copies: dict[int, Any]) -> dict[str, Any]:
    return {name: _sealed(value, copies) for name, value in table.items()}


def _sealed_function(function: FunctionType, copies: dict[int, Any]) -> FunctionType:
    read = set()
    for step in _instructions(function.__code__):
        # An attribute such as __globals__ would lead out of the copy.
        is_attribute = step.opcode in dis.hasname and step.opname != "LOAD_GLOBAL"
        if step.opname.startswith("IMPORT") or (is_attribute and step.argval not in _ATTRIBUTES):
            raise Unavailable(f"it uses {step.argval}")
        if step.opname == "LOAD_GLOBAL":
            read.add(step.argval)
    if unknown := read - function.__globals__.keys() - _SAFE_BUILTINS.keys():
        raise Unavailable(f"it uses {min(unknown)}")
    own: dict[str, Any] = {"__builtins__": dict(_SAFE_BUILTINS)}
    closure = function.__closure__ or ()
    cells = tuple(CellType() for _ in closure)
    copy = copies[id(function)] = FunctionType(function.__code__, own, closure=cells)
    for name in read & function.__globals__.keys():
        own[name] = _sealed(function.__globals__[name], copies)
    for cell, original in zip(cells, closure, strict=True):
        cell.cell_contents = _sealed(original.cell_contents, copies)
    copy.__defaults__ = _sealed(function.__defaults__, copies)
    copy.__kwdefaults__ = _sealed_values(function.__kwdefaults__ or {}, copies)
    return copy


class _StandIn:
    """All that a scheduler asks of its optimizer. A real one would answer to global hooks."""

    _opt_called = True

    def __init__(self, optimizer: Any) -> None:
        self.param_groups: list[dict[str, Any]] = [{} for _ in optimizer.param_groups]
        for own, group in zip(self.param_groups, optimizer.param_groups, strict=True):
            for key in group.keys() - {"params"}:
                with suppress(Unavailable):  # The user may keep anything in a group.
                    own[key] = _inert_copy(group[key], {})

    def step(self) -> None:
        """Never called. A scheduler warns unless it finds this mark of its own on it."""

    step._wrapped_by_lr_sched = True  # type: ignore[attr-defined]


def _inert_copy(value: Any, known: dict[int, Any]) -> Any:
    """Unlike ``deepcopy``, it runs none of the user's code and shares none of their functions."""
    kind = type(value)
    if id(value) in known:
        return known[id(value)]
    if kind is Tensor and value.numel() == 1:
        return value.item()
    if kind in (list, tuple):
        return kind(_inert_copy(item, known) for item in value)
    if kind in (dict, Counter):
        return kind({_sealed(key): _inert_copy(item, known) for key, item in value.items()})
    if kind.__module__ == lr_scheduler.__name__:
        copy = known[id(value)] = object.__new__(kind)
        vars(copy).update(_inert_copy(vars(value), known))
        return copy
    return _sealed(value)


def forecast(scheduler: Any, calls: int) -> list[float]:
    """The highest learning rate before each of the next calls.

    Raises:
        Unavailable: If the scheduler holds code of which a call might be noticed.
    """
    optimizer = _StandIn(scheduler.optimizer)
    copy = _inert_copy(scheduler, {id(scheduler.optimizer): optimizer})
    rates = []
    with np.errstate(all="ignore"):
        for call in range(calls):
            if call:
                copy.step()
            rates.append(max(float(group["lr"]) for group in optimizer.param_groups))
    return rates
