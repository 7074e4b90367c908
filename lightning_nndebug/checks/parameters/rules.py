"""The model's structure and weights, and the rules that need little else."""

from collections import deque
from dataclasses import dataclass, field

import numpy as np

from lightning_nndebug.checks.loss.learning import Learning
from lightning_nndebug.core.facts import Fact
from lightning_nndebug.core.rule import rule
from lightning_nndebug.core.run import Run
from lightning_nndebug.finding import MOST_LISTED, Finding
from lightning_nndebug.names import place, some

INITIALISATION_ADVICE = (
    "Initialise with Xavier for tanh and sigmoid and with Kaiming for the ReLU family, and scale "
    "residual branches by 1/sqrt(depth)"
)
_KEPT_RATIOS = 40
# Weight decay in a sound run takes far less off a matrix, and never off most of them.
_COLLAPSED_SHARE, _MOST = 0.1, 0.5
# A matrix that starts near zero grows a hundredfold and is still small, so it takes both.
_GROWTH, _HUGE_SCALE = 100, 10


@dataclass
class Parameter:
    """One parameter and how it is wired into training."""

    size: int
    is_matrix: bool
    dtype: str
    trainable: bool
    optimizer: int | None
    in_eval: bool
    normalises: bool = False

    @property
    def in_optimizer(self) -> bool:
        return self.optimizer is not None


@dataclass
class Wiring(Fact):
    """The model's structure, by the user's own names.

    Attributes:
        stale: How many tensors the optimizers hold that neither the model has nor a gradient
            reaches.
        left_out: The trainable tensors in no optimizer.
        updated_by_hand: Those of them that change all the same.
        unregistered: Attributes that receive a gradient, are unknown to ``parameters()`` and do
            not change.
        idle_layers: Dropout and normalisation layers that eval mode has switched off.
        eval_roots: The outermost modules that are in eval mode.
    """

    parameters: dict[str, Parameter] = field(default_factory=dict)
    stale: int = 0
    left_out: list[str] = field(default_factory=list)
    unregistered: list[str] = field(default_factory=list)
    idle_layers: list[str] = field(default_factory=list)
    eval_roots: list[str] = field(default_factory=list)
    updated_by_hand: set[str] = field(default_factory=set)

    @property
    def matrices(self) -> dict[str, Parameter]:
        return {name: p for name, p in self.parameters.items() if p.is_matrix}


@dataclass
class Graph(Fact):
    """How the opening batches went through the model.

    Attributes:
        order: Modules by the order of their first call.
        calls: How often each layer with a matrix ran in one pass.
        cuts: For a parameter upstream of an operation that leaves autograd, where that happens.
        without_autograd: Modules that only ever ran with autograd off.
        foreign: By caller, the type of a trainable module that is neither part of the model, nor
            made from it, nor trained within the step.
        idle_dropout: Modules that called a dropout function with ``training=False``.
        hidden: Layers whose output goes on into another weight matrix.
        recurrent: Recurrent layers, and layers with weights that one pass calls again and again.
        uses_batch: Whether anything from the batch reached a layer or the loss.
        embeds: Whether an embedding table was among the layers.
    """

    missing = "no forward pass was seen"
    seen_in = "layers"

    order: dict[str, int] = field(default_factory=dict)
    calls: dict[str, int] = field(default_factory=dict)
    cuts: dict[str, str] = field(default_factory=dict)
    without_autograd: set[str] = field(default_factory=set)
    foreign: dict[str, str] = field(default_factory=dict)
    idle_dropout: set[str] = field(default_factory=set)
    hidden: set[str] = field(default_factory=set)
    recurrent: set[str] = field(default_factory=set)
    was_seen: bool = False
    uses_batch: bool = False
    embeds: bool = False


@dataclass
class Uniform:
    """A matrix whose units were all equal at the start, and whether a few updates left them so."""

    value: float
    is_nonzero: bool
    rows_are_units: bool
    persists: bool | None = None


@dataclass
class InitialWeights(Fact):
    """The matrices whose units began alike, and those that began as an exact copy of another."""

    uniform: dict[str, Uniform] = field(default_factory=dict)
    copies: set[str] = field(default_factory=set)


@dataclass
class Weights(Fact):
    """How the trainable tensors moved. Each array has one entry per name.

    Attributes:
        scale: Root mean square of the whole tensor.
        first_scale: The same when the tensor was first seen.
        update: Root-mean-square change in this step, from a sample of the elements.
        travel: Root-mean-square change since the tensor was first seen, from that sample.
        moved_share: Share of the sampled elements that have changed since then.
        mobile_share: That share, relative to the one among its elements nearest to zero.
        update_share: Share of them that changed in this step.
        changed: Whether any element has changed since then. Exact.
        stopped: Whether it has a gradient and is bit-identical to the last sampled step. Exact.
        updates_seen: Updates with a gradient and a learning rate over zero that were sampled.
        rate_is_zero: Whether its group has a learning rate of zero.
        undone: Sampled updates in a row after which it was put back to its earlier value.
        largest_change: The most that a sampled element has moved in one sampled step.
    """

    missing = "no optimizer step was applied"

    step: int
    names: list[str]
    is_matrix: np.ndarray
    size: np.ndarray
    scale: np.ndarray
    first_scale: np.ndarray
    update: np.ndarray
    travel: np.ndarray
    moved_share: np.ndarray
    mobile_share: np.ndarray
    update_share: np.ndarray
    changed: np.ndarray
    stopped: np.ndarray
    updates_seen: np.ndarray
    rate_is_zero: np.ndarray
    undone: np.ndarray
    largest_change: float


@dataclass
class UpdateRatios(Fact):
    """Per sampled step, the typical update relative to the first weights."""

    by_step: deque[tuple[int, float]] = field(default_factory=lambda: deque(maxlen=_KEPT_RATIOS))


@rule(
    "unregistered-parameter", "optimizer", "fact", needs=(Wiring,), min_steps=2, searches=(Graph,)
)
def unregistered_parameter(run: Run, wiring: Wiring, graph: Graph) -> Finding | None:
    """Weights take part in training but are unknown to ``parameters()``.

    Evidence:
        A plain attribute, list or dict holds a tensor that receives a gradient and is in no
        optimizer; or a module that is not part of the model is called in the forward pass.

    Fix:
        Use ``nn.ModuleList``, ``nn.ModuleDict`` and ``nn.Parameter``, and build every layer in
        ``__init__``.

    False alarms:
        A fixed network that is hidden in a list on purpose but was not frozen. Weights that your
        own code updates, and copies of the model in an inner loop, are recognised.
    """
    hidden = run.not_ignored(wiring.unregistered)
    if hidden:
        return Finding(
            where=hidden[0],
            message=f"Weights in {some(hidden)} receive gradients but are not registered, so they "
            "are not trained, not saved and not moved to the device.",
            fix="Hold layers in nn.ModuleList or nn.ModuleDict, and make nn.Parameter(...) the "
            "last thing that you do to a tensor.",
            evidence={"attributes": hidden},
        )
    for where in run.not_ignored(graph.foreign):
        kind = graph.foreign[where]
        return Finding(
            where=where or None,
            message=f"The forward pass calls a trainable {kind} that is not part of the model.",
            fix="Build the layer once, in __init__, and assign it to an attribute.",
            evidence={"type": kind},
        )
    return None


def collapsed_matrices(learning: Learning, weights: Weights) -> np.ndarray | None:
    """Which matrices are down to a tenth, if most are and the loss is not falling."""
    known = weights.is_matrix & (weights.first_scale > 0)
    shrunk = known & (weights.scale < _COLLAPSED_SHARE * weights.first_scale)
    return shrunk if shrunk.sum() >= max(_MOST * known.sum(), 1) and learning.stuck else None


@rule(
    "weight-scale", "course of the run", "heuristic", needs=(Weights,), min_steps=10,
    plot="weight_scale",
)  # fmt: skip
def weight_scale(run: Run, learning: Learning, weights: Weights) -> Finding | None:
    """A weight matrix has exploded, or has collapsed towards zero.

    Evidence:
        Its root mean square is a hundred times its first value and over 10, which is information
        unless the loss is stuck; or most matrices are down to a tenth and the loss is stuck.

    Fix:
        For growth, lower the learning rate or add weight decay. For collapse, lower the weight
        decay.

    False alarms:
        A penalty that is meant to empty whole layers.
    """
    shrunk = collapsed_matrices(learning, weights)
    limit = np.maximum(_GROWTH * weights.first_scale, _HUGE_SCALE)
    grown = (weights.scale > limit) & (weights.first_scale > 0)
    collapsed = shrunk is not None
    positions = np.flatnonzero(weights.is_matrix & grown if shrunk is None else shrunk)
    names = run.not_ignored(weights.names[position] for position in positions)
    if not names:
        return None
    position = weights.names.index(names[0])
    before, now = float(weights.first_scale[position]), float(weights.scale[position])
    return Finding(
        severity="warning" if learning.stuck else "info",
        where=place(names),
        message=f"The weights of {some(names)} have {'collapsed' if collapsed else 'exploded'}: "
        f"the first one's root mean square went from {before:.2g} to {now:.2g}.",
        fix="Lower the weight decay or the penalty."
        if collapsed
        else "Lower the learning rate, add weight decay, and check that the loss has a minimum.",
        evidence={"parameters": names[:MOST_LISTED], "first_scale": before, "scale": now},
        derived=not collapsed,
    )
