"""Cuts a recording off at its last loss, and works out what that loss depends on."""

from collections.abc import Iterator

import numpy as np
from torch import Tensor

from lightning_nndebug.errors import Unavailable
from lightning_nndebug.recording.tape import (
    Call,
    Custom,
    Event,
    Leaf,
    Recording,
    Slot,
    flattened,
    innermost,
)

# Nobody types this many characters, and a float32 that Python prints has them.
_DIGITS_OF_A_RESULT = 12


def is_a_result(number: float) -> bool:
    """Whether it was computed, and not typed."""
    return len(repr(number)) >= _DIGITS_OF_A_RESULT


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


def _feeding(recording: Recording, needed: set[Slot]) -> Iterator[Call]:
    """The calls that a loss depends on, from the last to the first. Fills ``needed``."""
    for event in reversed(list(flattened(recording.events))):
        if isinstance(event, Custom) and not needed.isdisjoint(event.results):
            ends = (*event.forward.inputs, *event.forward.outputs)
            needed.update(slot for slot in ends if slot is not None)
        elif isinstance(event, Call):
            if not needed.isdisjoint((*event.results, *event.written)):
                needed.update(event.operands)
                yield event
            elif event.written or event.name.endswith("="):
                needed.update(event.operands[1:])  # It may go through a view of what is needed.


def _takes_a_result(call: Call, reads: set[float], constants: set[Slot]) -> bool:
    """Whether an argument may be something that Python has computed from what it read."""
    if not constants.isdisjoint(call.operands):
        return True
    if call.name.endswith("tensor") and any(isinstance(value, list | tuple) for value in call.args):
        return True
    return any(
        isinstance(value, np.ndarray | np.integer)
        or (type(value) is int and not reads.isdisjoint((value - 1, value, value + 1)))
        or (isinstance(value, float) and (value in reads or is_a_result(value)))
        for value in innermost((call.args, call.kwargs))
    )


def _mark_deciding_reads(recording: Recording, feeding: set[Call]) -> None:
    """A value that is read and only logged decides nothing. One that may come back does."""
    waiting: list[Call] = []
    reads: set[float] = set()
    for call in recording.calls():
        if call.read is not None:
            waiting.append(call)
            reads.update(call.numbers)
        elif waiting and call in feeding and _takes_a_result(call, reads, recording.constants):
            for read in waiting:
                read.decides = True
            waiting = []


def _uses_statistics(recording: Recording, feeding: set[Call], stored: set[Slot]) -> bool:
    """Whether the loss depends on something that came from the batch and stays on the model."""
    from_batch = set(recording.batch)
    updated: set[Leaf] = set()
    kept: set[Slot] = set()
    for event in flattened(recording.events):
        if isinstance(event, Custom) and not from_batch.isdisjoint(event.forward.outputs):
            from_batch.update(event.results)
        if not isinstance(event, Call) or from_batch.isdisjoint(event.operands):
            continue
        from_batch.update(event.results, event.written)
        kept.update(stored.intersection(event.results))
        if event.name == "data=":
            kept.add(event.operands[0])
            from_batch.add(event.operands[0])
        elif event.name != "batch_norm":  # Whose statistics a replay can hold fixed.
            updated.update(event.changes)
    return any(not (kept.isdisjoint(c.operands) and updated.isdisjoint(c.leaves)) for c in feeding)


def trim(recording: Recording, hidden: set[Slot], stored: set[Slot], ran_compiled: bool) -> None:
    """Raises ``Unavailable`` if a loss is missing, or was made in a way that was not recorded.

    Args:
        stored: What the modules hold after the step, detached.
    """
    needed = {slot for slot, _ in recording.losses}
    if not needed:
        raise Unavailable("no loss of that batch was handed to backward")
    events = recording.events
    while events and not any(_makes(events[-1], slot) for slot in needed):
        events.pop()
    feeding = set(_feeding(recording, needed))
    # What compiled code returns is a constant here, or hidden.
    if ran_compiled and not needed.isdisjoint(recording.constants):
        raise Unavailable("compiled code cannot be recorded")
    if not needed.isdisjoint(hidden):
        raise Unavailable("a part of the step runs in code that cannot be recorded")
    _mark_deciding_reads(recording, feeding)
    recording.uses_statistics = _uses_statistics(recording, feeding, stored)
