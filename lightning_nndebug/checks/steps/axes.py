"""Reads softmaxes and reshapes that give the right shape and the wrong values."""

from collections.abc import Iterator
from dataclasses import replace
from itertools import accumulate, pairwise
from operator import mul

from lightning_nndebug.backends.batch import row_count
from lightning_nndebug.checks.steps.step import Step
from lightning_nndebug.finding import Finding
from lightning_nndebug.recording.flow import COPYING, REORDERING, Node
from lightning_nndebug.recording.layers import CONVOLUTIONS

_KEEPING_AXES = COPYING | {"dropout", "masked_fill"}
_AFTER_A_CONVOLUTION = _KEEPING_AXES | {
    "relu", "gelu", "silu", "elu", "leaky_relu", "tanh", "batch_norm", "group_norm",
    *(f"{kind}_pool{rank}d" for kind in ("max", "avg") for rank in (1, 2, 3)),
}  # fmt: skip


def _axis(node: Node, position: int = 1, name: str = "dim") -> int | None:
    """Counted from the end."""
    axis, rank = node.argument(position, name), len(node.inputs[0].shape or ())
    return axis % rank - rank if type(axis) is int and rank else None


def _summed_axes(step: Step, weights: Node, axis: int) -> Iterator[tuple[Node, bool]]:
    """Each use of these weights, and whether it may sum over the normalised axis."""
    for user in step.flow.onward(weights, ()):
        swapped = [_axis(user, 1, "dim0"), _axis(user, 2, "dim1")]
        if user.name in _KEEPING_AXES:
            yield from _summed_axes(step, user, axis)
        elif user.name == "transpose" and None not in swapped:
            moved = swapped[1 - swapped.index(axis)] if axis in swapped else axis
            yield from _summed_axes(step, user, moved or axis)
        elif user.name == "matmul" and all(len(side.shape or ()) > 2 for side in user.inputs):
            yield user, axis == (-1 if user.inputs[0] is weights else -2)
        elif user.name == "mul" and len(user.shape or ()) == len(weights.shape or ()):
            for total in step.flow.onward(user, ()):
                # Weights along an axis that stays are gates, unless they vary along the summed one.
                over = _axis(total) if total.name == "sum" else None
                is_pooling = over and weights.shape and weights.shape[over] > 1
                yield total, not is_pooling or over == axis or total.size <= (total.shape or [0])[0]
        else:
            yield user, True


def softmax_axis(step: Step) -> Iterator[Finding]:
    for node in step.flow.named("softmax"):
        shape, axis = node.shape, _axis(node)
        if shape is None or len(shape) < 3 or axis is None or not node.is_attached:
            continue
        scores = node.inputs[0].through(_KEEPING_AXES | {"tanh"})
        if axis == -1 and shape[-1] == 1 < shape[-2] and scores.name == "linear":
            yield Finding(
                where=step.name_of(scores.module),
                message=f"A softmax ({node.line}) runs over the last axis of scores of shape "
                f"{tuple(shape)}, so every weight is 1 and the scores get no gradient.",
                fix="Pass the axis of the positions as dim.",
                evidence={"shape": tuple(shape), "line": node.line},
            )
        uses = list(_summed_axes(step, node, axis))
        if uses and not any(is_right for _, is_right in uses):
            finding = step.finding(
                node,
                f"A softmax ({{line}}) runs over axis {axis + len(shape)} of scores of shape "
                f"{tuple(shape)}, and the weighted sum ({uses[0][0].line}) over another. So its "
                "weights do not add up to 1.",
                "Pass the axis that is summed over as dim.",
                shape=tuple(shape),
            )
            # Over a layer's own outputs, it may share each input out among clusters.
            outputs = {"linear": -1, **dict.fromkeys(CONVOLUTIONS, 1 - len(shape))}
            is_assigning = axis == outputs.get(scores.name) and shape[axis] > 1
            yield replace(finding, severity="info") if is_assigning else finding


def _spans(shape: tuple[int, ...]) -> list[tuple[int, int]]:
    """Each axis as its stride, and that of the next outer one."""
    bounds = [1, *accumulate(reversed([size for size in shape if size > 1]), mul)]
    return list(pairwise(bounds))


def _torn(shape: tuple[int, ...], other: tuple[int, ...]) -> set[int]:
    """The sizes of the axes that are neither within one of the other's nor made of whole ones."""
    bounds = {bound for span in _spans(other) for bound in span}
    return {
        high // low
        for low, high in _spans(shape)
        if any(low < bound < high for bound in bounds) and not {low, high} <= bounds
    }


def _may_regroup(step: Step, given: Node, after: tuple[int, ...]) -> bool:
    """Whether it may split one axis and merge a part with the next, with sizes alike by chance.

    That takes sizes which divide each other. It is the likelier reading where one of them is the
    batch size, as for the heads of attention, or where the axes have just been put in order.
    """
    before = tuple(given.shape or ())
    bounds = sorted({bound for span in _spans(before) + _spans(after) for bound in span})
    if any(high % low for low, high in pairwise(bounds)):
        return False
    rows = row_count(step.recording.inputs())
    was, now = ([low for low, high in _spans(s) if high // low == rows] for s in (before, after))
    return given.through(COPYING).name in REORDERING or was != now


def _moves_channels(given: Node, before: tuple[int, ...], after: tuple[int, ...]) -> bool:
    if given.through(_AFTER_A_CONVOLUTION).name not in CONVOLUTIONS:
        return False
    (rows, channels), positions = before[:2], given.size // (before[0] * before[1])
    # With as many positions as channels, the shape does not show a transpose.
    is_clear = min(channels, positions) > 1 and channels not in (positions, *before[2:])
    return is_clear and after in ((rows, positions, channels), (rows * positions, channels))


def reshape_for_transpose(step: Step) -> Iterator[Finding]:
    for node in step.flow.named("reshape"):
        given = node.inputs[0]
        if not (node.batch and node.size and given.shape and node.shape):
            continue
        before, after = tuple(given.shape), tuple(node.shape)
        if given.size != node.size or min(len(before), len(after)) < 2:
            continue
        is_unclear = False
        if len(before) > 2 and _moves_channels(given, before, after):
            layer = given.through(_AFTER_A_CONVOLUTION).module
            where, what = step.name_of(layer), "each position gets pieces of several channels"
        elif moved := _torn(before, after) & _torn(after, before):
            where = step.name_of(node.module)
            is_unclear = _may_regroup(step, given, after)
            what = f"the axis of size {max(moved)} is mixed with its neighbour"
        else:
            continue
        yield Finding(
            severity="info" if is_unclear else "warning",
            where=where,
            message=f"A tensor of shape {before} is reshaped to {after} ({node.line}). That moves "
            f"no values, so {what}.",
            fix="Change the order of axes with transpose or permute, and reshape only to split or "
            "to merge neighbours.",
            evidence={"before": before, "after": after, "line": node.line},
        )
