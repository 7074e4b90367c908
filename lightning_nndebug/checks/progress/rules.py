"""The course of the training loss."""

from itertools import pairwise
from math import inf
from statistics import fmean, median

from lightning_nndebug.backends.capability import Capability
from lightning_nndebug.checks.evaluation.rules import ValidationLosses
from lightning_nndebug.checks.gradients.rules import Gradients
from lightning_nndebug.checks.loss.learning import (
    LEAST_GAIN,
    PLAIN_GAIN,
    Learning,
    Progress,
    is_past_doubt,
)
from lightning_nndebug.checks.loss.rules import Exchanges
from lightning_nndebug.checks.preflight.rules import Overfit
from lightning_nndebug.core.rule import rule
from lightning_nndebug.core.run import Run, last
from lightning_nndebug.finding import Finding

# Longer than a run takes to recover from one bad batch.
_LASTING_STEPS = 40
# Where guessing is not known, a term that is being ramped up may raise a sound loss severalfold.
_RISE_OVER_GUESSING, _RISE_OVER_THE_START = 2, 10
# Within this factor, two losses are on one scale.
_SAME_SCALE = 2
_SWINGING_STEPS = 50
# Noise turns on two steps in three.
_TURNING_SHARE = 0.9
_LARGE_SWING = 0.2
_EQUAL_STEPS = 20
_ROUNDING = 1e-4  # A policy's loss is zero by design where the advantages are centred.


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
    "loss-diverges", "course of the run", "heuristic", needs=(Run,), min_steps=_LASTING_STEPS,
    requires=Capability.LOSS,
)  # fmt: skip
def loss_diverges(run: Run, learning: Learning, gradients: Gradients) -> Finding | None:
    """The loss has gone far up and stays there.

    Evidence:
        Over the last forty steps it is proved to be twice both its start and the loss of guessing,
        or ten times its start where guessing is not known. Or it had fallen to under half of
        guessing, and is back there. Or a loss function is maximised, by its sign or the optimizer.

    Fix:
        Lower the learning rate, clip the gradient, and check the sign of each term of the loss.

    False alarms:
        A curriculum. Targets that the model makes itself, as in Q-learning, a new head, and a loss
        that rises while the outputs fit their own samples are recognised.
    """
    criterion = learning.objective.criterion
    if criterion and all(track.maximizes for track in run.tracks):
        return Finding(
            message=f"The optimizer has maximize=True, so it makes {criterion} as large as it can.",
            fix="Remove maximize=True.",
            evidence={"criterion": criterion},
        )
    loss = learning.progress
    if loss is None or not loss.track.curve:
        return None
    if learning.objective.is_negated and loss.now < _SAME_SCALE * loss.start:
        return Finding(
            message=f"The training loss is minus a loss function, and falls without limit: {loss}.",
            fix="Remove the minus sign. The optimizer minimises.",
            evidence=dict(loss.evidence),
        )
    best = min(point.loss for point in loss.track.curve)
    level = loss.risen(_RISE_OVER_GUESSING if loss.baseline else _RISE_OVER_THE_START)
    if loss.baseline and _SAME_SCALE * best < loss.baseline:
        level = (1 - PLAIN_GAIN) * loss.baseline
    if not loss.stays_over(level, _LASTING_STEPS) or loss.uses_its_input:
        return None
    if _has_new_objective(gradients):
        return None
    return Finding(
        message=f"The loss began at {loss.start:.3g}, was {best:.3g} at best, and is now "
        f"{loss.now:.3g}.",
        fix="Lower the learning rate, set gradient_clip_val, and check the sign of each loss term.",
        evidence={**loss.evidence, "best": best},
        derived=True,
    )


@rule(
    "loss-oscillates", "course of the run", "heuristic", needs=(Run,), min_steps=60,
    requires=Capability.LOSS,
)  # fmt: skip
def loss_oscillates(learning: Learning) -> Finding | None:
    """The loss jumps up and down in turn, and the run is stuck.

    Evidence:
        Over the last fifty steps it changes direction on nine in ten, by a fifth of its size or
        more. Noise does so on two in three.

    Fix:
        Lower the learning rate or the momentum.

    False alarms:
        Two tasks or two batches that take turns, on a plateau.
    """
    loss = learning.stuck
    if loss is None or len(loss.track.typical) < _SWINGING_STEPS:
        return None
    moves = [b.loss - a.loss for a, b in pairwise(last(loss.track.typical, _SWINGING_STEPS))]
    turns, swing = fmean(a * b < 0 for a, b in pairwise(moves)), median(map(abs, moves))
    if turns < _TURNING_SHARE or swing < _LARGE_SWING * abs(loss.now):
        return None
    return Finding(
        message=f"The loss swings by {swing:.3g} and turns on {turns:.0%} of the steps; {loss}.",
        fix="Lower the learning rate or the momentum.",
        evidence={"turns": turns, "swing": swing, **loss.evidence},
        derived=True,
    )


def _held_out(loss: Progress, validation: ValidationLosses) -> list[float]:
    """The validation losses, unless they began on another scale than the training loss."""
    losses, guess = [value for _, value in validation.losses], loss.guess or 0.0
    return losses if losses and guess / _SAME_SCALE < losses[0] < guess * _SAME_SCALE else []


def _failure(learning: Learning, loss: Progress, guess: float, held_out: list[float]) -> str | None:
    best = min(held_out, default=inf)
    # Heavy augmentation may hold the training loss at guessing while the model learns.
    is_better_held_out = best < (1 - PLAIN_GAIN) * min(guess, loss.now)
    # So may a frozen head. On samples that are new, a gain is no memory.
    is_new = loss.run.age <= (loss.run.plan.steps_per_epoch or 0) or not loss.run.epochs
    learns = is_better_held_out or (loss.baseline and loss.uses_its_input and is_new)
    if loss.is_stuck and not learns and loss.now < guess + abs(guess) / _SAME_SCALE:
        is_level = not loss.baseline or loss.now > (1 - PLAIN_GAIN) * loss.baseline
        return "is no better than guessing" if is_level else "has only learned the average target"
    # From the second epoch on, the training loss can fall by memorising alone.
    memorises = learning.run.epochs > 1 and held_out and best < held_out[-1]
    if memorises and loss.baseline and loss.now < guess and best > (1 - LEAST_GAIN) * guess:
        return "has only memorised its training set"
    return None


@rule(
    "labels-unrelated", "data", "heuristic", needs=(Run, Exchanges), explains=("overfitting",),
    provisional=True, requires=Capability.LOSS,
)  # fmt: skip
def labels_unrelated(
    learning: Learning, validation: ValidationLosses, overfit: Overfit | None
) -> Finding | None:
    """The model does no better than guessing, and no other rule knows why.

    Evidence:
        The run is stuck at the loss of the best constant prediction, or its outputs fit other
        samples as well as their own. Or it memorises its training set, while the validation loss
        never beats guessing.

    Fix:
        Look at a few inputs beside their labels. Check that both are shuffled, sorted, filtered
        and augmented together.

    False alarms:
        A task whose opening plateau outlasts the run or, in a long one, a tenth of it and 1,000
        steps. The finding is withdrawn if the loss leaves the plateau.
    """
    loss = learning.progress
    if loss is None or not loss.guess or learning.objective.reconstructs:
        return None
    held_out = _held_out(loss, validation)
    failure = _failure(learning, loss, loss.guess, held_out)
    if failure is None or not is_past_doubt(learning.run, loss.track):
        return None
    best = min(held_out, default=None)
    seen = f", and the validation loss never went under {best:.3g}" if held_out else ""
    memorises = overfit is not None and overfit.verdict == "pass"
    ruled_out = " It can memorise one batch, so the machinery works." if memorises else ""
    return Finding(
        message=f"After {loss.track.count} steps the model {failure}: {loss}{seen}.{ruled_out}",
        fix="Print a few inputs beside their labels, and check that both are shuffled, sorted, "
        "filtered and augmented together. If they are, the inputs may say too little.",
        evidence={**loss.evidence, "best_validation_loss": best},
        derived=True,
    )


@rule(
    "latent-ignored", "course of the run", "heuristic", needs=(Run,),
    explains=("dead-units", "vanishing-gradient"), requires=Capability.LOSS,
)  # fmt: skip
def latent_ignored(learning: Learning) -> Finding | None:
    """A variational autoencoder gives the average sample, whatever its input.

    Evidence:
        The step samples a latent and reconstructs its input, and the run is stuck at the loss of
        the best constant output.

    Fix:
        Sum the error over the features as the KL term is summed, or lower that term's weight.

    False alarms:
        A run that is stuck for another reason.
    """
    loss, objective = learning.stuck, learning.objective
    if loss is None or not (objective.draws_latent and objective.reconstructs):
        return None
    if not is_past_doubt(learning.run, loss.track):
        return None
    averaged = " The error is a mean over all features." if objective.terms == 1 else ""
    return Finding(
        message=f"The reconstructions are no better than the average sample: {loss}. The decoder "
        f"ignores the latent, as it does when the KL term weighs too much.{averaged}",
        fix="Sum the error over each sample's features, or lower the KL term's weight.",
        evidence=dict(loss.evidence),
    )


@rule(
    "loss-constant", "loss", "fact", needs=(Run,), min_steps=_EQUAL_STEPS, harms=False,
    requires=Capability.LOSS,
)  # fmt: skip
def loss_constant(run: Run) -> Finding | None:
    """The loss has the very same value on every step, although it has a gradient.

    Evidence:
        Twenty losses in a row are equal to the last bit, and not near zero, while their gradients
        differ and the learning rate is not rising. A model that is compared with itself does that.

    Fix:
        Give a reference, a teacher or a target its own frozen copy of the weights.

    False alarms:
        A surrogate whose value is constant by design, and updates too small to show in 16 bits.
    """
    for track in run.tracks:
        steps = last(track.typical, _EQUAL_STEPS)
        if len(steps) < _EQUAL_STEPS or not 0 < steps[-1].rate <= steps[0].rate:
            continue
        value, is_driven = steps[0].loss, len({step.norm for step in steps}) == len(steps)
        if is_driven and abs(value) > _ROUNDING and all(step.loss == value for step in steps):
            return Finding(
                message=f"The loss was exactly {value:.6g} on {len(steps)} steps in a row, each "
                "with another gradient. Both sides of a difference may be the same model's output.",
                fix="Give the reference, teacher or target its own frozen copy of the weights.",
                evidence={"loss": value},
                derived=True,
            )
    return None
