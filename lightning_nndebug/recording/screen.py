"""Stands below the calls of a replay or a side run, where each operator shows with its schema."""

from collections.abc import Container
from functools import cache
from typing import Any

import torch
from torch import Tensor

from lightning_nndebug.backends import private
from lightning_nndebug.backends.generators import (
    CPU,
    generator_states,
    generators_kept,
    set_generator_states,
)
from lightning_nndebug.errors import Unavailable
from lightning_nndebug.recording.memory import Memory, memory_of
from lightning_nndebug.recording.tape import tensors_in

# Their schemas do not say that they update the running statistics.
_HIDE_THEIR_WRITES = {"native_batch_norm", "cudnn_batch_norm", "miopen_batch_norm"}
_WOULD_WRITE = "a replay would write to a tensor of the real run"


class Shield(private.EagerDispatchMode):
    """Refuses collectives, and writes to this memory."""

    def __init__(self, memory: Container[Memory]) -> None:
        super().__init__()
        self._memory = memory

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if private.is_collective_operator(func):
            return self.on_collective(func, args)
        written = private.written_by_schema(func, args, kwargs)
        if any(map(self.protects, tensors_in(written))):
            return self.on_write(func, args, kwargs, written)
        return self.call(func, args, kwargs)

    def protects(self, tensor: Tensor) -> bool:
        return any(each in self._memory for each in memory_of(tensor))

    def on_collective(self, func: Any, args: Any) -> Any:
        raise Unavailable("the step exchanges tensors with other ranks")

    def on_write(self, func: Any, args: Any, kwargs: dict[str, Any], written: list[Any]) -> Any:
        raise Unavailable(_WOULD_WRITE)

    def call(self, func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        return func(*args, **kwargs)


@cache
def _with_generator(operator: Any) -> Any:
    """The overload that takes the same arguments and a generator, if there is one."""
    wanted = private.arguments_of(operator) | {"generator": "Optional[Generator]"}
    overloads = (getattr(operator.overloadpacket, n) for n in operator.overloadpacket.overloads())
    return next((each for each in overloads if private.arguments_of(each) == wanted), None)


class Screen(Shield):
    """The shield of a replay, which also gives noise a stream of its own.

    Attributes:
        states: Of that stream, per device.
        has_drawn: Set by each operator that draws from it.
    """

    def __init__(self, memory: Container[Memory]) -> None:
        super().__init__(memory)
        self.states: dict[torch.device, Tensor] = {}
        self.has_drawn = False

    def refuse_writes(self, written: Any) -> None:
        if any(map(self.protects, tensors_in(written))):
            raise Unavailable(_WOULD_WRITE)

    def call(self, func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        if func.overloadpacket.__name__ in _HIDE_THEIR_WRITES:
            self.refuse_writes(args[3:5])
        if torch.Tag.nondeterministic_seeded not in func.tags:
            return func(*args, **kwargs)
        names = private.arguments_of(func)
        given = dict(zip(names, args, strict=False)) | kwargs
        # Attention and recurrences carry the tag whatever their dropout, by default zero.
        is_idle = any(name in names and not given.get(name) for name in ("dropout_p", "dropout"))
        if is_idle or given.get("generator") is not None:
            return func(*args, **kwargs)
        self.has_drawn = True
        return self._draw(func, args, kwargs, self._device_of(given))

    def _device_of(self, given: dict[str, Any]) -> torch.device:
        device = given.get("device") or next((t.device for t in tensors_in(given)), CPU)
        for known in self.states:
            if known.type == device.type and device.index in (None, known.index):
                return known
        raise Unavailable("the step draws noise on a device that holds none of the weights")

    def _draw(self, func: Any, args: Any, kwargs: dict[str, Any], device: torch.device) -> Any:
        # A thread that loads data may be drawing from the CPU's global generator right now.
        if device == CPU and (overload := _with_generator(func)) is not None:
            generator = torch.Generator().set_state(self.states[device])
            result = overload(*args, **kwargs | {"generator": generator})
            self.states[device] = generator.get_state()
            return result
        with generators_kept([device]):
            set_generator_states({device: self.states[device]})
            result = func(*args, **kwargs)
            self.states |= generator_states([device])
        return result
