"""Rules on how the run goes over time."""

from itertools import pairwise
from math import isfinite
from statistics import fmean, median

import numpy as np

from lightning_nndebug.core.run import History, last
from lightning_nndebug.finding import Finding, Severity
from lightning_nndebug.rules.progress import progress, stalled
from lightning_nndebug.rules.rule import place, rule, some
from lightning_nndebug.thresholds import Thresholds

_COURSE = "course of the run"


@rule(
    "cannot-overfit",
    "overfit test",
    ("overfit",),
    reads=("steps",),
    explains=("labels-unrelated", "lr-too-low"),
    provisional=True,
)
def cannot_overfit(history: History, limits: Thresholds) -> Finding | None:
    """The model cannot memorise one small batch, so something in its machinery is broken.

    Evidence:
        Trained on replays of one batch without dropout, weight decay or schedule, it does no
        better than guessing: at the run's own rate, at higher and lower ones, and with Adam. Or
        part of it does not train.

    Fix:
        Check that the output depends on the input, and the loss on the output.

    False alarms:
        A model that depends on a callback to train; the finding is withdrawn once the real loss
        falls. A loss that levels off above zero is a pass or inconclusive.
    """
    result = history.overfit
    if result is None or result.verdict != "fail":
        return None
    # A replay runs none of the fit's callbacks, so a real run that learns overrules it.
    run = progress(history)
    if run is not None and run.track.count >= run.patience and not run.is_stalled:
        return None
    return Finding(
        message=f"The pre-flight failed: {result.reason}.",
        fix="Check that the output depends on the input and the loss on the output. "
        "nnd.examine(model, loader) shows one batch layer by layer.",
        evidence={"accuracy": result.accuracy, "majority_accuracy": result.majority_accuracy},
        derived=True,
    )


def _training_is_ruined(history: History) -> bool:
    """Whether ``non-finite`` has reported a lasting fault. One skipped step is none."""
    latest = [last(track.recent, 2) for track in history.tracks]
    lasts = any(len(two) == 2 and not any(isfinite(step.norm) for step in two) for two in latest)
    is_known = history.ruined or (history.first_bad_step and lasts)
    return bool(is_known) and not history.ignores("non-finite")


@rule("validation-not-finite", _COURSE, ("validation_run",), harms=False, escalates=True)
def validation_not_finite(history: History, limits: Thresholds) -> Finding | None:
    """A validation loss is NaN or infinite, so nothing that monitors it can tell a good model.

    Evidence:
        Each value logged in validation under a name with "loss", "mse", "nll" or the like, or else
        the mean of what ``validation_step`` returns, for each loader. It is an error for the total,
        which has the shortest name, and a warning for a further term.

    Fix:
        Look for NaN in the validation data, for a batch in which every target is ignored, and at
        what differs in eval mode, such as BatchNorm's running statistics.

    False alarms:
        A term for a task that some batches lack. A fit whose training is not finite either is left
        to ``non-finite``.
    """
    losses = history.latest_validation
    names = history.heeded(name for name, value in losses.items() if not isfinite(value))
    if not names:
        return None
    lengths = {name: len(name.partition("/dataloader_idx_")[0]) for name in losses}
    names.sort(key=lengths.__getitem__)
    severity: Severity = "error" if lengths[names[0]] == min(lengths.values()) else "warning"
    sentences = [f"In validation, {some([f'{name} is {losses[name]}' for name in names])}."]
    finite_at = [step for step, _ in history.validation_losses]
    if finite_at and finite_at[-1] < history.step:
        sentences.append(f"The validation loss was last finite at step {finite_at[-1]}.")
    if _training_is_ruined(history):
        severity = "info"
        sentences.append("Training is not finite either.")
    else:
        sentences.append("ModelCheckpoint, EarlyStopping and a plateau scheduler cannot use that.")
    return Finding(
        severity=severity,
        message=" ".join(sentences),
        fix="Look for NaN in the validation data, for a batch in which every target is ignored, "
        "and at what differs in eval mode, such as BatchNorm's running statistics.",
        evidence={"losses": names[:20]},
    )


@rule("overfitting", _COURSE, ("validation_loss", "steps"), harms=False)
def overfitting(history: History, limits: Thresholds) -> Finding | None:
    """The validation loss climbs while the training loss falls.

    Evidence:
        The last three validation losses are all well above the best one, on the scale of the
        loss at the start, and the training loss has fallen since that best.

    Fix:
        Stop at the best checkpoint. Add data, augmentation, dropout or weight decay.

    False alarms:
        A classifier whose accuracy holds while it grows overconfident, and double descent.
    """
    losses, run = list(history.validation_losses), progress(history)
    best_step, best = min(losses, key=lambda pair: pair[1])
    later = [loss for step, loss in losses if step > best_step][-3:]
    if run is None or len(later) < 3:
        return None
    then = next((point.loss for point in run.track.curve if point.step >= best_step), None)
    margin = max(0.15 * abs(best), 0.1 * min(abs(run.start), abs(run.baseline or run.start)))
    if run.baseline and best > 0.5 * run.baseline > 5 * run.now:
        margin /= 2  # It has memorised the training set, and learned little else.
    if then is None or min(later) < best + margin or run.now > then - 0.1 * abs(then):
        return None
    return Finding(
        message=f"The validation loss rose from {best:.3g} at step {best_step} to {later[-1]:.3g}, "
        f"while the training loss fell from {then:.3g} to {run.now:.3g}.",
        fix="Keep the best checkpoint with ModelCheckpoint and EarlyStopping. Add data, "
        "augmentation, dropout or weight decay.",
        evidence={"best_step": best_step, "best": best, "validation_loss": later[-1]},
        derived=True,
    )


def _has_new_objective(history: History) -> bool:
    """Whether some layers have left the loss and others have joined it, as in a second phase."""
    for index, samples in history.gradients.items():
        first, latest = (
            {name for name, norm in sample.norms.items() if norm is not None}
            for sample in (history.first_gradients[index], samples[-1])
        )
        if first - latest and latest - first:
            return True
    return False


@rule("loss-diverges", _COURSE, ("steps",), min_steps=40)
def loss_diverges(history: History, limits: Thresholds) -> Finding | None:
    """The loss has gone far up and stays there.

    Evidence:
        Its median over the last forty steps is three times where it began, or it had fallen to
        under half of that and is back at the loss of guessing. Or a loss function is maximised,
        by its sign or by the optimizer.

    Fix:
        Lower the rate, clip the gradient, and check the sign of each term of the loss.

    False alarms:
        A term whose weight is ramped up, and a curriculum. A new head, and a loss that is on its
        way down again, are recognised.
    """
    criterion = history.objective.criterion
    if criterion and all(track.maximizes for track in history.tracks):
        return Finding(
            message=f"The optimizer has maximize=True, so it makes {criterion} as large as it can.",
            fix="Remove maximize=True.",
            evidence={"criterion": criterion},
        )
    run = progress(history)
    if run is None or len(run.track.curve) < 2:
        return None
    if history.objective.is_negated and run.now < 3 * run.start:
        return Finding(
            message=f"The training loss is minus a loss function, and falls without limit: {run}.",
            fix="Remove the minus sign. The optimizer minimises.",
            evidence=dict(run.evidence),
        )
    now = min(point.loss for point in run.track.curve[-2:])
    best = min(point.loss for point in run.track.curve)
    early = max(run.start, run.baseline or run.start)
    relapsed = bool(run.baseline and best < 0.5 * run.baseline and now > 0.95 * run.baseline)
    # Where most batches are easy, the first few say little about the level.
    has_risen = now > early + 2 * abs(early) and now > fmean(s.loss for s in run.track.first) / 2
    recovers = run.track.curve[-1].loss < 0.6 * max(point.loss for point in run.track.curve[-5:])
    if not (relapsed or has_risen) or (recovers and now > 0) or _has_new_objective(history):
        return None
    return Finding(
        message=f"The loss began at {run.start:.3g}, was {best:.3g} at best, and is now {now:.3g}.",
        fix="Lower the learning rate, set gradient_clip_val, and check the sign of each loss term.",
        evidence={**run.evidence, "best": best},
        derived=True,
    )


@rule("loss-oscillates", _COURSE, ("steps",), min_steps=60)
def loss_oscillates(history: History, limits: Thresholds) -> Finding | None:
    """The loss jumps up and down in turn and makes no progress.

    Evidence:
        Over the last fifty steps it changes direction on nine in ten, by a fifth of its size or
        more. Noise does so on two in three.

    Fix:
        Lower the rate or the momentum.

    False alarms:
        Two tasks or two batches that take turns, on a plateau.
    """
    run = progress(history)
    if run is None or not run.is_stalled or run.fall > 0.25:
        return None
    losses = [step.loss for step in run.track.typical][-50:]
    moves = [after - before for before, after in pairwise(losses)]
    if len(moves) < 49:
        return None
    turns, swing = fmean(a * b < 0 for a, b in pairwise(moves)), median(map(abs, moves))
    if turns < 0.9 or swing < 0.2 * abs(run.now):
        return None
    return Finding(
        message=f"The loss swings by {swing:.3g} and turns on {turns:.0%} of the steps; {run}.",
        fix="Lower the learning rate or the momentum.",
        evidence={"turns": turns, "swing": swing, **run.evidence},
        derived=True,
    )


def collapsed_matrices(history: History) -> np.ndarray | None:
    """Which matrices are down to a tenth, if most are and the loss is not falling."""
    weights = history.weights
    assert weights is not None
    known = weights.is_matrix & (weights.first_scale > 0)
    shrunk = known & (weights.scale < weights.first_scale / 10)
    return shrunk if stalled(history) and shrunk.sum() >= max(known.sum() / 2, 1) else None


@rule("weight-scale", _COURSE, ("weights",), min_steps=10)
def weight_scale(history: History, limits: Thresholds) -> Finding | None:
    """A weight matrix has exploded, or has collapsed towards zero.

    Evidence:
        Its root mean square is a hundred times its first value and over 10; or most matrices
        are down to a tenth and the loss is not falling.

    Fix:
        For growth, lower the rate or add weight decay. For collapse, lower the weight decay.

    False alarms:
        A penalty that is meant to empty whole layers.
    """
    weights, shrunk = history.weights, collapsed_matrices(history)
    assert weights is not None
    grown = (weights.scale > np.maximum(100 * weights.first_scale, 10)) & (weights.first_scale > 0)
    collapsed = shrunk is not None
    positions = np.flatnonzero(weights.is_matrix & grown if shrunk is None else shrunk)
    names = history.heeded(weights.names[position] for position in positions)
    if not names:
        return None
    position = weights.names.index(names[0])
    before, now = float(weights.first_scale[position]), float(weights.scale[position])
    return Finding(
        where=place(names),
        message=f"The weights of {some(names)} have {'collapsed' if collapsed else 'exploded'}: "
        f"the first one's root mean square went from {before:.2g} to {now:.2g}.",
        fix="Lower the weight decay or the penalty."
        if collapsed
        else "Lower the learning rate, add weight decay, and check that the loss has a minimum.",
        evidence={"parameters": names[:20], "first_scale": before, "scale": now},
        derived=not collapsed,
    )
