"""Whether rows that two loaders share are also the same to the model and to the loss."""

from typing import NamedTuple

import torch
from torch import Tensor

from lightning_nndebug.checks.data.hashes import ROWS_PER_BATCH, row_bytes
from lightning_nndebug.core.lineage import Lineage

# Windows that a step cuts at random meet again only now and then. Held-out ones never do.
_SHARE_OF_WINDOWS = 0.1


class _Side(NamedTuple):
    """Hashes of what one end of the model received.

    Attributes:
        by_row: By the hash of the loader's row, where the step kept one for each.
        cut: Of the samples that the step made, where it did not.
    """

    by_row: dict[int, set[int]]
    cut: set[int]


def _hashes(tensors: list[Tensor]) -> list[int]:
    columns = (row_bytes(tensor, ROWS_PER_BATCH) or [] for tensor in tensors)
    return [hash(row) for row in zip(*columns, strict=False)]


def _is_flattened(target: Tensor, lineage: Lineage, leaves: frozenset[int], count: int) -> bool:
    """Whether it holds a label for each position of each row, or for all but one of them."""
    sizes = (lineage.leaves[n].numel() for n in leaves if lineage.leaves[n].ndim > 1)
    return target.ndim == 1 and any(size - len(target) in (0, count) for size in sizes)


class Received:
    """The inputs and targets of some batches, hashed."""

    def __init__(self) -> None:
        self.rows: set[int] = set()
        self.is_masked = False
        self._inputs, self._targets = _Side({}, set()), _Side({}, set())

    def add(self, lineage: Lineage, rows: list[int], count: int) -> None:
        """``rows`` are the hashes of the first of the ``count`` rows that the loader gave."""
        self.rows.update(rows)
        given = lineage.ends.first_input
        inputs = [] if given is None or not given.numel() else [torch.atleast_1d(given)]
        self._add(self._inputs, inputs, rows, count)
        for compared in lineage.ends.comparisons[:1]:
            target = torch.atleast_1d(compared.target)
            if not compared.masks and _is_flattened(target, lineage, compared.leaves, count):
                target = target.reshape(count, -1)
            masks = [mask for mask in compared.masks if mask.shape[:1] == target.shape[:1]]
            self.is_masked |= bool(masks) or len(target) != count
            # A label alone does not tell which sample it belongs to.
            whose = [t for t in inputs if len(t) == len(target) != count]
            self._add(self._targets, [target, *masks, *whose], rows, count)

    @staticmethod
    def _add(side: _Side, tensors: list[Tensor], rows: list[int], count: int) -> None:
        if tensors and len(tensors[0]) == count:
            for row, received in zip(rows, _hashes(tensors), strict=False):
                side.by_row.setdefault(row, set()).add(received)
        elif len(tensors) == 1 and tensors[0].ndim == 1:
            side.cut.update(_hashes([tensors[0][None]]))
        elif tensors:
            side.cut.update(_hashes(tensors))

    def repeats(self, training: "Received") -> bool | None:
        """Whether the step made the same of the shared rows. None if too little of it was seen.

        Targets decide where there are any, since a training step may augment its inputs.
        """
        sides = [(self._targets, training._targets), (self._inputs, training._inputs)]
        for ours, theirs in sides[: 1 if training.is_masked else None]:
            if shared := ours.by_row.keys() & theirs.by_row.keys():
                return all(ours.by_row[row] & theirs.by_row[row] for row in shared)
            if any(ours) and any(theirs):
                return len(ours.cut & theirs.cut) > _SHARE_OF_WINDOWS * len(ours.cut)
        return None
