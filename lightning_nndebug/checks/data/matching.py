"""Finds the columns of a table that repeat a target. Rows are samples, and all is on the host."""

from typing import NamedTuple

import torch
from torch import Tensor

from lightning_nndebug.checks.data.rules import EXACT

# A class with fewer members matches some sparse column by chance.
_FEWEST_MEMBERS = 12
# Shares of a variance that are left unexplained: a correlation of 0.995, and float32's rounding.
_CLOSE, _ROUNDING = 0.01, 1e-9
# In a slow series every recent value is close to the target. A leak is this much closer.
_STANDS_OUT = 10
_ROWS_PER_REGRESSOR = 4  # With fewer, anything can be fitted.
# Target encoding copies the target in the rows of rare categories, and no other column does.
_MOST_ROWS, _FEW_ROWS = 0.6, 0.1
# For a series that was rescaled row by row: any two values lie on a line.
_SHORTEST_SERIES = 3
_SEARCHED_ROWS, _SEARCHED_STEPS, _WIDEST_STRIDE = 6, 6, 32


class Match(NamedTuple):
    """A column for each of the target's.

    Attributes:
        error: The share of the target's variance that they leave unexplained.
        stands_out: Whether the other columns are far from telling as much.
        is_in_most_rows: Whether the column equals the target in most rows, though not in all.
    """

    columns: list[int]
    error: float
    stands_out: bool = True
    is_in_most_rows: bool = False


def _unit(values: Tensor, axis: int) -> Tensor:
    centred = values - values.mean(axis, keepdim=True)
    return (centred / centred.norm(dim=axis, keepdim=True)).nan_to_num(0.0, 0.0, 0.0)


def _errors(columns: Tensor, wanted: Tensor) -> Tensor:
    """For each pair, what a straight line through them leaves unexplained."""
    return (1 - (_unit(columns, 0).T @ _unit(wanted, 0)).square()).clamp(min=0)


def varies(wanted: Tensor) -> Tensor:
    """Which columns have enough values other than their commonest."""
    return (wanted != wanted.mode(0).values).sum(0) >= _FEWEST_MEMBERS


def in_most_rows(table: Tensor, wanted: Tensor) -> Match | None:
    shares, best = (table == wanted).double().mean(0).topk(2)
    is_continuous = len(wanted.unique()) > len(wanted) / 2
    if not (is_continuous and shares[0] > _MOST_ROWS and shares[1] < _FEW_ROWS):
        return None
    error = _errors(table[:, best[:1]], wanted).item()
    return Match([int(best[0])], error, is_in_most_rows=True) if error > EXACT else None


def by_column(table: Tensor, wanted: Tensor) -> Match | None:
    """Each may be shifted and scaled in a way of its own."""
    errors, columns = _errors(table, wanted).min(0)
    return Match(columns.tolist(), errors.max().item()) if errors.max() < _CLOSE else None


def by_row(table: Tensor, wanted: Tensor) -> Match | None:
    """The target is a series, and evenly spaced columns hold it at each row's own scale."""
    length, series = wanted.shape[1], _unit(wanted, 1)
    rows = series.any(1)
    if length < _SHORTEST_SERIES or rows.sum() < _FEWEST_MEMBERS:
        return None
    table, series = table[rows], series[rows]
    head = _unit(series[:_SEARCHED_ROWS, None, :_SEARCHED_STEPS], 2)
    candidates = []
    for stride in range(1, min(_WIDEST_STRIDE, (table.shape[1] - 1) // (length - 1)) + 1):
        windows = table[:_SEARCHED_ROWS].unfold(1, (length - 1) * stride + 1, 1)[..., ::stride]
        fits = (_unit(windows[..., :_SEARCHED_STEPS], 2) * head).sum(2).square().mean(0)
        candidates.append((fits.max().item(), int(fits.argmax()), stride))
    if not candidates:
        return None
    _, start, stride = max(candidates)
    columns = list(range(start, start + length * stride, stride))
    error = max(1 - (_unit(table[:, columns], 1) * series).sum(1).square().mean().item(), 0.0)
    return Match(columns, error) if error < _CLOSE else None


def against_the_rest(table: Tensor, match: Match, never_twins: slice) -> Match:
    """Fits the matched columns from the others, as is possible in a slow or a periodic series.

    Args:
        never_twins: Columns that count among the others even if they equal a matched one.
    """
    matched = table[:, match.columns]
    errors = _errors(table, matched).amin(1)
    is_other = errors > _ROUNDING
    is_other[never_twins] = True
    is_other[match.columns] = False
    closest = errors[is_other].argsort()[: len(table) // _ROWS_PER_REGRESSOR]
    if not len(closest):
        return match
    others, matched = _unit(table[:, is_other][:, closest], 0), _unit(matched, 0)
    fitted = others @ torch.linalg.lstsq(others, matched, driver="gelsd").solution
    left = (matched - fitted).square().sum(0).mean().item()
    return match._replace(stands_out=left > _STANDS_OUT * max(match.error, _ROUNDING))
