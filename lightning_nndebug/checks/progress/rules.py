"""The course of the training loss."""

from collections import deque
from dataclasses import dataclass, field
from itertools import pairwise
from statistics import fmean, median

from lightning_nndebug.backends.capability import Capability
from lightning_nndebug.checks.evaluation.rules import ValidationLosses
from lightning_nndebug.checks.gradients.rules import Gradients
from lightning_nndebug.checks.loss.learning import Learning, Progress, verdict_step
from lightning_nndebug.checks.loss.rules import Baseline, Objective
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
def loss_diverges(
    run: Run, learning: Learning, objective: Objective, gradients: Gradients
) -> Finding | None:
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
    criterion = objective.criterion
    if criterion and all(track.maximizes for track in run.tracks):
        return Finding(
            message=f"The optimizer has maximize=True, so it makes {criterion} as large as it can.",
            fix="Remove maximize=True.",
            evidence={"criterion": criterion},
        )
    progress = learning.progress
    if progress is None or len(progress.track.curve) < 2:
        return None
    if objective.is_negated and progress.now < 3 * progress.start:
        return Finding(
            message=f"The training loss is minus a loss function, and falls without limit: "
            f"{progress}.",
            fix="Remove the minus sign. The optimizer minimises.",
            evidence=dict(progress.evidence),
        )
    now = min(point.loss for point in progress.track.curve[-2:])
    best = min(point.loss for point in progress.track.curve)
    early = max(progress.start, progress.baseline or progress.start)
    relapsed = bool(
        progress.baseline and best < 0.5 * progress.baseline and now > 0.95 * progress.baseline
    )
    # Where most batches are easy, the first few say little about the level.
    has_risen = (
        now > early + 2 * abs(early) and now > fmean(s.loss for s in progress.track.first) / 2
    )
    recovers = progress.track.curve[-1].loss < 0.6 * max(
        point.loss for point in progress.track.curve[-5:]
    )
    if not (relapsed or has_risen) or (recovers and now > 0) or _has_new_objective(gradients):
        return None
    return Finding(
        message=f"The loss began at {progress.start:.3g}, was {best:.3g} at best, and is now "
        f"{now:.3g}.",
        fix="Lower the learning rate, set gradient_clip_val, and check the sign of each loss term.",
        evidence={**progress.evidence, "best": best},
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
        Lower the rate or the momentum.

    False alarms:
        Two tasks or two batches that take turns, on a plateau.
    """
    progress = learning.progress
    if progress is None or not progress.is_stalled or progress.fall > 0.25:
        return None
    losses = [step.loss for step in progress.track.typical][-50:]
    moves = [after - before for before, after in pairwise(losses)]
    if len(moves) < 49:
        return None
    turns, swing = fmean(a * b < 0 for a, b in pairwise(moves)), median(map(abs, moves))
    if turns < 0.9 or swing < 0.2 * abs(progress.now):
        return None
    return Finding(
        message=f"The loss swings by {swing:.3g} and turns on {turns:.0%} of the steps; "
        f"{progress}.",
        fix="Lower the learning rate or the momentum.",
        evidence={"turns": turns, "swing": swing, **progress.evidence},
        derived=True,
    )


def _is_on_its_way_down(progress: Progress, baseline: float) -> bool:
    """Whether a model that began far worse than guessing has yet to get there."""
    levels = [point.loss for point in progress.track.curve]
    return progress.now > 1.15 * baseline and fmean(levels[-2:]) < 0.9 * fmean(
        levels[-5:-3] or [0.0]
    )


def _ignores_the_pairing(pairing: Pairing, progress: Progress) -> bool:
    """Whether another sample's targets fit the predictions as well as their own."""
    pairings = pairing.losses
    # Neighbours in an unshuffled series are alike, and the model may be good at all of them.
    if (
        len(pairings) != pairings.maxlen
        or not 0.5 < progress.now / (progress.baseline or 0.0) < 1.5
    ):
        return False
    own, exchanged = map(fmean, zip(*pairings, strict=True))
    return exchanged - own < 0.1 * ((progress.baseline or 0.0) - own)


@rule(
    "labels-unrelated", "data", "heuristic", needs=(Run, Baseline), min_steps=75,
    explains=("overfitting",), provisional=True, requires=Capability.LOSS,
)  # fmt: skip
def labels_unrelated(
    run: Run,
    learning: Learning,
    objective: Objective,
    pairing: Pairing,
    validation: ValidationLosses,
    overfit: Overfit | None,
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
    progress = learning.progress
    if (
        progress is None
        or not progress.baseline
        or progress.track.count < verdict_step(run, 150, 0.3, 2000)
    ):
        return None
    samples = progress.track.count * (run.plan.batch_size or _FEWEST_SAMPLES)
    if objective.reconstructs or samples < _FEWEST_SAMPLES:
        return None
    level = fmean(step.loss for step in progress.track.typical)
    guessing = (
        0.95 * progress.baseline < min(level, 1.03 * progress.now)
        and level < 1.5 * progress.baseline
    )
    learns = progress.beats_guessing or pairing.is_paired
    guessing = guessing and not (learns or _is_on_its_way_down(progress, progress.baseline))
    losses = [loss for _, loss in validation.losses]
    # A validation loss on another scale says nothing about this baseline.
    comparable = bool(losses) and 0.5 * progress.baseline < losses[0] < 2 * progress.baseline
    best = min(losses, default=None)
    if best is not None and comparable:
        # From the second epoch on, the training loss can fall by memorising alone.
        is_recent = validation.losses[-1][0] > 0.7 * run.step
        memorising = (
            run.epochs > 1 and is_recent and best < losses[-1] and level < progress.baseline
        )
        # A few hundred real-valued targets may happen to vary much less than the training set's.
        near = 0.8 if guessing and not objective.classes else 0.93
        guessing = (guessing or memorising) and best > near * progress.baseline
    # A few hundred rows are memorised whatever their labels, so they prove nothing about them.
    rows = run.plan.dataset_size or _FEWEST_SAMPLES
    guessing = guessing and not (
        rows < _FEWEST_SAMPLES / 2 and progress.now < 0.5 * progress.baseline
    )
    if not (guessing or _ignores_the_pairing(pairing, progress)):
        return None
    failure = "is no better than guessing" if guessing else "has only learned the average target"
    if guessing and progress.now < 0.9 * progress.baseline:
        failure = "has only memorised its training set"
    held_out = f", and the validation loss never went under {best:.3g}" if comparable else ""
    memorises = overfit is not None and overfit.verdict == "pass"
    proof = " It can memorise one batch, so the machinery works." if memorises else ""
    return Finding(
        message=f"After {progress.track.count} steps the model {failure}: {progress}"
        f"{held_out}.{proof} The labels may not belong to the inputs.",
        fix="Print a few inputs beside their labels. Check that both are shuffled, sorted, "
        "filtered and augmented together.",
        evidence={**progress.evidence, "best_validation_loss": best},
        derived=True,
    )
