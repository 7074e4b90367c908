"""Keeps a side run of the user's step from the real tensors and from the other ranks."""

from collections.abc import Sequence
from contextlib import suppress
from typing import Any

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode

from lightning_nndebug.backends import private
from lightning_nndebug.errors import Unavailable
from lightning_nndebug.recording.memory import Memory, memory_of
from lightning_nndebug.recording.tape import tensors_in

_KEEP_OWN_VALUES = {"allreduce_", "allreduce_coalesced_", "broadcast_", "reduce_", "barrier"}


def _memory(tensors: Any) -> set[Memory]:
    found: set[Memory] = set()
    for tensor in tensors_in(tensors):
        with suppress(Unavailable):  # A subclass that hides its memory is not protected.
            found.update(memory_of(tensor))
    return found


def _alone(func: Any, args: Any) -> Any:
    """A collective's outcome if every rank held this one's values, short of adding them up."""
    name = func.overloadpacket.__name__
    if name == "allgather_":
        for outputs, own in zip(args[0], args[1], strict=True):
            for output in outputs:
                output.copy_(own)
    elif name == "_allgather_base_":
        args[0].view(-1, args[1].numel()).copy_(args[1].reshape(1, -1))
    elif name not in _KEEP_OWN_VALUES:
        raise Unavailable("the step exchanges tensors with other ranks")
    work = private.finished_work()
    return (args[0], work) if len(func._schema.returns) == 2 else work


class Fence(TorchDispatchMode):
    """No collective leaves this process, and no write reaches the ``shared`` tensors.

    Such a write is left out: the real step has made it, so they hold its outcome already.
    """

    def __init__(self, shared: Sequence[Tensor]) -> None:
        super().__init__()
        self._shared = _memory(list(shared))

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if private.is_collective_operator(func):
            return _alone(func, args)
        written = private.written_by_schema(func, args, kwargs)
        if not written or torch.Tag.inplace_view in func.tags:
            return func(*args, **kwargs)
        hits = [not self._shared.isdisjoint(_memory(tensor)) for tensor in tensors_in(written)]
        if not any(hits):
            return func(*args, **kwargs)
        if not all(hits) or len(func._schema.returns) > 1:
            raise Unavailable("the training step writes to the weights")
        return written[0] if func._schema.returns else None
