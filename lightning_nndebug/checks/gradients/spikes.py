"""What counts as a gradient spike, for the rule and for the guard alike."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from math import inf, sqrt
from statistics import median
from typing import NamedTuple

from lightning_nndebug.checks.loss.sequential import bounds
from lightning_nndebug.checks.non_finite.rules import STEPS_FOR_A_SHARE, NonFinite
from lightning_nndebug.core.facts import Fact
from lightning_nndebug.core.rule import rule
from lightning_nndebug.core.run import (
    APPLIED,
    FIRST_STEPS,
    NON_FINITE,
    SPIKE,
    Plan,
    Run,
    Step,
    Track,
    last,
)
from lightning_nndebug.finding import Finding
from lightning_nndebug.thresholds import Thresholds

_FULL_BASELINE = 20
_AFTERMATH = 5
# High norms are a new level after this many in a row, or this many in a full baseline.
_IN_A_ROW = 3
_RECURRING = 6
# The usual level is this percentile, which ordinary noise stays near and a few spikes leave alone.
_UPPER, _MIDDLE, _PERCENT = 90, 50, 100
# Norms have a heavy tail if that level, or the third largest, is so many times their median.
_WIDE_UPPER, _WIDE_THIRD = 2, 10
# How far the usual level may sink under that of the early steps, with a heavy tail and without.
_SINKS_WITH_TAIL, _SINKS = 2, 10
# The less there is to go by, the wider the margin: for one norm, for a few, and for several.
_MARGIN_OF_ONE, _MARGIN_OF_FEW, _MARGIN_OF_SEVERAL = 10.0, 3.0, 1.5
_SEVERAL = 5
# The norm, or the very next loss, is so many times lower after a spike. In a divergence it rises.
_NORM_FALLS, _LOSS_FALLS = 3, 30
# With nothing before it, a spike must dwarf what follows, or it is the start of training.
_FIRST_STEP_RATIO = 100
# A setback has lasted if it is still there in the latter half of so many steps.
_LASTING_STEPS = 50
_SETBACK = 1 / 3  # Of what the run had gained. A rare but valid batch costs less.
# The steps that Adam's mean of squared gradients remembers, at the usual beta of 0.999.
_ADAM_MEMORY = 1000
# To shrink every update by this factor for so long is to take the learning rate away.
_CRIPPLING = 3
_MOST = 0.5


@dataclass
class SavedSpike(Fact):
    """The folder of the latest spike that a guard has saved."""

    is_given = True

    capture: str | None = None


def usual_norm(norms: Sequence[float], early: Sequence[Step]) -> float:
    """The level that a spike is measured against: the upper end of the recent norms.

    Near convergence most gradients are tiny and a hard batch is a hundred times larger, yet no
    larger than the run has handled before. So the level stays near that of the early steps, and
    nearer if the norms have a heavy tail.
    """
    ordered = sorted(norms)
    if len(ordered) >= _FULL_BASELINE:
        upper, middle = (ordered[len(ordered) * p // _PERCENT] for p in (_UPPER, _MIDDLE))
        has_tail = upper > _WIDE_UPPER * middle or ordered[-3] > _WIDE_THIRD * middle
        return max(upper, _early_norm(early) / (_SINKS_WITH_TAIL if has_tail else _SINKS))
    if len(ordered) >= _SEVERAL:
        return _MARGIN_OF_SEVERAL * ordered[-2]  # The largest may be a spike itself.
    return ordered[-1] * (_MARGIN_OF_ONE if len(ordered) == 1 else _MARGIN_OF_FEW)


def _upper(values: Iterable[float]) -> float:
    ordered = sorted(values)
    return ordered[(len(ordered) - 1) * _UPPER // _PERCENT]


def _early_norm(early: Sequence[Step]) -> float:
    return _upper(step.norm for step in early) if early else 0.0


def is_spike(norm: float, track: Track, limits: Thresholds) -> bool:
    """Whether a guard should skip a step with this norm."""
    typical, high = track.typical, norm / limits.spike_ratio
    # Nearly every step ends here, without a look at the rest of the track.
    if not typical or high <= typical[-1].norm:
        return False
    latest = last(track.recent, _FULL_BASELINE)
    # Short windows count here: a level that one of them was let through at has been accepted.
    if any(step.outcome == APPLIED and high <= step.norm for step in latest[-_AFTERMATH:]):
        return False
    alike = [step.outcome == SPIKE and high <= step.norm for step in latest]
    if sum(alike[-_IN_A_ROW:]) == _IN_A_ROW or sum(alike) >= _RECURRING:
        return False
    return 0 < usual_norm([step.norm for step in typical], track.first) < high


@rule(
    "gradient-spike", "gradients", "heuristic", needs=(Run,), min_steps=_FULL_BASELINE + _AFTERMATH,
    plot="norm",
)  # fmt: skip
def gradient_spike(
    run: Run, nans: NonFinite, spike: SavedSpike, limits: Thresholds
) -> Finding | None:
    """The gradient norm of one step lay far above its usual level.

    Evidence:
        The unclipped norm against the 90th percentile of the full windows around it. The norm
        must come down again: a lasting change of level is no spike. It is a warning if it did
        lasting harm: fifty steps on, a third of what the run had gained is still lost, or the
        gradient was so large that it shrinks Adam's updates to a third for as long as Adam
        remembers it. So are frequent skips by the guard. Any other spike is information.

    Fix:
        Look in that step's batch for outliers and missing-value codes. ``GradSpikeGuard`` skips
        such steps, and with ``capture=True`` saves them.

    False alarms:
        A spike that comes with a change of task or data, which raises the loss by itself.
    """
    found: list[Finding | None] = []
    for track in run.tracks:
        found.append(_skipped(spike.capture, track, limits))
        found.append(_applied(run, nans, track, limits))
    return max(filter(None, found), key=lambda finding: finding.is_alarm, default=None)


def _batch_share(plan: Plan, step: Step) -> float:
    """The size of the step's last batch, relative to a full one."""
    ends_epoch = plan.steps_per_epoch and (step.step + 1) % plan.steps_per_epoch == 0
    if ends_epoch and plan.batch_size and plan.last_batch_size:
        return plan.last_batch_size / plan.batch_size
    return 1.0


class _Spike(NamedTuple):
    """An applied step that stands out, with the typical steps around it."""

    step: Step
    usual: float
    before: list[Step]
    after: list[Step]


def _harm(run: Run, track: Track, spike: _Spike) -> str | None:
    """What a spike has done that lasts."""
    if spike.before and (len(spike.after) >= _LASTING_STEPS or run.finished):
        sign = -1 if track.maximizes else 1
        level = _upper(sign * step.loss for step in spike.before[-_FULL_BASELINE:])
        level += _SETBACK * max(sign * track.first[0].loss - level, 0.0)
        later = spike.after[int(_MOST * len(spike.after)) :]
        if bounds([float(sign * step.loss > level) for step in later]).low > _MOST:
            was = median(step.loss for step in spike.before[-_FULL_BASELINE:])
            now = median(step.loss for step in later)
            return f"{len(spike.after)} steps later the loss was {now:.3g}, from {was:.3g} before."
    if track.adaptive and not run.plan.clips_otherwise:
        others = max(spike.usual, median([step.norm for step in spike.after] or [0.0]))
        ratio = min(spike.step.norm, run.plan.clip_norm or inf) / others
        if (shrinks := sqrt(1 + ratio**2 / _ADAM_MEMORY)) > _CRIPPLING:
            return (
                f"{track.kind} divides by the gradients that it remembers, so its updates stay "
                f"about {shrinks:.0f} times smaller for hundreds of steps."
            )
    return None


def _applied(run: Run, nans: NonFinite, track: Track, limits: Thresholds) -> Finding | None:
    spikes = [(spike, _harm(run, track, spike)) for spike in _spikes(run, track, limits)]
    if not spikes:
        return None
    (step, usual, *_), harm = max(spikes, key=lambda pair: (bool(pair[1]), pair[0].step.norm))
    # A mean over a few samples is noisy, and weighs each of them more.
    is_short = step.norm * _batch_share(run.plan, step) < limits.spike_ratio * usual
    return Finding(
        severity="warning" if harm else "info",
        message=f"At step {step.step} the gradient norm was {step.norm:.3g}, "
        f"{step.norm / usual:.0f} times its usual level, and the loss {step.loss:.3g}."
        + (f" {harm}" if harm else ""),
        fix=f"That batch held only {run.plan.last_batch_size} samples. Pass drop_last=True."
        if is_short
        else "Look in that batch for outliers or missing-value codes. Add GradSpikeGuard() "
        "to skip such steps; with capture=True it saves them.",
        evidence={"at_step": step.step, "grad_norm": step.norm, "usual": usual},
        derived=bool(nans.first_bad_step and nans.first_bad_step.step <= step.step),
    )


def _spikes(run: Run, track: Track, limits: Thresholds) -> Iterator[_Spike]:
    recent, ratio = list(track.recent), limits.spike_ratio
    # Steps whose baseline has left the track were judged while it was there.
    start = FIRST_STEPS if track.count > len(recent) else 0
    # Among the first steps, a spike's own aftermath may have raised their level.
    floor = ratio * _early_norm(track.first) / _SINKS
    # A healthy step is near the two before it, so the baseline is seldom worked out.
    norms = [0.0, 0.0, *(step.norm for step in recent)]
    jumps = [
        position
        for position, (a, b, norm) in enumerate(zip(norms, norms[1:], norms[2:], strict=False))
        if not (norm <= ratio * a and norm <= ratio * b)
        if (floor if position >= FIRST_STEPS else 0) < norm < inf
    ]
    for position in jumps:
        step = recent[position]
        if position < start or step.outcome != APPLIED:
            continue
        before = [s for s in recent[max(0, position - FIRST_STEPS) : position] if s.is_typical]
        after = [s for s in recent[position + 1 : position + FIRST_STEPS] if s.is_typical]
        if len(after) < _AFTERMATH and not run.finished:
            continue
        aftermath = [s.norm for s in after[:_AFTERMATH]] or [0.0]
        if before:
            earlier = [s.norm for s in before]
            usual = usual_norm(earlier, [s for s in track.first if s.step < step.step])
            usual = max(usual, median(earlier[-_AFTERMATH:]))
            # A bad batch may throw the weights so far that the norm never comes down again.
            is_over = step.norm > _NORM_FALLS * median(aftermath)
            is_over |= any(step.loss > _LOSS_FALLS * abs(s.loss) for s in after[:1])
        else:
            usual = max(aftermath)
            is_over = step.norm > _FIRST_STEP_RATIO * usual and run.plan.steps_per_epoch != 1
            # An outlier shows in the loss too; a sharp initialisation does not. Among several
            # players, a loss falls when another gives way.
            is_over &= len(run.tracks) == 1
            is_over &= any(step.loss > _NORM_FALLS * abs(s.loss) for s in after[:_AFTERMATH])
        if is_over and 0 < ratio * usual < step.norm:
            yield _Spike(step, usual, before, after)


def _skipped(capture: str | None, track: Track, limits: Thresholds) -> Finding | None:
    if not track.outcomes[SPIKE]:
        return None
    spikes = [step for step in track.recent if step.outcome == SPIKE]
    # The guards share one limit.
    failures = sum(step.outcome == NON_FINITE for step in track.recent)
    share = (len(spikes) + failures) / max(len(track.recent), STEPS_FOR_A_SHARE)
    latest = ""
    if spikes:
        latest = f", the latest at step {spikes[-1].step} with a norm of {spikes[-1].norm:.3g}"
    saved = (
        f"One, with its training data, is saved in {capture}."
        if capture
        else "GradSpikeGuard(capture=True) saves such steps, with their training data."
    )
    too_many = share > limits.max_skipped_fraction and len(spikes) >= failures
    return Finding(
        severity="warning" if too_many else "info",
        message=f"Steps skipped for a gradient spike: {track.outcomes[SPIKE]}{latest}. {saved}",
        fix="That is too many to be outliers. Raise max_norm, or find what is wrong with the data."
        if too_many
        else "Look in those batches for outliers or missing-value codes.",
        evidence={"skipped": track.outcomes[SPIKE], "share": share, "capture": capture},
    )
