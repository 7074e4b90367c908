"""Reads the terms of the loss: what each compares, and where its gradient goes."""

from collections import defaultdict
from collections.abc import Iterator
from functools import partial
from itertools import combinations

import torch

from lightning_nndebug.checks.steps.step import (
    BINARY,
    CLASSIFYING,
    DISTANCES,
    MOVING,
    Step,
    summands,
)
from lightning_nndebug.checks.steps.task import bypasses, task_of
from lightning_nndebug.finding import Finding
from lightning_nndebug.recording.excerpt import values_of
from lightning_nndebug.recording.flow import COPYING, Node, ancestors, are_same
from lightning_nndebug.recording.layers import WEIGHING

_COMPARING = (
    *DISTANCES, "sub", "minimum", "maximum", "min", "max", "cosine_similarity", "eq",
    "pairwise_distance", "cosine_embedding_loss", "margin_ranking_loss", "triplet_margin_loss",
    "kl_div",
)  # fmt: skip
_MOST_TERMS = 32
_CLEARLY = 0.1
_AS_A_DISTRIBUTION = {"softmax", "log_softmax", "log"}
_CHOOSING = {"argmax", "argmin", "round", "gt", "ge", "lt", "le", "eq", "ne", "max"}


def _has_equal_sides(step: Step, node: Node) -> bool:
    sides = node.inputs[: 3 if node.name == "triplet_margin_loss" else 2]
    if node.name == "kl_div":
        sides = [side.through(_AS_A_DISTRIBUTION | COPYING) for side in sides]
    for one, other in combinations(sides, 2):
        # One side that is detached makes a straight-through estimator or a policy's ratio.
        is_surrogate = node.name == "sub" and one.is_attached != other.is_attached
        tests_for_nan = node.name == "eq" and one.dtype is not None and one.dtype.is_floating_point
        is_judged = one.batch and (one.is_weighted or node.name != "sub")
        # Two passes that differ by dropout or augmentation are equal in an evaluation.
        if is_judged and not tests_for_nan and are_same(one, other, reruns=step.trains):
            return node in step.differences or not is_surrogate
    return False


def same_operands(step: Step) -> Iterator[Finding]:
    by_line: dict[tuple[str, str], list[Node]] = defaultdict(list)
    for node in step.flow.named(*_COMPARING):
        if len(node.inputs) > 1:
            by_line[node.name, node.line].append(node)
    # A loop over all pairs comes to each pair of one thing, too.
    for nodes in by_line.values():
        if all(_has_equal_sides(step, node) for node in nodes):
            yield step.finding(
                nodes[0],
                f"Both sides of {nodes[0].name} ({{line}}) are the same values, whatever the "
                "weights are.",
                "Check the two variables. One may be mistyped, or overwritten on the way.",
            )
    for end in step.flow.ends if step.trains else ():
        terms = [term for term in summands(end) if term.name.endswith(("_loss", "entropy"))]
        for one, other in combinations(terms[:_MOST_TERMS], 2):
            if one.line != other.line and one.is_attached and are_same(one, other):
                yield step.finding(
                    other,
                    f"Two terms of the loss ({one.line} and {{line}}) compare the same values.",
                    "Check the arguments of the second, which may have been copied from the first.",
                )


def _cuts(term: Node) -> list[Node]:
    """Where the values of trained weights have left the graph, on their way into this term."""
    detached = ancestors([term], lambda node: node.is_trained and not node.is_attached)
    return [node for node in detached if any(given.is_attached for given in node.inputs)]


def _how(cut: Node) -> str:
    assert cut.call is not None
    if not cut.call.context.grad:
        return "runs under no_grad"
    if cut.name == "grad":
        return "takes autograd.grad without create_graph=True"
    if any(given.slot not in cut.call.operands for given in cut.inputs):
        return "gets it as a Python number"
    return "makes a hard choice" if cut.name in _CHOOSING else f"passes through {cut.name}()"


def term_without_gradient(step: Step) -> Iterator[Finding]:
    for end in step.flow.ends:
        terms = summands(end)
        # A Python number is no node of its own.
        lost = [
            node
            for node in ancestors([end], partial(_is_not_among, set(terms)))
            if node.call
            if any(i.is_trained and i.slot not in node.call.operands for i in node.inputs)
        ]
        for node in (node for node in lost if node.name in ("add", "sub")):
            yield step.finding(
                node,
                "A term is added to the loss ({line}) as a Python number, so it has no gradient.",
                "Add the tensor itself, without item() or float().",
            )
        live = set(ancestors(term for term in terms if term.is_attached))
        detached = [term for term in terms if term.is_trained and not term.is_attached]
        for term in detached[:_MOST_TERMS]:
            # The constant part of a divergence, or of a surrogate, shares its values with the rest.
            own = [cut for cut in _cuts(term) if cut not in live and cut.call]
            if live and own and set(terms).isdisjoint(ancestors(own[0].inputs, _is_small)):
                yield step.finding(
                    own[0],
                    f"A term of the loss ({term.line}) depends on the weights and has no gradient: "
                    f"on the way ({{line}}) it {_how(own[0])}.",
                    "Keep the term in differentiable torch operations. If it is only to be shown, "
                    "log it and leave it out of the loss.",
                )


def _is_not_among(terms: set[Node], node: Node) -> bool:
    return node not in terms


def _is_small(node: Node) -> bool:
    return node.size <= 1


def _trained_weights(node: Node) -> set[Node]:
    return {each for each in ancestors([node], lambda n: n.is_attached) if each.leaf}


def _taken_by_layers(node: Node) -> set[int]:
    """The positions of the batch's tensors that went into it through a layer."""
    return {n for each in ancestors([node]) if each.name in WEIGHING for n in each.batch}


def _is_one_per_row(node: Node) -> bool:
    return node.shape is not None and node.size in node.shape


def _is_bootstrapped(node: Node) -> bool:
    """A reward from the data, plus a value that the model gives."""
    node = node.through(MOVING - {"detach"})
    if node.name != "add" or len(node.inputs) != 2 or not _is_one_per_row(node):
        return False
    reward, value = sorted(node.inputs, key=lambda side: side.is_weighted)
    is_discounted = value.through(MOVING).name == "mul"
    return not reward.is_weighted and reward.size > 1 and value.is_attached and is_discounted


def _is_advantage(node: Node) -> bool:
    node = node.through(MOVING - {"detach"})
    if node.name != "sub" or len(node.inputs) != 2 or not node.inputs[1].is_attached:
        return False
    value = node.inputs[1].through(MOVING | {"cat", "stack", "getitem"})
    return value.name in WEIGHING and value.shape is not None and value.shape[-1:] == (1,)


def _is_log_probability(node: Node) -> bool:
    source = node.through(MOVING | {"neg", "cat", "stack", "getitem", "sum"})
    return node.is_attached and source.name in ("gather", "log", "log_softmax")


def weighs_by_advantage(step: Step) -> bool:
    """Whether log-probabilities get weights of both signs, as in a policy's gradient."""
    for node in step.flow.named("mul"):
        weights = [side for side in node.inputs if side.batch and not side.is_attached]
        if len(weights) == 1 and weights[0].size > 1 and any(map(_is_log_probability, node.inputs)):
            (values,) = step.values(*weights)
            return bool((values < 0).any() and (values > 0).any())
    return False


def target_gradient(step: Step) -> Iterator[Finding]:
    for node in step.differences:
        value, target = sorted(node.inputs, key=_is_bootstrapped)
        if not _is_bootstrapped(target) or _is_bootstrapped(value):
            continue
        # The two sides of a differential equation take the same points, and no next state.
        later = (side for side in target.through(MOVING).inputs if side.is_weighted)
        if all(_taken_by_layers(side) <= value.batch for side in later):
            continue
        if not _trained_weights(value).isdisjoint(_trained_weights(target)):
            yield step.finding(
                node,
                "The target of this loss ({line}) is a reward plus the model's own value, and the "
                "gradient flows into that value too.",
                "Compute the target under torch.no_grad(), or detach it.",
            )
    for node in step.flow.named("mul"):
        if any(map(_is_advantage, node.inputs)) and any(map(_is_log_probability, node.inputs)):
            yield step.finding(
                node,
                "Log-probabilities are weighed ({line}) by an advantage that has a gradient, so "
                "the policy's loss moves the critic.",
                "Detach the advantage.",
            )


def weights_after_mean(step: Step) -> Iterator[Finding]:
    flow = step.flow
    for loss in flow.named(*CLASSIFYING, *BINARY, *DISTANCES):
        if loss.shape != () or len(loss.inputs) < 2 or loss.inputs[1].size < 2:
            continue
        for user in flow.onward(loss, {"neg", "to", "clone"}):
            if user.name == "exp" and any(n.name == "sub" for n in flow.onward(user, MOVING)):
                what = "a focal weight is then made from that one number"
            elif user.name == "mul" and any(n.batch and n.size > 1 for n in user.inputs):
                what = "each sample's weight or mask then multiplies that one number"
            else:
                continue
            yield step.finding(
                user,
                f"{loss.name} ({loss.line}) has already reduced the batch, and {what} ({{line}}). "
                "So all samples count alike.",
                'Pass reduction="none", weigh each sample, and then take the mean.',
            )


def target_overwritten(step: Step) -> Iterator[Finding]:
    for node, output, target in step.pairs(*CLASSIFYING, *BINARY):
        written = target.through(MOVING)
        if not (written.call and written.call.written and written.batch):
            continue
        # An augmentation that the target should share puts in values of the batch.
        put_in = [each for each in written.inputs[1:] if each.dtype == written.dtype]
        is_corrupted = written.is_noisy or "dropout" in written.name
        is_spoilt = is_corrupted and written.name != "copy" and not any(n.batch for n in put_in)
        if is_spoilt and written in ancestors([output]):
            yield step.finding(
                written,
                f"The input is corrupted in place ({{line}}), and the same tensor is the target of "
                f"the loss ({node.line}).",
                "Clone the target before changing the input.",
            )


def loss_inverted(step: Step) -> Iterator[Finding]:
    """torch's own loss functions are right, and a wrong sign before one shows in the curve."""
    flow = step.flow
    if len(flow.ends) != 1 or flow.named(*CLASSIFYING, *BINARY) or step.differences:
        return
    if any(track.maximizes for track in step.fit.run.tracks):
        return
    (end,), task = flow.ends, task_of(step)
    if task is None or task.layout.kind == "numbers" or end.size != 1 or bypasses(end, task.cut):
        return
    # A further tensor, such as a reward, may well turn the sign.
    if end.batch != task.cut.batch | task.batch or end.is_noisy:
        return
    trials = ({task.cut: task.predictions(torch.tensor([is_wrong]))} for is_wrong in (False, True))
    right, wrong = (values_of(step.recording, [end], each)[0].item() for each in trials)
    if right > wrong + _CLEARLY * abs(wrong):
        yield step.finding(
            end,
            f"The loss ({{line}}) is {right:.3g} for perfect predictions and {wrong:.3g} for wrong "
            "ones, so training makes them wrong.",
            "Check its sign. An overlap such as Dice is to be subtracted from 1.",
        )
