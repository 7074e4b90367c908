"""Reads off a recording which layers hand their results to the loss."""

from collections.abc import Iterator
from typing import NamedTuple

from torch import nn

from lightning_nndebug.recording.tape import Call, Custom, Recording, Slot

CONVOLUTIONS = {f"conv{kind}{n}d" for kind in ("", "_transpose") for n in (1, 2, 3)}
SQUASHING_CELLS = {cell + end for cell in ("lstm", "gru", "rnn_tanh") for end in ("", "_cell")}
WEIGHING = {
    *CONVOLUTIONS, *SQUASHING_CELLS, "rnn_relu", "rnn_relu_cell",
    "linear", "matmul", "__matmul__", "mm", "addmm", "einsum", "multi_head_attention_forward",
}  # fmt: skip
_LAYERS = {*WEIGHING, "embedding"}
_LEAVES_THE_GRAPH = {"detach", "detach_", "data"}


class _Step(NamedTuple):
    """``call`` is None for a custom function, whose inside has no gradient."""

    call: Call | None
    reads: list[Slot]
    makes: list[Slot]
    has_gradient: bool


def _steps(recording: Recording) -> Iterator[_Step]:
    for event in recording.events:
        if isinstance(event, Custom):
            reads = [slot for slot in event.forward.inputs if slot is not None]
            yield _Step(None, reads, event.results, any(event.differentiable))
        elif isinstance(event, Call):
            has_gradient = event.context.grad and event.name not in _LEAVES_THE_GRAPH
            yield _Step(event, event.operands, event.results + event.written, has_gradient)


class LastLayers:
    """The calls of a weight matrix whose results reach the loss without passing another.

    Attributes:
        trained: Those that get its gradient, each with the position of its input.
        has_others: Whether some get none, as those of a teacher or a target network.
    """

    def __init__(self, recording: Recording) -> None:
        leaves, self._steps = recording.leaves, list(_steps(recording))
        self._losses = {slot for slot, _ in recording.losses}
        self._weights = {s for s, leaf in leaves.items() if isinstance(leaf.source, nn.Parameter)}
        fixed = self._weights | (leaves.keys() - set(recording.batch) - recording.constants)
        attached = {slot for slot, leaf in leaves.items() if leaf.requires_grad}
        for step in self._steps:
            # What is computed from weights alone is one too: a transpose, or a weight norm.
            if self._weights.intersection(step.reads) and fixed.issuperset(step.reads):
                self._weights.update(step.makes)
                fixed.update(step.makes)
            if step.has_gradient and attached.intersection(step.reads):
                attached.update(step.makes)
        self.trained = self._found(through=attached)
        self.has_others = self._found() != self.trained

    def _found(self, through: set[Slot] | None = None) -> dict[Call, int]:
        wanted, found = set(self._losses), {}
        for call, reads, makes, _ in reversed(self._steps):
            if wanted.isdisjoint(makes):
                continue
            if call is not None and (position := self._input_of_layer(call)) is not None:
                found[call] = position
            else:
                wanted.update(reads if through is None else through.intersection(reads))
        return found

    def _input_of_layer(self, call: Call) -> int | None:
        if call.name not in _LAYERS or self._weights.isdisjoint(call.operands):
            return None
        slots = ((n, arg) for n, arg in enumerate(call.args) if type(arg) is Slot)
        return next((position for position, slot in slots if slot not in self._weights), None)
