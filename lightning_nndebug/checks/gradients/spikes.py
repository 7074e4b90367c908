"""What counts as a gradient spike, for the rule and for the guard alike."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from math import inf
from statistics import median

from lightning_nndebug.checks.loss.rules import Objective
from lightning_nndebug.checks.non_finite.rules import NonFinite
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
        upper, middle = ordered[len(ordered) * 9 // 10], ordered[len(ordered) // 2]
        has_tail = upper > 2 * middle or ordered[-3] > 10 * middle
        return max(upper, _early_norm(early) / (2 if has_tail else 10))
    # The less there is to go by, the wider the margin. The largest may be a spike itself.
    if len(ordered) >= 5:
        return 1.5 * ordered[-2]
    return ordered[-1] * (10.0 if len(ordered) == 1 else 3.0)


def _early_norm(early: Sequence[Step]) -> float:
    norms = sorted(step.norm for step in early)
    return norms[(len(norms) - 1) * 9 // 10] if norms else 0.0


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
    run: Run, objective: Objective, nans: NonFinite, spike: SavedSpike, limits: Thresholds
) -> Finding | None:
    """The gradient norm of one step lay far above its usual level.

    Evidence:
        The unclipped norm against the 90th percentile of the full windows around it. The norm
        must come down again: a lasting change of level is no spike.

    Fix:
        Look in that step's batch for outliers and missing-value codes. ``GradSpikeGuard`` skips
        such steps, and with ``capture=True`` saves them.

    False alarms:
        A rare but valid batch. A spike that the guard skipped, that clipping cut down, that an
        epoch's short last batch or a class weight accounts for, or that is marginal and has an
        ordinary loss, is information only, unless skips are frequent.
    """
    found: list[Finding | None] = []
    for track in run.tracks:
        found.append(_skipped(spike.capture, track, limits))
        found.append(_applied(run, objective, nans, track, limits))
    return max(filter(None, found), key=lambda finding: finding.is_alarm, default=None)


def _batch_share(plan: Plan, step: Step) -> float:
    """The size of the step's last batch, relative to a full one."""
    ends_epoch = plan.steps_per_epoch and (step.step + 1) % plan.steps_per_epoch == 0
    if ends_epoch and plan.batch_size and plan.last_batch_size:
        return plan.last_batch_size / plan.batch_size
    return 1.0


def _applied(
    run: Run, objective: Objective, nans: NonFinite, track: Track, limits: Thresholds
) -> Finding | None:
    spikes = list(_spikes(run, track, limits))
    if not spikes:
        return None
    step, usual = max(spikes, key=lambda pair: pair[0].norm * _batch_share(run.plan, pair[0]))
    clipped = run.plan.clip_norm is not None and step.norm < 10 * limits.spike_ratio * usual
    # An adaptive optimizer bounds the step that a large gradient takes.
    margin = limits.spike_ratio * (10 if track.adaptive else 2)
    is_hard_batch = step.norm < margin * usual and step.loss < track.first[0].loss
    is_weighted = step.norm < 3 * objective.emphasis * usual
    # A mean over a few samples is noisy, and weighs each of them more.
    is_short = step.norm * _batch_share(run.plan, step) < limits.spike_ratio * usual
    return Finding(
        severity="info" if clipped or is_hard_batch or is_weighted or is_short else "warning",
        message=f"At step {step.step} the gradient norm was {step.norm:.3g}, "
        f"{step.norm / usual:.0f} times its usual level, and the loss {step.loss:.3g}.",
        fix=f"That batch held only {run.plan.last_batch_size} samples. Pass drop_last=True."
        if is_short
        else "Look in that batch for outliers or missing-value codes. Add GradSpikeGuard() "
        "to skip such steps; with capture=True it saves them.",
        evidence={"at_step": step.step, "grad_norm": step.norm, "usual": usual},
        derived=bool(nans.first_bad_step and nans.first_bad_step.step < step.step),
    )


def _spikes(run: Run, track: Track, limits: Thresholds) -> Iterator[tuple[Step, float]]:
    """Each applied step that stands out from those before and after it, with the usual level."""
    recent, ratio = list(track.recent), limits.spike_ratio
    # Steps whose baseline has left the track were judged while it was there.
    start = FIRST_STEPS if track.count > len(recent) else 0
    # Among the first steps, a spike's own aftermath may have raised their level.
    floor = ratio * _early_norm(track.first) / 10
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
        before = [s.norm for s in recent[max(0, position - FIRST_STEPS) : position] if s.is_typical]
        after = [s.norm for s in recent[position + 1 : position + FIRST_STEPS] if s.is_typical]
        # A bad batch may throw the weights so far that the norm never comes down again. The very
        # next step still tells it from a divergence, which only grows.
        if len(before) > 1 and after and _towers_over(step, recent[position + 1], after[0]):
            usual = usual_norm(before, [s for s in track.first if s.step < step.step])
            is_outlier = step.loss > 100 * abs(track.first[0].loss)
            if 0 < (1 if is_outlier else 3) * ratio * usual < step.norm:
                yield step, usual
                continue
        around = before if len(before) >= _FULL_BASELINE else before + after
        if len(around) < _FULL_BASELINE or (len(after) < _AFTERMATH and not run.finished):
            continue
        usual = max(usual_norm(around, track.first), median(before[-_AFTERMATH:] or [0.0]))
        aftermath = after[:_AFTERMATH] or [0.0]
        # A large first gradient that dies down is the start of training, not a spike.
        stands_alone = bool(before) or (
            step.norm > 100 * max(aftermath)
            and _loss_jumped(recent, position)
            and run.plan.steps_per_epoch != 1
        )
        if stands_alone and 0 < ratio * usual < step.norm > ratio / 2 * median(aftermath):
            yield step, usual


def _towers_over(step: Step, following: Step, next_norm: float) -> bool:
    return step.norm > 3 * next_norm or step.loss > 30 * abs(following.loss)


def _loss_jumped(steps: list[Step], position: int) -> bool:
    """An outlier in the very first batch shows in the loss too; a sharp initialisation does not."""
    return any(abs(steps[position].loss) > 3 * abs(step.loss) for step in steps[position + 1 :][:3])


def _skipped(capture: str | None, track: Track, limits: Thresholds) -> Finding | None:
    if not track.outcomes[SPIKE]:
        return None
    spikes = [step for step in track.recent if step.outcome == SPIKE]
    # The guards share one limit.
    failures = sum(step.outcome == NON_FINITE for step in track.recent)
    share = (len(spikes) + failures) / max(len(track.recent), 100)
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
