"""Whether the optimizer moves the model."""

from math import inf

import numpy as np

from lightning_nndebug.backends.capability import Capability
from lightning_nndebug.checks.gradients.flow import GradientFlow
from lightning_nndebug.checks.gradients.rules import Gradients
from lightning_nndebug.checks.loss.learning import Learning, has_run_its_course
from lightning_nndebug.checks.optimizer.schedule import STEPS_AT_ZERO, Schedules, is_last_epoch
from lightning_nndebug.checks.parameters.rules import Weights, Wiring
from lightning_nndebug.core.rule import rule
from lightning_nndebug.core.run import SPIKE, Run, last
from lightning_nndebug.finding import MOST_LISTED, Finding, Severity
from lightning_nndebug.names import counted, place, some
from lightning_nndebug.thresholds import Thresholds

_UPDATES_FOR_A_VERDICT = 8  # RAdam may sit out its first five.
_EPSILON = 1e-8  # Under it, an adaptive optimizer's update shrinks with the gradient.
_MARGIN = 4  # The update is only estimated, so it must be well over the least that shows.
# Accumulation by hand keeps an optimizer waiting: the batches that are enough once the fit is
# over, once an epoch is, and in any case.
_WAIT_IN_ALL, _WAIT_PAST_AN_EPOCH, _LONGEST_WAIT = 20, 64, 512
# A rate, and a rate times a norm, that are lost in float32 beside weights of ordinary size.
_TINY_RATE, _TINY_STEP = 1e-7, 1e-6
_CHEAP_EPOCH = 100  # To idle through a longer one is a fault, whatever the rate is afterwards.
_CONVERGED_SHARE = 0.01  # Of the first gradient norm.
_MOST = 0.5
# In float32 nearly every element moves. These are the shares that mean rounding holds them back:
# of all since the start, and of all in one step.
_FEW_MOVED, _FEW_MOVING = 0.25, 0.1
_HALF_PRECISION = ("bfloat16", "float16")


def _is_half(wiring: Wiring, name: str) -> bool:
    return name in wiring.parameters and wiring.parameters[name].dtype in _HALF_PRECISION


def _names(run: Run, weights: Weights, chosen: np.ndarray) -> list[str]:
    return run.not_ignored(weights.names[position] for position in np.flatnonzero(chosen))


def _has_thawed(run: Run, weights: Weights | None, finding: Finding) -> bool:
    """Whether the tensors move by now, as after a first phase at a learning rate of zero."""
    moving = _names(run, weights, weights.update > 0) if weights else []
    return set(finding.evidence.get("parameters", [None])) <= set(moving)


@rule(
    "weights-frozen", "optimizer", "fact", needs=(Wiring,), min_steps=6, provisional=True,
    disproved=_has_thawed,
)  # fmt: skip
def weights_frozen(
    run: Run,
    learning: Learning,
    wiring: Wiring,
    flow: GradientFlow,
    gradients: Gradients,
    weights: Weights | None,
    schedules: Schedules,
    limits: Thresholds,
) -> Finding | None:
    """Gradients arrive, yet the weights do not change.

    Evidence:
        Tensors that are bit-identical after eight updates with a gradient; gradients that are
        cleared between backward and the step; updates that are undone; or an optimizer that is
        never stepped.

    Fix:
        Keep the order backward, step, zero_grad. Check each group's learning rate, and any hook
        that drops updates or loads weights.

    False alarms:
        None known at error, which is for a model in which nothing moves, or updates are undone.
        While a part stands still and the rest trains, it may be waiting for its phase, so that is
        information unless the loss is stuck. A group whose learning rate is zero to the end of the
        fit, or an optimizer that is never stepped in it, is warned of, even if that was meant.
    """
    found = _never_stepped(run, wiring, flow, gradients)
    found = found or _cleared_early(run, wiring, flow, gradients)
    if found is not None or weights is None:
        return found
    idle = not schedules.all and all(t.first and not t.recent[-1].rate for t in run.tracks)
    if idle and run.age > STEPS_AT_ZERO and not weights.changed.any():
        return _without_a_rate(run, learning, weights)
    return _unmoved(run, learning, wiring, gradients, weights, limits)


def _without_a_rate(run: Run, learning: Learning, weights: Weights) -> Finding:
    # A warm-up by hand that counts epochs keeps the rate at zero for the first.
    is_lasting = run.age > (run.plan.steps_per_epoch or inf) or run.epochs > 1 or is_last_epoch(run)
    was_lowered = any(track.given_rate for track in run.tracks)
    is_short = (run.plan.steps_per_epoch or inf) <= _CHEAP_EPOCH
    doubt: Severity = "info" if was_lowered and is_short and not learning.stuck else "warning"
    return Finding(
        severity="error" if is_lasting else doubt,
        message=f"The learning rate was 0 in the first {run.age} steps, so 0 of "
        f"{len(weights.names)} tensors changed.",
        fix="Look at the code that sets the learning rate."
        if was_lowered
        else "Give the optimizer a learning rate over zero.",
        evidence={"changed": 0, "tensors": len(weights.names)},
    )


def _never_stepped(
    run: Run, wiring: Wiring, flow: GradientFlow, gradients: Gradients
) -> Finding | None:
    wait = _WAIT_IN_ALL if run.finished else _WAIT_PAST_AN_EPOCH if run.epochs else _LONGEST_WAIT
    if run.age < wait:
        return None
    stepped = {name for samples in gradients.latest.values() for name in samples[-1]}
    for index, track in enumerate(run.tracks):
        waiting = run.not_ignored(
            name
            for name, p in wiring.parameters.items()
            if p.optimizer == index and name in flow.received and name not in stepped
        )
        if not track.count and waiting:
            # Beside another, it may be one for a later phase.
            doubt: Severity = "warning" if has_run_its_course(run) else "info"
            return Finding(
                severity=doubt if any(other.count for other in run.tracks) else "error",
                where=place(waiting),
                message=f"Gradients arrive, but in {run.age} batches optimizer {index} "
                f"({track.kind}) was never stepped.",
                fix="Call optimizer.step() after backward.",
                evidence={"optimizer": index, "batches": run.age},
            )
    return None


def _cleared_early(
    run: Run, wiring: Wiring, flow: GradientFlow, gradients: Gradients
) -> Finding | None:
    """Only of a whole optimizer: to drop a part of the gradients is a way to freeze layers."""
    absent = gradients.absent
    gone = {name for name in absent if absent[name].steps >= _UPDATES_FOR_A_VERDICT}
    held = {n: p.optimizer for n, p in wiring.parameters.items() if n in flow.received}
    working = {index for name, index in held.items() if name not in gone} - {None}
    names = run.not_ignored(n for n, index in held.items() if n in gone and index not in working)
    if not names:
        return None
    return Finding(
        severity="warning" if working else "error",
        where=place(names),
        message=f"Backward fills the gradients of {counted(len(names), 'tensor')}, but they are "
        "gone by the time of the optimizer's step.",
        fix="Call zero_grad() before backward or after step(), not between them.",
        evidence={"parameters": names[:MOST_LISTED]},
    )


def _should_show(
    run: Run, gradients: Gradients, weights: Weights, limits: Thresholds
) -> np.ndarray:
    """Per tensor, whether its latest gradient calls for an update that would count as a change.

    Behind a gain that starts at or near zero it does not, least of all during a warm-up.
    """
    sizes = dict(zip(weights.names, weights.size.tolist(), strict=True))
    expected = {}
    for index, samples in gradients.latest.items():
        track = run.tracks[index]
        if not track.typical:
            continue
        step = track.typical[-1]
        clipping = min(1.0, (run.plan.clip_norm or inf) / (step.norm or 1.0))
        for name, norm in samples[-1].items():
            gradient = clipping * (norm or 0.0) / (sizes.get(name) or 1) ** 0.5
            expected[name] = step.rate * gradient / (gradient + _EPSILON if track.adaptive else 1)
    least = np.maximum(limits.min_weight_change, np.finfo(np.float32).eps * weights.scale)
    return ~(np.array([expected.get(name, inf) for name in weights.names]) < _MARGIN * least)


def _unmoved(
    run: Run,
    learning: Learning,
    wiring: Wiring,
    gradients: Gradients,
    weights: Weights,
    limits: Thresholds,
) -> Finding | None:
    undone = _names(run, weights, weights.is_matrix & (weights.undone >= _UPDATES_FOR_A_VERDICT))
    if undone:
        return Finding(
            severity="error",
            where=place(undone),
            message=f"The optimizer moves {counted(len(undone), 'tensor')} ({some(undone)}), "
            "and before the next step something puts the old values back.",
            fix="Look for a load_state_dict, copy_ or reset that runs during training, such as an "
            "average or a target network that is copied the wrong way.",
            evidence={"parameters": undone[:MOST_LISTED]},
        )
    judged = weights.updates_seen >= _UPDATES_FOR_A_VERDICT
    # A single tensor that stops late has converged or has only rounding noise for a gradient.
    stuck = judged & (weights.stopped if weights.stopped[judged].all() else ~weights.changed)
    if stuck.any() and not weights.changed[stuck].any():
        stuck &= _should_show(run, gradients, weights, limits)
    # A rate too small to move a float32 is a matter for lr-too-low.
    is_tiny = any(0 < step.rate < _TINY_RATE for t in run.tracks for step in last(t.recent, 1))
    if is_tiny or not (stuck & weights.is_matrix).any():
        return None
    names = [name for name in _names(run, weights, stuck) if not _is_half(wiring, name)]
    if not names or any(track.outcomes[SPIKE] > _MOST * track.count for track in run.tracks):
        return None
    stopped_late = bool(weights.changed[stuck].any())
    # Updates also end once they vanish in float32, or once LBFGS has converged.
    if stopped_late and all(
        step.rate * step.norm < _TINY_STEP or step.norm < _CONVERGED_SHARE * track.first[0].norm
        for track in run.tracks
        for step in last(track.typical, 1)
    ):
        return None
    # A part may be waiting for its phase, which the run can disprove until it ends.
    was_left_out = has_run_its_course(run) and weights.rate_is_zero[stuck].any()
    doubt: Severity = "warning" if stopped_late or was_left_out or learning.stuck else "info"
    what = "have stopped changing" if stopped_late else f"did not change in {run.age} steps"
    return Finding(
        severity=doubt if weights.changed.any() else "error",
        where=place(names),
        message=f"{len(names)} of {len(weights.names)} tensors ({some(names)}) have a gradient and "
        f"{what}.",
        fix="Check the learning rate of their parameter group, and any code that clears the "
        "gradients, drops the step or loads weights during training.",
        evidence={"parameters": names[:MOST_LISTED], "changed": int(weights.changed.sum())},
    )


def _has_ground_to_a_halt(learning: Learning, weights: Weights, matrices: np.ndarray) -> bool:
    """Whether steps that were large enough at first no longer are, with the model yet to learn."""
    return bool(weights.update_share[matrices].max() < _FEW_MOVING and learning.stuck)


@rule(
    "updates-rounded-away", "optimizer", "fact", needs=(Weights, Wiring), min_steps=8,
    explains=("weights-frozen",), requires=Capability.WORKING_WEIGHTS,
)  # fmt: skip
def updates_rounded_away(
    run: Run, learning: Learning, wiring: Wiring, weights: Weights
) -> Finding | None:
    """Updates are smaller than the spacing of 16-bit weights, so they are lost.

    Evidence:
        A bfloat16 or float16 tensor has a gradient, the learning rate is no longer rising, and
        after eight updates none of its elements has moved, or only the smaller half of a matrix
        has, or few elements of the whole model have. Or the loss is stuck, and a step moves under a
        tenth of any matrix.

    Fix:
        Keep the weights in float32 with ``precision="bf16-mixed"``, or use an optimizer with
        stochastic rounding or Kahan summation.

    False alarms:
        None known.
    """
    is_half = np.array([_is_half(wiring, name) for name in weights.names])
    judged = is_half & (weights.updates_seen >= _UPDATES_FOR_A_VERDICT)
    is_rising = any(t.recent[-2].rate < t.recent[-1].rate for t in run.tracks if len(t.recent) > 1)
    if is_rising or not judged.any():
        return None
    matrices = judged & weights.is_matrix
    mostly_lost = matrices.any() and np.median(weights.moved_share[matrices]) < _FEW_MOVED
    stuck = judged & ((weights.moved_share < _FEW_MOVED) if mostly_lost else ~weights.changed)
    stuck = stuck if stuck.any() else matrices & (weights.mobile_share < _MOST)
    names = _names(run, weights, stuck)
    share = float(weights.moved_share[stuck].mean()) if names else 0.0
    moved = f"only {share:.0%} of the elements have" if share else "no element has"
    if not names and matrices.any() and _has_ground_to_a_halt(learning, weights, matrices):
        names, share = _names(run, weights, matrices), float(weights.update_share[matrices].mean())
        moved = f"only {share:.0%} of the elements, in the latest step, have"
    if not names:
        return None
    return Finding(
        where=place(names),
        message=f"In {counted(len(names), '16-bit tensor')} ({some(names)}) {moved} moved despite "
        "a gradient: the updates are under half the spacing of the weights.",
        fix='Use precision="bf16-mixed", which keeps the weights in float32.',
        evidence={"parameters": names[:MOST_LISTED], "moved_share": share},
    )
