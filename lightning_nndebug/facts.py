"""What the probes found out, as plain data. The rules read nothing else."""

from dataclasses import dataclass, field
from typing import Literal, NamedTuple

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
        unregistered: Attributes that receive a gradient and are unknown to ``parameters()``.
        idle_layers: Dropout and normalisation layers that eval mode has switched off.
        eval_roots: The outermost modules that are in eval mode.
    """

    parameters: dict[str, Parameter]
    stale: int
    unregistered: list[str]
    idle_layers: list[str]
    eval_roots: list[str]


@dataclass
class Arrivals:
    """What backward delivered to the parameters in the opening steps.

    Attributes:
        reached: Parameters that got a gradient.
        received: Those for which it was not all zeros.
        piled_up: Per optimizer, its steps on gradients that were not cleared since its last.
        batches: Batches in which any gradient arrived.
    """

    reached: set[str] = field(default_factory=set)
    received: set[str] = field(default_factory=set)
    piled_up: dict[int, int] = field(default_factory=dict)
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
    is_table: bool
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
        uses_batch: Whether anything from the batch reached a layer or the loss.
        embeds: Whether an embedding table was among the layers.
    """

    order: dict[str, int] = field(default_factory=dict)
    cuts: dict[str, str] = field(default_factory=dict)
    without_autograd: set[str] = field(default_factory=set)
    foreign: dict[str, str] = field(default_factory=dict)
    idle_dropout: set[str] = field(default_factory=set)
    uses_batch: bool = False
    embeds: bool = False


@dataclass(frozen=True)
class SquashedInput:
    """Probabilities that were handed to a loss which expects something else."""

    where: str | None
    squash: str
    criterion: str
    line: str


@dataclass(frozen=True)
class Broadcast:
    """A prediction and a target whose shapes multiplied when they met."""

    prediction: tuple[int, ...]
    target: tuple[int, ...]
    result: tuple[int, ...]
    line: str


@dataclass
class Objective:
    """The loss, as far as its operands show it.

    Attributes:
        criterion: The name of the loss function, if the training loss is that and little else.
        baseline: The loss of the best constant prediction for the targets seen.
        classes: The number of classes, for a classification loss.
        terms: How many elements the loss adds up; 1 for a mean.
        first_output_std: Spread of the first batch's predictions; for logits, over the classes.
        reconstructs: Whether the target is made from the input, as in an autoencoder.
        is_negated: Whether the training loss is minus a loss function.
    """

    criterion: str | None = None
    baseline: float | None = None
    classes: int | None = None
    terms: int = 1
    first_output_std: float | None = None
    reconstructs: bool = False
    is_negated: bool = False
    squashed: SquashedInput | None = None
    broadcast: Broadcast | None = None


@dataclass
class Input:
    """The data that one first layer received.

    Attributes:
        largest_column: Root mean square of the feature for which it is largest.
        spread: The furthest that any value lay from its feature's mean over the batch.
        sample_norm: Typical length of one sample.
        is_renormalised: Whether a new normalisation layer follows, and the columns are alike.
    """

    where: str
    low: float
    high: float
    rms: float
    largest_column: float
    spread: float
    sample_norm: float
    is_renormalised: bool


class Column(NamedTuple):
    """One column of a first layer's flattened input, and its correlation with the target."""

    where: str
    position: int
    correlation: float
    in_sequence: bool


@dataclass
class Targets:
    """The targets that the loss received.

    Attributes:
        first_value: The first target element.
        same_share: Share of the target elements that equal it.
        is_sorted: Whether another value took over after batches that held only one.
        leaking_column: The input column that comes closest to the target.
    """

    batches: int = 0
    elements: int = 0
    first_value: float | None = None
    same_share: float = 0.0
    is_sorted: bool = False
    rms: float = 0.0
    leaking_column: Column | None = None


@dataclass
class Repeats:
    """How often batches and rows came again, from their hashes.

    Attributes:
        repeated: Batches equal to an earlier one of the same epoch.
        duplicate_share: Share of the first epoch's rows that may equal an earlier one by chance.
        coverage: Share of the training set that was hashed.
        shared_rows: Validation rows that are also training rows.
    """

    batches: int = 0
    repeated: int = 0
    duplicate_share: float = 0.0
    coverage: float = 1.0
    validation_rows: int = 0
    shared_rows: int = 0


@dataclass
class Schedule:
    """A learning-rate scheduler.

    Attributes:
        interval: Whether the loop steps it per ``"step"`` or ``"epoch"``, or the user does.
        horizon: The number of scheduler steps that it was configured to span, if it has one.
        calls: How often it has been stepped.
        planned_calls: How often it will be, if the length of the run is known.
        forecast: The rate at the first of those calls, from a copy of the scheduler.
        monitored: The values of the metric that a plateau scheduler was given.
    """

    kind: str
    interval: Literal["step", "epoch", "manual"]
    base_rate: float
    optimizer: int = 0
    horizon: int | None = None
    calls: int | None = None
    planned_calls: int | None = None
    forecast: list[float] = field(default_factory=list)
    mode: str | None = None
    monitor: str | None = None
    monitored: list[float] = field(default_factory=list)


@dataclass(frozen=True)
class Leak:
    """Information that reached an output which should not have seen it."""

    where: str | None
    shift: int = 0


@dataclass
class Overfit:
    """The pre-flight's attempt to memorise one batch.

    Attributes:
        curve: The loss at every step, restarts included.
        rate: The run's own rate, as it is before any scheduler scales it.
        own_fall: Relative fall of the loss per step at the run's own rate, at first.
        needed_lower_rate: Whether the run's own rate failed and a lower one worked.
    """

    verdict: Literal["pass", "fail", "inconclusive"]
    reason: str
    curve: list[float] = field(default_factory=list)
    accuracy: float | None = None
    majority_accuracy: float | None = None
    rate: float = 0.0
    own_fall: float | None = None
    needed_lower_rate: bool = False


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
    evidence: dict[str, object] = field(default_factory=dict)
