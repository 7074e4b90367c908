"""Whether gradients reach the parameters, are used by an optimizer, and are cleared."""

import re
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from math import isnan

from lightning_nndebug.backends.capability import Capability
from lightning_nndebug.checks.gradients.rules import Gradients
from lightning_nndebug.checks.loss.learning import has_run_its_course
from lightning_nndebug.checks.parameters.rules import Graph, InitialWeights, Weights, Wiring
from lightning_nndebug.core.facts import Fact
from lightning_nndebug.core.rule import rule
from lightning_nndebug.core.run import EMPTY, Run, last
from lightning_nndebug.finding import MOST_LISTED, Finding, Severity
from lightning_nndebug.names import counted, owner, place, some

_STEPS_FOR_A_CUT = 2
_STEPS_FOR_ZERO = 8
# An expert or a task head may wait this long for its first sample.
_SAMPLES_FOR_UNUSED = 21
# A pooler or a spare head of a stock model holds less of the weights.
_LARGE_SHARE = 0.25
_MOST = 0.5  # A library's model may run a large branch that only some of its options use.
# A loop may leave out the first clearing or two, as when it accumulates from an odd start.
_STEPS_PILED_UP = 3


@dataclass
class GradientFlow(Fact):
    """What backward delivered to the parameters in the opening steps.

    Attributes:
        reached: Parameters that got a gradient.
        received: Those for which it was not all zeros.
        piled_up: Per parameter, its steps on a gradient that was not cleared since its last.
    """

    missing = "gradients do not pass through the parameters here"

    reached: set[str] = field(default_factory=set)
    received: set[str] = field(default_factory=set)
    piled_up: Counter[str] = field(default_factory=Counter)


def _has_woken(gradients: Gradients, finding: Finding) -> bool:
    """Whether the parameters have a gradient by now, as after a frozen first phase."""
    norms = {n: v for samples in gradients.latest.values() for n, v in samples[-1].items()}
    return all(norms.get(name) for name in finding.evidence.get("parameters", [None]))


def _is_cut(finding: Finding) -> bool:
    """Small or dead activations give zeros. Only a cut graph gives None."""
    return finding.evidence.get("gradient") == "none"


@rule(
    "no-gradient", "gradients", "fact", needs=(Gradients, Wiring), provisional=True,
    disproved=_has_woken, searches=(Graph,),
    explains=("weights-frozen", "vanishing-gradient", "term-without-gradient"),
    stands_alone=_is_cut,
)  # fmt: skip
def no_gradient(
    run: Run,
    wiring: Wiring,
    graph: Graph,
    initial: InitialWeights,
    flow: GradientFlow,
    gradients: Gradients,
    weights: Weights | None,
) -> Finding | None:
    """Trainable parameters have never received a gradient, or only zeros.

    Evidence:
        The gradient is None and the layer ran without autograd, or its output left the graph
        at a known line; or it is exactly zero on every step; or a large part of the model takes
        no part in the loss.

    Fix:
        Remove the ``detach``, ``no_grad``, NumPy round trip or hard decision, or freeze the
        layer with ``requires_grad_(False)`` if that is the intent.

    False alarms:
        None known at error, which is for a backward that never runs. A stop-gradient on purpose,
        on a module that is in train mode and in the optimizer, is warned of; the finding is
        withdrawn if gradients arrive later. Unused layers are information, unless they are most of
        the model, run, and have no effect to the end of the fit. Idle experts, target networks,
        checks of a value and layers behind a zero initialisation are recognised.
    """
    parameters = wiring.parameters
    absent = {
        name: gradients.absent[name]
        for name in run.not_ignored(parameters)
        if name in gradients.absent and parameters[name].trainable
        # A gradient that arrived and was then cleared is not the graph's fault.
        if name not in (flow.reached if gradients.absent[name].is_none else flow.received)
    }
    if not absent:
        return None
    steps = [step for track in run.tracks for step in last(track.recent, _STEPS_FOR_ZERO)]
    if not flow.reached and all(step.outcome == EMPTY and isnan(step.loss) for step in steps):
        return _no_backward(run) if len(steps) >= _STEPS_FOR_ZERO else None
    reasons = {
        name: reason
        for name, seen in absent.items()
        if seen.is_none and seen.steps >= _STEPS_FOR_A_CUT and (reason := _cut(graph, name))
    }
    # A teacher or a target network begins as a copy, and a fixed feature extractor is in eval mode.
    is_copy = _are_copies(wiring, initial, reasons)
    on_purpose = {name for name in reasons if is_copy or parameters[name].in_eval}
    cut = [name for name in reasons if name not in on_purpose]
    if cut:
        return Finding(
            severity="info" if _have_twins(wiring, flow, cut) else "warning",
            where=place(cut),
            message=f"No gradient reaches {counted(len(cut), 'trainable tensor')} ({some(cut)}): "
            f"{reasons[cut[0]]}.",
            fix="Pass use_reentrant=False to checkpoint, or remove the no_grad. If the layers are "
            "meant to stay fixed, call requires_grad_(False)."
            if owner(cut[0]) in graph.without_autograd
            else "Keep this step in differentiable torch operations. If the layers are meant to "
            "stay fixed, call requires_grad_(False).",
            evidence={
                "gradient": "none",
                "parameters": cut[:MOST_LISTED],
                "cause": reasons[cut[0]],
            },
        )
    zero = [n for n, seen in absent.items() if not seen.is_none and seen.steps >= _STEPS_FOR_ZERO]
    if _blocks_the_input(wiring, graph, zero):
        return replace(_zero(zero), derived=_is_held_at_zero(weights))
    if run.is_rehearsal:
        return None
    idle = [name for name, seen in absent.items() if seen.steps >= _SAMPLES_FOR_UNUSED]
    idle = [name for name in idle if name not in on_purpose]
    has_matrix = any(parameters[name].is_matrix for name in idle)
    if not has_matrix:
        return None
    return _replaced(wiring, graph, idle) or _unused(run, wiring, graph, gradients, idle)


def _replaced(wiring: Wiring, graph: Graph, idle: list[str]) -> Finding | None:
    """A layer that never runs, while its numbered sibling runs more often than the others do."""
    usual = min(graph.calls.values(), default=0)
    sizes = {owner(name): p.size for name, p in wiring.matrices.items()}
    repeated = {_stem(name): name for name, count in graph.calls.items() if count > usual}
    for layer in (owner(name) for name in idle if owner(name) not in graph.order):
        sibling = repeated.get(_stem(layer))
        if sibling and layer in sizes and sizes[layer] == sizes.get(sibling):
            return Finding(
                where=layer,
                message=f"{layer} never runs, while {sibling} runs {graph.calls[sibling]} times in "
                "each step.",
                fix=f"Check whether a call of {sibling} was meant for {layer}.",
                evidence={"gradient": "unused", "parameters": idle[:MOST_LISTED]},
            )
    return None


def _stem(name: str) -> str:
    """Without the numbers that the user gave it. Those of a list are an expert's or a task's."""
    return re.sub(r"(?<=[a-zA-Z_])\d+", "", name)


def _are_copies(wiring: Wiring, initial: InitialWeights, names: Iterable[str]) -> bool:
    matrices = {name for name in names if wiring.parameters[name].is_matrix}
    return bool(matrices) and matrices <= initial.copies


def _have_twins(wiring: Wiring, flow: GradientFlow, names: list[str]) -> bool:
    """Whether a network of the same build is trained beside them, as beside a target network."""

    def roles(name: str) -> set[tuple[object, ...]]:
        # The name without one part. A number is a place in a stack, and the last two are a layer.
        parts, size = name.split("."), wiring.parameters[name].size
        networks = (i for i, part in enumerate(parts[:-2]) if not part.isdigit())
        return {(*parts[:i], None, *parts[i + 1 :], size) for i in networks}

    trained = {role for name in flow.received & wiring.parameters.keys() for role in roles(name)}
    return all(roles(name) & trained for name in names)


def _no_backward(run: Run) -> Finding:
    return Finding(
        severity="error",
        message=f"In {run.age} steps, backward has never run.",
        fix="Return the loss from training_step or, in a loop of your own, call backward.",
        evidence={"gradient": "none"},
    )


def _cut(graph: Graph, name: str) -> str | None:
    if owner(name) in graph.without_autograd:
        return "they run with autograd off, under no_grad or in a re-entrant checkpoint"
    cut = graph.cuts.get(name) or graph.cuts.get(owner(name))
    return cut and f"their output leaves the autograd graph through {cut}"


def _blocks_the_input(wiring: Wiring, graph: Graph, zero: list[str]) -> bool:
    """Whether the zeros include the first trainable layer, which no router can leave idle."""
    order = graph.order
    trained = [name for name, p in wiring.matrices.items() if p.trainable and p.in_optimizer]
    called = [name for name in trained if owner(name) in order or not order]
    first = min(called, key=lambda name: order.get(owner(name), 0), default=None)
    return first in zero


def _is_held_at_zero(weights: Weights | None) -> bool:
    """Whether a layer that began at zero has had a gradient, and was kept from leaving zero."""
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
        evidence={"gradient": "zero", "parameters": names[:MOST_LISTED]},
    )


def _unused(
    run: Run, wiring: Wiring, graph: Graph, gradients: Gradients, names: list[str]
) -> Finding:
    parameters = wiring.parameters
    total = sum(p.size for p in parameters.values() if p.trainable and p.in_optimizer)
    share = sum(parameters[name].size for name in names) / total
    # A layer that ran and was thrown away is a slip, but its term of the loss may yet be switched
    # on. One that never ran is a spare part.
    ran = sum(parameters[name].size for name in names if owner(name) in graph.order) / total
    is_zero = not all(gradients.absent[name].is_none for name in names)
    severity: Severity = "warning" if has_run_its_course(run) and ran > _MOST else "info"
    if share > _LARGE_SHARE and is_zero:
        return replace(_zero(names), severity=severity)
    return Finding(
        severity=severity,
        where=place(names),
        message=f"{counted(len(names), 'trainable tensor')} ({some(names)}), {share:.0%} of the "
        "weights, had no effect on the loss in any sampled step.",
        fix="Use their output in the loss, or remove or freeze them.",
        evidence={"gradient": "unused", "parameters": names[:MOST_LISTED], "share": share},
    )


def _is_updated_by_hand(wiring: Wiring) -> bool:
    return bool(wiring.updated_by_hand)


@rule(
    "not-in-optimizer", "optimizer", "fact", needs=(Wiring, GradientFlow), min_steps=2,
    explains=("weights-frozen",), provisional=True, disproved=_is_updated_by_hand,
)  # fmt: skip
def not_in_optimizer(
    run: Run, wiring: Wiring, flow: GradientFlow, initial: InitialWeights
) -> Finding | None:
    """Trainable parameters receive gradients but belong to no optimizer.

    Evidence:
        The identity of each parameter against those in the optimizers' groups.

    Fix:
        Pass ``self.parameters()``, and replace or add layers before ``configure_optimizers``
        runs, in ``__init__`` or ``setup``.

    False alarms:
        None known at error, which is for an optimizer that holds tensors which have been replaced.
        Layers that you freeze by leaving them out are warned of, and so are parameters that you
        update by hand, until they are seen to change. A module in eval mode, such as a perceptual
        loss, a copy of the trained network, and normalisation layers alone, as fine-tuning leaves
        them, are information.
    """
    names = run.not_ignored(name for name in wiring.left_out if name in flow.received)
    # In 16 bits, a gain may stay as it is while all around it moves.
    names = [name for name in names if name not in wiring.updated_by_hand]
    if len(names) <= len(wiring.updated_by_hand):
        return None
    # Eval mode shows intent only where the rest of the model is not in it too.
    trained_in_eval = any(p.in_optimizer and p.in_eval for p in wiring.parameters.values())
    forgotten = [name for name in names if trained_in_eval or not wiring.parameters[name].in_eval]
    only_norms = all(wiring.parameters[name].normalises for name in forgotten)
    trains = any(p.in_optimizer and name in flow.received for name, p in wiring.parameters.items())
    if trains and not wiring.stale and (only_norms or _are_copies(wiring, initial, forgotten)):
        forgotten = []
    names = forgotten or names
    replaced = (
        f" The optimizer holds {counted(wiring.stale, 'tensor')} that the model no longer has, so "
        "they were probably replaced after it was built."
    )
    return Finding(
        severity=("error" if wiring.stale else "warning") if forgotten else "info",
        where=place(names),
        message=f"No optimizer holds {counted(len(names), 'trainable tensor')} ({some(names)}). "
        f"They receive gradients and never change.{replaced if wiring.stale else ''}",
        fix="Replace layers in __init__ or setup, before configure_optimizers runs."
        if wiring.stale
        else "Give them to the optimizer, or call requires_grad_(False) if they should stay fixed.",
        evidence={"parameters": names[:MOST_LISTED], "stale": wiring.stale},
    )


@rule(
    "gradients-not-zeroed", "optimizer", "fact", needs=(GradientFlow,), min_steps=4,
    explains=("lr-too-high", "exploding-gradient", "gradient-spike"),
    requires=Capability.GRADIENT_HOOKS, plot="norm",
)  # fmt: skip
def gradients_not_zeroed(run: Run, flow: GradientFlow) -> Finding | None:
    """Gradients are never cleared, so each step also applies all the earlier ones.

    Evidence:
        Between two steps of one optimizer, every backward found the old gradient still there.

    Fix:
        Call ``optimizer.zero_grad()`` once for each step of each optimizer.

    False alarms:
        None known. Accumulating over several batches before one step is not reported.
    """
    piled_up = flow.piled_up
    names = run.not_ignored(name for name, count in piled_up.items() if count >= _STEPS_PILED_UP)
    if not names:
        return None
    is_partial = len(piled_up) < len(flow.received)
    which = f" of {counted(len(names), 'tensor')} ({some(names)})" if is_partial else ""
    return Finding(
        severity="error",
        where=place(names) if is_partial else None,
        message=f"The gradients{which} were not cleared between {piled_up[names[0]]} pairs of "
        "steps, so they add up without end.",
        fix="Call zero_grad() on each optimizer, before each backward or after each step.",
        evidence={"parameters": names[:MOST_LISTED], "steps": piled_up[names[0]]},
    )
