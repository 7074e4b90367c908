"""Random generators of the user's own, which forking the global streams does not cover."""

import random
import sys
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from functools import partial
from types import FunctionType
from typing import Any

import numpy as np
import torch
from torch import nn

_GENERATORS = (torch.Generator, np.random.RandomState, np.random.Generator, random.Random)


def rewinder(value: Any) -> Callable[[], object] | None:
    """What sets a random generator back to its present state. None for anything else."""
    if isinstance(value, torch.Generator | np.random.RandomState):
        return partial(value.set_state, value.get_state())  # type: ignore[arg-type]
    if isinstance(value, np.random.Generator):
        return partial(setattr, value.bit_generator, "state", value.bit_generator.state)
    if isinstance(value, random.Random) and not isinstance(value, random.SystemRandom):
        return partial(value.setstate, value.getstate())
    return None


def _closed_over(function: FunctionType) -> Iterator[Any]:
    for cell in function.__closure__ or ():
        with suppress(ValueError):  # A variable that has no value yet.
            yield cell.cell_contents


def generators_in_reach(model: nn.Module, others: Iterable[Any]) -> list[Any]:
    """Those that a copy of the model shares with it: in the globals and closures of its code, and
    on the ``others``, such as a datamodule."""
    modules = list(model.modules())
    classes = {base for kind in set(map(type, modules)) for base in kind.__mro__}
    classes = {kind for kind in classes if not kind.__module__.startswith(("torch.", "builtins"))}
    members = [v for holder in (*modules, *classes) for v in vars(holder).values()]
    functions = [value for value in (*members, *others) if isinstance(value, FunctionType)]
    files = {getattr(holder, "__module__", "") for holder in (*classes, *functions)}
    holders = [*map(sys.modules.get, files), *classes, *others]
    found = [value for holder in holders for value in getattr(holder, "__dict__", {}).values()]
    found += [value for function in functions for value in _closed_over(function)]
    return list(
        {id(value): value for value in found if issubclass(type(value), _GENERATORS)}.values()
    )
