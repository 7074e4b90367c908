"""Cuts a recording off at its last loss, and works out what that loss depends on."""

from collections.abc import Iterator

import numpy as np
from torch import Tensor, nn

from lightning_nndebug.errors import Unavailable
from lightning_nndebug.recording.tape import (
    Call,
    Custom,
    Event,
    Recording,
    Slot,
    flattened,
    innermost,
)

# Nobody types this many characters, and a float32 that Python prints has them.
_DIGITS_OF_A_RESULT = 12


def _makes(event: Event, slot: Slot) -> bool:
    return isinstance(event, Call | Custom) and slot in event.results


def _last_call(recording: Recording, slot: Slot, kind: str) -> Call | None:
    maker = next((event for event in reversed(recording.events) if _makes(event, slot)), None)
    return maker if isinstance(maker, Call) and kind in maker.name else None


def unwrap_loss(
    recording: Recording, slot: Slot, value: Tensor, scale: Tensor | None, is_divided: bool
) -> tuple[Slot, Tensor]:
    """The loss as the user returned it, and its value."""
    if scale is not None and (call := _last_call(recording, slot, "mul")):
        slot, value = call.operands[0], value / scale
    if is_divided and (call := _last_call(recording, slot, "div")) and len(call.operands) == 1:
        slot, value = call.operands[0], value * call.args[1]
    return slot, value


def _takes_a_result(call: Call, reads: set[float], constants: set[Slot]) -> bool:
    """Whether an argument may be something that Python has computed."""
    if not constants.isdisjoint(call.operands):
        return True
    if call.name.endswith("tensor") and any(isinstance(value, list | tuple) for value in call.args):
        return True
    return any(
        isinstance(value, np.ndarray)
        or (
            isinstance(value, float) and (value in reads or len(repr(value)) >= _DIGITS_OF_A_RESULT)
        )
        for value in innermost((call.args, call.kwargs))
    )


def _feeding(recording: Recording, needed: set[Slot]) -> Iterator[tuple[Call, bool]]:
    """Each call from the last to the first, and whether a loss depends on it. Fills ``needed``."""
    for event in reversed(list(flattened(recording.events))):
        if isinstance(event, Custom) and not needed.isdisjoint(event.results):
            ends = (*event.forward.inputs, *event.forward.outputs)
            needed.update(slot for slot in ends if slot is not None)
        elif isinstance(event, Call):
            # A write may go through a view of what is needed.
            writes = event.written or event.name.endswith("=")
            feeds = not needed.isdisjoint((*event.results, *event.written))
            if feeds or writes:
                needed.update(event.operands if feeds else event.operands[1:])
            yield event, feeds


def trim(recording: Recording, hidden: set[Slot], model: nn.Module) -> None:
    """Raises ``Unavailable`` if a loss is missing, or was made in a way that was not recorded."""
    needed = {slot for slot, _ in recording.losses}
    if not needed:
        raise Unavailable("no loss of that batch was handed to backward")
    events = recording.events
    while events and not any(_makes(events[-1], slot) for slot in needed):
        events.pop()

    # Floats that are read and only logged decide nothing. Those that may come back as arguments do.
    reads = {call.read for call in recording.calls() if isinstance(call.read, float)}
    own = {id(tensor) for tensor in (*model.parameters(), *model.buffers())}
    constants = {slot for slot, leaf in recording.leaves.items() if id(leaf.source) not in own}
    constants.difference_update(recording.batch)
    may_come_back = False
    for call, feeds in _feeding(recording, needed):
        call.decides |= may_come_back
        recording.uses_statistics |= feeds and call.uses_statistics
        may_come_back = may_come_back or (feeds and _takes_a_result(call, reads, constants))
    if not needed.isdisjoint(hidden):
        raise Unavailable("a part of the step runs in code that cannot be recorded")
