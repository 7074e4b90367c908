"""Whether the numbers of an evaluation mean what their names say."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from math import isclose, isfinite

import numpy as np

from lightning_nndebug.checks.evaluation.names import LOADER_SUFFIX, is_bare, score_named
from lightning_nndebug.checks.loss.learning import PLAIN_GAIN, Learning
from lightning_nndebug.checks.scores import recount as slip
from lightning_nndebug.checks.scores.conventions import AVERAGES, OF_COUNTS
from lightning_nndebug.checks.scores.recount import Reading, Recount
from lightning_nndebug.core.facts import Fact
from lightning_nndebug.core.rule import rule
from lightning_nndebug.finding import MOST_LISTED, Finding
from lightning_nndebug.names import some

_PERCENT = 100
_SHARES = (*OF_COUNTS, "AUROC", "average precision")
_EQUAL = 1e-5  # The rounding of float32, summed over many batches.
# A score that is off by less changes no decision. One that nothing explains must be off by more.
_MATERIAL, _UNEXPLAINED = 0.02, 0.05
_MATERIAL_SHARE = 0.1  # Of a macro average, which with many classes is small.
_ROUND_WEIGHT = 0.1  # A typed weight is a multiple of it.
_FAR_FROM_ZERO, _FAR_LOWER = 0.3, 0.75
_MOST_OVERLAP = 2  # What Dice comes to at most if its factor is wrong.
# A class is renumbered if so large a share of so many rows goes to one other, and little else does.
_CLEARLY, _FEWEST_ROWS, _FEWEST_CLASSES = 0.7, 8, 2
_HAS_LEARNED = 0.5  # Of the loss of guessing.
_USE_AN_OBJECT = "Update a torchmetrics object in the step, and log the object itself."
_SLIPS = {
    slip.BATCH_MEAN: ("the mean of its {batches} batches' own values", _USE_AN_OBJECT),
    slip.EARLIER: (
        "what all evaluations so far give together",
        "Clear the collected outputs, or reset the totals, when an evaluation ends.",
    ),
    slip.OTHER_CUT: (
        "what {outputs} give when cut at {cut}",
        "Cut logits at 0 and probabilities at 0.5, and take the sigmoid exactly once.",
    ),
    slip.OWN_RANK: ("this rank's alone", "Log it with sync_dist=True, or use torchmetrics."),
    slip.SWAP: (
        "what it gives with predictions and targets exchanged",
        "scikit-learn takes the targets first, and torchmetrics the predictions.",
    ),
    slip.LAST_BATCH: ("the last batch's alone", "Collect all batches, or log with on_epoch=True."),
    slip.SOME_BATCHES: ("that of only some of its {batches} batches", "Count every batch."),
    slip.SMOOTHED: (
        "a moving average of its {batches} batches, in which the last count most",
        "Add up the hits and the rows, and divide at the end.",
    ),
    slip.UNDIVIDED: (
        "the sum of its {batches} batches' means, which grows with their number",
        "Weigh each batch by its rows, and divide by all rows.",
    ),
    slip.DIVISOR: (
        "the total over its {batches} batches, divided by another count",
        "Weigh each batch by its rows, and divide by the rows of this very loader.",
    ),
    slip.FLATTENED: (
        "what all labels give as one list of zeros and ones, where each absent label is a hit",
        "Pass the matrix of labels without flattening it.",
    ),
    slip.HARD: ("what hard decisions give", "Pass the scores or probabilities."),
}


@dataclass
class Scores(Fact):
    """The latest evaluation that was scored again, by loader."""

    missing = "no evaluation had an output that fits its targets"

    recounts: dict[int | None, Recount] = field(default_factory=dict)
    logged: dict[str, float] = field(default_factory=dict)

    def logged_for(self, loader: int | None) -> dict[str, float]:
        own = "" if loader is None else str(loader)
        return {n: v for n, v in self.logged.items() if n.partition(LOADER_SUFFIX)[-1] == own}


def _match(value: float, candidates: Iterable[np.ndarray]) -> int | None:
    """The first convention that gives this value."""
    hits = (np.flatnonzero(np.abs(each - value) <= _EQUAL * abs(value)) for each in candidates)
    return next((int(found[0]) for found in hits if len(found)), None)


def _is_told(how: str, kind: str, value: float, right: float, recount: Recount) -> bool:
    """Whether agreeing with this slip is no chance, and no convention."""
    gap = abs(right - value) / (1 if kind in (*_SHARES, "R²") else abs(right))
    if how == slip.BATCH_MEAN:
        # For masks, the mean over images or batches is a convention too.
        is_convention = recount.is_dense and kind in (*OF_COUNTS, "loss")
        is_far = gap >= (_MATERIAL if kind in _SHARES else _UNEXPLAINED)
        is_far_for_its_size = (
            kind in OF_COUNTS and kind != "accuracy" and gap >= _MATERIAL_SHARE * right
        )
        return not is_convention and (is_far or is_far_for_its_size)
    if how == slip.OTHER_CUT:  # Any high threshold gives a weak model a score of zero.
        return value > 0 or right > _FAR_FROM_ZERO
    if how == slip.OWN_RANK:
        return gap >= _MATERIAL
    return value not in (0, 1)


def _possible_slips(
    name: str, kind: str, value: float, reading: Reading, recount: Recount
) -> Reading:
    """Without those that a sound value may agree with."""
    hits, left_out = value * recount.sums.rows, set()
    # Other predictions get some count of the rows right, and few counts are likely.
    is_a_count = kind in OF_COUNTS and isclose(hits, round(hits), rel_tol=_EQUAL)
    if is_a_count and not (recount.is_only and is_bare(name)):
        left_out |= {slip.LAST_BATCH, slip.EARLIER, slip.DIVISOR, slip.UNDIVIDED}
    # These are many, so they must not be taken for any count of all rows.
    if is_a_count or not recount.is_only:
        left_out |= {slip.SOME_BATCHES, slip.SMOOTHED}
    if not is_bare(name):  # It may say that it is a sum.
        left_out.add(slip.UNDIVIDED)
    if kind == "loss" and name in recount.averaged:  # The loop divides, so a factor is a weight.
        left_out |= {slip.DIVISOR, slip.UNDIVIDED}
    return reading._replace(slips={k: v for k, v in reading.slips.items() if k not in left_out})


def _explained(
    kind: str, value: float, reading: Reading, recount: Recount
) -> tuple[str, str, str, float] | None:
    """The slip, what the value really is, the fix, and the right value by that convention."""
    for how, candidates in reading.slips.items():
        if (n := _match(value, (each[:AVERAGES] for each in candidates))) is None:
            continue
        if not _is_told(how, kind, value, reading.whole[n], recount):
            return None
        what, fix = _SLIPS.get(how, (f"the {how}", "Check the formula, or rename the value."))
        outputs, cut = ("logits", "0.5") if recount.are_logits else ("probabilities", "0")
        what = what.format(batches=recount.sums.batches, outputs=outputs, cut=cut)
        return how, f"That is {what}.", fix, reading.whole[n]
    return None


def _is_settled(kind: str, recount: Recount) -> bool:
    """Whether the outputs that we hold leave no room for another reading of this score."""
    if kind not in _SHARES or recount.is_partial or not (recount.is_only and recount.ranked):
        return False
    sums, accuracy = recount.sums, recount.reading("accuracy")
    if accuracy is None:
        return False
    if sums.is_multilabel and kind in OF_COUNTS:
        return False  # It may be taken row by row, or at a threshold for each label.
    hits, _, missed, _ = sums.whole["counts"].T
    beats_guessing = accuracy.whole[0] > (hits + missed).max() / sums.rows + PLAIN_GAIN
    return recount.is_sure or bool(beats_guessing)


def _is_too_low(value: float, ours: float, recount: Recount) -> bool:
    """Further terms would raise a loss, and a root or a round weight may lower it."""
    if not (recount.is_sure and recount.is_read_plainly and 0 < value < _FAR_LOWER * ours):
        return False
    divisor, tenths = ours / value, value / ours / _ROUND_WEIGHT
    is_weighted = any(isclose(n, round(n), rel_tol=_EQUAL) for n in (divisor, tenths))
    return not (is_weighted or isclose(value**2, ours, rel_tol=_UNEXPLAINED))


def _second_opinion(name: str, shown: float, recount: Recount) -> Finding | None:
    kind = score_named(name)
    reading = recount.reading(kind) if kind and isfinite(shown) else None
    if kind is None or reading is None:
        return None
    right = [reading.whole, *reading.fair]
    may_be_percent = kind in (*_SHARES, "MAPE")
    is_large = kind in _SHARES and shown > _MOST_OVERLAP
    is_percent = may_be_percent and (is_large or _match(shown / _PERCENT, right) is not None)
    scale = _PERCENT if is_percent else 1
    value, ours = shown / scale, reading.whole[0]
    if _match(value, [reading.whole]) is not None:
        return None
    known = _explained(kind, value, _possible_slips(name, kind, value, reading, recount), recount)
    # A tuned threshold may be the one that logits are cut at in error.
    if _match(value, right) is not None and not (known and known[0] == slip.OTHER_CUT):
        return None
    # The scores of single classes would excuse nearly any value.
    usual = np.concatenate([reading.whole[:AVERAGES], *reading.fair])
    if known:
        _, what, fix, ours = known
    elif not is_bare(name):
        return None
    elif kind in _SHARES and value > 1 + _EQUAL and ours > _UNEXPLAINED:
        what, fix = "It cannot be over 1.", "Check the formula, and what it is divided by."
    elif kind == "loss" and name not in recount.averaged and _is_too_low(value, ours, recount):
        what = "It is added up by hand, and no weight explains that."
        fix = "Check what the total is divided by, and when both are reset."
    elif _is_settled(kind, recount):
        means = reading.slips.get(slip.BATCH_MEAN, [])
        if np.abs(usual - value).min() < _UNEXPLAINED or _match(value, means) is not None:
            return None
        what = "No usual convention gives that."
        fix = "Check which values are compared, their shapes, and what the count is divided by."
    else:
        return None
    rows = recount.sums.rows
    return Finding(
        where=name,
        message=f"{name} is {shown:.4g}, and the {kind} of all {rows} rows is {ours * scale:.4g}. "
        + what,
        fix=fix,
        evidence={"logged": shown, "recomputed": float(ours * scale), "rows": rows},
    )


@rule(
    "wrong-score", "evaluation", "experiment", needs=(Scores,), harms=False,
    works="without training", explains=("score-stuck",),
)  # fmt: skip
def wrong_score(scores: Scores) -> Iterator[Finding]:
    """A logged score is not what its name says.

    Evidence:
        The standard scores and the loss are computed again over the whole evaluation, under each
        usual convention. The logged value is none of those, and is exactly what a known slip gives,
        such as the mean of the batches' scores, the wrong threshold or exchanged arguments. Or a
        share is over 1. Or each row has one label, and the score is five points from them all.

    Fix:
        Update a torchmetrics object with each batch's outputs, and log the object.

    False alarms:
        A mean over episodes or queries with one in each batch, and a score of outputs that are
        changed after the loss has got them.
    """
    for loader, recount in scores.recounts.items():
        logged = scores.logged_for(loader).items()
        yield from filter(None, (_second_opinion(*pair, recount) for pair in logged))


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
