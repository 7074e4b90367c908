"""Stands below the first replay of a recording, where every operator shows with its schema."""

from collections.abc import Callable, Container
from typing import Any

import torch
from torch.utils._python_dispatch import TorchDispatchMode

from lightning_nndebug.backends import private
from lightning_nndebug.errors import Unavailable
from lightning_nndebug.recording.memory import Memory, memory_of
from lightning_nndebug.recording.tape import tensors_in

# Their schemas do not say that they update the running statistics.
_HIDE_THEIR_WRITES = {"native_batch_norm", "cudnn_batch_norm", "miopen_batch_norm"}


def refuse_writes(written: Any, memory: Container[Memory]) -> None:
    if any(each in memory for tensor in tensors_in(written) for each in memory_of(tensor)):
        raise Unavailable("a replay would write to a tensor of the real run")


class Screen(TorchDispatchMode):
    """Stops a collective, or a write to the user's memory, that a function hides within it.

    Args:
        before_noise: Called before an operator that may draw, with the devices that it works on.
    """

    def __init__(
        self, memory: Container[Memory], before_noise: Callable[[set[torch.device]], None]
    ) -> None:
        super().__init__()
        self._memory = memory
        self._before_noise = before_noise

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
        if torch.Tag.nondeterministic_seeded in func.tags:
            devices = {tensor.device for tensor in tensors_in(args)}
            self._before_noise(devices | {kwargs.get("device") or torch.device("cpu")})
        return func(*args, **kwargs)
