"""Adds up one loader's predictions against its targets, in bounded memory."""

from itertools import groupby

import torch
import torch.nn.functional as F
from torch import Tensor

from lightning_nndebug.backends.values import PIECE
from lightning_nndebug.checks.scores.conventions import two_classes
from lightning_nndebug.checks.scores.pairs import Pair
from lightning_nndebug.checks.scores.recount import Sums
from lightning_nndebug.core.layouts import MOST_CLASSES, Layout

# Small batches are reduced together, which spares calls and waits for a device.
# Each small tensor that waits keeps the heap from reusing the freed activations around it.
_MOST_PENDING_VALUES, _MOST_PENDING_BATCHES = 2**18, 16
_MOST_UNSCORED = 2**16
MOST_KEPT = 2**21
_MOST_COLUMNS = 64


def _by_batch(values: Tensor, sizes: list[int]) -> Tensor:
    """Sums along the first axis."""
    if len(sizes) == 1:
        return values.sum(0, keepdim=True).cpu().double()
    which = torch.repeat_interleave(torch.tensor(sizes))
    values = values.cpu().double()
    return values.new_zeros(len(sizes), *values.shape[1:]).index_add_(0, which, values)


def _table(hits: Tensor, yes: Tensor, true: Tensor, total: Tensor) -> Tensor:
    return torch.stack([hits, yes - hits, true - hits, total - yes - true + hits], -1)


def _yes_or_no(said: Tensor, truth: Tensor, sizes: list[int]) -> Tensor:
    """For a table with a column for each label."""
    hits, yes, true = (_by_batch(side, sizes) for side in (said & truth, said, truth))
    return _table(hits, yes, true, torch.tensor(sizes)[:, None])


def _of_numbers(output: Tensor, target: Tensor, sizes: list[int]) -> dict[str, Tensor]:
    error, tiny = (output - target).abs(), torch.finfo(output.dtype).eps
    relative = (error / side.abs().clamp(min=tiny) for side in (target, output))
    parts = (error.square(), error, *relative, target, target.square(), output, output.square())
    sums = [_by_batch(part, sizes) for part in parts]
    counts = torch.tensor(sizes)[:, None].expand_as(sums[0]).double()
    found = {"errors": torch.stack([counts, *sums], -1)}
    if output.shape[1] == 1:  # As for sentiment, or the direction of a price.
        found["counts"] = _yes_or_no(output > 0, target > 0, sizes)
    return found


def _of_answers(
    output: Tensor, target: Tensor, sizes: list[int], are_chances: bool
) -> dict[str, Tensor]:
    """Cut both at 0 and at 0.5, since either may be the user's."""
    truth = target == 1
    logits = output.logit(torch.finfo(output.dtype).eps) if are_chances else output
    losses = F.binary_cross_entropy_with_logits(logits, truth.float(), reduction="none").sum(1)
    return {
        "counts": _yes_or_no(output > 0, truth, sizes),
        "counts at 0.5": _yes_or_no(output > 0.5, truth, sizes),
        "outside": _by_batch(((output < 0) | (output > 1)).sum(1), sizes),
        "losses": torch.stack([_by_batch(losses, sizes), torch.tensor(sizes) * truth.shape[1]], 1),
    }


class Tally:
    """Takes the batches one by one.

    Args:
        are_chances: Whether the loss takes the outputs for probabilities, and not for logits.

    Attributes:
        kept: Outputs, targets and batch sizes, while there is one answer or class for each row and
            they take little memory.
    """

    def __init__(self, layout: Layout, are_chances: bool = False) -> None:
        self.layout, self._are_chances = layout, are_chances
        self.is_dense = False
        self.confusion: Tensor | None = None
        self.kept: list[tuple[Tensor, Tensor, list[int]]] | None = []
        self._sums: Sums | None = None
        self._pending: list[tuple[Pair, int]] = []
        self._unscored: list[tuple[dict[str, Tensor], list[int]]] = []
        self._shapes: dict[str, torch.Size] | None = None
        self._pending_values = self._unscored_values = self._values = 0
        self._is_whole = True

    def add(self, pair: Pair, rows: int) -> bool:
        """False if the number of classes has changed, as that of candidates may."""
        output = pair.output
        if self.layout.kind == "classes" and output.shape[self.layout.axis] > MOST_CLASSES:
            return self._add_loss(pair, rows)
        if output.numel() > PIECE:
            return self._add_in_pieces(pair, rows)
        self._pending.append((Pair(output, pair.target.to(output.device, copy=True)), rows))
        self._pending_values += output.numel()
        if (
            self._pending_values > _MOST_PENDING_VALUES
            or len(self._pending) > _MOST_PENDING_BATCHES
        ):
            self._flush()
        return self._is_whole

    def _add_loss(self, pair: Pair, rows: int) -> bool:
        """A second pass over a vocabulary's logits would cost too much."""
        self.is_dense, self.kept = True, None
        if pair.loss is not None:
            count = (pair.target >= 0).sum()
            self._book({"losses": torch.stack([pair.loss * count, count])[None].cpu()}, [rows])
        return pair.loss is not None and self._is_whole

    def _add_in_pieces(self, pair: Pair, rows: int) -> bool:
        """Reducing makes several copies, and the logits of a batch of masks take gigabytes."""
        self._flush()
        step = max(PIECE // pair.output[0].numel(), 1)
        found: dict[str, Tensor] = {}
        targets = 0
        for output, target in zip(pair.output.split(step), pair.target.split(step), strict=True):
            output, target = self._as_table(Pair(output, target.to(output.device)))
            sums = self._reduce(output, target, [len(output)])
            found = {name: found.get(name, 0) + each for name, each in sums.items()}
            targets += len(output)
        self.is_dense, self.kept = self.is_dense or targets > rows, None
        self._book(found, [rows])
        return self._is_whole

    def _as_table(self, pair: Pair) -> tuple[Tensor, Tensor]:
        """With a column for each class, label or variable."""
        output, kind = pair.output.float(), self.layout.kind
        if kind == "classes":
            return output.movedim(self.layout.axis, -1).flatten(0, -2), pair.target.flatten().long()
        target = pair.target.reshape(output.shape)
        axis = 1 if kind == "yes or no" and output.ndim > 3 else -1
        is_mask = kind == "yes or no" and output.ndim == 3 and output.shape[1] == output.shape[2]
        is_wide = kind == "numbers" and (output.ndim > 3 or output.shape[-1] > _MOST_COLUMNS)
        columns = 1 if output.ndim == 1 or is_mask or is_wide else output.shape[axis]
        return (
            output.movedim(axis, -1).reshape(-1, columns),
            target.movedim(axis, -1).reshape(-1, columns).float(),
        )

    def _flush(self) -> None:
        pending, self._pending, self._pending_values = self._pending, [], 0
        tables = [(*self._as_table(pair), rows) for pair, rows in pending]
        for _, alike in groupby(tables, lambda table: table[0].shape[1]):
            outputs, targets, rows = zip(*alike, strict=True)
            output, target, sizes = torch.cat(outputs), torch.cat(targets), list(map(len, outputs))
            self.is_dense |= len(output) > sum(rows)
            self._values += output.numel()
            if self.is_dense or self._values > MOST_KEPT or self.layout.kind == "numbers":
                self.kept = None
            elif self.kept is not None:
                self.kept.append((output.cpu(), target.cpu(), sizes))
            self._book(self._reduce(output, target, sizes), list(rows))

    def _reduce(self, output: Tensor, target: Tensor, sizes: list[int]) -> dict[str, Tensor]:
        if self.layout.kind == "yes or no":
            return _of_answers(output, target, sizes, self._are_chances)
        reduce = self._of_classes if self.layout.kind == "classes" else _of_numbers
        return reduce(output, target, sizes)

    def _of_classes(self, output: Tensor, truth: Tensor, sizes: list[int]) -> dict[str, Tensor]:
        classes, width = output.shape[1], output.shape[1] + 1
        known = (truth >= 0) & (truth < classes)
        # One further class takes the ignored labels.
        truth, said = truth.where(known, classes), output.max(1).indices.where(known, classes)
        if self.confusion is None:
            self.confusion = truth.new_zeros(width, width)
        if len(self.confusion) == width:
            self.confusion.view(-1).index_add_(0, truth * width + said, torch.ones_like(truth))
        offsets = torch.repeat_interleave(torch.tensor(sizes, device=truth.device)) * width
        hits, yes, true = (
            (offsets + places).bincount(minlength=len(sizes) * width).view(-1, width)[:, :-1].cpu()
            for places in (truth.where(said == truth, classes), said, truth)
        )
        losses = F.cross_entropy(output, truth, ignore_index=classes, reduction="none")
        return {
            "counts": _table(hits, yes, true, true.sum(1, keepdim=True)),
            "losses": torch.stack([_by_batch(losses, sizes), true.sum(1)], 1),
        }

    def _book(self, found: dict[str, Tensor], rows: list[int]) -> None:
        """The scores of many batches take as many calls as those of one."""
        shapes = {name: values.shape[1:] for name, values in found.items()}
        self._is_whole &= self._shapes in (None, shapes)
        self._shapes = shapes
        self._unscored.append((found, rows))
        self._unscored_values += sum(values.numel() for values in found.values())
        if self._unscored_values > _MOST_UNSCORED or len(self._unscored) > _MOST_PENDING_BATCHES:
            self._score()

    def _score(self) -> None:
        unscored, self._unscored, self._unscored_values = self._unscored, [], 0
        if not (unscored and self._shapes and self._is_whole):
            return
        sums = {n: torch.cat([f[n] for f, _ in unscored]).double().numpy() for n in self._shapes}
        rows = [count for _, counts in unscored for count in counts]
        is_multilabel = self.layout.kind == "yes or no" and sums["counts"].shape[1] > 1
        if self.layout.kind != "classes" and not is_multilabel:
            sums |= {name: two_classes(sums[name]) for name in sums if name.startswith("counts")}
        latest = Sums.of(sums, rows, is_multilabel)
        self._sums = self._sums + latest if self._sums else latest

    def result(self) -> Sums | None:
        self._flush()
        self._score()
        return self._sums if self._is_whole else None
