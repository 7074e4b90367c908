"""Which batches go into a score, and in which direction it is read."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import NamedTuple

from lightning_nndebug.checks.evaluation.names import better_when
from lightning_nndebug.checks.scores.rules import Scores
from lightning_nndebug.core.facts import Fact
from lightning_nndebug.core.rule import rule
from lightning_nndebug.finding import Finding
from lightning_nndebug.names import counted

_DROPPED_TO_TELL, _DROPPED_TO_WARN = 0.01, 0.05


class Stale(NamedTuple):
    """The updates that a metric object held before an evaluation, and got in it."""

    before: int
    own: int
    is_shared: bool


@dataclass
class MetricStates(Fact):
    """The metric objects whose value was taken with older updates in it."""

    missing = "no evaluation ran"

    stale: dict[str, Stale] = field(default_factory=dict)


@dataclass
class Coverage(Fact):
    """For each loader that drops its last batch, the rows that were scored and all its rows."""

    missing = "no evaluation had a DataLoader with a length"

    rows: dict[int, tuple[int, int]] = field(default_factory=dict)


@dataclass
class Choosers(Fact):
    """The kind, the metric and the mode of each callback that looks for a best value."""

    all: list[tuple[str, str, str]] = field(default_factory=list)


@rule(
    "stale-metric", "evaluation", "fact", needs=(MetricStates,), harms=False,
    works="without training", explains=("wrong-score",),
)  # fmt: skip
def stale_metric(states: MetricStates) -> Iterator[Finding]:
    """A metric object still holds other batches when an evaluation takes its value.

    Evidence:
        A torchmetrics object on the model had updates before the evaluation's first batch, got
        more, and was then computed or reset.

    Fix:
        Give each stage its own object. Log the object, or call ``reset()`` after ``compute()``.

    False alarms:
        A running mean that is meant to span epochs. Minima, maxima, wrappers, and objects of which
        only each batch's own value is used are recognised.
    """
    for name, (before, own, is_shared) in states.stale.items():
        source = "training" if is_shared else "earlier evaluations"
        yield Finding(
            where=name,
            message=f"{name} held {counted(before, 'update')} from {source} beside the {own} of "
            "this evaluation when its value was taken.",
            fix="Give each stage its own object, made with .clone()."
            if is_shared
            else "Call .reset() after .compute(), or log the object itself.",
            evidence={"earlier_updates": before, "own_updates": own},
        )


@rule(
    "rows-dropped", "evaluation", "fact", needs=(Coverage,), harms=False, works="without training"
)
def rows_dropped(coverage: Coverage, scores: Scores) -> Finding | None:
    """An evaluation's loader drops its last batch, so some rows are never scored.

    Evidence:
        ``drop_last=True``, and at least 1% of the rows lost. It is a warning from 5% on, for a
        model whose outputs were found to fit labels.

    Fix:
        Pass ``drop_last=False``.

    False alarms:
        None known. A contrastive loss, which needs full batches, gets information.
    """
    if not coverage.rows:
        return None
    scored, rows = min(coverage.rows.values(), key=lambda pair: pair[0] / pair[1])
    if (lost := 1 - scored / rows) < _DROPPED_TO_TELL:
        return None
    return Finding(
        severity="warning" if lost >= _DROPPED_TO_WARN and scores.recounts else "info",
        message=f"The evaluation scores {scored} of {rows} rows, and drops the last {lost:.0%}.",
        fix="Pass drop_last=False to its loader.",
        evidence={"scored": scored, "rows": rows},
    )


@rule("monitor-direction", "evaluation", "fact", needs=(Choosers,), harms=False)
def monitor_direction(choosers: Choosers) -> Iterator[Finding]:
    """A checkpoint or an early stop takes the worst value for the best.

    Evidence:
        The ``mode`` of a ``ModelCheckpoint`` or an ``EarlyStopping``, against the name that it
        monitors. The default is ``"min"``, also for an accuracy.

    Fix:
        Pass ``mode="max"`` for a score, and ``mode="min"`` for a loss.

    False alarms:
        A value whose name suggests the other direction, such as a Dice loss logged as ``dice``.
    """
    for kind, name, mode in choosers.all:
        if (wanted := better_when(name)) not in (None, mode):
            yield Finding(
                where=kind,
                message=f'{kind} has mode="{mode}" on {name}, so it takes the worst for the best.',
                fix=f'Pass mode="{wanted}".',
                evidence={"monitor": name, "mode": mode},
            )
