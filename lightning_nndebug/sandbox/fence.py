"""Keeps a side run of the user's step from the real tensors and from the other ranks."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from lightning_nndebug.backends import private
from lightning_nndebug.errors import Unavailable
from lightning_nndebug.recording.memory import Memory, memory_of
from lightning_nndebug.recording.screen import Shield
from lightning_nndebug.recording.tape import tensors_in

_KEEP_OWN_VALUES = {"allreduce_", "allreduce_coalesced_", "broadcast_", "reduce_", "barrier"}


def _visible_memory(tensor: Tensor) -> list[Memory]:
    try:
        return memory_of(tensor)
    except Unavailable:  # A subclass that hides its memory is not protected.
        return []


class Fence(Shield):
    """No collective leaves this process, and no write reaches the ``shared`` tensors.

    Such a write is left out: the real step has made it, so they hold its outcome already.
    """

    def __init__(self, shared: Sequence[Tensor]) -> None:
        super().__init__({each for tensor in shared for each in _visible_memory(tensor)})

    def protects(self, tensor: Tensor) -> bool:
        return any(each in self._memory for each in _visible_memory(tensor))

    def on_collective(self, func: Any, args: Any) -> Any:
        """Its outcome if every rank held this one's values, short of adding them up."""
        name = func.overloadpacket.__name__
        if name == "allgather_":
            for outputs, own in zip(args[0], args[1], strict=True):
                for output in outputs:
                    output.copy_(own)
        elif name == "_allgather_base_":
            args[0].view(-1, args[1].numel()).copy_(args[1].reshape(1, -1))
        elif name not in _KEEP_OWN_VALUES:
            return super().on_collective(func, args)
        work = private.finished_work()
        return (args[0], work) if private.count_results(func) == 2 else work

    def on_write(self, func: Any, args: Any, kwargs: dict[str, Any], written: list[Any]) -> Any:
        if torch.Tag.inplace_view in func.tags:
            return self.call(func, args, kwargs)
        results = private.count_results(func)
        if results > 1 or not all(map(self.protects, tensors_in(written))):
            raise Unavailable("the training step writes to the weights")
        return written[0] if results else None
