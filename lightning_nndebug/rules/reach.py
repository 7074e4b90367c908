"""The rule on parameters that no gradient reaches."""

from dataclasses import replace
from math import isnan

from lightning_nndebug.core.run import EMPTY, History, last
from lightning_nndebug.finding import Finding
from lightning_nndebug.names import owner
from lightning_nndebug.rules.rule import counted, place, rule, some
from lightning_nndebug.thresholds import Thresholds

_STEPS_FOR_A_CUT = 2
_STEPS_FOR_ZERO = 8
# An expert or a task head may wait this long for its first sample.
_SAMPLES_FOR_UNUSED = 21


def _has_woken(history: History, finding: Finding) -> bool:
    """Whether the parameters have a gradient by now, as after a frozen first phase."""
    norms = {n: v for samples in history.gradients.values() for n, v in samples[-1].norms.items()}
    return all(norms.get(name) for name in finding.evidence.get("parameters", [None]))


@rule(
    "no-gradient",
    "gradients",
    ("gradients", "wiring"),
    reads=("graph",),
    provisional=True,
    disproved=_has_woken,
    explains=("weights-frozen", "vanishing-gradient"),
)
def no_gradient(history: History, limits: Thresholds) -> Finding | None:
    """Trainable parameters have never received a gradient, or only zeros.

    Evidence:
        The gradient is None and the layer ran without autograd, or its output left the graph
        at a known line; or it is exactly zero on every step; or a large part of the model takes
        no part in the loss.

    Fix:
        Remove the ``detach``, ``no_grad``, NumPy round trip or hard decision, or freeze the
        layer with ``requires_grad_(False)`` if that is the intent.

    False alarms:
        A stop-gradient on purpose, on a module that is in train mode and in the optimizer, or a
        term whose weight starts at zero; the finding is withdrawn if gradients arrive later. So it
        is an error only if backward never runs. Small unused layers, such as BERT's pooler, are
        information. Idle experts, target networks and layers behind a zero initialisation are
        recognised.
    """
    assert history.wiring is not None
    parameters, graph, arrivals = history.wiring.parameters, history.graph, history.arrivals
    starved = {
        name: history.starved[name]
        for name in history.heeded(parameters)
        if name in history.starved and parameters[name].trainable
        # A gradient that arrived and was then cleared is not the graph's fault.
        if name not in (arrivals.reached if history.starved[name].is_none else arrivals.received)
    }
    if not starved:
        return None
    steps = [step for track in history.tracks for step in last(track.recent, _STEPS_FOR_ZERO)]
    if not arrivals.reached and all(step.outcome == EMPTY and isnan(step.loss) for step in steps):
        return _no_backward(history) if len(steps) >= _STEPS_FOR_ZERO else None
    reasons = {
        name: reason
        for name, seen in starved.items()
        if seen.is_none and seen.steps >= _STEPS_FOR_A_CUT and (reason := _cut(history, name))
    }
    # A teacher or a target network begins as a copy, and a fixed feature extractor is in eval mode.
    matrices = {name for name in reasons if parameters[name].is_matrix}
    is_copy = bool(matrices) and matrices <= history.twins
    on_purpose = {name for name in reasons if is_copy or parameters[name].in_eval}
    cut = [name for name in reasons if name not in on_purpose]
    if cut:
        return Finding(
            where=place(cut),
            message=f"No gradient reaches {counted(len(cut), 'trainable tensor')} ({some(cut)}): "
            f"{reasons[cut[0]]}.",
            fix="Pass use_reentrant=False to checkpoint, or remove the no_grad. If the layers are "
            "meant to stay fixed, call requires_grad_(False)."
            if owner(cut[0]) in graph.without_autograd
            else "Keep this step in differentiable torch operations. If the layers are meant to "
            "stay fixed, call requires_grad_(False).",
            evidence={"gradient": "none", "parameters": cut[:20], "cause": reasons[cut[0]]},
        )
    zero = [n for n, seen in starved.items() if not seen.is_none and seen.steps >= _STEPS_FOR_ZERO]
    if _blocks_the_input(history, zero):
        return replace(_zero(zero), derived=_is_held_at_zero(history))
    if history.rehearsal:
        return None
    idle = [
        n
        for n, seen in starved.items()
        if seen.steps >= _SAMPLES_FOR_UNUSED and n not in on_purpose
    ]
    return _unused(history, idle) if any(parameters[name].is_matrix for name in idle) else None


def _no_backward(history: History) -> Finding:
    return Finding(
        severity="error",
        message=f"In {history.age} steps, backward has never run.",
        fix="Return the loss from training_step or, in a loop of your own, call backward.",
        evidence={"gradient": "none"},
    )


def _cut(history: History, name: str) -> str | None:
    graph = history.graph
    if owner(name) in graph.without_autograd:
        return "they run with autograd off, under no_grad or in a re-entrant checkpoint"
    cut = graph.cuts.get(name) or graph.cuts.get(owner(name))
    return cut and f"their output leaves the autograd graph through {cut}"


def _blocks_the_input(history: History, zero: list[str]) -> bool:
    """Whether the zeros include the first trainable layer, which no router can leave idle."""
    assert history.wiring is not None
    order = history.graph.order
    matrices = [
        name
        for name, p in history.wiring.parameters.items()
        if p.trainable and p.is_matrix and p.in_optimizer and (owner(name) in order or not order)
    ]
    first = min(matrices, key=lambda name: order.get(owner(name), 0), default=None)
    return first in zero


def _is_held_at_zero(history: History) -> bool:
    """Whether a layer that began at zero has had a gradient, and was kept from leaving zero."""
    weights = history.weights
    if weights is None:
        return False
    is_held = (weights.updates_seen > 0) & ((weights.undone > 0) | ~weights.changed)
    return bool((weights.is_matrix & (weights.first_scale == 0) & is_held).any())


def _zero(names: list[str]) -> Finding:
    return Finding(
        where=place(names),
        message=f"The gradient of {counted(len(names), 'tensor')} ({some(names)}) has been exactly "
        "zero on every step.",
        fix="Look after these layers for an operation with no slope, such as round, sign, a clamp "
        "or a softmax over one element, or for a factor of zero.",
        evidence={"gradient": "zero", "parameters": names[:20]},
    )


def _unused(history: History, names: list[str]) -> Finding:
    assert history.wiring is not None
    parameters = history.wiring.parameters
    total = sum(p.size for p in parameters.values() if p.trainable and p.in_optimizer)
    share = sum(parameters[name].size for name in names) / total
    # A layer that ran and was thrown away is a slip; one that never ran may await its task.
    ran = any(owner(name) in history.graph.order for name in names)
    is_large = share > (0.25 if ran or not history.graph.order else 0.5)
    if is_large and not all(history.starved[name].is_none for name in names):
        return _zero(names)
    return Finding(
        severity="warning" if is_large else "info",
        where=place(names),
        message=f"{counted(len(names), 'trainable tensor')} ({some(names)}), {share:.0%} of the "
        "weights, had no effect on the loss in any sampled step.",
        fix="Use their output in the loss, or remove or freeze them.",
        evidence={"gradient": "unused", "parameters": names[:20], "share": share},
    )
