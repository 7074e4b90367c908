"""The size of the learning rate, and of the clipping limit."""

from itertools import pairwise
from math import inf
from statistics import median

import numpy as np

from lightning_nndebug.backends.capability import Capability
from lightning_nndebug.checks.gradients.rules import Matrices
from lightning_nndebug.checks.loss.learning import (
    LEAST_GAIN,
    PLAIN_GAIN,
    RISE,
    Learning,
    Progress,
    is_past_doubt,
    planned_steps,
)
from lightning_nndebug.checks.loss.sequential import BLOCKS
from lightning_nndebug.checks.non_finite.rules import NonFinite
from lightning_nndebug.checks.parameters.rules import UpdateRatios, Weights, collapsed_matrices
from lightning_nndebug.checks.preflight.rules import Overfit
from lightning_nndebug.core.cadence import OPENING_STEPS
from lightning_nndebug.core.rule import rule
from lightning_nndebug.core.run import Run
from lightning_nndebug.finding import Finding
from lightning_nndebug.thresholds import Thresholds

# A step after which the norm or the loss leaps by these factors had an outlier in its batch.
_NORM_LEAP, _LOSS_LEAP = 20, 100
_HALVED = 0.5
_SAME_RATE = 3.0  # Within this factor, what one learning rate did holds for another.
_BLOWN_UP, _EXPLODED = 10.0, 1e6
# A pretrained transformer collapses at this share of the update that a fresh network shrugs off.
_FRAGILE = 0.05
_SOUND_UPDATE = 0.02  # Of a matrix's size, in the largest step. Adam's default gives about that.
_LEAST_CHANGE, _MOST_CHANGE = 10.0, 1000.0  # Of a learning rate that is advised.
# Per step, the fall of one batch's loss that shows a learning rate to be high enough.
_BRISK = 0.005
_LEAST_TUNING = 0.01  # The share by which a whole fine-tune should lower one batch's loss.
# A run that learns from scratch moves its matrices by the first share of their size. Under the
# second, the learning rate is what held it back.
_ENOUGH_TRAVEL = 0.5
_TOO_LITTLE_TRAVEL = 0.1
_UPPER_QUARTILE = 0.75
_LONGEST_FORECAST = 10.0  # Times the steps so far.
_NEARLY_ALL = 0.9
# Clipping starves a run if it cuts by these factors. Adam divides the scale out again, until the
# clipped gradient nears its epsilon.
_STARVES, _STARVES_ADAM = 10.0, 1e5


def _largest_update(run: Run, weights: Weights, ratios: UpdateRatios, loss: Progress) -> float:
    """The largest sampled update before any outlier batch, whose damage is not the rate's fault."""
    steps = sorted({*loss.track.first, *loss.track.typical})
    end, usual = inf, 0.0
    for before, step in pairwise(steps):
        usual = max(usual, before.norm)
        leaps = step.norm > _NORM_LEAP * usual or step.loss > _LOSS_LEAP * abs(loss.start)
        if leaps and before.loss < loss.start + _HALVED * abs(loss.start):
            end = step.step
            has_learned = before.loss < loss.start - _HALVED * abs(loss.start)
            is_level = before.rate <= _SAME_RATE * steps[0].rate
            if has_learned and end > steps[0].step + OPENING_STEPS and is_level:
                return 0.0  # This rate has been shown to work.
            break
    # An adaptive optimizer bounds the update, whatever the batch.
    sizes = [ratio for step, ratio in ratios.by_step if step < end or loss.track.adaptive]
    if not loss.track.adaptive and not run.plan.clips_otherwise:
        # Under SGD the norm gives the size of every update, also between samples.
        cap = run.plan.clip_norm or inf
        size = float(np.sqrt(weights.size @ np.square(weights.first_scale))) or inf
        sizes += [s.rate * min(s.norm, cap) / size for s in steps if s.step < end]
    return max(sizes, default=0.0)


def _advised(change: float) -> float:
    return min(max(change, _LEAST_CHANGE), _MOST_CHANGE)


def _preflight_at(overfit: Overfit | None, rate: float) -> Overfit | None:
    """The pre-flight's result, unless a scheduler has made the real rate a very different one."""
    return (
        overfit if overfit and rate and 1 / _SAME_RATE < overfit.rate / rate < _SAME_RATE else None
    )


def _harm(loss: Progress, nans: NonFinite, ratio: float) -> str | None:
    """What the large updates did, if they did anything."""
    bad = nans.ruined or nans.first_bad_step
    is_at_once = bad and bad.step < OPENING_STEPS and bad.evidence.get("stage") != "input"
    if bad and (loss.now > loss.risen(_BLOWN_UP) or (is_at_once and ratio > 1)):
        return f"the loss went from {loss.start:.3g} to {loss.now:.3g} and then overflowed"
    has_exploded = loss.run.finished and loss.now > loss.risen(_EXPLODED)
    # A loss below zero is a difference, as of two energies, and may rise in a sound run.
    has_risen = (loss.start > 0 or ratio > 1) and loss.stays_over(loss.risen(RISE), BLOCKS)
    if not (has_exploded or loss.is_stuck or has_risen):
        return None
    peak = max(step.loss for step in (*loss.track.first, *loss.track.typical))
    return f"{loss}, with a peak of {peak:.3g}"


@rule(
    "lr-too-high", "optimizer", "heuristic", needs=(Run, Weights), explains=("gradient-spike",),
    requires=Capability.LOSS, plot="loss",
)  # fmt: skip
def lr_too_high(
    learning: Learning,
    matrices: Matrices,
    weights: Weights,
    ratios: UpdateRatios,
    nans: NonFinite,
    overfit: Overfit | None,
    limits: Thresholds,
) -> Finding | None:
    """The updates are so large that they undo what was learned.

    Evidence:
        One update changes the typical weight matrix by a large share of its initial size, and the
        loss blows up or the run is stuck. Or the run is stuck while the early layers lose their
        gradient, or while the pre-flight could memorise its batch only at a lower learning rate.

    Fix:
        Divide the learning rate by ten or more, and add a warm-up.

    False alarms:
        Weights that start very small make any update look large, so harm is required as well.
    """
    loss = learning.progress
    if loss is None or not ratios.by_step:
        return None
    ratio = _largest_update(learning.run, weights, ratios, loss)
    rate = max(step.rate for step in (*loss.track.first, *loss.track.typical))
    harm = _harm(loss, nans, ratio) if ratio > limits.max_update_ratio else None
    trial = _preflight_at(overfit, rate)
    # Such a rate makes the loss too noisy to prove much, but the pre-flight is an experiment.
    has_failed = loss.had_its_chance and not loss.is_learning and loss.by_curve.mean < 0
    has_failed = has_failed or loss.is_stuck or nans.first_bad_step is not None
    gains_little = loss.will_gain_under(PLAIN_GAIN) or loss.by_replay.high < LEAST_GAIN
    has_failed |= ratio > limits.max_update_ratio and loss.had_its_chance and gains_little
    if harm is None and has_failed and trial and trial.needed_lower_rate:
        harm = f"{loss}, and the pre-flight could train only at a lower learning rate"
    may_collapse = loss.is_stuck and ratio > _FRAGILE * limits.max_update_ratio
    if harm is None and may_collapse and matrices.fading(loss) > limits.max_depth_ratio:
        harm = f"the gradient no longer reaches the early layers: {loss}"
    # Large steps make weights grow. Only a penalty empties them.
    if harm is None or collapsed_matrices(learning, weights) is not None:
        return None
    is_large = ratio > limits.max_update_ratio
    lower = rate / _advised(ratio / _SOUND_UPDATE if is_large else 1 / _SOUND_UPDATE)
    return Finding(
        message=f"At a learning rate of {rate:.3g}, one update changes a typical weight matrix by "
        f"up to {ratio:.0%} of its initial size, and {harm}.",
        fix=f"Try a learning rate of {lower:.1g}, with a warm-up.",
        evidence={"rate": rate, "update_ratio": ratio, **loss.evidence},
    )


def _cannot_tune(run: Run, loss: Progress, trial: Overfit) -> bool:
    """Whether the whole run would not lower the loss of even one batch by 1%."""
    if trial.verdict != "pass" or trial.own_fall is None or run.resumed:
        return False
    # A run that learned from scratch has outrun that pace. No fall comes from steps that overshoot.
    has_learned = loss.is_learning and loss.fall > LEAST_GAIN and not loss.began_trained
    return not has_learned and 0 < trial.own_fall * planned_steps(run) < _LEAST_TUNING


@rule(
    "lr-too-low", "optimizer", "heuristic", needs=(Run, Weights), min_steps=50, provisional=True,
    requires=Capability.LOSS, plot="loss",
)  # fmt: skip
def lr_too_low(
    run: Run, learning: Learning, weights: Weights, overfit: Overfit | None
) -> Finding | None:
    """The updates are too small for the run to get anywhere.

    Evidence:
        The run is stuck, the learning rate is no longer rising, and at this pace no weight matrix
        would move by a tenth of its size in the planned run. If the pre-flight ran, it must have
        been as slow on one batch. A pretrained model beats guessing anyway, so there the whole run
        must be too short to lower that batch's loss by 1%. A run that gains under a fifth gets
        information.

    Fix:
        Multiply the learning rate by ten or more. Rates do not carry over between optimizers.

    False alarms:
        A cautious fine-tune on a hard task, when the pre-flight is off. The finding is withdrawn
        once the loss falls.
    """
    loss = learning.progress
    if loss is None or not is_past_doubt(run, loss.track):
        return None
    rates = [step.rate for step in loss.track.typical]
    peak = max(*rates, *(s.rate for s in loss.track.first), *(p.rate for p in loss.track.curve))
    trial = _preflight_at(overfit, peak)
    pace = trial.own_fall if trial else None
    if rates[-1] > rates[-2] or (pace is not None and pace > _BRISK):
        return None
    is_harmed = loss.is_stuck or (trial is not None and _cannot_tune(run, loss, trial))
    if not (is_harmed or loss.will_gain_under(PLAIN_GAIN)):
        return None
    comparable = weights.is_matrix & (weights.first_scale > 0) & (weights.updates_seen > 0)
    if not comparable.any():
        return None
    travels = weights.travel[comparable] / weights.first_scale[comparable]
    travel = float(np.quantile(travels, _UPPER_QUARTILE))
    by_the_end = travel * min(max(planned_steps(run) / loss.track.count, 1.0), _LONGEST_FORECAST)
    # Where guessing is not known, a run that has converged looks the same.
    if by_the_end > _TOO_LITTLE_TRAVEL or (loss.guess is None and (pace is None or run.resumed)):
        return None
    higher = peak * _advised(_ENOUGH_TRAVEL / by_the_end if travel else inf)
    return Finding(
        severity="warning" if is_harmed else "info",
        message=f"After {loss.track.count} steps of {loss.track.kind} at a learning rate of up to "
        f"{peak:.3g}, the weights have moved by {travel:.2%} of their size, and {loss}.",
        fix=f"Try a learning rate of {higher:.1g}. "
        "nnd.sweep_learning_rate(model, loader) suggests one.",
        evidence={"rate": peak, "travel": travel, **loss.evidence},
        derived=True,
    )


@rule(
    "constant-clipping", "optimizer", "heuristic", needs=(Run,), min_steps=50,
    requires=Capability.LOSS, plot="norm",
)  # fmt: skip
def constant_clipping(run: Run, learning: Learning) -> Finding | None:
    """Clipping cuts nearly every gradient to a small part of its size.

    Evidence:
        Over 90% of the last hundred steps were above ``gradient_clip_val``, and the typical one
        was cut to under a tenth. An adaptive optimizer divides the scale out again, so there it
        takes a factor of 100,000. It is a warning if the loss is not falling.

    Fix:
        Set the limit near the 90th percentile of the norm.

    False alarms:
        SGD with a high learning rate and a low limit, for steps of a fixed length. While the loss
        falls, that is information only.
    """
    limit, loss = run.plan.clip_norm, learning.progress
    if limit is None or loss is None:
        return None
    norms = [step.norm for step in loss.track.typical]
    if np.quantile(norms, 1 - _NEARLY_ALL) <= limit:
        return None
    typical = median(norms)
    if typical <= limit * (_STARVES_ADAM if loss.track.adaptive else _STARVES):
        return None
    starves = loss.is_stuck
    return Finding(
        severity="warning" if starves else "info",
        message=f"Nearly every step is clipped: the typical norm is {typical:.3g} and the limit "
        f"{limit:.3g}." + (f" Meanwhile {loss}." if starves else ""),
        fix=f"To clip outliers only, set gradient_clip_val={np.quantile(norms, _NEARLY_ALL):.2g}.",
        evidence={"limit": limit, "median_norm": typical},
    )
