"""Finds the log-ratio of a policy to its reference, and replays it with and without dropout."""

from collections.abc import Sequence

import torch

from lightning_nndebug.checks.objective.rules import LogRatio
from lightning_nndebug.recording.edits import without_dropout
from lightning_nndebug.recording.effects import drops_out
from lightning_nndebug.recording.excerpt import values_of
from lightning_nndebug.recording.flow import Node, ancestors, flow_of
from lightning_nndebug.recording.layers import WEIGHING
from lightning_nndebug.recording.player import Edit
from lightning_nndebug.recording.tape import Recording

_LOGARITHMS = {"log_softmax", "logsumexp", "log", "cross_entropy"}
_PICKING = {"gather", "take_along_dim", "nll_loss", "cross_entropy"}
_FURTHEST = {*_LOGARITHMS, *WEIGHING, "multinomial"}


def _is_fused_head(node: Node) -> bool:
    """A custom autograd function that takes the labels, as TRL's does."""
    takes_labels = (given.is_data and given.dtype == torch.long for given in node.inputs)
    return node.call is None and any(takes_labels)


def _is_log_probability(side: Node) -> bool:
    """Of given labels. Distillation takes all classes, or the teacher's best few."""
    near = list(ancestors([side], lambda node: node.is_weighted and node.name not in _FURTHEST))
    if any(map(_is_fused_head, near)):
        return True
    names = {each.name for node in near for each in node.inputs} | {side.name}
    is_indexed = any(node.name == "getitem" and node.inputs[1:] for node in near)
    return bool(names & _LOGARITHMS and (is_indexed or names & _PICKING)) and "topk" not in names


def _is_ratio(node: Node) -> bool:
    if len(node.inputs) != 2:
        return False
    one, other = node.inputs
    is_one_sided = one.is_attached != other.is_attached and one.shape == other.shape
    is_pair = is_one_sided and one.is_weighted and other.is_weighted
    return is_pair and all(map(_is_log_probability, node.inputs))


def _size(recording: Recording, node: Node, edits: Sequence[Edit] = ()) -> float:
    (values,) = values_of(recording, [node], edits=edits)
    return values.float().square().mean().sqrt().item()


def noisy_ratio(recording: Recording) -> LogRatio | None:
    """The first that dropout went into. Raises ``Unavailable`` if that cannot be replayed."""
    flow = flow_of(recording)
    for node in filter(_is_ratio, flow.named("sub")):
        is_trained_on = node in ancestors(flow.ends, lambda each: each.is_attached)
        if is_trained_on and any(each.call and drops_out(each.call) for each in ancestors([node])):
            sizes = _size(recording, node), _size(recording, node, [without_dropout])
            return LogRatio(node.line, *sizes)
    return None
