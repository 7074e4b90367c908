"""Finds values that do not fit where they go: a type, an activation's range, a loss's domain."""

from collections.abc import Iterator
from dataclasses import replace
from math import inf

import torch
from torch import Tensor

from lightning_nndebug.backends.batch import thin
from lightning_nndebug.checks.steps.step import (
    BINARY,
    CLASSIFYING,
    MOVING,
    PENALISING,
    Step,
    summands,
)
from lightning_nndebug.finding import Finding
from lightning_nndebug.recording.excerpt import values_of
from lightning_nndebug.recording.flow import Node, ancestors

_RANGES = {
    "sigmoid": (0.0, 1.0), "softmax": (0.0, 1.0), "tanh": (-1.0, 1.0), "relu": (0.0, inf),
    "softplus": (0.0, inf), "exp": (0.0, inf), "log_softmax": (-inf, 0.0),
}  # fmt: skip
_KEEPING_RANGE = MOVING | {"getitem", "gather"}
# Noise that is added to a target takes a few of its values a little outside.
_OUTSIDE, _MARGIN = 0.2, 0.1
_VALUES_READ, _MOST_READINGS = 2**16, 8
_NARROW = torch.uint8, torch.int8, torch.int16
_HALF = torch.float16, torch.bfloat16
_ARITHMETIC = "add", "sub", "mul", "pow", "sum", "cumsum", "matmul", "neg"
_WHOLE_IN_BFLOAT16 = 256
_LINEAR = MOVING | {"getitem", "stack", "cat", "neg", "mean", "sum", "mul", "div", "add", "sub"}


def _sample(step: Step, node: Node) -> Tensor:
    return thin(step.values(node)[0], _VALUES_READ).float()


def _outside(values: Tensor, low: float, high: float) -> float:
    margin = _MARGIN * min(values.std(correction=0).item(), 1.0)
    return ((values < low - margin) | (values > high + margin)).float().mean().item()


def _span(values: Tensor) -> str:
    return f"{values.min():.3g} to {values.max():.3g}"


def _is_masked(step: Step, node: Node) -> bool:
    """Whether data weighs or selects the errors, so that some targets may not count."""
    users = step.flow.onward(node, MOVING | PENALISING) if node.shape != () else ()
    others = [*node.inputs[2:], *(given for user in users for given in user.inputs)]
    return any(other.is_data and other.size > 1 for other in others)


def output_range(step: Step) -> Iterator[Finding]:
    for node, output, target in list(step.pairs(*BINARY))[:_MOST_READINGS]:
        last = output.through(_KEEPING_RANGE)
        if not (target.is_data and target.size and (node.name in BINARY or last.name in _RANGES)):
            continue
        if _is_masked(step, node):
            continue
        values = _sample(step, target)
        is_kept = node.name in BINARY and node.shape != ()  # It may be masked later.
        if node.name in BINARY and not is_kept and _outside(values, 0.0, 1.0) > 0:
            yield step.finding(
                node,
                f"The targets of {node.name} ({{line}}) range from {_span(values)}, and it takes "
                "them from 0 to 1. The loss then falls without limit.",
                "Scale the targets to 0 to 1, and leave ignored ones out.",
            )
        elif (
            node.name not in BINARY and (share := _outside(values, *_RANGES[last.name])) > _OUTSIDE
        ):
            yield step.finding(
                last,
                f"The model ends in {last.name} ({{line}}), which cannot give {share:.0%} of the "
                f"targets: they range from {_span(values)}.",
                "Remove that activation, or scale the targets to its range.",
                share=share,
            )
    for node in step.flow.named(*CLASSIFYING):
        last = node.inputs[0].through(MOVING | {"log_softmax", "dropout"})
        if last.name in ("relu", "tanh") and last.inputs[0].name == "linear":
            yield step.finding(
                last,
                f"The logits pass through {last.name} ({{line}}) before {node.name}. "
                + ("A class that falls under zero gets no gradient." * (last.name == "relu"))
                + ("Between -1 and 1, they cannot single out a class." * (last.name == "tanh")),
                "Give the loss the last layer's raw output.",
            )


def _without_logarithm(step: Step) -> Iterator[Finding]:
    """The chosen entry's probability, maximised as it is."""
    flow = step.flow
    for chances in (node for node in flow.named("softmax") if node.is_attached):
        picks = [user for user in flow.onward(chances, MOVING) if user.is_attached]
        if not picks or not all(_picks_by_data(pick) for pick in picks):
            continue
        later = {node for pick in picks for node in _descendants(step, pick)}
        is_linear = all(
            node.name in _LINEAR
            and (node.name not in ("mul", "div") or sum(i.is_attached for i in node.inputs) == 1)
            and (node.name != "div" or node.size <= 1 or len(node.inputs) == 1)  # No ratio.
            for node in later
        )
        if is_linear and any(node.name == "neg" for node in later):
            finding = step.finding(
                chances,
                "The loss takes the chosen entry of a softmax ({line}) with a minus and no "
                "logarithm, so an entry that is unlikely now gets next to no gradient.",
                "Use log_softmax, or a distribution's log_prob.",
            )
            # For given labels it is a robust loss, and for logged actions an estimate of reward.
            is_own_draw = any(i.is_noisy and i.is_weighted for p in picks for i in p.inputs[1:])
            yield finding if is_own_draw else replace(finding, severity="info")


def _picks_by_data(node: Node) -> bool:
    indices = [given for given in node.inputs[1:] if given.dtype == torch.long]
    return node.name in ("gather", "getitem") and any(i.is_data or i.is_noisy for i in indices)


def _descendants(step: Step, node: Node) -> set[Node]:
    waiting, found = [node], set[Node]()
    while waiting:
        users = set(step.flow.onward(waiting.pop(), ())) - found
        found |= users
        waiting += users
    return found


def wrong_distribution(step: Step) -> Iterator[Finding]:
    yield from _without_logarithm(step)
    for node in step.flow.named("kl_div"):
        given, target = (side.through(MOVING) for side in node.inputs[:2])
        takes_logs = bool(node.argument(5, "log_target"))
        if given.name == "linear" or target.name == "linear":
            what, fix = (
                "raw logits",
                "Give it log_softmax of the output, and softmax of the target.",
            )
        elif target.name == ("softmax" if takes_logs else "log_softmax"):
            what, fix = f"a {target.name} as its target", f"Pass log_target={not takes_logs}."
        elif node.argument(4, "reduction") == "mean" and len(summands(step.flow.ends[0])) > 1:
            classes = (node.inputs[0].shape or (1,))[-1]
            message = f"kl_div ({{line}}) averages over the {classes} classes too, so it counts "
            message += "that many times less beside the other terms."
            yield step.finding(node, message, 'Pass reduction="batchmean".')
            continue
        else:
            continue
        yield step.finding(node, f"kl_div ({{line}}) gets {what}, so it is no divergence.", fix)
    for node in step.flow.named("nll_loss", "ctc_loss", "kl_div"):
        given, axis = node.inputs[0], 1 if node.name == "nll_loss" else -1
        source = given.through(MOVING)
        if source.name != "log_softmax" or not (source.shape and given.shape):
            continue
        over = source.argument(1, "dim")
        if type(over) is not int or len(given.shape) < 2:
            continue
        is_rows = node.name == "kl_div" and len(given.shape) == 2
        if (node.name != "kl_div" or is_rows) and source.shape[over] != given.shape[axis]:
            yield step.finding(
                source,
                f"log_softmax ({{line}}) runs over an axis of size {source.shape[over]}, and "
                f"{node.name} takes {given.shape[axis]} classes.",
                "Pass the axis of the classes as dim.",
            )


def _overflows(step: Step, node: Node) -> bool:
    """Whether the call gives other values in 64 bits."""
    assert node.call is not None
    *given, result = step.values(*node.inputs, node)
    wide = {each: value.long() for each, value in zip(node.inputs, given, strict=True)}

    def widen(call: object, args: list[object], kwargs: dict[str, object]) -> None:
        kwargs.pop("dtype", None)

    return not values_of(step.recording, [node], wide, [widen])[0].equal(result.long())


def _collides(step: Step, node: Node) -> bool:
    """Whether whole numbers that were distinct are equal in 16 bits."""
    if node.name == "arange":
        return len(step.values(node)[0].unique()) < node.size
    before = step.values(node.inputs[0])[0].double()
    is_whole = before.round().equal(before) and before.abs().max() > _WHOLE_IN_BFLOAT16
    return bool(is_whole) and not before.to(node.dtype).double().equal(before)


def narrow_type(step: Step) -> Iterator[Finding]:
    flow = step.flow
    narrow = [n for n in flow.nodes if n.dtype in _NARROW and n.name in _ARITHMETIC and n.batch]
    for node in [node for node in narrow if not node.is_trained][:_MOST_READINGS]:
        if node.call and not node.call.written and _overflows(step, node):
            yield step.finding(
                node,
                f"{node.name} ({{line}}) works in {node.dtype}, and its result wraps around.",
                "Cast to float or long first.",
            )
    angles = ancestors(flow.named("sin", "cos"), lambda node: not node.is_trained)
    casts = [n for n in angles if n.dtype in _HALF and n.name in ("to", "arange") and n.size]
    for node in casts[:_MOST_READINGS]:
        if _collides(step, node):
            yield step.finding(
                node,
                f"Positions or time steps are put into {node.dtype} ({{line}}) before a sine, so "
                "neighbouring ones become the same.",
                "Compute the angles in float32, and cast the finished table.",
            )
    for _, _, target in step.pairs(*CLASSIFYING):
        cast = target.through(MOVING - {"to"})
        resized = cast.through(MOVING | {"round", "getitem"})
        is_smooth = resized.name == "interpolate" and "nearest" not in resized.argument(
            3, "mode", "nearest"
        )
        if is_smooth and cast.dtype == torch.long and _sample(step, resized).max() > 1:
            yield step.finding(
                resized,
                "Class labels are resized with smoothing ({line}), so a border between two classes "
                "gets the numbers in between.",
                'Pass mode="nearest".',
            )
