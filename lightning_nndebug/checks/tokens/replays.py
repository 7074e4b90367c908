"""Replays the first step with other tokens where none should matter."""

from collections.abc import Iterator
from contextlib import suppress
from typing import Any

import torch
from torch import Tensor

from lightning_nndebug.backends import private
from lightning_nndebug.checks.steps.step import BINARY, CLASSIFYING, Step
from lightning_nndebug.checks.tokens.padding import is_ids, padding_of, trailing_padding
from lightning_nndebug.checks.tokens.rules import Attending, Heard
from lightning_nndebug.core.events import Update
from lightning_nndebug.core.probe import Interest, ReplayingProbe
from lightning_nndebug.errors import Unavailable
from lightning_nndebug.recording.edits import without_dropout
from lightning_nndebug.recording.excerpt import values_of
from lightning_nndebug.recording.flow import Node
from lightning_nndebug.recording.layers import CONVOLUTIONS, SQUASHING_CELLS
from lightning_nndebug.recording.player import Edit
from lightning_nndebug.recording.tape import Call, Recording

_MOST_LOOKUPS = 3
_LARGE_SHARE = 0.1
_MATERIAL = 0.02  # Of the predictions' spread over the rows.
_RELATING = {
    *SQUASHING_CELLS,
    "softmax",
    "scaled_dot_product_attention",
    "multi_head_attention_forward",
}
# These let a little of the padding in, whatever the mask is.
_BLURRING = *CONVOLUTIONS, "batch_norm", "fft_fft", "fft_fftn", "fft_rfft", "topk"


def _lookups(step: Step) -> Iterator[tuple[Node, Tensor]]:
    nodes = [n for n in step.flow.named("embedding") if n.inputs and n.inputs[0].is_data]
    for node in nodes[:_MOST_LOOKUPS]:
        ids = step.values(node.inputs[0])[0]
        # Positions count up, and segments hardly vary.
        if is_ids(ids) and (ids.diff() != 1).float().mean() > 1 / 2 and len(ids.unique()) > 2:
            yield node, ids.cpu().long()


def _exchanging(lookup: Node, ids: Tensor, places: Tensor) -> Edit:
    """Only the lookup gets the other tokens, so a mask that is made from the ids stays."""
    known, counts = ids[~places].unique(return_counts=True)
    first, second = known[counts.argsort()[[-1, 0]]]
    others = torch.where(places, torch.where(ids == first, second, first), ids)

    def exchange(call: Call, args: list[Any], kwargs: dict[str, Any]) -> None:
        if call is lookup.call:
            position = next(n for n, arg in enumerate(args) if not arg.is_floating_point())
            args[position] = others.to(args[position])

    return exchange


def _reaches_real_tokens(step: Step, lookup: Node, ids: Tensor, pads: Tensor) -> bool:
    """Whether more than the pooling is at fault: attention lets it in, or a recurrence runs on."""
    relating = step.flow.named(*_RELATING)[:1]
    if not relating or relating[0].name in SQUASHING_CELLS:
        return bool(relating)
    edits = [without_dropout], [without_dropout, _exchanging(lookup, ids, pads)]
    before, after = (values_of(step.recording, relating, edits=each)[0] for each in edits)
    share = (before != after).any(-1).float().mean()
    return bool(2 * share > pads.float().mean() + pads.any(1).float().mean())


def _moves(step: Step, lookup: Node, ids: Tensor, places: Tensor, is_last: bool) -> Tensor | None:
    """For each row, whether its first or last prediction responds to other tokens at the places."""
    pairs = [p for p in step.pairs(*CLASSIFYING, *BINARY) if p[1].shape and p[2].size]
    if not pairs or pairs[0][2].size % len(ids):
        return None
    criterion, output, target = pairs[0]
    counted = (step.values(target)[0] != criterion.argument(4, "ignore_index", -100)).cpu()
    counted = counted.reshape(len(ids), -1)
    ranks = counted * (1 + torch.arange(counted.shape[1]))
    chosen = ranks.argmax(1) if is_last else counted.int().argmax(1)

    def predictions(*edits: Any) -> Tensor:
        values = values_of(step.recording, [output], edits=[without_dropout, *edits])[0]
        values = (
            values.movedim(1, -1) if criterion.name in CLASSIFYING and values.ndim > 1 else values
        )
        by_row = values.reshape(len(ids), counted.shape[1], -1)
        return by_row[torch.arange(len(ids)), chosen].float().cpu()

    # With the time on the first axis, the rows of the loss are not those of the ids.
    is_time_major = len(ids) > 1 and (output.shape or ())[:1] == ids.shape[1:] != ids.shape[:1]
    if output.size % counted.numel() or is_time_major:
        return None
    before = predictions()
    spread = before.std(0, correction=0).mean() if len(ids) > 1 else before.std()
    return (
        (predictions(_exchanging(lookup, ids, places)) - before).abs().mean(1) > _MATERIAL * spread
    ) & counted.any(1)


def _padding(step: Step, lookup: Node, ids: Tensor) -> Heard | None:
    found = padding_of(ids, ((str(n), t) for n, t in enumerate(step.recording.inputs())))
    if found is not None:
        pads = ~found.real
    elif trailing := trailing_padding(ids):
        # The first may be an end token.
        pads = (ids == trailing[0]) & (ids == trailing[0]).roll(1, 1)
        pads[:, 0] = False
        weight = lookup.inputs[1].leaf
        is_blank = weight is not None and not weight.value[trailing[0]].any()
        if is_blank and not step.flow.named(*_RELATING):
            return None
    else:
        return None
    if pads.float().mean() < _LARGE_SHARE or step.flow.named(*_BLURRING):
        return None
    moves, padded = _moves(step, lookup, ids, pads, bool(pads[:, 0].any())), pads.any(1)
    if moves is None or 2 * moves[padded].sum() <= padded.sum():
        return None
    is_marked = found is not None
    is_lead_in = pads[:, 0].any() and step.flow.named(*SQUASHING_CELLS)  # As is usual for those.
    is_grave = not is_lead_in and (is_marked or _reaches_real_tokens(step, lookup, ids, pads))
    return Heard(step.name_of(lookup.module), int(moves.sum()), len(ids), is_marked, is_grave)


def _packing(step: Step, lookup: Node, ids: Tensor) -> Heard | None:
    for positions in (t.cpu().long() for t in step.recording.inputs() if is_ids(t)):
        if positions.shape != ids.shape:
            continue
        steps, restarts = positions.diff(), positions[:, 1:] == positions[:, :1]
        goes_on = restarts[:, :-1] & (steps[:, 1:] == 1)
        if not (((steps == 1) | restarts).all() and goes_on.any()):
            continue
        is_packed = goes_on.any(1)
        opening = torch.cat([is_packed[:, None], restarts.cumsum(1) == 0], 1) & is_packed[:, None]
        moves = _moves(step, lookup, ids, opening, is_last=True)
        if moves is not None and 2 * moves[is_packed].sum() > is_packed.sum():
            return Heard(None, int(moves.sum()), len(ids))
    return None


class AttendingProbe(ReplayingProbe):
    makes = (Attending,)
    has_cadence = False

    def interest(self) -> Interest | None:
        return None if self.run.age or self.fit.cannot_replay() else Interest(recording=True)

    def use(self, recording: Recording, update: Update) -> None:
        if recording.failure is not None or recording.uses_statistics:
            return
        step, found = Step(self.fit, recording, trains=True), self.facts[Attending]
        with suppress(Unavailable, torch.OutOfMemoryError), private.unobserved():
            for lookup, ids in _lookups(step):
                found.padding = found.padding or _padding(step, lookup, ids)
                found.packed = found.packed or _packing(step, lookup, ids)
                self.facts.touch(Attending)
