"""Finds rows that are paired wrongly, or treated by their place in the batch."""

from collections.abc import Iterator
from itertools import islice
from math import isclose

import torch

from lightning_nndebug.backends.batch import row_count
from lightning_nndebug.checks.steps.step import CLASSIFYING, MOVING, Step
from lightning_nndebug.finding import Finding
from lightning_nndebug.recording.edits import without_dropout
from lightning_nndebug.recording.excerpt import values_of
from lightning_nndebug.recording.flow import Node

_FEWEST_ROWS, _ROWS_FOR_A_SHARE, _FEWEST_CLASSES = 3, 16, 3
_OVER_CHANCE = 0.15
_ROUNDING = 2e-5
_MOST_PAIRS = 4  # A recurrent decoder has a loss for each position.
# These pair rows by their places on purpose, as for negatives or for mixup.
_BY_PLACE = "roll", "flip", "chunk", "split", "narrow", "cumsum", "logcumsumexp"


def _has_rows(node: Node, rows: int) -> bool:
    return bool(node.shape and node.shape[0] == rows)


def _suspects(step: Step, rows: int) -> Iterator[tuple[Node, str, str]]:
    for node in step.flow.named("add", "cat"):
        for table in node.inputs:
            is_cut = table.name == "getitem" and len(table.shape or ()) == len(node.shape or ()) > 1
            if is_cut and not table.batch and _has_rows(table, rows) and _has_rows(node, rows):
                what = "a table is indexed by the row's place in the batch"
                yield node, what, "Index it by the position in the sequence."
    tiled, interleaved = (
        [n for n in step.flow.named(*names) if n.batch and _has_rows(n.inputs[0], rows)]
        for names in (("repeat", "tile"), ("repeat_interleave", "reshape", "flatten"))
    )
    lengths = {node.shape[0] for node in interleaved if node.shape} - {rows}
    for node in (node for node in tiled if node.shape and node.shape[0] in lengths):
        what = "the rows are repeated in another order than what they are paired with"
        yield node, what, "repeat gives a, b, a, b, and repeat_interleave a, a, b, b. Use one."
    for node in step.flow.named("sort", "argsort"):
        if node.is_data and node.shape == (rows,) and node.dtype == torch.long:
            what = "the rows are sorted, and not all that belongs to them"
            yield node, what, "Undo the sort before the loss, or sort the targets too."


def _depends_on_order(step: Step, rows: int) -> bool:
    flow = step.flow
    is_by_place = any(_has_rows(n.inputs[0], rows) and n.batch for n in flow.named(*_BY_PLACE))
    if is_by_place or step.recording.casts() or any(end.is_noisy for end in flow.ends):
        return False
    # What the step made from a list would stay in its order.
    constants = (n for n in flow.feeding if not n.inputs and not n.batch and not n.is_weighted)
    buffers = {id(buffer) for buffer in step.fit.model.buffers()}
    for node in (n for n in constants if n.shape and n.name in ("", "tensor", "as_tensor")):
        is_buffer = node.leaf is not None and id(node.leaf.source) in buffers
        if _has_rows(node, rows) or (not is_buffer and node.shape and node.shape[0] % rows == 0):
            return False
    order = torch.randperm(rows, generator=torch.Generator().manual_seed(0))
    leaves = {n: n.leaf.value for n in flow.feeding if n.leaf and n.batch and _has_rows(n, rows)}
    shuffled = {node: value[order.to(value.device)] for node, value in leaves.items()}
    losses = (
        values_of(step.recording, flow.ends[:1], b, [without_dropout]) for b in ({}, shuffled)
    )
    before, after = (loss.sum() for (loss,) in losses)
    is_exact = before.dtype in (torch.float32, torch.float64) and bool(before.isfinite())
    return is_exact and not isclose(before.item(), after.item(), rel_tol=_ROUNDING, abs_tol=1e-6)


def _unrelated_soft_targets(step: Step) -> Iterator[Finding]:
    classifying = (pair for pair in step.pairs(*CLASSIFYING) if pair[0].name in CLASSIFYING)
    for _, output, labels in islice(classifying, _MOST_PAIRS):
        if not output.shape or len(output.shape) != 2 or labels.shape != output.shape[:1]:
            continue
        alike = [
            n
            for n in step.flow.named("kl_div", "cross_entropy")
            if n.inputs[1].shape == output.shape
        ]
        # Of several, only the user knows which belong to these labels.
        for node in alike[:1] if len({node.inputs[1] for node in alike}) == 1 else ():
            target, classes = node.inputs[1], output.shape[1]
            if target.is_weighted or target.is_noisy:
                continue
            hard, soft = step.values(labels, target)
            counted = (hard >= 0) & (hard.long() < classes)
            said, hard = soft.argmax(1)[counted].cpu(), hard[counted].long().cpu()
            if len(hard) < _ROWS_FOR_A_SHARE or len(said.unique()) < _FEWEST_CLASSES:
                continue
            agreeing = (said == hard).float().mean().item()
            chance = (hard.bincount(minlength=classes)[said] / len(hard)).mean().item()
            if agreeing < chance + min(_OVER_CHANCE, (1 - chance) / 2):
                yield step.finding(
                    node,
                    f"The soft targets of {node.name} ({{line}}) pick the label in {agreeing:.0%} "
                    f"of the rows, and chance gives {chance:.0%}. They may be other rows'.",
                    "Store a teacher's outputs by each sample's index, or run it in the step.",
                )


def _is_a_column_by_chance(node: Node) -> bool:
    """As the batch or a layer gave it, and not made one in order to form all pairs."""
    while node.inputs and node.name != "linear":
        alike = [given for given in node.inputs if given.shape == node.shape]
        if not alike:
            return False
        node = alike[0]
    return bool(node.batch)


def all_pairs(step: Step) -> Iterator[Finding]:
    for node in step.flow.named("add", "sub", "mul", "div", "where", "eq", "minimum", "min"):
        rows = node.shape[0] if node.shape else 0
        sides = {given.shape: given for given in node.inputs if given.batch}
        column, flat = sides.get(torch.Size((rows, 1))), sides.get(torch.Size((rows,)))
        if not (rows > 1 and node.is_weighted and column and flat):
            continue
        # One tensor in both shapes is meant to give all pairs.
        sources = {side.through(MOVING | {"getitem"}) for side in (column, flat)}
        if len(sources) > 1 and _is_a_column_by_chance(column):
            yield Finding(
                message=f"Tensors of shapes ({rows}, 1) and ({rows},) meet in {node.name} "
                f"({node.line}) and broadcast to ({rows}, {rows}), so each row meets every other.",
                fix="Give both the same shape, with squeeze or unsqueeze.",
                evidence={"line": node.line},
            )


def rows_mispaired(step: Step) -> Iterator[Finding]:
    rows = row_count(step.recording.inputs())
    if rows and rows >= _FEWEST_ROWS and rows == step.fit.run.plan.batch_size:
        for node, what, fix in list(_suspects(step, rows))[:1]:
            if _depends_on_order(step, rows):
                message = (
                    f"The loss changes when the batch's rows change places: {what} ({{line}})."
                )
                yield step.finding(node, message, fix)
    yield from _unrelated_soft_targets(step)
