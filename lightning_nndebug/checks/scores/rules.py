"""Whether the numbers of an evaluation mean what their names say."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from math import isclose, isfinite
from typing import NamedTuple

import numpy as np

from lightning_nndebug.checks.evaluation.names import is_bare, score_named
from lightning_nndebug.checks.loss.learning import Learning
from lightning_nndebug.core.facts import Fact
from lightning_nndebug.core.rule import rule
from lightning_nndebug.finding import MOST_LISTED, Finding
from lightning_nndebug.names import some

_PERCENT = 100
_EQUAL = 2e-5  # The rounding of float32, summed over many batches.
# A score that is off by less changes no decision. One that nothing explains must be off by more.
_MATERIAL, _UNEXPLAINED = 0.02, 0.05
_SAME_LOSS = 0.02
_FAR_FROM_ZERO = 0.3
_MOST_OVERLAP = 2  # What Dice comes to at most if its factor is wrong.
# A class is renumbered if so large a share of so many rows goes to one other, and little else does.
_CLEARLY, _FEWEST_ROWS, _FEWEST_CLASSES = 0.7, 8, 2
_HAS_LEARNED = 0.5  # Of the loss of guessing.
_SUFFIX = "/dataloader_idx_"


class Reading(NamedTuple):
    """One score, with a value for each convention.

    Attributes:
        batch_means: The batches' own scores, averaged with and without their sizes.
        at_other_cut: With logits cut at 0.5, or probabilities at 0.
    """

    whole: np.ndarray
    batch_means: list[np.ndarray]
    last_batch: np.ndarray
    at_other_cut: list[np.ndarray]


@dataclass
class Recount:
    """What we make of one loader's outputs and targets.

    Attributes:
        is_dense: Whether a row has many targets, as a mask has.
        confusion: Rows by their label and by the class that was predicted.
        loss: The cross-entropy, if each row has one class.
    """

    rows: int
    batches: int
    is_dense: bool
    are_logits: bool
    scores: dict[str, Reading] = field(default_factory=dict)
    confusion: np.ndarray | None = None
    loss: float | None = None
    top_k: np.ndarray = field(default_factory=lambda: np.zeros(0))


@dataclass
class Scores(Fact):
    """The latest evaluation that was scored again, by loader."""

    missing = "no evaluation had a module's output that fits its labels"

    recounts: dict[int | None, Recount] = field(default_factory=dict)
    logged: dict[str, float] = field(default_factory=dict)

    def logged_for(self, loader: int | None) -> dict[str, float]:
        own = "" if loader is None else str(loader)
        return {n: v for n, v in self.logged.items() if n.partition(_SUFFIX)[-1] == own}


def _match(value: float, candidates: Iterable[np.ndarray]) -> int | None:
    """The first convention that gives this value."""
    hits = (np.flatnonzero(np.abs(each - value) < _EQUAL) for each in candidates)
    return next((int(found[0]) for found in hits if len(found)), None)


def _explained(kind: str, value: float, recount: Recount) -> tuple[str, str, float] | None:
    """What the value really is, the fix, and the right value under the same convention."""
    reading = recount.scores[kind]
    whole = reading.whole
    if (n := _match(value, reading.batch_means)) is not None:
        # For masks, the mean over images or batches is a convention too.
        if recount.is_dense or abs(whole[n] - value) < _MATERIAL:
            return None
        fix = "Update a torchmetrics object in the step, and log the object itself."
        return f"the mean of its {recount.batches} batches' own scores", fix, whole[n]
    # Any high threshold gives a weak model a score of zero.
    n = _match(value, reading.at_other_cut)
    if n is not None and (value > 0 or whole[n] > _FAR_FROM_ZERO):
        if recount.are_logits:
            return (
                "what logits give when cut at 0.5",
                "Cut them at 0, or take the sigmoid.",
                whole[n],
            )
        return "what probabilities give when cut at 0", "Cut them at 0.5.", whole[n]
    # All right or all wrong agrees by chance.
    if 0 < value < 1 and (n := _match(value, [reading.last_batch[:1]])) is not None:
        return "the last batch's alone", "Collect all batches, or log with on_epoch=True.", whole[n]
    return None


def _is_anchored(recount: Recount, logged: dict[str, float]) -> bool:
    """Whether the user's loss shows that we hold the very outputs and labels that they score."""
    losses = (value for name, value in logged.items() if "loss" in name.lower())
    return any(isclose(value, recount.loss or 0.0, rel_tol=_SAME_LOSS) for value in losses)


def _second_opinion(name: str, recount: Recount, logged: dict[str, float]) -> Finding | None:
    kind, shown = score_named(name), logged[name]
    if kind is None or not isfinite(shown):
        return None
    reading = recount.scores[kind]
    right = np.concatenate([reading.whole, recount.top_k if kind == "accuracy" else []])
    is_percent = shown > _MOST_OVERLAP or _match(shown / _PERCENT, [right]) is not None
    scale = _PERCENT if is_percent else 1
    value, ours = shown / scale, reading.whole[0]
    if _match(value, [right]) is not None:
        return None
    if known := _explained(kind, value, recount):
        what, fix, ours = known
        what = f"That is {what}."
    elif _match(value, reading.batch_means) is not None:
        return None
    elif value > 1 + _EQUAL and ours > _UNEXPLAINED:
        what, fix = "It cannot be over 1.", "Check the formula, and what it is divided by."
    elif kind == "accuracy" and is_bare(name) and recount.loss and _is_anchored(recount, logged):
        # The scores of single classes would excuse nearly any value.
        usual = right if recount.confusion is None else np.delete(right, _per_class(recount))
        if np.abs(usual - value).min() < _UNEXPLAINED:
            return None
        what = "No usual convention gives that, though your loss agrees with ours."
        fix = "Check the shapes that are compared, and what the count is divided by."
    else:
        return None
    return Finding(
        where=name,
        message=f"{name} is {shown:.4g}, and the {kind} of all {recount.rows} rows is "
        f"{ours * scale:.4g}. {what}",
        fix=fix,
        evidence={"logged": shown, "recomputed": float(ours * scale), "rows": recount.rows},
    )


def _per_class(recount: Recount) -> slice:
    end = len(recount.scores["accuracy"].whole)
    return slice(end - len(recount.confusion if recount.confusion is not None else ()), end)


@rule(
    "wrong-score",
    "evaluation",
    "experiment",
    needs=(Scores,),
    harms=False,
    works="without training",
)
def wrong_score(scores: Scores) -> Iterator[Finding]:
    """A logged score is not what its name says.

    Evidence:
        Accuracy, precision, recall, F1, Dice and IoU are computed again from the last output of a
        module that fits the batch's labels, under each usual convention and in percent. The logged
        value is none of those, and is exactly the mean of the batches' scores, the last batch's, or
        what the wrong threshold gives. Or it is over 1. Or it is an accuracy that is off by five
        points while the logged loss agrees with ours.

    Fix:
        Update a torchmetrics object with each batch's outputs, and log the object.

    False alarms:
        A mean over episodes or queries with one in each batch, and an accuracy of other outputs
        than the loss has. Scores that are combined across ranks are not judged.
    """
    for loader, recount in scores.recounts.items():
        logged = scores.logged_for(loader)
        yield from filter(None, (_second_opinion(name, recount, logged) for name in logged))


@rule(
    "class-numbering", "evaluation", "heuristic", needs=(Scores,), harms=False,
    explains=("overfitting", "labels-unrelated"),
)  # fmt: skip
def class_numbering(learning: Learning, scores: Scores) -> Finding | None:
    """Validation numbers its classes otherwise than training does.

    Evidence:
        Training has halved the loss of guessing. For two or more labels, 70% of their rows get one
        other class, and 70% of the rows that get this class have that label.

    Fix:
        Build one table of classes, and give it to every split.

    False alarms:
        Validation on other classes, through a head that was trained for the training set's.
    """
    loss, classes = learning.progress, learning.objective.classes
    if not (loss and loss.baseline and loss.now < _HAS_LEARNED * loss.baseline):
        return None
    for table in (recount.confusion for recount in scores.recounts.values()):
        if table is None or len(table) != classes:
            continue
        given, most = table.argmax(1), table.max(1)
        is_clear = most >= _CLEARLY * np.maximum(table.sum(1), table.sum(0)[given])
        moved = np.flatnonzero(is_clear & (most >= _FEWEST_ROWS) & (given != np.arange(len(table))))
        if len(moved) >= _FEWEST_CLASSES:
            now = table.trace() / table.sum()
            then = now + (most - table.diagonal())[moved].sum() / table.sum()
            listed = some([f"label {n} is taken for {given[n]}" for n in moved])
            return Finding(
                message=f"In validation, {listed}. Numbered that way, the accuracy would be "
                f"{then:.0%} and not {now:.0%}.",
                fix="Build one table of classes from the training set, and give it to every split.",
                evidence={"classes": {str(n): int(given[n]) for n in moved[:MOST_LISTED]}},
            )
    return None
