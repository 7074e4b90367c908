"""What a recording consists of."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from lightning_nndebug.backends.source import Site
from lightning_nndebug.recording.memory import Memory


class Slot(int):
    """Stands for one tensor of the step."""

    __slots__ = ()


_NO_TENSORS = frozenset({Slot, int, float, bool, str, type(None), torch.dtype, torch.device})
_INNERMOST = _NO_TENSORS | {Tensor, nn.Parameter}


class Context(NamedTuple):
    """Grad mode, and per type of device the dtype of autocast, or None where that is off."""

    grad: bool
    autocast: tuple[tuple[str, torch.dtype | None], ...]


@dataclass(slots=True, eq=False)
class Leaf:
    """A tensor that no recorded call made: a weight, a buffer, a part of the batch, a constant.

    Attributes:
        source: The user's own tensor, which only serves to tell which one this is.
        value: Its values when the step first used it.
        is_copy: Whether ``value`` is a copy, of which each replay takes another. Otherwise it lies
            in the user's memory, and may only be read.
        size: The bytes of that memory, which an engine may free.
    """

    source: Tensor
    value: Tensor
    requires_grad: bool
    size: int
    is_copy: bool = False
    is_written: bool = False


@dataclass(slots=True, eq=False)
class Call:
    """One torch function, with slots in place of tensors.

    Attributes:
        depends_on_mode: Whether the code that made the call branches on ``training``.
        only_logs: Whether Lightning or a metric made it.
        site: The instruction of the user's that made it.
        kinds: For each result, its dtype and whether it has a gradient.
        leaves: Those whose memory its operands lie in.
        changes: Those that it writes to, apart from the batch's.
        draws: Whether it draws from a global generator. None until it has been replayed.
        read: For a call that hands values to Python, what they were. Otherwise None.
        numbers: Those values, where Python got them as single numbers.
        decides: Whether those values may have shaped the rest of the step.
    """

    name: str
    function: Callable[..., Any]
    args: Any
    kwargs: dict[str, Any]
    operands: list[Slot]
    context: Context
    line: str
    depends_on_mode: bool
    only_logs: bool = False
    site: Site | None = None
    kinds: list[tuple[torch.dtype, bool]] = field(default_factory=list)
    written: list[Slot] = field(default_factory=list)
    results: list[Slot] = field(default_factory=list)
    shapes: list[torch.Size | None] = field(default_factory=list)
    read: Any = None
    numbers: Sequence[float] = ()
    decides: bool = False
    leaves: Sequence[Leaf] = ()
    changes: Sequence[Leaf] = ()
    draws: bool | None = None


class Enter(NamedTuple):
    module: nn.Module


class Leave(NamedTuple):
    module: nn.Module
    inputs: list[Slot]
    output: Slot | None
    context: Context


class Noise(NamedTuple):
    """The states of the global generators at this point."""

    states: dict[torch.device, Tensor]


class Pass(NamedTuple):
    """The forward or the backward of a custom autograd function. None is a missing gradient."""

    inputs: list[Slot | None]
    events: list["Event"]
    outputs: list[Slot | None]


@dataclass(slots=True, eq=False)
class Custom:
    """A custom autograd function, as the calls that it made.

    Attributes:
        results: The outputs of ``forward`` once autograd has attached them.
        backward: None until the real one has run, and if that could not be recorded.
    """

    name: str
    forward: Pass
    results: list[Slot]
    differentiable: list[bool]
    backward: Pass | None = None


Event = Call | Enter | Leave | Noise | Custom


@dataclass(eq=False)
class Recording:
    """One step, from its batch to its last loss before an update, or to what it logged.

    Attributes:
        batch: The slots of the batch's tensors, in their order.
        losses: Each loss as the user gave it, with its real value. Or what an evaluation logged.
        logged: The names of those values.
        of_logs: The same training step, with the values that it logged before its loss.
        constants: The leaves that are no parameter, no buffer and no part of the batch.
        measured: The slots whose shape the step's Python read.
        memory: The storages that belong to the user.
        graph_bytes: An upper bound for what autograd keeps until backward.
        uses_statistics: Whether a loss depends on running statistics, other than BatchNorm's, or on
            something else that the step takes from the batch and leaves on the model.
        failure: Why it cannot be replayed, if so.
        flow: Kept by ``flow_of``.
    """

    devices: list[torch.device]
    events: list[Event] = field(default_factory=list)
    leaves: dict[Slot, Leaf] = field(default_factory=dict)
    batch: list[Slot] = field(default_factory=list)
    losses: list[tuple[Slot, Tensor]] = field(default_factory=list)
    logged: list[str] = field(default_factory=list)
    of_logs: "Recording | None" = None
    constants: set[Slot] = field(default_factory=set)
    measured: set[Slot] = field(default_factory=set)
    memory: dict[Memory, list[Leaf]] = field(default_factory=dict)
    graph_bytes: int = 0
    uses_statistics: bool = False
    failure: str | None = None
    flow: Any = None

    def inputs(self, given: Sequence[Tensor] | None = None) -> list[Tensor]:
        """Tensors for one replay: of this batch, or of the recorded one as it was before the step.

        Only those that the step writes to are copied.
        """
        given = [self.leaves[slot].value for slot in self.batch] if given is None else given
        own = {
            slot: tensor.detach().clone() if self.leaves[slot].is_copy else tensor.detach()
            for slot, tensor in zip(self.batch, given, strict=True)
        }
        return [own[slot] for slot in self.batch]

    def casts(self) -> set[torch.dtype]:
        """What autocast casts to, anywhere in the step."""
        return {kind for call in self.calls() for _, kind in call.context.autocast if kind}

    def calls(self) -> Iterator[Call]:
        """The calls of the forward pass, also those within custom functions."""
        return (event for event in flattened(self.events) if isinstance(event, Call))


def flattened(events: list[Event]) -> Iterator[Event]:
    for event in events:
        if isinstance(event, Custom):
            yield from flattened(event.forward.events)
        yield event


def slots_in(event: Event) -> Iterator[Slot]:
    """All that the event reads or makes."""
    if isinstance(event, Call):
        yield from (*event.operands, *event.results)
    elif isinstance(event, Leave):
        yield from event.inputs
        yield from () if event.output is None else (event.output,)
    elif isinstance(event, Custom):
        yield from event.results
        for part in filter(None, (event.forward, event.backward)):
            yield from slots_of_pass(part)


def slots_of_pass(part: Pass) -> Iterator[Slot]:
    yield from (slot for slot in (*part.inputs, *part.outputs) if slot is not None)
    for event in part.events:
        yield from slots_in(event)


def map_arguments(value: Any, change: Callable[[Any], Any]) -> Any:
    """A copy of a call's arguments with each innermost one changed."""
    if type(value) in _INNERMOST:
        return change(value)
    if isinstance(value, list | tuple):
        items = [change(v) if type(v) in _INNERMOST else map_arguments(v, change) for v in value]
        return items if isinstance(value, list) else tuple(items)
    if type(value) is dict:
        return {key: map_arguments(item, change) for key, item in value.items()} if value else {}
    if type(value) is slice:
        return slice(change(value.start), change(value.stop), change(value.step))
    return change(value)


def innermost(value: Any) -> list[Any]:
    found: list[Any] = []
    for item in value if type(value) in (list, tuple) else (value,):
        if type(item) in _INNERMOST:
            found.append(item)
        elif type(item) in (list, tuple):
            found += innermost(item)
        elif type(item) is dict:
            found += innermost(list(item.values())) if item else ()
        else:
            map_arguments(item, found.append)
    return found


def tensors_in(value: Any) -> list[Tensor]:
    if isinstance(value, Tensor):
        return [value]
    return tensors_among(innermost(value))


def tensors_among(values: list[Any]) -> list[Tensor]:
    return [v for v in values if type(v) not in _NO_TENSORS and isinstance(v, Tensor)]
