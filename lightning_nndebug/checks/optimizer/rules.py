"""The size of the learning rate, and of the clipping limit."""

from itertools import pairwise
from math import inf
from typing import NamedTuple

import numpy as np

from lightning_nndebug.backends.capability import Capability
from lightning_nndebug.checks.gradients.rules import Matrices
from lightning_nndebug.checks.loss.learning import Learning, Progress, patience
from lightning_nndebug.checks.non_finite.rules import NonFinite
from lightning_nndebug.checks.parameters.rules import UpdateRatios, Weights, collapsed_matrices
from lightning_nndebug.checks.preflight.rules import Overfit
from lightning_nndebug.checks.units.rules import Rectifiers, Saturations, dead_rectifiers
from lightning_nndebug.core.rule import rule
from lightning_nndebug.core.run import Run, last
from lightning_nndebug.finding import Finding
from lightning_nndebug.thresholds import Thresholds


def _largest_update(run: Run, weights: Weights, ratios: UpdateRatios, loss: Progress) -> float:
    """The largest sampled update before any outlier batch, whose damage is not the rate's fault."""
    steps = sorted({*loss.track.first, *loss.track.typical})
    end, usual = inf, 0.0
    for before, step in pairwise(steps):
        usual = max(usual, before.norm)
        leaps = step.norm > 20 * usual or step.loss > 100 * abs(loss.start)
        if leaps and before.loss < loss.start + 0.5 * abs(loss.start):
            end = step.step
            has_learned = before.loss < loss.start - 0.5 * abs(loss.start)
            if has_learned and end > steps[0].step + 10 and before.rate <= 2 * steps[0].rate:
                return 0.0  # This rate has been shown to work.
            break
    sizes = [ratio for step, ratio in ratios.by_step if step < end]
    if not loss.track.adaptive and not run.plan.clips_otherwise:
        # Under SGD the norm gives the size of every update, also between samples.
        cap = run.plan.clip_norm or inf
        size = float(np.sqrt(weights.size @ np.square(weights.first_scale))) or inf
        sizes += [s.rate * min(s.norm, cap) / size for s in steps if s.step < end]
    return max(sizes, default=0.0)


def _preflight_at(overfit: Overfit | None, rate: float) -> Overfit | None:
    """The pre-flight's result, unless a scheduler has made the real rate a very different one."""
    return overfit if overfit and overfit.rate / 3 < rate < overfit.rate * 3 else None


class _Effects(NamedTuple):
    """Where large updates leave a trace, besides the loss."""

    run: Run
    saturations: Saturations
    rectifiers: Rectifiers
    nans: NonFinite


def _harm(effects: _Effects, loss: Progress, limits: Thresholds, ratio: float) -> str | None:
    """What the large updates did, if they did anything."""
    run, saturations, rectifiers, nans = effects
    if (nans.ruined or nans.first_bad_step) and loss.now > loss.start + 10 * abs(loss.start):
        return f"the loss rose from {loss.start:.3g} to {loss.now:.3g} and then overflowed"
    peak = max(step.loss for step in (*loss.track.first, *loss.track.typical))
    latest = min(step.loss for step in last(loss.track.typical, 3))
    if loss.track.count >= 5 and latest > loss.start + 9 * abs(loss.start):
        return f"the loss rose from {loss.start:.3g} to {peak:.3g}"
    level = max(loss.start, loss.track.first[0].loss)
    surged = peak > level + abs(level)
    # Targets far from zero take large first updates, and some steps to settle from them.
    is_settling = loss.fall > 0.75 and loss.track.count < 90
    is_huge = ratio > 5 * limits.max_update_ratio and not is_settling
    if loss.is_stuck and (surged or (is_huge and not loss.is_learning)):
        return f"{loss}, with a peak of {peak:.3g}"
    levels = [point.loss for point in loss.track.curve]
    best = min(levels, default=inf)
    if len(levels) > 3 and min(levels[-2:]) > best + max(abs(best), 0.1 * abs(loss.start)):
        return f"the loss has climbed from {best:.3g} back to {levels[-1]:.3g}"
    killed = dead_rectifiers(run, rectifiers, limits)
    # The larger the updates, the fewer deaths it takes to blame them.
    deaths = 0.25 if ratio > 2.5 * limits.max_update_ratio and loss.fall < 0.9 else 0.6
    if any(r.dead_share > r.first_silent_share + deaths for r in killed):
        return f"{max(r.dead_share for r in killed):.0%} of a layer's ReLU units have died"
    for seen in saturations.sites.values():
        pinned = seen.share > max(limits.max_saturated_fraction, seen.first_share + 0.5)
        if pinned and not seen.is_output and ratio > 2.5 * limits.max_update_ratio:
            return f"{seen.share:.0%} of the {seen.kind} outputs at {seen.where} have saturated"
    return None


@rule(
    "lr-too-high", "optimizer", "heuristic", needs=(Run, Weights), explains=("gradient-spike",),
    requires=Capability.LOSS, plot="loss",
)  # fmt: skip
def lr_too_high(
    learning: Learning,
    matrices: Matrices,
    weights: Weights,
    ratios: UpdateRatios,
    effects: _Effects,
    overfit: Overfit | None,
    limits: Thresholds,
) -> Finding | None:
    """The updates are so large that they undo what was learned.

    Evidence:
        One update changes the typical weight matrix by a large share of its initial size, and the
        loss blows up or stays at guessing, or the units die. Or the loss stays at guessing while
        the early layers lose their gradient, or while the pre-flight could memorise its batch only
        at a lower learning rate.

    Fix:
        Divide the learning rate by ten or a hundred, and add a warm-up.

    False alarms:
        Weights that start very small make any update look large, so harm is required as well.
    """
    loss = learning.progress
    if loss is None or not ratios.by_step:
        return None
    ratio = _largest_update(learning.run, weights, ratios, loss)
    rate = max(step.rate for step in (*loss.track.first, *loss.track.typical))
    harm = _harm(effects, loss, limits, ratio) if ratio > limits.max_update_ratio else None
    trial = _preflight_at(overfit, rate)
    if harm is None and loss.is_stuck and trial and trial.needed_lower_rate:
        harm = f"{loss}, and the pre-flight could memorise one batch only at a lower learning rate"
    # A pretrained transformer collapses at updates that a fresh network would shrug off.
    may_collapse = loss.is_stuck and ratio > limits.max_update_ratio / 20
    if harm is None and may_collapse and matrices.fading(loss) > limits.max_depth_ratio:
        harm = f"the gradient no longer reaches the early layers: {loss}"
    # Large steps make weights grow. Only a penalty empties them.
    if harm is None or collapsed_matrices(learning, weights) is not None:
        return None
    lower = rate / (10 if limits.max_update_ratio < ratio < 1 else 100)
    return Finding(
        message=f"At a learning rate of {rate:.3g}, one update changes a typical weight matrix by "
        f"up to {ratio:.0%} of its initial size, and {harm}.",
        fix=f"Try a learning rate of {lower:.1g}, with a warm-up.",
        evidence={"rate": rate, "update_ratio": ratio, **loss.evidence},
    )


def _cannot_tune(run: Run, loss: Progress, trial: Overfit) -> bool:
    """Whether the whole run would not lower a pretrained model's loss on even one batch by 1%."""
    if trial.verdict != "pass" or trial.own_fall is None or run.resumed:
        return False
    steps = run.plan.steps or 10 * loss.track.count
    # No fall at all comes from steps that overshoot.
    return loss.began_trained and 0 < trial.own_fall * steps < 0.01


@rule(
    "lr-too-low", "optimizer", "heuristic", needs=(Run, Weights), min_steps=50, provisional=True,
    requires=Capability.LOSS, plot="loss",
)  # fmt: skip
def lr_too_low(
    run: Run, learning: Learning, weights: Weights, overfit: Overfit | None
) -> Finding | None:
    """The updates are too small for the run to get anywhere.

    Evidence:
        The model is no better than guessing, the learning rate is no longer rising, and at this
        pace no weight matrix would move by a good part of its size in the planned run. If the
        pre-flight ran, it must have been as slow on one batch. A pretrained model beats guessing
        anyway, so there the whole run must be too short to lower that batch's loss by 1%.

    Fix:
        Multiply the learning rate by ten or more. Rates do not carry over between optimizers.

    False alarms:
        A cautious fine-tune on a hard task, when the pre-flight is off. The finding is withdrawn
        once the loss falls.
    """
    loss = learning.progress
    if loss is None or loss.track.count < patience(run):
        return None
    rates = [step.rate for step in loss.track.typical]
    trial = _preflight_at(overfit, max(rates))
    pace = trial.own_fall if trial else None
    if rates[-1] > rates[-2] or loss.fall > 0.25 or (pace is not None and pace > 0.005):
        return None
    if not (loss.is_stuck or (trial and _cannot_tune(run, loss, trial))):
        return None
    comparable = weights.is_matrix & (weights.first_scale > 0) & (weights.updates_seen > 0)
    if not comparable.any():
        return None
    # Without a baseline, the path tells: a slow start goes straight, a converged run wanders.
    straight = weights.travel[comparable] >= 0.4 * run.age * weights.update[comparable]
    if not loss.baseline and (pace is None or straight.mean() < 0.5):
        return None
    travel = float(np.quantile(weights.travel[comparable] / weights.first_scale[comparable], 0.75))
    stretch = min(max((run.plan.steps or 0) / loss.track.count, 1.0), 10.0)
    if travel * stretch > 0.25 or (not loss.baseline and (travel > 0.02 or run.resumed)):
        return None
    return Finding(
        message=f"After {loss.track.count} steps of {loss.track.kind} at a learning rate of "
        f"{rates[-1]:.3g}, the weights have moved by {travel:.2%} of their size, and {loss}.",
        fix=f"Try a learning rate of {rates[-1] * (10 if travel > 0.02 else 100):.1g}. "
        "nnd.sweep_learning_rate(model, loader) suggests one.",
        evidence={"rate": rates[-1], "travel": travel, **loss.evidence},
        derived=True,
    )


@rule(
    "constant-clipping", "optimizer", "heuristic", needs=(Run,), min_steps=50,
    requires=Capability.LOSS, plot="norm",
)  # fmt: skip
def constant_clipping(run: Run, learning: Learning) -> Finding | None:
    """Clipping cuts down nearly every gradient.

    Evidence:
        Over 90% of the last hundred steps were above ``gradient_clip_val``. It is a warning if
        they are cut to under a tenth and the loss is not falling.

    Fix:
        Set the limit near the 90th percentile of the norm.

    False alarms:
        Under Adam a limit that always binds is common and mostly harmless, so that is
        information only.
    """
    limit, loss = run.plan.clip_norm, learning.progress
    if limit is None or loss is None:
        return None
    norms = sorted(step.norm for step in loss.track.typical)
    if norms[len(norms) // 10] <= limit:
        return None
    typical = norms[len(norms) // 2]
    # Adam divides the scale out again, until the clipped gradient nears its epsilon.
    starves = typical > limit * (1e5 if loss.track.adaptive else 10) and loss.is_stuck
    return Finding(
        severity="warning" if starves else "info",
        message=f"Nearly every step is clipped: the typical norm is {typical:.3g} and the limit "
        f"{limit:.3g}." + (f" Meanwhile {loss}." if starves else ""),
        fix=f"To clip outliers only, set gradient_clip_val={norms[len(norms) * 9 // 10]:.2g}.",
        evidence={"limit": limit, "median_norm": typical},
    )
