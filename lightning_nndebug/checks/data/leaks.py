"""Looks for the target among the data that the prediction was made from."""

from bisect import bisect_right
from collections.abc import Iterable
from itertools import accumulate
from math import fsum, isclose
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from lightning_nndebug.checks.data import matching
from lightning_nndebug.checks.data.matching import Match
from lightning_nndebug.checks.data.rules import Answers, Copy
from lightning_nndebug.core.cadence import OPENING_STEPS
from lightning_nndebug.core.events import Update
from lightning_nndebug.core.fit import Fit
from lightning_nndebug.core.forward import ForwardPass
from lightning_nndebug.core.lineage import Lineage
from lightning_nndebug.core.origin import Comparison, Entry
from lightning_nndebug.core.probe import Interest, ReplayingProbe
from lightning_nndebug.errors import Unavailable
from lightning_nndebug.recording.edits import FixedStatistics
from lightning_nndebug.recording.replay import replaying
from lightning_nndebug.recording.tape import Call, Recording, map_arguments

_FEWEST_COLUMNS = 3  # A fit of one or two features may well be exact.
_MOST_COLUMNS, _MOST_ENTRIES, _MOST_CLASSES = 4096, 64, 100
_MATCHED_STEPS = 16  # Of a longer target, so many evenly spaced ones.
# The search runs on the first number of rows, and again on the second for the rarer classes.
_FEWEST_ROWS, _MOST_ROWS = 48, 256
_REPLAYED_FROM = 2  # A head that starts at zero needs an update before any input can matter.
_ROUNDING = 1e-6


class _Place(NamedTuple):
    """One input's columns in the table.

    Attributes:
        repeat: How many inputs of its shape that call had taken before.
        shape: That of one sample.
        axis: The one along which the samples lie.
    """

    where: str
    call: tuple[str, str]
    repeat: int
    shape: torch.Size
    axis: int

    def fits(self, tensor: Tensor) -> bool:
        is_of_rank = not tensor.is_nested and tensor.ndim == len(self.shape) + 1
        return is_of_rank and tensor.movedim(self.axis, 0).shape[1:] == self.shape


def _only_task(lineage: Lineage) -> Comparison | None:
    """A side task, such as telling the domain, may well be given its answer."""
    compared = [each for each in lineage.ends.comparisons if each.trains]
    has_others = any(not criterion.target_leaves for criterion in lineage.criteria)
    return compared[0] if len({each.leaves for each in compared}) == 1 and not has_others else None


def _reconstructs(lineage: Lineage, task: Comparison, inputs: list[Entry], rows: int) -> bool:
    """Whether the model is meant to get its target, as an autoencoder is."""
    if lineage.draws_latent:
        return True
    size = task.target.numel()
    shared = task.leaves & frozenset().union(*(entry.leaves for entry in inputs))
    is_handed_to_both = any(lineage.leaves[position].numel() == size for position in shared)
    is_most_of_the_input = 2 * size > sum(entry.values.numel() for entry in inputs)
    return size > rows and (is_handed_to_both or is_most_of_the_input)


def _inputs(lineage: Lineage, task: Comparison) -> list[Entry]:
    """What went into the prediction, each tensor once."""
    used = [entry for n, entry in enumerate(lineage.entries) if task.entered >> n & 1]
    distinct: dict[tuple[Any, ...], Entry] = {}
    for entry in used[:_MOST_ENTRIES]:
        values = entry.values
        distinct.setdefault((values.data_ptr(), values.shape, values.stride()), entry)
    return list(distinct.values())


def _by_sample(inputs: list[Entry], target: Tensor) -> tuple[int, dict[Entry, int]]:
    """The number of samples, and their axis in each input that has one and fits into the table."""
    leading = [size for entry in inputs for size in entry.values.shape[:-1][:2]]
    # The target may have been flattened, or the inputs.
    sizes = (size for size in leading if size == len(target) or size == target.numel())
    rows = next(sizes, leading[0] if leading and target.numel() % leading[0] == 0 else 1)
    axes, room = {}, _MOST_COLUMNS
    for entry in inputs:
        shape = entry.values.shape[:2]
        if rows in shape and (width := entry.values.numel() // rows) <= room:
            axes[entry], room = shape.index(rows), room - width
    return rows, axes


def _labels(wanted: Tensor) -> Tensor | None:
    """The classes, if the target is a column of them or has one-hot rows."""
    if wanted.shape[1] > 1:
        is_one_hot = ((wanted == 0) | (wanted == 1)).all() and (wanted.sum(1) == 1).all()
        return wanted.argmax(1, keepdim=True).to(wanted) if is_one_hot else None
    return wanted if wanted.round().equal(wanted) and wanted.max() < _MOST_CLASSES else None


def _match_one_value(table: Tensor, wanted: Tensor, is_class: bool) -> Match | None:
    if not matching.varies(wanted).all():
        return None
    match = matching.in_most_rows(table, wanted) or matching.by_column(table, wanted)
    if match is None and is_class:
        indicators = (wanted == wanted.unique()).to(wanted)
        indicators = indicators[:, matching.varies(indicators)]
        # One indicator proves a leak only if the other classes have theirs too.
        match = matching.by_column(table, indicators) if indicators.shape[1] > 1 else None
    return match


def _match_series(table: Tensor, wanted: Tensor) -> Match | None:
    """All of it must be there: under teacher forcing, all but the last step is."""
    if not matching.varies(wanted[:, [0, -1]]).all():
        return None
    steps = torch.linspace(0, wanted.shape[1] - 1, _MATCHED_STEPS).round().long().unique()
    return matching.by_column(table, wanted[:, steps]) or matching.by_row(table, wanted)


class _Shift:
    """Moves one column of one input in a replay."""

    def __init__(self, place: _Place, column: int) -> None:
        self._place, self._column = place, column
        self.seen = 0

    def __call__(self, call: Call, args: list[Any], kwargs: dict[str, Any]) -> None:
        if (call.name, call.line) == self._place.call:
            args[:], changed = map_arguments((args, kwargs), self._shifted)
            kwargs.update(changed)

    def _shifted(self, value: Any) -> Any:
        place = self._place
        if not isinstance(value, Tensor) or value.requires_grad or not place.fits(value):
            return value
        self.seen += 1
        if self.seen != place.repeat + 1:
            return value
        value, index = value.clone(), np.unravel_index(self._column, place.shape)
        value.movedim(place.axis, 0)[(slice(None), *map(int, index))] += value.abs().max()
        return value


def _total(losses: Iterable[Tensor]) -> float:
    return fsum(loss.detach().cpu().double().sum().item() for loss in losses)


def _reaches_the_loss(recording: Recording, place: _Place, column: int) -> bool:
    """A causal model may be handed the whole series, and have its last output cut off."""
    statistics, shift = FixedStatistics(), _Shift(place, column)
    with replaying(recording) as replay:
        before = _total(replay.run(edits=[statistics]).losses)
        after = _total(replay.run(edits=[statistics, shift]).losses)
    if shift.seen <= place.repeat:
        raise Unavailable("the replay did not make that call")
    return not isclose(before, after, rel_tol=_ROUNDING)


class LeakProbe(ReplayingProbe):
    """Pools the opening batches into a table, with the inputs' values as its columns."""

    makes = (Answers,)

    def __init__(self, fit: Fit) -> None:
        super().__init__(fit)
        self._places: list[_Place] = []
        self._pool: list[tuple[Tensor, Tensor]] = []
        self._rows = 0
        self._to_replay: tuple[_Place, int] | None = None

    def interest(self) -> Interest | None:
        if self._to_replay is not None and self.run.age >= _REPLAYED_FROM:
            if not self.fit.cannot_replay():
                return Interest(recording=True)
            self._give_up()
        return (
            Interest(lineage=True) if self.traces(self._pool) and self._rows < _MOST_ROWS else None
        )

    def end_forward(self, forward: ForwardPass) -> None:
        lineage, before = forward.lineage, self._rows
        if any(each.trains for each in lineage.ends.comparisons):
            self.facts.touch(Answers)
        if self.in_opening and before < _MOST_ROWS and (task := _only_task(lineage)):
            self._add_rows(lineage, task)
        is_last = self._rows >= _MOST_ROWS or self.run.age >= OPENING_STEPS - 1
        if self._pool and self._rows >= _FEWEST_ROWS and (is_last or before < _FEWEST_ROWS):
            self._search(*(torch.cat(side).double() for side in zip(*self._pool, strict=True)))
        if is_last:
            self._pool = []

    def _add_rows(self, lineage: Lineage, task: Comparison) -> None:
        inputs, target = _inputs(lineage, task), torch.atleast_1d(task.target)
        rows, axes = _by_sample(inputs, target)
        if target.numel() > rows * _MOST_COLUMNS or _reconstructs(lineage, task, inputs, rows):
            return
        parts = [entry.values.movedim(axis, 0)[:_MOST_ROWS] for entry, axis in axes.items()]
        places: list[_Place] = []
        for (entry, axis), part in zip(axes.items(), parts, strict=True):
            repeat = sum((p.call, p.shape) == (entry.call, part.shape[1:]) for p in places)
            places.append(_Place(entry.where, entry.call, repeat, part.shape[1:], axis))
        if sum(place.shape.numel() for place in places) < _FEWEST_COLUMNS:
            return
        table = torch.cat([part.reshape(len(part), -1).cpu().float() for part in parts], 1)
        wanted = target.reshape(rows, -1)[:_MOST_ROWS].cpu().float()
        if self._pool and (places, wanted.shape[1]) != (self._places, self._pool[0][1].shape[1]):
            return
        counted = wanted.isfinite().all(1)
        for criterion in lineage.criteria:
            if criterion.has_labels:
                counted &= (wanted != criterion.ignore_index).all(1)
        self._places = places
        self._pool.append((table[counted].nan_to_num(0.0, 0.0, 0.0), wanted[counted]))
        self._rows += int(counted.sum())

    def _search(self, table: Tensor, wanted: Tensor) -> None:
        labels, answers = _labels(wanted), self.facts[Answers]
        wanted = wanted if labels is None else labels
        steps = wanted.shape[1]
        if steps > 1:
            match = _match_series(table, wanted)
        else:
            match = _match_one_value(table, wanted, labels is not None)
        known, answers.copy, self._to_replay = answers.copy, None, None
        if match is None:
            return
        starts = [0, *accumulate(place.shape.numel() for place in self._places)]
        first, last = (bisect_right(starts, match.columns[end]) - 1 for end in (0, -1))
        if not match.is_in_most_rows:
            # A series that repeats itself is periodic. A column that comes twice is two leaks.
            own = slice(starts[first], starts[first + 1]) if steps > 1 else slice(0)
            match = matching.against_the_rest(table, match, own)
        place = self._places[first]
        answers.copy = Copy(
            place.where,
            match.columns[0] - starts[first],
            steps,
            match.error,
            match.stands_out,
            match.is_in_most_rows,
            in_sequence=len(place.shape) > 1 and place.shape.numel() > 1,
            reaches_the_loss=known.reaches_the_loss if known else None,
        )
        if steps > 1 and match.stands_out and answers.copy.reaches_the_loss is None:
            self._to_replay = self._places[last], match.columns[-1] - starts[last]

    def use(self, recording: Recording, update: Update) -> None:
        if self._to_replay is None or (copy := self.facts[Answers].copy) is None:
            return
        try:
            copy.reaches_the_loss = _reaches_the_loss(recording, *self._to_replay)
        except (Unavailable, torch.OutOfMemoryError):
            self._give_up()
        self._to_replay = None
        self.facts.touch(Answers)

    def _give_up(self) -> None:
        self._to_replay, self.facts[Answers].cannot_replay = None, True

    def close(self) -> None:
        super().close()
        self._pool = []
