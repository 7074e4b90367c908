"""Random generators that forking the global streams does not cover."""

import random
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import nn

from lightning_nndebug.backends.reach import values_in_reach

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


def has_hidden_generator(module: nn.Module) -> bool:
    """cuDNN keeps the state of a recurrence's dropout, and starts it anew when torch's is set."""
    if not (isinstance(module, nn.RNNBase) and module.dropout and module.num_layers > 1):
        return False
    return any(p.is_cuda for p in module.parameters()) and torch.backends.cudnn.enabled


def generators_in_reach(model: nn.Module, others: Sequence[Any]) -> list[Any]:
    """Those that a copy of the model may share with it. ``others`` are what else its step uses."""
    found = values_in_reach(list(model.modules()), others)
    return list({id(v): v for v in found if issubclass(type(v), _GENERATORS)}.values())
