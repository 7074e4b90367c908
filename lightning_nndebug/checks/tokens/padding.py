"""Tells padding from real tokens by the values alone. Rows are sequences, on the host."""

from collections.abc import Iterable
from typing import NamedTuple

import torch
from torch import Tensor

SHORTEST_SEQUENCE = 4
_FEWEST_PADS = 4  # Fewer equal ids at the ends may be chance.


class Padding(NamedTuple):
    """``marks_padding`` is whether the mask that showed it is 1 on the padding."""

    real: Tensor
    pad_id: int
    mask: str
    marks_padding: bool

    @property
    def first(self) -> Tensor:
        return self.real.int().argmax(1)

    @property
    def last(self) -> Tensor:
        return self.real.shape[1] - 1 - self.real.flip(1).int().argmax(1)


def is_ids(tensor: Tensor) -> bool:
    is_whole = not (tensor.is_floating_point() or tensor.is_complex() or tensor.dtype == torch.bool)
    return is_whole and tensor.ndim == 2 and tensor.shape[1] >= SHORTEST_SEQUENCE


def padding_of(ids: Tensor, others: Iterable[tuple[str, Tensor]]) -> Padding | None:
    """From a mask of the ids' shape, on one side of which they are all the same."""
    for name, mask in others:
        if mask.shape != ids.shape or mask.is_complex():
            continue
        mask = mask.cpu()
        if not ((mask == 0) | (mask == 1)).all():
            continue
        for marks_padding in (False, True):
            real = mask.bool() != marks_padding
            pads, is_one_span = ids[~real], ((real[:, 1:] != real[:, :-1]).sum(1) <= 1).all()
            is_padded = len(pads) >= _FEWEST_PADS and (pads == pads[0]).all()
            if is_padded and is_one_span and real.any(1).all():
                return Padding(real, int(pads[0]), name, marks_padding)
    return None


def trailing_padding(labels: Tensor) -> tuple[int, int] | None:
    """The id that comes only in runs of varying length at the ends, and the rows that have one."""
    token = int(labels[:, -1].mode().values)
    is_token = labels == token
    runs = is_token.flip(1).int().cumprod(1).sum(1)
    # It may open each row too, as GPT-2's one special token does.
    is_only_there = is_token[:, 1:].sum() <= runs.sum() and runs.max() < labels.shape[1]
    varies = len(runs.unique()) > 1 or len(runs) == 1
    is_padding = is_only_there and varies and runs.sum() >= _FEWEST_PADS
    return (token, int(runs.count_nonzero())) if is_padding else None
