"""The course of the training loss."""

from collections import deque
from dataclasses import dataclass, field
from itertools import pairwise
from statistics import fmean, median

from lightning_nndebug.backends.capability import Capability
from lightning_nndebug.checks.evaluation.rules import ValidationLosses
from lightning_nndebug.checks.gradients.rules import Gradients
from lightning_nndebug.checks.loss.learning import Learning, Progress, verdict_step
from lightning_nndebug.checks.loss.rules import Baseline
from lightning_nndebug.checks.preflight.rules import Overfit
from lightning_nndebug.core.facts import Fact
from lightning_nndebug.core.rule import rule
from lightning_nndebug.core.run import Run
from lightning_nndebug.finding import Finding

_FEWEST_SAMPLES = 1000


@dataclass
class Pairing(Fact):
    """Whether predictions fit their own targets better than other samples'.

    Attributes:
        losses: The latest, each with that for exchanged targets, while the two are alike.
        is_paired: Whether new samples fit their own targets better, by however little.
    """

    losses: deque[tuple[float, float]] = field(default_factory=lambda: deque(maxlen=8))
    is_paired: bool = False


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
    if loss is None or not loss.is_stalled or loss.fall > 0.25:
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


def _is_on_its_way_down(loss: Progress, baseline: float) -> bool:
    """Whether a model that began far worse than guessing has yet to get there."""
    levels = [point.loss for point in loss.track.curve]
    return loss.now > 1.15 * baseline and fmean(levels[-2:]) < 0.9 * fmean(levels[-5:-3] or [0.0])


def _ignores_the_pairing(pairing: Pairing, loss: Progress) -> bool:
    """Whether another sample's targets fit the predictions as well as their own."""
    pairings = pairing.losses
    # Neighbours in an unshuffled series are alike, and the model may be good at all of them.
    if len(pairings) != pairings.maxlen or not 0.5 < loss.now / (loss.baseline or 0.0) < 1.5:
        return False
    own, exchanged = map(fmean, zip(*pairings, strict=True))
    return exchanged - own < 0.1 * ((loss.baseline or 0.0) - own)


@rule(
    "labels-unrelated", "data", "heuristic", needs=(Run, Baseline), min_steps=75,
    explains=("overfitting",), provisional=True, requires=Capability.LOSS,
    searches=(ValidationLosses,),
)  # fmt: skip
def labels_unrelated(
    learning: Learning, pairing: Pairing, validation: ValidationLosses, overfit: Overfit | None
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
    run, loss = learning.run, learning.progress
    if loss is None or not loss.baseline or loss.track.count < verdict_step(run, 150, 0.3, 2000):
        return None
    samples = loss.track.count * (run.plan.batch_size or _FEWEST_SAMPLES)
    if learning.objective.reconstructs or samples < _FEWEST_SAMPLES:
        return None
    level = fmean(step.loss for step in loss.track.typical)
    guessing = 0.95 * loss.baseline < min(level, 1.03 * loss.now) and level < 1.5 * loss.baseline
    learns = loss.beats_guessing or pairing.is_paired
    guessing = guessing and not (learns or _is_on_its_way_down(loss, loss.baseline))
    losses = [value for _, value in validation.losses]
    # A validation loss on another scale says nothing about this baseline.
    comparable = bool(losses) and 0.5 * loss.baseline < losses[0] < 2 * loss.baseline
    best = min(losses, default=None)
    if best is not None and comparable:
        # From the second epoch on, the training loss can fall by memorising alone.
        is_recent = validation.losses[-1][0] > 0.7 * run.step
        memorising = run.epochs > 1 and is_recent and best < losses[-1] and level < loss.baseline
        # A few hundred real-valued targets may happen to vary much less than the training set's.
        near = 0.8 if guessing and not learning.objective.classes else 0.93
        guessing = (guessing or memorising) and best > near * loss.baseline
    # A few hundred rows are memorised whatever their labels, so they prove nothing about them.
    rows = run.plan.dataset_size or _FEWEST_SAMPLES
    guessing = guessing and not (rows < _FEWEST_SAMPLES / 2 and loss.now < 0.5 * loss.baseline)
    if not (guessing or _ignores_the_pairing(pairing, loss)):
        return None
    failure = "is no better than guessing" if guessing else "has only learned the average target"
    if guessing and loss.now < 0.9 * loss.baseline:
        failure = "has only memorised its training set"
    held_out = f", and the validation loss never went under {best:.3g}" if comparable else ""
    memorises = overfit is not None and overfit.verdict == "pass"
    proof = " It can memorise one batch, so the machinery works." if memorises else ""
    return Finding(
        message=f"After {loss.track.count} steps the model {failure}: {loss}"
        f"{held_out}.{proof} The labels may not belong to the inputs.",
        fix="Print a few inputs beside their labels. Check that both are shuffled, sorted, "
        "filtered and augmented together.",
        evidence={**loss.evidence, "best_validation_loss": best},
        derived=True,
    )
