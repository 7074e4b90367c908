"""What the probes found out about the parameters and the layers."""

from collections import Counter
from dataclasses import dataclass, field

import numpy as np


@dataclass
class Parameter:
    """One parameter and how it is wired into training."""

    size: int
    is_matrix: bool
    dtype: str
    trainable: bool
    optimizer: int | None
    in_eval: bool

    @property
    def in_optimizer(self) -> bool:
        return self.optimizer is not None


@dataclass
class Wiring:
    """The model's structure, by the user's own names.

    Attributes:
        stale: How many tensors the optimizers hold that the model no longer has.
        updated_by_hand: Tensors in no optimizer that change all the same.
        unregistered: Attributes that receive a gradient and are unknown to ``parameters()``.
        idle_layers: Dropout and normalisation layers that eval mode has switched off.
        eval_roots: The outermost modules that are in eval mode.
    """

    parameters: dict[str, Parameter]
    stale: int
    unregistered: list[str]
    idle_layers: list[str]
    eval_roots: list[str]
    updated_by_hand: set[str]


@dataclass
class Arrivals:
    """What backward delivered to the parameters in the opening steps.

    Attributes:
        reached: Parameters that got a gradient.
        received: Those for which it was not all zeros.
        piled_up: Per parameter, its steps on a gradient that was not cleared since its last.
        batches: Batches in which any gradient arrived.
    """

    reached: set[str] = field(default_factory=set)
    received: set[str] = field(default_factory=set)
    piled_up: Counter[str] = field(default_factory=Counter)
    batches: int = 0


@dataclass
class Gradients:
    """Per-tensor gradient norms of one step. ``None`` stands for no gradient."""

    step: int
    norms: dict[str, float | None]


@dataclass
class Starved:
    """A trainable parameter that has never had a gradient other than zero."""

    steps: int = 0
    is_none: bool = True


@dataclass
class Weights:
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
        updates_seen: Updates with a gradient and a rate over zero that were sampled.
        undone: Sampled updates in a row after which it was put back to its earlier value.
        largest_change: The most that a sampled element has moved in one sampled step.
    """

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
    undone: np.ndarray
    largest_change: float


@dataclass
class Uniform:
    """A matrix whose units were all equal at the start, and whether a few updates left them so."""

    value: float
    is_nonzero: bool
    rows_are_units: bool
    persists: bool | None = None


@dataclass
class Activations:
    """Output statistics of one forward pass. Each array has one entry per site, in call order.

    Attributes:
        sites: Layer names, with ``#2`` and so on for later calls of the same module.
        has_matrix: Whether the layer has several outputs and a weight matrix that is not zero.
    """

    step: int
    sites: list[str]
    has_matrix: np.ndarray
    mean: np.ndarray
    std: np.ndarray
    min: np.ndarray
    max: np.ndarray
    zeros: np.ndarray


@dataclass
class Squashing:
    """A tanh, sigmoid or softmax, and the share of its outputs that sit at its bounds."""

    where: str
    kind: str
    first_share: float
    share: float
    is_output: bool


@dataclass
class Rectifier:
    """A ReLU and its units.

    Attributes:
        samples: How many it has seen.
        first_silent_share: Share of the units that were zero for the whole first batch.
        first_open_share: Share that were never zero in it.
        dead_share: Share that have been zero for long enough to count as dead.
    """

    where: str
    units: int
    samples: int
    first_silent_share: float
    first_open_share: float
    dead_share: float = 0.0


@dataclass
class Graph:
    """How the opening batches went through the model.

    Attributes:
        order: Modules by the order of their first call.
        cuts: For a parameter upstream of an operation that leaves autograd, where that happens.
        without_autograd: Modules that only ever ran with autograd off.
        foreign: By caller, the type of a trainable module that is not part of the model.
        idle_dropout: Modules that called a dropout function with ``training=False``.
        hidden: Layers whose output goes on into another weight matrix.
        recurrent: Recurrent layers, and layers with weights that one pass calls again and again.
        uses_batch: Whether anything from the batch reached a layer or the loss.
        embeds: Whether an embedding table was among the layers.
    """

    order: dict[str, int] = field(default_factory=dict)
    cuts: dict[str, str] = field(default_factory=dict)
    without_autograd: set[str] = field(default_factory=set)
    foreign: dict[str, str] = field(default_factory=dict)
    idle_dropout: set[str] = field(default_factory=set)
    hidden: set[str] = field(default_factory=set)
    recurrent: set[str] = field(default_factory=set)
    uses_batch: bool = False
    embeds: bool = False
