"""Puts loaders, samplers, data sets and datamodules back as they were."""

from collections import deque
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager
from types import FunctionType, ModuleType
from typing import Any

import numpy as np
import torch
from torch.utils.data import DataLoader, Dataset, Sampler

from lightning_nndebug.backends.generators import rewinder
from lightning_nndebug.backends.private import forget_workers

# The data itself is never walked: a data set may hold millions of objects.
_MOST_OBJECTS = 10_000
_LONGEST_CONTAINER = 100
_OPAQUE = (type, ModuleType, FunctionType, torch.Tensor)


def _refill(container: Any, saved: Any) -> None:
    if isinstance(container, dict):
        container.clear()
        container.update(saved)
    else:
        container[:] = saved


def _keep_attributes(holder: Any, stack: ExitStack) -> None:
    attributes = vars(holder)
    for value in (attributes, *attributes.values()):
        # Samplers shuffle their indices in place. Another holder's array is the data.
        is_order = isinstance(holder, Sampler) and isinstance(value, np.ndarray)
        if type(value) in (list, dict) or (is_order and value.flags.writeable):
            stack.callback(_refill, value, value.copy())
    if isinstance(holder, DataLoader):
        forget_workers(holder)  # Persistent workers would remember this iteration.


@contextmanager
def data_restored(data: Any, datamodule_type: type, skipped: type) -> Iterator[None]:
    """Undo what reading a batch does to this object and to those that it holds.

    They are restored and not copied, since they may be huge or own open files.
    """
    pending = deque([data])
    seen: set[int] = set()
    with ExitStack() as stack:
        while pending and len(seen) < _MOST_OBJECTS:
            value = pending.popleft()
            if id(value) in seen or isinstance(value, (*_OPAQUE, skipped)):
                continue
            seen.add(id(value))
            if rewind := rewinder(value):
                stack.callback(rewind)
            elif isinstance(value, list | tuple | dict):
                if len(value) <= _LONGEST_CONTAINER:
                    pending.extend(value.values() if isinstance(value, dict) else value)
            elif isinstance(getattr(value, "__dict__", None), dict):
                if isinstance(value, Iterable | Dataset | datamodule_type):
                    _keep_attributes(value, stack)
                pending.extend(vars(value).values())
        yield
