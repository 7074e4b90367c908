"""Which batches go into a score, and in which direction it is read."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from math import isclose, isnan
from typing import NamedTuple

from lightning_nndebug.checks.evaluation.names import ERRORS, better_when, score_named, words
from lightning_nndebug.checks.evaluation.rules import ValidationLosses
from lightning_nndebug.checks.loss.learning import PLAIN_GAIN, has_run_its_course
from lightning_nndebug.checks.scores.rules import Scores
from lightning_nndebug.core.facts import Fact
from lightning_nndebug.core.rule import rule
from lightning_nndebug.core.run import Run
from lightning_nndebug.finding import Finding
from lightning_nndebug.names import counted

_DROPPED_TO_TELL, _DROPPED_TO_WARN = 0.01, 0.05
_FEWEST_EVALUATIONS = 4
_NEXT_TO_NOTHING = 1e-3
_PERCENT, _ALL_WRONG = 100, 0.005
_INSERTIONS = 2  # They take an error rate over 1. One in percent falls by more on its way there.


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
    """By loader, the rows that were scored and all its rows.

    Attributes:
        rows: Of those that drop their last batch.
        shared_out: Of those that give each rank equally many.
    """

    missing = "no evaluation had a DataLoader with a length"

    rows: dict[int, tuple[int, int]] = field(default_factory=dict)
    shared_out: dict[int, tuple[int, int]] = field(default_factory=dict)


@dataclass
class Course:
    """The lowest and the highest of a score's values, and its latest."""

    low: float
    high: float
    latest: float = 0.0
    count: int = 0

    def add(self, value: float) -> None:
        self.low, self.high = min(self.low, value), max(self.high, value)
        self.latest, self.count = value, self.count + 1


@dataclass
class Rounds(Fact):
    """The evaluations so far, and the scores with plain names that they logged.

    Attributes:
        twins: By name, another measure that had the very same value, and that value.
    """

    missing = "no epoch or evaluation ended"

    count: int = 0
    are_due: bool = False
    scores: dict[str, Course] = field(default_factory=dict)
    twins: dict[str, tuple[str, float]] = field(default_factory=dict)


@dataclass
class Formulas(Fact):
    """By logged name, what is wrong with how it is computed, and the user's line."""

    missing = "no step that logs a score was recorded"

    faults: dict[str, tuple[str, str]] = field(default_factory=dict)


@dataclass
class Choosers(Fact):
    """The kind, the metric and the mode of each callback that looks for a best value."""

    outlives_fit = True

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
    """An evaluation scores some rows never, or twice.

    Evidence:
        ``drop_last=True``, or a sampler that repeats rows to give each rank equally many, and at
        least 1% of the rows affected. It is a warning from 5% on, for a model whose outputs were
        found to fit targets.

    Fix:
        Pass ``drop_last=False``. Take the final score on one device.

    False alarms:
        None known. A contrastive loss, which needs full batches, gets information.
    """
    counts = [*coverage.rows.values(), *coverage.shared_out.values()]
    share, scored, rows = max(((abs(1 - s / r), s, r) for s, r in counts), default=(0, 0, 0))
    if share < _DROPPED_TO_TELL:
        return None
    message = f"The evaluation scores {scored} of {rows} rows, and drops the last {share:.0%}."
    fix = "Pass drop_last=False to its loader."
    if scored > rows:
        message = (
            f"To give each rank equally many, {scored - rows} of {rows} rows are scored twice."
        )
        fix = "Take the final score with devices=1."
    return Finding(
        severity="warning" if share >= _DROPPED_TO_WARN and scores.recounts else "info",
        message=message,
        fix=fix,
        evidence={"scored": scored, "rows": rows},
    )


def _direction(kind: str, mode: str | None) -> str:
    """As the user writes it. transformers has an argument of its own."""
    return f"greater_is_better={mode == 'max'}" if kind == "TrainingArguments" else f'mode="{mode}"'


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
            has, needs = (_direction(kind, each) for each in (mode, wanted))
            yield Finding(
                where=kind,
                message=f"{kind} has {has} on {name}, so it takes the worst for the best.",
                fix=f"Pass {needs}.",
                evidence={"monitor": name, "mode": mode},
            )


@rule(
    "score-formula", "evaluation", "experiment", needs=(Formulas,), harms=False,
    works="without training", explains=("wrong-score", "score-stuck", "validation-constant"),
)  # fmt: skip
def score_formula(formulas: Formulas, rounds: Rounds) -> Iterator[Finding]:
    """The calls that make a logged score cannot make what its name says.

    Evidence:
        In a replay of the first training or evaluation step with predictions of our own, perfect
        ones do not get the best score, only one row counts, or an error or a PSNR goes with the
        wrong power of the errors. Or the value does not come from the model's output at all, or
        one name is given the scores of different targets. Or two different measures, such as an
        entropy and an accuracy, are equal to the last bit.

    Fix:
        Check which tensors the formula gets, their shapes, and what it divides by.

    False alarms:
        A loss that is logged under the name of its score, and a mean over tasks under one name.
    """
    for name, (fault, line) in formulas.faults.items():
        yield Finding(
            where=name,
            message=f"{name} ({line}) {fault}.",
            fix="Check which tensors go into it, their shapes, and what it is divided by.",
            evidence={"line": line},
        )
    for name, (other, value) in rounds.twins.items():
        if not {name, other} & formulas.faults.keys():
            yield Finding(
                where=name,
                message=f"{name} and {other} name different measures, and both are exactly "
                f"{value:.6g}.",
                fix="Check which variable each of them is logged from.",
                evidence={"same_as": other, "value": value},
            )


def _is_at_its_worst(name: str, course: Course) -> bool:
    if words(name) & {"wer", "cer"}:
        is_level = course.high < _INSERTIONS * course.low
        return is_level and any(
            isclose(course.low, top, rel_tol=_ALL_WRONG) for top in (1, _PERCENT)
        )
    is_signed = words(name) & {"reward"}
    return (
        better_when(name) == "max"
        and not is_signed
        and 0 <= course.low <= course.high < _NEXT_TO_NOTHING
    )


@rule(
    "score-stuck", "evaluation", "fact", needs=(Rounds,), harms=False, works="without training",
)  # fmt: skip
def score_stuck(run: Run, rounds: Rounds, validation: ValidationLosses) -> Iterator[Finding]:
    """A logged score is NaN, or does not follow a validation loss that falls.

    Evidence:
        A score with a plain name is NaN. Or the validation loss has fallen by a fifth over four
        evaluations or more, and an error has stayed equal to the last bit or, to the end of the
        fit, a score has stayed at its worst.

    Fix:
        Look for a division by an empty count. Check that the outputs are decoded as the loss
        encodes the targets.

    False alarms:
        A fit that ends before a detector or a recogniser gives its first right answer.
    """
    losses = [value for _, value in validation.losses] or [0.0]
    has_fallen = losses[-1] < losses[0] - PLAIN_GAIN * abs(losses[0])
    for name, course in rounds.scores.items():
        is_constant = course.low == course.high and score_named(name) in ERRORS
        is_lost = has_run_its_course(run) and _is_at_its_worst(name, course)
        if isnan(course.latest):
            message = f"{name} is NaN."
            fix = "Look for a row, a class or a batch with nothing to score, and leave it out."
        elif has_fallen and course.count >= _FEWEST_EVALUATIONS and (is_constant or is_lost):
            message = (
                f"{name} has stayed at {course.latest:.3g} over {course.count} evaluations, while "
                f"the validation loss fell from {losses[0]:.3g} to {losses[-1]:.3g}."
            )
            fix = "Check that it is computed from the outputs as the loss reads them."
        else:
            continue
        yield Finding(where=name, message=message, fix=fix, derived=True)


@rule("validation-skipped", "evaluation", "fact", needs=(Rounds,), harms=False)
def validation_skipped(run: Run, rounds: Rounds) -> Finding | None:
    """Epochs pass, and the validation that they should end with never runs.

    Evidence:
        Lightning validates after the batch that ``len(loader)`` makes the last. Three epochs have
        ended without a validation.

    Fix:
        Make ``__len__`` of the sampler or data set give what it really yields.

    False alarms:
        Epochs that your own code cuts short.
    """
    if rounds.count or not rounds.are_due:
        return None
    return Finding(
        message=f"After {run.epochs} epochs no validation has run. An epoch has "
        f"{run.age // run.epochs} steps, where its length promises {run.plan.steps_per_epoch}.",
        fix="Make __len__ of the sampler or the data set give what it really yields.",
    )
