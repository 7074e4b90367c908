"""Stands below a replayed call, where each of its operators shows with its schema."""

from collections.abc import Container
from functools import cache
from typing import Any

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode

from lightning_nndebug.backends import private
from lightning_nndebug.backends.generators import generator_states, set_generator_states
from lightning_nndebug.errors import Unavailable
from lightning_nndebug.recording.memory import Memory, memory_of
from lightning_nndebug.recording.tape import tensors_in

# Their schemas do not say that they update the running statistics.
_HIDE_THEIR_WRITES = {"native_batch_norm", "cudnn_batch_norm", "miopen_batch_norm"}
_CPU = torch.device("cpu")


def refuse_writes(written: Any, memory: Container[Memory]) -> None:
    if any(each in memory for tensor in tensors_in(written) for each in memory_of(tensor)):
        raise Unavailable("a replay would write to a tensor of the real run")


@cache
def _with_generator(operator: Any) -> Any:
    """The overload that takes the same arguments and a generator, if there is one."""
    wanted = private.arguments_of(operator) | {"generator": "Optional[Generator]"}
    overloads = (getattr(operator.overloadpacket, n) for n in operator.overloadpacket.overloads())
    return next((each for each in overloads if private.arguments_of(each) == wanted), None)


class Screen(TorchDispatchMode):
    """Stops a collective or a write to the user's memory, and gives noise a stream of its own.

    Attributes:
        states: Of that stream, per device.
        has_drawn: Set by each operator that draws from it.
    """

    def __init__(self, memory: Container[Memory]) -> None:
        super().__init__()
        self.states: dict[torch.device, Tensor] = {}
        self.has_drawn = False
        self._memory = memory

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # Nothing is compiled in a replay, and that wrapper is slow.

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if private.is_collective_operator(func):
            raise Unavailable("the step exchanges tensors with other ranks")
        refuse_writes(private.written_by_schema(func, args, kwargs), self._memory)
        if func.overloadpacket.__name__ in _HIDE_THEIR_WRITES:
            refuse_writes(args[3:5], self._memory)
        if torch.Tag.nondeterministic_seeded not in func.tags:
            return func(*args, **kwargs)
        names = private.arguments_of(func)
        given = dict(zip(names, args, strict=False)) | kwargs
        # Attention and recurrences carry the tag whatever their rate, which is zero by default.
        is_idle = any(name in names and not given.get(name) for name in ("dropout_p", "dropout"))
        if is_idle or given.get("generator") is not None:
            return func(*args, **kwargs)
        self.has_drawn = True
        return self._draw(func, args, kwargs, self._device_of(given))

    def _device_of(self, given: dict[str, Any]) -> torch.device:
        device = given.get("device") or next((t.device for t in tensors_in(given)), _CPU)
        for known in self.states:
            if known.type == device.type and device.index in (None, known.index):
                return known
        raise Unavailable("the step draws noise on a device that holds none of the weights")

    def _draw(self, func: Any, args: Any, kwargs: dict[str, Any], device: torch.device) -> Any:
        # A thread that loads data may be drawing from the CPU's global generator right now.
        if device == _CPU and (overload := _with_generator(func)) is not None:
            generator = torch.Generator().set_state(self.states[device])
            result = overload(*args, **kwargs | {"generator": generator})
            self.states[device] = generator.get_state()
            return result
        real = generator_states([device])
        set_generator_states({device: self.states[device]})
        try:
            return func(*args, **kwargs)
        finally:
            self.states |= generator_states([device])
            set_generator_states(real)
