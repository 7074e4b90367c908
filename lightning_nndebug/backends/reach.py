"""The objects that a model's code can name without being handed them."""

import sys
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from types import FunctionType, ModuleType
from typing import Any

from torch import nn


def values_in_reach(modules: Sequence[nn.Module], others: Sequence[Any] = ()) -> list[Any]:
    """Attributes, closures, and the globals of the code's files and of the files that they import.

    Args:
        others: Further objects and functions that a training step uses, such as a datamodule.
    """
    classes = {base for kind in set(map(type, modules)) for base in kind.__mro__}
    classes = {kind for kind in classes if is_user_code(kind.__module__)}
    members = _attributes([*modules, *classes, *others])
    functions = [value for value in (*members, *others) if type(value) is FunctionType]
    files = _files([*classes, *functions])
    files |= _files(_attributes(files))
    closed_over = [value for function in functions for value in _closed_over(function)]
    return [*members, *closed_over, *_attributes(files)]


def is_user_code(module_name: str) -> bool:
    """Anything but torch and the standard library."""
    package = module_name.partition(".")[0]
    return package != "torch" and package not in sys.stdlib_module_names


def _attributes(holders: Iterable[Any]) -> list[Any]:
    return [value for holder in holders for value in list(getattr(holder, "__dict__", {}).values())]


def _closed_over(function: FunctionType) -> Iterator[Any]:
    for cell in function.__closure__ or ():
        with suppress(ValueError):  # A variable that has no value yet.
            yield cell.cell_contents


def _files(values: Iterable[Any]) -> set[ModuleType]:
    """The Python modules that these are, or that define these classes and functions."""
    # Not isinstance, which asks a lazy proxy for its class and so makes it load.
    names = {
        value.__name__ if type(value) is ModuleType else value.__module__
        for value in values
        if issubclass(type(value), type) or type(value) in (ModuleType, FunctionType)
    }
    return {sys.modules[name] for name in names if name in sys.modules and is_user_code(name)}
