"""The course of the training loss."""

from itertools import pairwise
from statistics import fmean, median

from lightning_nndebug.backends.capability import Capability
from lightning_nndebug.checks.evaluation.rules import ValidationLosses
from lightning_nndebug.checks.gradients.rules import Gradients
from lightning_nndebug.checks.loss.learning import Learning
from lightning_nndebug.checks.loss.rules import Exchanges
from lightning_nndebug.checks.preflight.rules import Overfit
from lightning_nndebug.core.rule import rule
from lightning_nndebug.core.run import Run
from lightning_nndebug.finding import Finding

_FEWEST_SAMPLES = 1000


def _has_new_objective(gradients: Gradients) -> bool:
    """Whether some layers have left the loss and others have joined it, as in a second phase."""
    for index, samples in gradients.latest.items():
        first, latest = (
            {name for name, norm in sample.items() if norm is not None}
            for sample in (gradients.first[index], samples[-1])
        )
        if first - latest and latest - first:
            return True
    return False


@rule(
    "loss-diverges", "course of the run", "heuristic", needs=(Run,), min_steps=40,
    requires=Capability.LOSS,
)  # fmt: skip
def loss_diverges(run: Run, learning: Learning, gradients: Gradients) -> Finding | None:
    """The loss has gone far up and stays there.

    Evidence:
        Its median over the last forty steps is three times where it began, or it had fallen to
        under half of that and is back at the loss of guessing. Or a loss function is maximised,
        by its sign or by the optimizer.

    Fix:
        Lower the learning rate, clip the gradient, and check the sign of each term of the loss.

    False alarms:
        A term whose weight is ramped up, and a curriculum. A new head, and a loss that is on its
        way down again, are recognised.
    """
    criterion = learning.objective.criterion
    if criterion and all(track.maximizes for track in run.tracks):
        return Finding(
            message=f"The optimizer has maximize=True, so it makes {criterion} as large as it can.",
            fix="Remove maximize=True.",
            evidence={"criterion": criterion},
        )
    loss = learning.progress
    if loss is None or len(loss.track.curve) < 2:
        return None
    if learning.objective.is_negated and loss.now < 3 * loss.start:
        return Finding(
            message=f"The training loss is minus a loss function, and falls without limit: {loss}.",
            fix="Remove the minus sign. The optimizer minimises.",
            evidence=dict(loss.evidence),
        )
    levels = [point.loss for point in loss.track.curve]
    now, best = min(levels[-2:]), min(levels)
    early = max(loss.start, loss.baseline or loss.start)
    relapsed = bool(loss.baseline and best < 0.5 * loss.baseline and now > 0.95 * loss.baseline)
    # Where most batches are easy, the first few say little about the level.
    has_risen = now > early + 2 * abs(early) and now > fmean(s.loss for s in loss.track.first) / 2
    recovers = levels[-1] < 0.6 * max(levels[-5:])
    if not (relapsed or has_risen) or (recovers and now > 0) or _has_new_objective(gradients):
        return None
    return Finding(
        message=f"The loss began at {loss.start:.3g}, was {best:.3g} at best, and is now "
        f"{now:.3g}.",
        fix="Lower the learning rate, set gradient_clip_val, and check the sign of each loss term.",
        evidence={**loss.evidence, "best": best},
        derived=True,
    )


@rule(
    "loss-oscillates", "course of the run", "heuristic", needs=(Run,), min_steps=60,
    requires=Capability.LOSS,
)  # fmt: skip
def loss_oscillates(learning: Learning) -> Finding | None:
    """The loss jumps up and down in turn and makes no progress.

    Evidence:
        Over the last fifty steps it changes direction on nine in ten, by a fifth of its size or
        more. Noise does so on two in three.

    Fix:
        Lower the learning rate or the momentum.

    False alarms:
        Two tasks or two batches that take turns, on a plateau.
    """
    loss = learning.progress
    if loss is None or not loss.is_stuck or loss.fall > 0.25:
        return None
    losses = [step.loss for step in loss.track.typical][-50:]
    moves = [after - before for before, after in pairwise(losses)]
    if len(moves) < 49:
        return None
    turns, swing = fmean(a * b < 0 for a, b in pairwise(moves)), median(map(abs, moves))
    if turns < 0.9 or swing < 0.2 * abs(loss.now):
        return None
    return Finding(
        message=f"The loss swings by {swing:.3g} and turns on {turns:.0%} of the steps; {loss}.",
        fix="Lower the learning rate or the momentum.",
        evidence={"turns": turns, "swing": swing, **loss.evidence},
        derived=True,
    )


@rule(
    "labels-unrelated", "data", "heuristic", needs=(Run, Exchanges),
    explains=("overfitting",), provisional=True, requires=Capability.LOSS,
    searches=(ValidationLosses,),
)  # fmt: skip
def labels_unrelated(
    learning: Learning, validation: ValidationLosses, overfit: Overfit | None
) -> Finding | None:
    """The machinery works, yet the loss stays at that of guessing.

    Evidence:
        The training loss against that of the best constant prediction, once the run is well
        under way; a validation loss that never beats guessing while the model memorises; or
        masks or sequences that the predictions fit no better than another sample's.

    Fix:
        Look at a few inputs beside their labels. Check that both are shuffled, sorted, filtered
        and augmented together.

    False alarms:
        A task with a long plateau at the start, or with very little signal. The finding is
        withdrawn if the loss leaves the plateau.
    """
    loss = learning.stuck
    if loss is None or loss.guess is None:
        return None
    return Finding(
        message=f"After {loss.track.count} steps the model is no better than guessing: {loss}.",
        fix="Print a few inputs beside their labels.",
        derived=True,
    )
