"""Replays only what some values of a recording depend on."""

from collections.abc import Mapping, Sequence
from dataclasses import replace

import torch
from torch import Tensor

from lightning_nndebug.recording.flow import Node, ancestors
from lightning_nndebug.recording.player import Edit
from lightning_nndebug.recording.replay import Replay, apart, require_current
from lightning_nndebug.recording.tape import Call, Context, Event, Leaf, Noise, Recording, Slot


def _copying(node: Node, slot: Slot, is_last: bool = False) -> Call:
    """A later call may write to it. The last value needs no copy, and may be a batch's logits."""
    keep = torch.detach if is_last else torch.clone
    call = Call("clone", keep, (node.slot,), {}, [node.slot], Context(False, ()), "", False)
    call.results, call.shapes, call.draws = [slot], [None], False
    return call


def values_of(
    recording: Recording,
    wanted: Sequence[Node],
    given: Mapping[Node, Tensor] = {},
    edits: Sequence[Edit] = (),
) -> list[Tensor]:
    """What these values are, or would be if others were as given. Noise may fall otherwise.

    Raises:
        Unavailable: If that cannot be replayed.
    """
    needed = list(ancestors(wanted, lambda node: node not in given))
    positions = {node.event for node in needed}
    copies = {node: Slot(-1 - n) for n, node in enumerate(wanted)}
    events: list[Event] = [_copying(n, s) for n, s in copies.items() if n.leaf or n in given]
    last = max(positions, default=-1)
    for position, event in enumerate(recording.events[: last + 1]):
        if position in positions:
            events.append(event)
            made = (node for node in copies if node.event == position)
            events += [_copying(node, copies[node], position == last) for node in made]
        elif isinstance(event, Noise):
            events.append(event)
    leaves = recording.leaves | {
        node.slot: Leaf(value, value, False, 0, is_copy=True) for node, value in given.items()
    }
    ends = [(copies[node], torch.empty(0)) for node in wanted]
    with apart():
        excerpt = replace(recording, events=events, leaves=leaves, losses=ends, flow=None)
        run = Replay(excerpt).run(edits=edits)
    require_current(run.stale)
    return run.losses
