"""Rules on the size of the learning rate."""

from itertools import pairwise
from math import inf

import numpy as np

from lightning_nndebug.core.run import History, last
from lightning_nndebug.facts.run import Overfit
from lightning_nndebug.finding import Finding
from lightning_nndebug.rules.activations import dead_rectifiers
from lightning_nndebug.rules.course import collapsed_matrices
from lightning_nndebug.rules.gradients import fading
from lightning_nndebug.rules.progress import Progress, progress, verdict_step
from lightning_nndebug.rules.rule import rule
from lightning_nndebug.thresholds import Thresholds


def _largest_update(history: History, run: Progress) -> float:
    """The largest sampled update before any outlier batch, whose damage is not the rate's fault."""
    steps = sorted({*run.track.first, *run.track.typical})
    end, usual = inf, 0.0
    for before, step in pairwise(steps):
        usual = max(usual, before.norm)
        leaps = step.norm > 20 * usual or step.loss > 100 * abs(run.start)
        if leaps and before.loss < run.start + 0.5 * abs(run.start):
            end = step.step
            has_learned = before.loss < run.start - 0.5 * abs(run.start)
            if has_learned and end > steps[0].step + 10 and before.rate <= 2 * steps[0].rate:
                return 0.0  # This rate has been shown to work.
            break
    ratios = [ratio for step, ratio in history.update_ratios if step < end]
    if not run.track.adaptive and not history.plan.clips_otherwise:
        # Under SGD the norm gives the size of every update, also between samples.
        cap, size = history.plan.clip_norm or inf, _first_norm(history)
        ratios += [s.rate * min(s.norm, cap) / size for s in steps if s.step < end]
    return max(ratios, default=0.0)


def _preflight_at(history: History, rate: float) -> Overfit | None:
    """The pre-flight's result, unless a scheduler has made the real rate a very different one."""
    trial = history.overfit
    return trial if trial is not None and trial.rate / 3 < rate < trial.rate * 3 else None


def _first_norm(history: History) -> float:
    assert history.weights is not None
    return float(np.sqrt(history.weights.size @ np.square(history.weights.first_scale))) or inf


def _harm(history: History, run: Progress, limits: Thresholds, ratio: float) -> str | None:
    """What the large updates did, if they did anything."""
    if (history.ruined or history.first_bad_step) and run.now > run.start + 10 * abs(run.start):
        return f"the loss rose from {run.start:.3g} to {run.now:.3g} and then overflowed"
    peak = max(step.loss for step in (*run.track.first, *run.track.typical))
    if run.track.count >= 5 and min(
        s.loss for s in last(run.track.typical, 3)
    ) > run.start + 9 * abs(run.start):
        return f"the loss rose from {run.start:.3g} to {peak:.3g}"
    level = max(run.start, run.track.first[0].loss)
    surged = peak > level + abs(level)
    # Targets far from zero take large first updates, and some steps to settle from them.
    is_settling = run.fall > 0.75 and run.track.count < 3 * run.patience
    is_huge = ratio > 5 * limits.max_update_ratio and not is_settling
    if run.is_stalled and (surged or (is_huge and not run.beats_guessing)):
        return f"{run}, with a peak of {peak:.3g}"
    levels = [point.loss for point in run.track.curve]
    if len(levels) > 3 and min(levels[-2:]) > min(levels) + max(
        abs(min(levels)), 0.1 * abs(run.start)
    ):
        return f"the loss has climbed from {min(levels):.3g} back to {levels[-1]:.3g}"
    killed = dead_rectifiers(history, limits)
    # The larger the updates, the fewer deaths it takes to blame them.
    deaths = 0.25 if ratio > 2.5 * limits.max_update_ratio and run.fall < 0.9 else 0.6
    if any(r.dead_share > r.first_silent_share + deaths for r in killed):
        return f"{max(r.dead_share for r in killed):.0%} of a layer's ReLU units have died"
    for seen in history.squashings.values():
        pinned = seen.share > max(limits.max_saturated_fraction, seen.first_share + 0.5)
        if pinned and not seen.is_output and ratio > 2.5 * limits.max_update_ratio:
            return f"{seen.share:.0%} of the {seen.kind} outputs at {seen.where} have saturated"
    return None


@rule(
    "lr-too-high",
    "optimizer",
    ("steps", "weights"),
    reads=("non_finite",),
    explains=("gradient-spike",),
)
def lr_too_high(history: History, limits: Thresholds) -> Finding | None:
    """The updates are so large that they undo what was learned.

    Evidence:
        One update changes the typical weight matrix by a large share of its initial size, and the
        loss blows up or stays at guessing, or the units die. Or the loss stays at guessing while
        the early layers lose their gradient, or while the pre-flight could memorise its batch only
        at a lower rate.

    Fix:
        Divide the rate by ten or a hundred, and add a warm-up.

    False alarms:
        Weights that start very small make any update look large, so harm is required as well.
    """
    run = progress(history)
    if run is None or not history.update_ratios:
        return None
    ratio = _largest_update(history, run)
    rate = max(step.rate for step in (*run.track.first, *run.track.typical))
    harm = _harm(history, run, limits, ratio) if ratio > limits.max_update_ratio else None
    trial = _preflight_at(history, rate)
    if harm is None and run.is_stalled and trial and trial.needed_lower_rate:
        harm = f"{run}, and the pre-flight could memorise one batch only at a lower rate"
    # A pretrained transformer collapses at updates that a fresh network would shrug off.
    is_sizeable = ratio > limits.max_update_ratio / 20
    if harm is None and is_sizeable and run.is_stalled and fading(history) > limits.max_depth_ratio:
        harm = f"the gradient no longer reaches the early layers: {run}"
    # Large steps make weights grow. Only a penalty empties them.
    if harm is None or collapsed_matrices(history) is not None:
        return None
    lower = rate / (10 if limits.max_update_ratio < ratio < 1 else 100)
    return Finding(
        message=f"At a rate of {rate:.3g}, one update changes a typical weight matrix by up to "
        f"{ratio:.0%} of its initial size, and {harm}.",
        fix=f"Try a rate of {lower:.1g}, with a warm-up.",
        evidence={"rate": rate, "update_ratio": ratio, **run.evidence},
    )


def _cannot_tune(history: History, run: Progress, trial: Overfit) -> bool:
    """Whether the whole run would not lower a pretrained model's loss on even one batch by 1%."""
    if trial.verdict != "pass" or trial.own_fall is None or history.resumed:
        return False
    steps = history.plan.steps or 10 * run.track.count
    # No fall at all comes from steps that overshoot.
    return run.began_trained and 0 < trial.own_fall * steps < 0.01


@rule("lr-too-low", "optimizer", ("steps", "weights"), min_steps=50, provisional=True)
def lr_too_low(history: History, limits: Thresholds) -> Finding | None:
    """The updates are too small for the run to get anywhere.

    Evidence:
        The model is no better than guessing, the rate is no longer rising, and at this pace no
        weight matrix would move by a good part of its size in the planned run. If the pre-flight
        ran, it must have been as slow on one batch. A pretrained model beats guessing anyway, so
        there the whole run must be too short to lower that batch's loss by 1%.

    Fix:
        Multiply the rate by ten or more. Rates do not carry over between optimizers.

    False alarms:
        A cautious fine-tune on a hard task, when the pre-flight is off. The finding is withdrawn
        once the loss falls.
    """
    run, weights = progress(history), history.weights
    assert weights is not None
    if run is None or run.track.count < verdict_step(history, 100, 0.1, 1000):
        return None
    rates = [step.rate for step in run.track.typical]
    trial = _preflight_at(history, max(rates))
    pace = trial.own_fall if trial else None
    if rates[-1] > rates[-2] or run.fall > 0.25 or (pace is not None and pace > 0.005):
        return None
    if not (run.is_stalled or (trial and _cannot_tune(history, run, trial))):
        return None
    comparable = weights.is_matrix & (weights.first_scale > 0) & (weights.updates_seen > 0)
    if not comparable.any():
        return None
    # Without a baseline, the path tells: a slow start goes straight, a converged run wanders.
    straight = weights.travel[comparable] >= 0.4 * history.age * weights.update[comparable]
    if not run.baseline and (pace is None or straight.mean() < 0.5):
        return None
    travel = float(np.quantile(weights.travel[comparable] / weights.first_scale[comparable], 0.75))
    stretch = min(max((history.plan.steps or 0) / run.track.count, 1.0), 10.0)
    if travel * stretch > 0.25 or (not run.baseline and (travel > 0.02 or history.resumed)):
        return None
    return Finding(
        message=f"After {run.track.count} steps of {run.track.kind} at a rate of {rates[-1]:.3g}, "
        f"the weights have moved by {travel:.2%} of their size, and {run}.",
        fix=f"Try a rate of {rates[-1] * (10 if travel > 0.02 else 100):.1g}. "
        "nnd.sweep_learning_rate(model, loader) suggests one.",
        evidence={"rate": rates[-1], "travel": travel, **run.evidence},
        derived=True,
    )


@rule("constant-clipping", "optimizer", ("steps",), min_steps=50)
def constant_clipping(history: History, limits: Thresholds) -> Finding | None:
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
    limit, run = history.plan.clip_norm, progress(history)
    if limit is None or run is None:
        return None
    norms = sorted(step.norm for step in run.track.typical)
    if norms[len(norms) // 10] <= limit:
        return None
    typical = norms[len(norms) // 2]
    # Adam divides the scale out again, until the clipped gradient nears its epsilon.
    starves = typical > limit * (1e5 if run.track.adaptive else 10) and run.is_stalled
    return Finding(
        severity="warning" if starves else "info",
        message=f"Nearly every step is clipped: the typical norm is {typical:.3g} and the limit "
        f"{limit:.3g}." + (f" Meanwhile {run}." if starves else ""),
        fix=f"To clip outliers only, set gradient_clip_val={norms[len(norms) * 9 // 10]:.2g}.",
        evidence={"limit": limit, "median_norm": typical},
    )
