"""The rule on NaN and infinity."""

from dataclasses import dataclass, field
from math import isfinite
from typing import Any

from lightning_nndebug.core.facts import Fact
from lightning_nndebug.core.rule import rule
from lightning_nndebug.core.run import APPLIED, EMPTY, NON_FINITE, OVERFLOW, SPIKE, Run, Track
from lightning_nndebug.finding import MOST_LISTED, Finding, Severity
from lightning_nndebug.names import owner, some
from lightning_nndebug.thresholds import Thresholds

# Under 1, scaling pushes gradients towards underflow: overflow is no longer what it cures.
COLLAPSED_SCALE = 1.0
# A share of skipped steps is taken of this many at least, or one early skip would be too many.
STEPS_FOR_A_SHARE = 100
# A norm or a loss this many times the first, in the last few steps, is a run that has blown up.
_BLOWN_UP, _RISEN, _LAST_FEW = 100, 5, 3
_GENERAL_FIX = (
    "Check the batch for NaN, and the step for a log, sqrt or division at zero. If the loss rose "
    "first, lower the learning rate."
)
_LOSS_FIX = (
    "Look for a term of the loss that is a mean over nothing, as when every target is ignored: "
    "leave it out of such batches, or divide a sum by the count clamped to at least 1."
)
_MOVED = "The optimizer had moved the weights before its closure, and they stay so."
_NOT_SKIPPED = {
    APPLIED: "The step was applied, since it could not harm the weights.",
    "repaired": "Your own code had made them so, and the step was applied.",
    OVERFLOW: "The loss scaler skipped the step.",
}


@dataclass
class BadStep:
    """A step whose loss, gradients or update were not finite.

    Attributes:
        tensors: The parameters whose gradient or value is not finite, nearest the loss first.
        origin: A sentence on the first culprit, from running the step again.
        capture: The folder in which the step was saved.
    """

    step: int
    loss: float | None
    tensors: list[str]
    of: int
    in_weights: bool = False
    ranks: list[int] = field(default_factory=list)
    where: str | None = None
    origin: str | None = None
    fix: str | None = None
    capture: str | None = None
    evidence: dict[str, Any] = field(default_factory=dict)


@dataclass
class NonFinite(Fact):
    """What ``NonFiniteGuard`` has met: the step that it reports, and weights beyond repair."""

    missing = "no optimizer step was taken"
    is_given = True

    first_bad_step: BadStep | None = None
    ruined: BadStep | None = None


def failures_in_a_row(track: Track) -> int:
    """The latest steps that were not finite, leaving out a loss scaler's search for its scale."""
    count = 0
    for step in reversed(track.recent):
        is_collapse = step.outcome == OVERFLOW and step.scale < COLLAPSED_SCALE
        if step.outcome == NON_FINITE or is_collapse:
            count += 1
        elif step.outcome != EMPTY:
            break
    return count


@rule(
    "non-finite", "gradients", "fact", needs=(NonFinite,), harms=False, escalates=True,
    works="without an optimizer", plot="norm",
)  # fmt: skip
def non_finite(run: Run, nans: NonFinite, limits: Thresholds) -> Finding | None:
    """A loss, a gradient or a weight is NaN or infinite.

    Evidence:
        The loss and the gradient norm of every step, and the weights on sampled steps. The first
        skipped step is run again on a copy, to find the operation that began it. Frequent skips, a
        collapsed loss scale, ruined weights and NaN left in a buffer are errors.

    Fix:
        Mend the operation or the sample that the finding names. With ``capture=True`` the guard
        saves the step, and ``nndebug replay`` repeats it.

    False alarms:
        None known. A loss scaler's routine overflows and ``-inf`` in masks are recognised.
    """
    bad = nans.ruined or nans.first_bad_step
    if bad is None:
        return None
    severity: Severity = "error"
    track = max(
        run.tracks,
        key=lambda t: (failures_in_a_row(t), t.outcomes[NON_FINITE], t.outcomes[OVERFLOW]),
    )
    failures = sum(step.outcome == NON_FINITE for step in track.recent)
    skipped = failures + sum(step.outcome == SPIKE for step in track.recent)
    tolerated = limits.max_skipped_fraction * max(len(track.recent), STEPS_FOR_A_SHARE)
    in_a_row = failures_in_a_row(track)
    spoiled = bad.evidence.get("buffers_spoiled")
    is_in_doubt = bad.evidence.keys() & {"weights_unchecked", "weights_moved"}
    is_intact = not (spoiled or is_in_doubt or bad.evidence.get("stage") == "weight")
    if bad.in_weights:
        outcome = "Skipping cannot undo that."
    elif track.recent and 0 < track.recent[-1].scale < COLLAPSED_SCALE:
        outcome = f"The loss scale has collapsed to {track.recent[-1].scale:.2g}."
    elif in_a_row >= limits.max_consecutive_skips:
        kept = "; the weights are those from before" if is_intact else ""
        outcome = f"{in_a_row} steps in a row were skipped{kept}."
    elif failures > skipped - failures and skipped > tolerated:
        outcome = f"{skipped} of the last {len(track.recent)} steps were skipped."
    else:
        severity = "error" if spoiled else "warning"
        what = "The step was" if track.outcomes[NON_FINITE] == 1 else "Such steps were"
        outcome = f"{what} skipped{', and the weights are intact' * is_intact}."
        if "outcome" in bad.evidence:
            outcome = _NOT_SKIPPED.get(bad.evidence["outcome"], "")
    sentences = [_symptom(bad), bad.origin, outcome]
    if bad.evidence.get("weights_moved"):
        sentences.append(_MOVED)
    if mended := bad.evidence.get("buffers_put_back"):
        sentences.append(f"NaN had reached {some(mended)}, which went back to the values before.")
    if spoiled:
        sentences.append(f"NaN is left in {some(spoiled)}, which could not be put back.")
    if bad.capture:
        sentences.append(f"Step {bad.step}, with its training data, is saved in {bad.capture}.")
    elif track.outcomes[NON_FINITE]:
        sentences.append("NonFiniteGuard(capture=True) saves such a step, with its training data.")
    return Finding(
        severity=severity,
        where=bad.where or _nearest_place(bad),
        message=" ".join(filter(None, sentences)),
        fix=bad.fix or (_LOSS_FIX if bad.evidence.get("outcome") == APPLIED else _GENERAL_FIX),
        evidence={
            "at_step": bad.step,
            "tensors": bad.tensors[:MOST_LISTED],
            "ranks": bad.ranks,
            "skipped": track.outcomes[NON_FINITE],
            "capture": bad.capture,
            **bad.evidence,
        },
        derived=_follows_divergence(track, bad),
    )


def _nearest_place(bad: BadStep) -> str | None:
    """The tensors hint at the place if no origin is known and not all of them are spoiled."""
    if "stage" in bad.evidence or not bad.tensors:
        return None
    is_local = bad.in_weights or len(bad.tensors) < bad.of
    return owner(bad.tensors[0]) or bad.tensors[0] if is_local else None


def _symptom(bad: BadStep) -> str:
    ranks = f" on rank {', '.join(map(str, bad.ranks))}" if bad.ranks else ""
    opening, share = f"At step {bad.step}{ranks},", f"{len(bad.tensors)} of {bad.of}"
    if bad.in_weights:
        return f"{opening} {share} weight tensors are not finite."
    if bad.evidence.get("stage") == "update":
        return f"{opening} {share} weight tensors were about to become NaN or infinite."
    if bad.evidence.get("outcome") == "no-update":
        return f"By step {bad.step}, a forward pass that led to no update was not finite."
    loss = "" if bad.loss is None else f"the loss was {bad.loss:.3g} and "
    if not bad.tensors:
        return f"{opening} {loss}the gradients were finite."
    return f"{opening} {loss}{share} gradients were not finite."


def _follows_divergence(track: Track, bad: BadStep) -> bool:
    """Whether the run had already blown up, so that the NaN is only how it ended."""
    before = [step for step in track.recent if step.step < bad.step and isfinite(step.norm)]
    if not before or not track.first or bad.evidence.get("stage") == "input":
        return False
    first = track.first[0]
    # The very first updates may leave no finite step to show it.
    is_at_once = len(before) <= _LAST_FEW and bad.loss is not None and not isfinite(bad.loss)
    return (is_at_once and failures_in_a_row(track) > 1) or any(
        step.norm > _BLOWN_UP * max(first.norm, 1.0) or step.loss > _RISEN * abs(first.loss) > 0
        for step in before[-_LAST_FEW:]
    )
