"""Gives each tensor of a step its slot, and keeps the values of those from outside it."""

from collections.abc import Callable, Hashable
from itertools import count

import torch
from torch import Tensor, nn

from lightning_nndebug.backends import private
from lightning_nndebug.backends.select import is_named
from lightning_nndebug.backends.tensor_table import TensorTable
from lightning_nndebug.errors import Unavailable
from lightning_nndebug.recording.memory import Memory, copy_size, memory_of, memory_size, place_of
from lightning_nndebug.recording.tape import Leaf, Recording, Slot

# Statistics and counters are this small, and some operators write to them without saying so.
_ALWAYS_COPIED_BYTES = 2**14


class Slots:
    """A leaf is held where it lies, and copied only when the step is about to write to it.

    Args:
        room: The bytes that those copies may take, apart from the batch's.
        on_alias: Called with a known slot, a new one and its tensor, when a tensor turns up that
            shows the known one's elements. ``Variable`` and ``as_subclass`` make such tensors.

    Attributes:
        hidden: The leaves that the step made with autograd, by a way that was not recorded.
    """

    def __init__(
        self, recording: Recording, room: int, on_alias: Callable[[Slot, Slot, Tensor], None]
    ) -> None:
        self.hidden: set[Slot] = set()
        self._recording = recording
        self._room = room
        self._last_node = private.latest_node()
        self._on_alias = on_alias
        self._numbers = count()
        self._known = TensorTable[Slot]()
        # Their leaves hold these alive. A weak reference would keep torch from swapping a weight.
        self._outside: dict[int, Slot] = {}
        self._places: dict[Hashable, Slot] = {}
        self._in_graph: set[Memory] = set()

    def known(self, tensor: Tensor) -> Slot | None:
        slot = self._outside.get(id(tensor))
        return self._known.get(tensor) if slot is None else slot

    def forget(self, tensor: Tensor) -> None:
        self._known.discard(tensor)
        self._outside.pop(id(tensor), None)

    def _new(self, tensor: Tensor) -> Slot:
        slot, place = Slot(next(self._numbers)), place_of(tensor)
        # Of several tensors in one place, the one that autograd knows is the original.
        if place is not None and (tensor.requires_grad or place not in self._places):
            self._places[place] = slot
        return slot

    def made(self, tensor: Tensor, in_graph: bool = False) -> Slot:
        """The slot of a result. A call that returns its operand gives that a new one."""
        slot = self._new(tensor)
        if id(tensor) in self._outside:
            self._outside[id(tensor)] = slot
        else:
            self._known[tensor] = slot
        for memory in memory_of(tensor) if in_graph else ():
            if memory not in self._in_graph and memory not in self._recording.memory:
                self._in_graph.add(memory)
                self._recording.graph_bytes += memory_size(tensor)
        return slot

    def of(self, tensor: Tensor) -> Slot:
        """The slot of an operand."""
        slot = self.known(tensor)
        if slot is not None:
            return slot
        original = None if isinstance(tensor, nn.Parameter) else self._places.get(place_of(tensor))
        if original is None:
            return self.leaf(tensor)
        slot = self.made(tensor)
        self._on_alias(original, slot, tensor)
        return slot

    def leaf(self, tensor: Tensor) -> Slot:
        if is_named(tensor, "DTensor"):
            raise Unavailable("the step computes on tensors that are spread over the ranks")
        if tensor.is_nested and torch.is_inference_mode_enabled():
            raise Unavailable("torch cannot detach a nested tensor in inference mode")
        leaf = Leaf(tensor, tensor.detach(), tensor.requires_grad, memory_size(tensor))
        if not isinstance(tensor, nn.Parameter) and copy_size(tensor) <= _ALWAYS_COPIED_BYTES:
            leaf.value, leaf.is_copy = leaf.value.clone(), True
        for memory in memory_of(tensor):
            self._recording.memory.setdefault(memory, []).append(leaf)
        slot = self._outside[id(tensor)] = self._new(tensor)
        self._recording.leaves[slot] = leaf
        if tensor.grad_fn is not None and private.number_of(tensor.grad_fn) > self._last_node:
            self.hidden.add(slot)
        return slot

    def leaves_under(self, tensor: Tensor) -> list[Leaf]:
        """Those that a write to this tensor may change."""
        owners = self._recording.memory
        return [leaf for memory in memory_of(tensor) for leaf in owners.get(memory, ())]

    def _is_of_the_batch(self, leaf: Leaf) -> bool:
        return any(self._recording.leaves[slot] is leaf for slot in self._recording.batch)

    def keep_before_write(self, tensor: Tensor) -> list[Leaf]:
        """Returns the leaves that the write may change, apart from the batch's."""
        others = []
        for leaf in self.leaves_under(tensor):
            leaf.is_written = True
            if not self._is_of_the_batch(leaf):
                others.append(leaf)
                if not leaf.is_copy:
                    self.spend(leaf.value)
            if not leaf.is_copy:
                leaf.value, leaf.is_copy = leaf.value.clone(), True
        return others

    def spend(self, tensor: Tensor) -> None:
        """Account for a copy that is about to be made, or a result that has to be kept."""
        self._room -= copy_size(tensor)
        if self._room < 0:
            raise Unavailable("the step writes to tensors that are too large to copy")
