"""Whether the optimizer moves the model."""

from itertools import pairwise
from math import inf

import numpy as np

from lightning_nndebug.backends.capability import Capability
from lightning_nndebug.checks.gradients.flow import GradientFlow
from lightning_nndebug.checks.gradients.rules import Gradients
from lightning_nndebug.checks.loss.learning import Learning
from lightning_nndebug.checks.optimizer.schedule import Schedules
from lightning_nndebug.checks.parameters.rules import Weights, Wiring
from lightning_nndebug.core.rule import rule
from lightning_nndebug.core.run import SPIKE, Run, last
from lightning_nndebug.finding import Finding
from lightning_nndebug.names import counted, place, some
from lightning_nndebug.thresholds import Thresholds

_UPDATES_FOR_A_VERDICT = 5
_EPSILON = 1e-8  # Under it, an adaptive optimizer's update shrinks with the gradient.
_MARGIN = 4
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
    wiring: Wiring,
    flow: GradientFlow,
    gradients: Gradients,
    weights: Weights | None,
    schedules: Schedules,
    limits: Thresholds,
) -> Finding | None:
    """Gradients arrive, yet the weights do not change.

    Evidence:
        Tensors that are bit-identical after five updates with a gradient; gradients that are
        cleared between backward and the step; updates that are undone; or an optimizer that is
        never stepped.

    Fix:
        Keep the order backward, step, zero_grad. Check each group's learning rate, and any hook
        that drops updates or loads weights.

    False alarms:
        A group whose learning rate is zero on purpose, or an optimizer for a later phase; the
        finding is withdrawn once it moves. So it is an error only if nothing moves or updates are
        undone. Frozen layers, a scheduler that holds a group at zero, LoRA's zero start and updates
        that are too small to show, as behind a gain that starts near zero, are recognised.
    """
    found = _never_stepped(run, wiring, flow, gradients) or _cleared_early(run, flow, gradients)
    if found is not None or weights is None:
        return found
    idle = not schedules.all and all(t.first and not t.first[-1].rate for t in run.tracks)
    if idle and run.age >= 9 and not weights.changed.any():
        return Finding(
            severity="error",
            message=f"The learning rate is 0, so 0 of {len(weights.names)} tensors changed.",
            fix="Give the optimizer a learning rate over zero.",
            evidence={"changed": 0, "tensors": len(weights.names)},
        )
    return _unmoved(run, wiring, gradients, weights, limits)


def _never_stepped(
    run: Run, wiring: Wiring, flow: GradientFlow, gradients: Gradients
) -> Finding | None:
    # Accumulation by hand, or an optimizer for a later phase, may keep one waiting.
    if run.age < (20 if run.finished else 64 if run.epochs else 512):
        return None
    stepped = {name for samples in gradients.latest.values() for name in samples[-1]}
    for index, track in enumerate(run.tracks):
        waiting = run.not_ignored(
            name
            for name, p in wiring.parameters.items()
            if p.optimizer == index and name in flow.received and name not in stepped
        )
        if not track.count and waiting:
            return Finding(
                severity="warning" if any(other.count for other in run.tracks) else "error",
                where=place(waiting),
                message=f"Gradients arrive, but in {run.age} batches optimizer {index} "
                f"({track.kind}) was never stepped.",
                fix="Call optimizer.step() after backward.",
                evidence={"optimizer": index, "batches": run.age},
            )
    return None


def _cleared_early(run: Run, flow: GradientFlow, gradients: Gradients) -> Finding | None:
    names = run.not_ignored(
        name
        for name, seen in gradients.absent.items()
        if seen.steps >= _UPDATES_FOR_A_VERDICT and name in flow.received
    )
    # Some hooks drop part of the gradients on purpose, to freeze a layer for a while.
    if not names or len(names) < len(flow.received) / 2:
        return None
    return Finding(
        severity="error" if len(names) == len(flow.received) else "warning",
        where=place(names),
        message=f"Backward fills the gradients of {counted(len(names), 'tensor')}, but they are "
        "gone by the time of the optimizer's step.",
        fix="Call zero_grad() before backward or after step(), not between them.",
        evidence={"parameters": names[:20]},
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
    run: Run, wiring: Wiring, gradients: Gradients, weights: Weights, limits: Thresholds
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
            evidence={"parameters": undone[:20]},
        )
    judged = weights.updates_seen >= _UPDATES_FOR_A_VERDICT
    # A single tensor that stops late has converged or has only rounding noise for a gradient.
    stuck = judged & (weights.stopped if weights.stopped[judged].all() else ~weights.changed)
    if stuck.any() and not weights.changed[stuck].any():
        stuck &= _should_show(run, gradients, weights, limits)
    # A rate too small to move a float32 is a matter for lr-too-low.
    is_tiny = any(0 < step.rate < 1e-7 for track in run.tracks for step in last(track.recent, 1))
    if is_tiny or not (stuck & weights.is_matrix).any():
        return None
    names = [name for name in _names(run, weights, stuck) if not _is_half(wiring, name)]
    if not names or any(track.outcomes[SPIKE] > track.count / 2 for track in run.tracks):
        return None
    stopped_late = bool(weights.changed[stuck].any())
    # Updates also end once they vanish in float32, or once LBFGS has converged.
    if stopped_late and all(
        step.rate * step.norm < 1e-6 or step.norm < track.first[0].norm / 100
        for track in run.tracks
        for step in last(track.typical, 1)
    ):
        return None
    return Finding(
        severity="warning" if weights.changed.any() else "error",
        where=place(names),
        message=f"{len(names)} of {len(weights.names)} tensors ({some(names)}) have a gradient and "
        f"{'have stopped changing' if stopped_late else 'have not changed by a single bit'}.",
        fix="Check the learning rate of their parameter group, and any code that clears the "
        "gradients, drops the step or loads weights during training.",
        evidence={"parameters": names[:20], "changed": int(weights.changed.sum())},
    )


def _has_ground_to_a_halt(learning: Learning, weights: Weights, matrices: np.ndarray) -> bool:
    """Whether steps that were large enough at first no longer are, with the model yet to learn."""
    loss = learning.stuck
    if loss is None or not loss.baseline or loss.is_learning or loss.track.count < 100:
        return False
    return bool(weights.update_share[matrices].max() < 0.1)


@rule(
    "updates-rounded-away", "optimizer", "heuristic", needs=(Weights, Wiring), min_steps=8,
    explains=("weights-frozen",), requires=Capability.WORKING_WEIGHTS,
)  # fmt: skip
def updates_rounded_away(
    run: Run, learning: Learning, wiring: Wiring, weights: Weights
) -> Finding | None:
    """Updates are smaller than the spacing of 16-bit weights, so they are lost.

    Evidence:
        A bfloat16 or float16 tensor has a gradient, the learning rate is no longer rising, and
        after eight updates none of its elements has moved, or only the smaller half of a matrix
        has, or few elements of the whole model have. Or the loss is stuck at guessing, and a step
        moves under a tenth of any matrix.

    Fix:
        Keep the weights in float32 with ``precision="bf16-mixed"``, or use an optimizer with
        stochastic rounding or Kahan summation.

    False alarms:
        None known.
    """
    is_half = np.array([_is_half(wiring, name) for name in weights.names])
    judged = is_half & (weights.updates_seen >= 8)
    is_rising = any(a.rate < b.rate for t in run.tracks for a, b in pairwise(last(t.recent, 2)))
    if is_rising or not judged.any():
        return None
    matrices = judged & weights.is_matrix
    mostly_lost = matrices.any() and np.median(weights.moved_share[matrices]) < 0.25
    stuck = judged & ((weights.moved_share < 0.25) if mostly_lost else ~weights.changed)
    stuck = stuck if stuck.any() else matrices & (weights.mobile_share < 0.5)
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
        evidence={"parameters": names[:20], "moved_share": share},
    )
