"""Finds the random generators that a loader's workers each get a copy of, and never seed.

What a worker draws cannot be seen from here, so this reads the code that fetches a sample.
"""

import dis
import pickle
import random
from collections.abc import Iterator, Mapping
from functools import partial
from types import FunctionType, ModuleType
from typing import Any, NamedTuple

import numpy as np
import torch
from torch.utils.data import DataLoader, Dataset, IterableDataset

_GENERATORS = np.random.Generator, np.random.RandomState, random.Random, torch.Generator
_ENTRIES = "__getitem__", "__getitems__", "__call__", "forward"
_SEEDING = frozenset(
    {"get_worker_info", "getpid", "seed", "manual_seed", "set_state", "setstate", "bit_generator"}
    | {"default_rng", "RandomState", "Random", "Generator", "__setstate__"}
)
_SEED_ONLY_GLOBALS = "pl_worker_init_function", "transformers.trainer_utils.seed_worker"
_MOST_FUNCTIONS, _MOST_ITEMS = 48, 16


class Draw(NamedTuple):
    """``is_certain`` is False if it lies in a branch that may never be taken."""

    path: str
    generator: Any
    is_certain: bool = True

    def state(self) -> bytes:
        held = self.generator
        return pickle.dumps(held.get_state().numpy() if type(held) is torch.Generator else held)


def _is_global(generator: object) -> bool:
    """Each worker seeds those. scikit-learn's ``check_random_state`` hands one out."""
    owners = (getattr(draw, "__self__", None) for draw in (np.random.rand, random.random))
    return any(generator is each for each in (*owners, torch.default_generator))


def _is_set(value: object) -> bool:
    """Without asking an object of the user's."""
    return bool(value) if type(value) in (bool, int, float, str, list) else value is not None


def _is_filler(step: dis.Instruction) -> bool:
    """What may stand between a value and the jump on it. Python 3.10 spells ``is not None`` out."""
    is_test = (step.opname, step.argval) in (("LOAD_CONST", None), ("IS_OP", 1))
    return is_test or step.opname in ("TO_BOOL", "EXTENDED_ARG")


def _always_reads(function: FunctionType, name: str, own: Mapping[str, Any]) -> bool | None:
    """Whether only tests of attributes that are set lie in the way. None if it does not use it."""
    code = function.__code__
    steps = [s for s in dis.get_instructions(code) if not _is_filler(s)]

    def reads(at: int) -> bool:
        source = steps[at - 1].argval
        source = source[-1:] if isinstance(source, tuple) else (source,)  # Two loads in one.
        is_attribute = steps[at].opname in ("LOAD_ATTR", "LOAD_METHOD")
        is_own = is_attribute and source == code.co_varnames[:1]
        return is_own or steps[at].opname == "LOAD_GLOBAL"

    if any(step.argval == name and step.opname == "STORE_ATTR" for step in steps):
        return None
    use = next((at for at, step in enumerate(steps) if step.argval == name and reads(at)), None)
    if use is None:
        return None
    for at, step in enumerate(steps[:use]):
        if "RETURN_" in step.opname or ("JUMP" in step.opname and step.argval > steps[use].offset):
            is_flag = step.opname.endswith(("IF_FALSE", "IF_NONE")) and reads(at - 1)
            if not (is_flag and _is_set(own.get(steps[at - 1].argval))):
                return False
    return True


def _of_class(holder: object, name: str) -> Any:
    return next((vars(kind)[name] for kind in type(holder).__mro__ if name in vars(kind)), None)


class _Search:
    """Follows names from function to function, and calls none of them."""

    def __init__(self) -> None:
        self.may_seed = False
        self._seen: set[tuple[int, int]] = set()

    def within(self, value: Any, path: str) -> Iterator[Draw]:
        kind = type(value)
        if kind in _GENERATORS:
            if not _is_global(value):
                yield Draw(path, value)
        elif kind in (list, tuple):
            for n, item in enumerate(value[:_MOST_ITEMS]):
                if type(item) not in (list, tuple, *_GENERATORS):  # Those may be one a sample.
                    yield from self.within(item, f"{path}[{n}]")
        elif kind is FunctionType:
            yield from self._through(value, None, path)
        elif issubclass(kind, Dataset) or (callable(value) and not issubclass(kind, type)):
            for entry in _ENTRIES:
                if type(method := _of_class(value, entry)) is FunctionType:
                    yield from self._through(method, value, path)

    def _through(self, function: FunctionType, holder: object, path: str) -> Iterator[Draw]:
        # A module's own __call__ only leads to its hooks and its forward.
        key = id(function), id(holder)
        if key in self._seen or function is torch.nn.Module.__call__:
            return
        self._seen.add(key)
        names, own = function.__code__.co_names, getattr(holder, "__dict__", {})
        self.may_seed |= len(self._seen) > _MOST_FUNCTIONS or not _SEEDING.isdisjoint(names)
        for name in () if self.may_seed else names:
            if name in own:
                draws = self.within(own[name], f"{path}.{name}")
            elif type(member := _of_class(holder, name)) is FunctionType:
                draws = self._through(member, holder, path)
            elif type(member) is property:  # It may make a generator for each worker.
                draws = self.within(member.fget, path)
            else:
                draws = self.within(function.__globals__.get(name), name)
            for draw in draws:
                if (always := _always_reads(function, name, own)) is not None:
                    always |= isinstance(own.get(name), Dataset)  # As in each branch of a Subset.
                    yield draw._replace(is_certain=draw.is_certain and always)


def _may_seed_it(initialiser: Any) -> bool:
    """False for a ``worker_init_fn`` that can reach only the global generators."""
    function = initialiser.func if type(initialiser) is partial else initialiser
    if type(function) is not FunctionType:
        return function is not None
    if f"{function.__module__}.{function.__name__}".endswith(_SEED_ONLY_GLOBALS):
        return False
    names, known = function.__code__.co_names, function.__globals__
    holds_more = function is not initialiser or function.__closure__ or function.__defaults__
    reached = (known[name] for name in names if name in known)
    is_plain = all(type(each) is ModuleType for each in reached)
    return bool(holds_more) or "dataset" in names or not is_plain


def unseeded_draw(loader: DataLoader[Any]) -> Draw | None:
    """A stream is left out: its workers may share a seed in order to share out one shuffle."""
    if isinstance(loader.dataset, IterableDataset) or _may_seed_it(loader.worker_init_fn):
        return None
    search = _Search()
    draws = list(search.within(loader.dataset, "dataset"))
    return None if search.may_seed else max(draws, key=lambda draw: draw.is_certain, default=None)
