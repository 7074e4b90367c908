"""Rebuilds a function of numbers so that calling it can have no effect outside itself.

The copy has the same code, and globals, closure and builtins of its own, which hold only what is
listed here. Whatever else the function would reach makes it ``Unavailable``.
"""

import bisect
import builtins
import dis
import math
from collections.abc import Iterator
from functools import partial
from types import CellType, CodeType, FunctionType, ModuleType, SimpleNamespace
from typing import Any

import numpy as np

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


def sealed(value: Any, copies: dict[int, Any] | None = None) -> Any:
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
        return kind(sealed(item, copies) for item in value)
    if kind is np.ndarray and value.dtype.kind in "biuf":
        return value.copy()
    if kind is ModuleType and value in _MODULES:
        return SimpleNamespace(**_MODULES[value])
    if kind is partial:
        function, arguments = sealed((value.func, value.args), copies)
        return partial(function, *arguments, **_sealed_values(value.keywords, copies))
    if kind is FunctionType:
        return copies.get(id(value)) or _sealed_function(value, copies)
    raise Unavailable(f"it reaches a {kind.__name__}")


def _sealed_values(table: dict[str, Any], copies: dict[int, Any]) -> dict[str, Any]:
    return {name: sealed(value, copies) for name, value in table.items()}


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
        own[name] = sealed(function.__globals__[name], copies)
    for cell, original in zip(cells, closure, strict=True):
        cell.cell_contents = sealed(original.cell_contents, copies)
    copy.__defaults__ = sealed(function.__defaults__, copies)
    copy.__kwdefaults__ = _sealed_values(function.__kwdefaults__ or {}, copies)
    return copy
