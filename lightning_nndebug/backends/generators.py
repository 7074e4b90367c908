"""Random generators: torch's global ones, and those that an object holds."""

import random
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from lightning_nndebug.errors import Unavailable

CPU = torch.device("cpu")


def _module(device: torch.device) -> Any:
    module = getattr(torch, device.type, None)
    if not hasattr(module, "get_rng_state"):
        raise Unavailable(f"the random state of a {device.type} device cannot be set back")
    return module


def generator_states(devices: Iterable[torch.device]) -> dict[torch.device, Tensor]:
    return {
        device: torch.get_rng_state()
        if device.type == "cpu"
        else _module(device).get_rng_state(device)
        for device in devices
    }


def seeded_states(devices: Iterable[torch.device], seed: int) -> dict[torch.device, Tensor]:
    return {device: torch.Generator(device).manual_seed(seed).get_state() for device in devices}


def set_generator_states(states: dict[torch.device, Tensor]) -> None:
    for device, state in states.items():
        if device.type == "cpu":
            torch.set_rng_state(state)
        else:
            _module(device).set_rng_state(state, device)


@contextmanager
def generators_kept(devices: Iterable[torch.device]) -> Iterator[None]:
    states = generator_states(devices)
    try:
        yield
    finally:
        set_generator_states(states)


def reseed(device: torch.device, seed: int = 0) -> None:
    """Make the next forward pass draw the same noise as the last. Only inside ``isolated``."""
    random.seed(seed)
    np.random.seed(seed)
    torch.default_generator.manual_seed(seed)
    if device.type != "cpu":
        torch.get_device_module(device).manual_seed(seed)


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
