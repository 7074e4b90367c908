"""What counts as a gradient spike, for the rule and for the guard alike."""

from collections.abc import Sequence
from statistics import median

from lightning_nndebug.finding import Finding
from lightning_nndebug.record import APPLIED, SPIKE, History, Step, Track, last
from lightning_nndebug.rules.rule import rule
from lightning_nndebug.thresholds import Thresholds

_FULL_BASELINE = 20
_AFTERMATH = 5
# This many high norms in a row are a new level.
_LASTING = 3


def usual_norm(norms: Sequence[float], track: Track) -> float:
    """The level that a spike is measured against: the upper end of the recent norms.

    Near convergence most gradients are tiny and a hard batch is a hundred times larger, yet no
    larger than the run has handled before. So the level stays near the run's own typical norm.
    """
    ordered = sorted(norms)
    if len(ordered) < _FULL_BASELINE:
        return ordered[-1] * (3.0 if len(ordered) < 5 else 1.5)
    earlier = median(point.norm for point in track.curve[:5]) if track.curve else 0.0
    return max(ordered[len(ordered) * 9 // 10], earlier / 2)


def is_spike(norm: float, track: Track, limits: Thresholds) -> bool:
    """Whether a guard should skip a step with this norm."""
    typical = track.typical
    # Nearly every step ends here, without a look at the rest of the history.
    if len(typical) < 2 or norm <= limits.spike_ratio * typical[-1].norm:
        return False
    if all(step.outcome == SPIKE for step in last(track.recent, _LASTING - 1)):
        return False
    return 0 < limits.spike_ratio * usual_norm([step.norm for step in typical], track) < norm


@rule("gradient-spike", "gradients", ("steps",), min_steps=_FULL_BASELINE + _AFTERMATH)
def gradient_spike(history: History, limits: Thresholds) -> Finding | None:
    """The gradient norm of one step lay far above its usual level.

    Evidence:
        The unclipped norm against the 90th percentile of the full windows around it. The norm
        must come down again: a lasting change of level is no spike.

    Fix:
        Look in that step's batch for outliers and missing-value codes. ``GradSpikeGuard`` skips
        such steps and saves them.

    False alarms:
        A rare but valid batch. A spike that the guard skipped, or that clipping cut down, is
        information only, unless such steps are frequent.
    """
    for track in history.tracks:
        if track.outcomes[SPIKE]:
            return _skipped(history, track, limits)
        found = _find(history, track, limits)
        if found is not None:
            step, usual = found
            clipped = (
                history.plan.clip_norm is not None and step.norm < 10 * limits.spike_ratio * usual
            )
            return Finding(
                severity="info" if clipped else "warning",
                message=f"At step {step.step} the gradient norm was {step.norm:.3g}, "
                f"{step.norm / usual:.0f} times its usual level, and the loss {step.loss:.3g}.",
                fix="Look in that batch for outliers or missing-value codes. Add GradSpikeGuard() "
                "to skip and save such steps.",
                evidence={"at_step": step.step, "grad_norm": step.norm, "usual": usual},
            )
    return None


def _find(history: History, track: Track, limits: Thresholds) -> tuple[Step, float] | None:
    # Rules run at least every 250 steps, so every step is looked at.
    recent = last(track.recent, min(track.count // 5 + 60, 300))
    if len(track.typical) < _FULL_BASELINE:
        return None
    middle = track.typical[-1].norm, track.typical[-2].norm, track.typical[-3].norm
    floor = min(middle) * limits.spike_ratio
    candidates = [
        i for i, step in enumerate(recent) if step.norm > floor and step.outcome == APPLIED
    ]
    for position in sorted(candidates, key=lambda i: -recent[i].norm)[:3]:
        step = recent[position]
        before = [s.norm for s in recent[max(0, position - 100) : position] if s.is_typical]
        after = [s.norm for s in recent[position + 1 : position + 100] if s.is_typical]
        if not step.full or len(after) < _AFTERMATH or step.norm == float("inf"):
            continue
        # A large first gradient that dies down is the start of training, not a spike.
        around = before if len(before) >= _FULL_BASELINE else before + after
        usual = max(usual_norm(around, track), median(before[-5:] or [0.0]))
        returned = step.norm > limits.spike_ratio / 2 * median(after[:_AFTERMATH])
        if (
            returned
            and 0 < limits.spike_ratio * usual < step.norm
            and (before or _is_alone(step, after))
        ):
            return step, usual
    return None


def _is_alone(step: Step, after: list[float]) -> bool:
    return step.norm > 100 * max(after[:_AFTERMATH])


def _skipped(history: History, track: Track, limits: Thresholds) -> Finding:
    spikes = [step for step in track.recent if step.outcome == SPIKE]
    share = len(spikes) / max(len(track.recent), 100)
    latest = (
        f", the latest at step {spikes[-1].step} with a norm of {spikes[-1].norm:.3g}"
        if spikes
        else ""
    )
    saved = f" One is saved in {history.spike_capture}." if history.spike_capture else ""
    too_many = share > limits.max_skipped_fraction
    return Finding(
        severity="warning" if too_many else "info",
        message=f"Steps skipped for a gradient spike: {track.outcomes[SPIKE]}{latest}.{saved}",
        fix="That is too many to be outliers. Raise max_norm, or find what is wrong with the data."
        if too_many
        else "Look in those batches for outliers or missing-value codes.",
        evidence={
            "skipped": track.outcomes[SPIKE],
            "share": share,
            "capture": history.spike_capture,
        },
    )
