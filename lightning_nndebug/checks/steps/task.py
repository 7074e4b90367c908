"""Finds where a step's predictions meet its targets, and makes up predictions to put there."""

from typing import NamedTuple

import torch
from torch import Tensor

from lightning_nndebug.checks.steps.step import BINARY, CLASSIFYING, MOVING, Step
from lightning_nndebug.core.layouts import Layout, fits, is_binary, only_layout
from lightning_nndebug.recording.excerpt import values_of
from lightning_nndebug.recording.flow import Node, ancestors, are_same

_MOST_VALUES = 2**24  # Up to which float32 tells each place from the next.
_SURE = 20.0  # A logit.
_CHOOSING = "argmax", "max", "topk", "sigmoid", "gt", "log_softmax", "softmax", "log"
_MASKING = "scatter", "masked_fill", "detach"


class Task(NamedTuple):
    """``cut`` is where the predictions are put in. ``places`` leads from the output to there."""

    cut: Node
    layout: Layout
    target: Tensor
    batch: frozenset[int]
    places: Tensor

    @property
    def counted(self) -> Tensor:
        return (self.target >= 0) | (self.layout.kind != "classes")

    @property
    def left_out(self) -> float:
        """The share of the cut's values that the loss does not get."""
        return 1 - self.places.numel() / self.cut.size

    def predictions(self, wrong: Tensor, seed: int | None = None) -> Tensor:
        """Perfect but for the rows that are marked. With a seed, what is left out is noise."""
        places, (kind, axis) = self.places, self.layout
        shape = [size for n, size in enumerate(places.shape) if kind != "classes" or n != axis]
        target = self.target.reshape(shape).float()
        is_wrong = (
            wrong.to(target.device).repeat_interleave(target.numel() // len(wrong)).view(shape)
        )
        if kind == "numbers":
            values = target + is_wrong * (1 + target.abs().mean())
        else:
            if kind == "classes":
                chosen = ((target + is_wrong) % places.shape[axis]).long().unsqueeze(axis)
                is_set = torch.zeros_like(places, dtype=torch.bool).scatter(axis, chosen, True)
            else:
                is_set = (target == 1) != is_wrong
            ends = {"sigmoid": (0, 1), "softmax": (0, 1), "log_softmax": (-_SURE, 0)}
            low, high = ends.get(self.cut.name, (-_SURE, _SURE))
            values = low + (high - low) * is_set.float()
        return self._placed(values, seed)

    def near(self, share: float) -> Tensor:
        """Numbers that lie this share of the way to the targets' mean, so that no clamp acts."""
        target = self.target.float()
        return self._placed(target.lerp(target.mean(), share))

    def _placed(self, values: Tensor, seed: int | None = None) -> Tensor:
        made = values.new_zeros(self.cut.size)
        if seed is not None:
            made += torch.rand(len(made), generator=torch.Generator().manual_seed(seed)).to(made)
        made[self.places.flatten()] = values.flatten()
        return made.view(self.cut.shape or ()).to(self.cut.dtype)

    def least_share(self, by_row: bool) -> float:
        """What perfect predictions get where a class that is absent counts as missed."""
        target, (kind, axis) = self.target, self.layout
        if kind == "numbers":
            return 1.0
        if by_row:
            return (target.reshape(len(target), -1) > 0).any(1).float().mean().item()
        if kind == "classes":
            classes = torch.arange(self.places.shape[axis], device=target.device)
            present = (target.reshape(len(target), -1, 1) == classes).any(1)
        else:
            target = target.reshape(self.places.shape)
            present = (target == 1).reshape(*target.shape[: 2 - (target.ndim == 3)], -1).any(-1)
        present = present.reshape(len(present), -1)
        is_dense = target.numel() > present.numel() or (kind == "classes" and target.ndim > 1)
        present = (present if is_dense else present.any(0, keepdim=True)).float()
        return min(present.mean().item(), present[:, -max(present.shape[1] - 1, 1) :].mean().item())


def bypasses(node: Node, cut: Node) -> bool:
    """Whether weights reach it on another way than through the cut."""
    others = ancestors([node], lambda each: each is not cut)
    return any(each.is_weighted and not any(i.is_weighted for i in each.inputs) for each in others)


def _is_one_task(one: tuple[Node, Node, Node], other: tuple[Node, Node, Node]) -> bool:
    """Under mixup, one output has two targets from the same labels."""
    outputs, targets = ([pair[n].through(MOVING) for pair in (one, other)] for n in (1, 2))
    return outputs[0] is outputs[1] and are_same(targets[0], targets[1])


def _by_the_loss(step: Step) -> list[tuple[Node, Layout, Tensor, frozenset[int]]]:
    """Each distinct output that a loss function holds against data. Ignored labels are -1."""
    pairs: list[tuple[Node, Node, Node]] = []
    for pair in step.pairs(*CLASSIFYING, *BINARY):
        pairs = [*(other for other in pairs if not _is_one_task(pair, other)), pair]
        if len(pairs) > 1:
            break
    found = []
    for node, output, given in pairs:
        if given.is_noisy:  # Another replay would draw other targets.
            return []
        target, layout = step.values(given)[0], Layout("numbers")
        if node.name in CLASSIFYING and not target.is_floating_point():
            target = target.long()
            target = target.where(target != node.argument(4, "ignore_index", -100), -1)
        if node.name in (*CLASSIFYING, *BINARY):
            layout = Layout("classes" if node.name in CLASSIFYING else "yes or no")
        found.append((output, layout, target, given.batch))
    return found


def _by_shape(step: Step) -> list[tuple[Node, Layout, Tensor, frozenset[int]]]:
    """The last output, if it is read as scores and fits one tensor that it is not made of."""
    flow, inputs = step.flow, step.recording.inputs()
    outputs = [node for node in flow.outputs.values() if node.is_output and node in flow.feeding]
    output = max(outputs, key=lambda node: node.event, default=None)
    if output is None or not output.shape:
        return []
    if not any(node.name in _CHOOSING for node in (output, *flow.onward(output, _MASKING))):
        return []
    others = {
        str(n): t for n, t in enumerate(inputs) if n not in output.batch and t.ndim and t.numel()
    }
    if found := only_layout(torch.empty(output.shape, device="meta"), others):
        return [(output, found[1], others[found[0]], frozenset({int(found[0])}))]
    # For each row, a few items to find among all.
    for position, items in others.items() if len(others) == 1 and len(output.shape) == 2 else ():
        is_list = items.dtype == torch.long and items.ndim == 2 and len(items) == output.shape[0]
        if is_list and 0 < items.min() + 1 <= items.max() < output.shape[1]:
            wanted = items.new_zeros(output.shape).scatter(1, items, 1)
            return [(output, Layout("yes or no"), wanted, frozenset({int(position)}))]
    return []


def task_of(step: Step) -> Task | None:
    has_loss = any(step.pairs(*CLASSIFYING, *BINARY))
    found = _by_the_loss(step) if has_loss else _by_shape(step)
    if len(found) != 1:
        return None
    ((output, layout, target, batch),) = found
    cut = output.through(MOVING | {"getitem"})
    is_exact = all(node.dtype in (torch.float32, torch.float64) for node in (cut, output))
    is_small = is_exact and cut.shape and output.shape and output.size and cut.size <= _MOST_VALUES
    if (
        not is_small
        or bypasses(output, cut)
        or (layout.kind == "yes or no" and not is_binary(target))
    ):
        return None
    places = torch.arange(cut.size, dtype=cut.dtype, device=target.device).view(cut.shape or ())
    places = values_of(step.recording, [output], {cut: places})[0].long()
    return Task(cut, layout, target, batch, places) if fits(layout, places, target) else None
