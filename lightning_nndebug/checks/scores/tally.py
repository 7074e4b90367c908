"""Counts one loader's predictions against its targets, in bounded memory."""

from collections import defaultdict
from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from lightning_nndebug.checks.scores.conventions import KINDS, scores
from lightning_nndebug.checks.scores.rules import Reading, Recount

MOST_CLASSES = 1024
_MOST_PENDING_COUNTS = 2**16  # Then the device is asked for them.
_TOP_K = 2, 3, 5


class Layout(NamedTuple):
    """How an output meets a tensor of the batch.

    Attributes:
        axis: That of the classes, or None if each output is a yes or a no.
    """

    target: str
    axis: int | None


def _without_ones(shape: tuple[int, ...]) -> tuple[int, ...]:
    return (*shape[:1], *(size for size in shape[1:] if size != 1))


def fits(layout: Layout, output: Tensor, target: Tensor) -> bool:
    shape = list(output.shape)
    if layout.axis is not None:
        if (
            output.ndim < 2
            or target.is_floating_point()
            or not 1 < shape[layout.axis] <= MOST_CLASSES
        ):
            return False
        del shape[layout.axis]
    elif output.ndim > 1 and shape[1] > MOST_CLASSES:
        return False
    return _without_ones(tuple(shape)) == _without_ones(tuple(target.shape))


def only_layout(output: Tensor, batch: dict[str, Tensor]) -> Layout | None:
    """None unless exactly one tensor of the batch can be this output's target, in one way."""
    found = []
    for name, target in batch.items():
        for axis in {1, output.ndim - 1} - {0}:
            if fits(Layout(name, axis), output, target):
                is_class = (target >= 0) & (target < output.shape[axis])
                found += [Layout(name, axis)] * bool(is_class.float().mean() > 1 / 2)
        if fits(Layout(name, None), output, target) and ((target == 0) | (target == 1)).all():
            found.append(Layout(name, None))
    return found[0] if len(found) == 1 else None


def _counts(said: Tensor, truth: Tensor) -> Tensor:
    """For yes-or-no answers with the labels along the second axis."""
    said, truth = (side.movedim(1, 0).flatten(1) for side in (said, truth))
    hits, yes, true = (said & truth).sum(1), said.sum(1), truth.sum(1)
    return torch.stack([hits, yes - hits, true - hits, said.shape[1] - yes - true + hits], 1)


class Tally:
    """A yes-or-no output is cut both at 0 and at 0.5, since either may be the user's."""

    def __init__(self, layout: Layout) -> None:
        self.layout = layout
        self._pending: list[tuple[Tensor, int]] = []
        self._totals: dict[str, Tensor] = {}
        self._whole = self._last = np.zeros(0)
        self._sums: dict[str, np.ndarray] = defaultdict(lambda: np.zeros(()))
        self._batches = self._rows = 0
        self._widths: set[int] = set()
        self._is_multilabel = self._is_dense = False

    def _add_to(self, name: str, value: Tensor) -> None:
        self._totals[name] = self._totals.get(name, 0) + value

    def add(self, output: Tensor, target: Tensor) -> bool:
        """False if the number of classes has changed, as that of candidates may."""
        axis, target = self.layout.axis, target.to(output.device)
        if axis is None and output.ndim in (1, 3):
            output = output[:, None]
        self._widths.add(output.shape[axis or 1])
        if len(self._widths) > 1:
            return False
        counts = (
            self._binary(output, target) if axis is None else self._classes(output, target, axis)
        )
        self._is_dense |= target.numel() > len(target)
        self._pending.append((counts, len(target)))
        if len(self._pending) * counts.numel() > _MOST_PENDING_COUNTS:
            self._flush()
        return True

    def _binary(self, output: Tensor, target: Tensor) -> Tensor:
        truth = target.reshape(output.shape) == 1
        self._add_to("outside", ((output < 0) | (output > 1)).sum())
        counts = torch.stack([_counts(output > cut, truth) for cut in (0, 0.5)])
        self._is_multilabel = output.shape[1] > 1
        # One label is two classes, and a hit for one is a true negative for the other.
        return counts if self._is_multilabel else torch.cat([counts.flip(2), counts], 1)

    def _classes(self, output: Tensor, target: Tensor, axis: int) -> Tensor:
        classes, truth = output.shape[axis], target.flatten().long()
        # One further row takes the ignored labels.
        truth = truth.where((truth >= 0) & (truth < classes), classes)
        said, ones = output.max(axis).indices.flatten(), torch.ones_like(truth)
        if "confusion" not in self._totals:
            self._totals["confusion"] = truth.new_zeros((classes + 1) * classes)
        self._totals["confusion"].index_add_(0, truth * classes + said, ones)
        if len(truth) == len(output):
            rows, known = output.movedim(axis, -1).reshape(-1, classes).float(), truth < classes
            ranks = (rows > rows.gather(1, truth.clamp(max=classes - 1)[:, None])).sum(1)
            self._add_to("top", torch.stack([((ranks < k) & known).sum() for k in _TOP_K]))
            self._add_to(
                "loss", F.cross_entropy(rows, truth, ignore_index=classes, reduction="sum")
            )
        width = classes + 1
        places = torch.stack(
            [truth.where(said == truth, classes), said.where(truth < classes, classes), truth]
        )
        hits, yes, true = truth.new_zeros(3, width).scatter_add_(1, places, ones.expand(3, -1))[
            :, :-1
        ]
        return torch.stack([hits, yes - hits, true - hits, true.sum() - yes - true + hits], 1)[None]

    def _flush(self) -> None:
        pending, self._pending = self._pending, []
        if not pending:
            return
        counts = torch.stack([each for each, _ in pending]).cpu().numpy().astype(float)
        rows = np.array([size for _, size in pending], float)
        self._whole = counts.sum(0) + (self._whole if self._batches else 0)
        self._last = counts[-1]
        self._batches, self._rows = self._batches + len(rows), self._rows + int(rows.sum())
        for kind in KINDS:
            each = scores(kind, counts, self._is_multilabel)
            self._sums[kind] = self._sums[kind] + np.stack(
                [np.tensordot(rows, each, 1), each.sum(0)]
            )

    def result(self) -> Recount:
        self._flush()
        totals = {name: value.cpu().numpy() for name, value in self._totals.items()}
        are_logits = bool(totals.get("outside", 1))
        right = 0 if are_logits else 1
        found = Recount(self._rows, self._batches, is_dense=self._is_dense, are_logits=are_logits)
        for kind in KINDS:
            whole, last = (scores(kind, c, self._is_multilabel) for c in (self._whole, self._last))
            means = self._sums[kind] / np.array([self._rows, self._batches])[:, None, None]
            other = [whole[1 - right], *means[:, 1 - right]] if len(whole) > 1 else []
            found.scores[kind] = Reading(whole[right], list(means[:, right]), last[right], other)
        if "confusion" in totals:
            (classes,) = self._widths
            found.confusion = totals["confusion"].reshape(-1, classes)[:-1]
            labels = max(int(found.confusion.sum()), 1)
            if "loss" in totals:
                found.loss, found.top_k = float(totals["loss"]) / labels, totals["top"] / labels
        return found
