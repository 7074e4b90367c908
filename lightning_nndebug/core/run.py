"""The bounded history of one fit: everything that the rules may look at."""

from collections import Counter, deque
from collections.abc import Iterable
from dataclasses import dataclass, field
from fnmatch import fnmatchcase
from itertools import islice
from math import isfinite
from statistics import median
from typing import Any, NamedTuple

from lightning_nndebug.facts.data import Input, Objective, Repeats, Targets
from lightning_nndebug.facts.model import (
    Activations,
    Arrivals,
    Gradients,
    Graph,
    Rectifier,
    Squashing,
    Starved,
    Uniform,
    Weights,
    Wiring,
)
from lightning_nndebug.facts.ranks import Ranks
from lightning_nndebug.facts.run import BadStep, Leak, Overfit, Schedule
from lightning_nndebug.names import is_within

RECENT_STEPS = 1000
FIRST_STEPS = 100
CURVE_POINTS = 200

APPLIED = "applied"
EMPTY = "empty"  # No parameter had a gradient.
OVERFLOW = "overflow"  # Routine under a loss scaler, which skips the step itself.
NON_FINITE = "non-finite"
SPIKE = "spike"


class Step(NamedTuple):
    """One optimizer step.

    Attributes:
        loss: Mean over the window's batches, unscaled. NaN if no loss was seen.
        norm: Global gradient norm, unscaled and before clipping.
        rate: The highest learning rate among the parameter groups.
        full: Whether the window held as many batches as the others.
        outcome: ``APPLIED``, ``EMPTY``, ``OVERFLOW``, or the reason for which a guard skipped it.
        scale: The loss scale, or 0 without a scaler.
    """

    step: int
    loss: float
    norm: float
    rate: float
    full: bool = True
    outcome: str = APPLIED
    scale: float = 0.0

    @property
    def is_typical(self) -> bool:
        """Whether it may enter a baseline."""
        return self.full and self.outcome == APPLIED and isfinite(self.norm)


class Point(NamedTuple):
    """The medians of the typical steps just before ``step``."""

    step: int
    loss: float
    norm: float
    rate: float


class Track:
    """The steps of one optimizer: the first, the latest, and a thinned curve of all."""

    def __init__(
        self,
        kind: str = "",
        adaptive: bool = False,
        given_rate: float = 0.0,
        maximizes: bool = False,
    ) -> None:
        self.given_rate = given_rate
        self.maximizes = maximizes
        self.kind = kind
        self.adaptive = adaptive
        self.count = 0
        self.outcomes: Counter[str] = Counter()
        self.recent: deque[Step] = deque(maxlen=RECENT_STEPS)
        self.first: list[Step] = []
        self.typical: deque[Step] = deque(maxlen=FIRST_STEPS)
        self.curve: list[Point] = []
        self._span = 20

    def add(self, step: Step) -> None:
        self.count += 1
        self.recent.append(step)
        if step.is_typical:
            self.typical.append(step)
            if len(self.first) < FIRST_STEPS:
                self.first.append(step)
        elif step.outcome != APPLIED:
            self.outcomes[step.outcome] += 1
        if self.count % self._span == 0 and self.typical:
            _, losses, norms, rates, *_ = zip(*last(self.typical, self._span), strict=True)
            self.curve.append(Point(step.step, median(losses), median(norms), rates[-1]))
            if len(self.curve) == CURVE_POINTS:
                self.curve = self.curve[1::2]
                self._span *= 2

    @property
    def skipped(self) -> int:
        return self.outcomes[NON_FINITE] + self.outcomes[SPIKE]

    def state(self) -> dict[str, Any]:
        """Plain containers only, so that a checkpoint loads with ``weights_only``."""
        rows = {name: [list(row) for row in getattr(self, name)] for name in _ROWS}
        return {**rows, "count": self.count, "span": self._span, "outcomes": dict(self.outcomes)}

    def restore(self, state: dict[str, Any]) -> None:
        self.count, self._span = state["count"], state["span"]
        self.outcomes.update(state["outcomes"])
        for name, row_type in _ROWS.items():
            getattr(self, name).extend(row_type(*row) for row in state[name])


_ROWS = {"recent": Step, "first": Step, "typical": Step, "curve": Point}


def last(steps: deque[Step], count: int) -> list[Step]:
    """The latest ``count`` steps, oldest first."""
    return list(islice(reversed(steps), count))[::-1]


@dataclass
class Plan:
    """What the loop knows of the run in advance.

    Attributes:
        steps: Optimizer steps that the run will take, unless it may stop early or is unbounded.
        last_batch_size: The samples in an epoch's last batch, if that is a short one.
        clip_norm: The norm to which gradients are clipped, if the loop does that.
        clips_otherwise: Whether gradients may be clipped in some other way.
        repeats_on_purpose: Whether the user asked to train on the same few batches.
    """

    steps: int | None = None
    steps_per_epoch: int | None = None
    batch_size: int | None = None
    last_batch_size: int | None = None
    dataset_size: int | None = None
    clip_norm: float | None = None
    clips_otherwise: bool = False
    repeats_on_purpose: bool = False


@dataclass
class History:
    """Everything measured so far. A field is empty until a probe has filled it.

    Attributes:
        step: The current step, on the loggers' x axis.
        age: Steps completed in this fit.
        finished: Whether the fit is over.
        rehearsal: Whether this is the pre-flight's fit on one batch.
        update_ratios: Per sampled step, the typical update relative to the first weights.
        twins: Parameters that started as an exact copy of another.
        data_layers: The layers whose output has met no weight, and so is the data itself.
        latest_validation: Each loss of the latest validation run, by its name.
        retained: Per attribute, its autograd nodes at each sampled step since it last shrank.
        timings: Seconds before and within each recent batch.
        forgotten_length: The length of sequences whose start did not reach the first output.
        loop_faults: Per slip of a hand-written loop, the numbers that show it.
        measured: The topics that have any data.
        unmeasured: Why a topic has none.
        incomplete: Why a topic's data may show a fault, and yet cannot rule one out.
    """

    plan: Plan = field(default_factory=Plan)
    ignore: tuple[str, ...] = ()
    step: int = 0
    age: int = 0
    epochs: int = 0
    resumed: bool = False
    finished: bool = False
    rehearsal: bool = False

    tracks: list[Track] = field(default_factory=list)
    wiring: Wiring | None = None
    arrivals: Arrivals = field(default_factory=Arrivals)
    graph: Graph = field(default_factory=Graph)
    first_gradients: dict[int, Gradients] = field(default_factory=dict)
    gradients: dict[int, deque[Gradients]] = field(default_factory=dict)
    starved: dict[str, Starved] = field(default_factory=dict)
    weights: Weights | None = None
    update_ratios: deque[tuple[int, float]] = field(default_factory=lambda: deque(maxlen=40))
    uniform: dict[str, Uniform] = field(default_factory=dict)
    twins: set[str] = field(default_factory=set)
    first_activations: Activations | None = None
    activations: Activations | None = None
    data_layers: set[str] = field(default_factory=set)
    squashings: dict[str, Squashing] = field(default_factory=dict)
    rectifiers: dict[str, Rectifier] = field(default_factory=dict)
    objective: Objective = field(default_factory=Objective)
    inputs: dict[str, Input] = field(default_factory=dict)
    targets: Targets = field(default_factory=Targets)
    repeats: Repeats = field(default_factory=Repeats)
    schedules: list[Schedule] = field(default_factory=list)
    validation_losses: deque[tuple[int, float]] = field(default_factory=lambda: deque(maxlen=500))
    latest_validation: dict[str, float] = field(default_factory=dict)
    active_in_validation: list[str] = field(default_factory=list)
    retained: dict[str, list[tuple[int, int]]] = field(default_factory=dict)
    timings: deque[tuple[float, float]] = field(default_factory=lambda: deque(maxlen=100))
    overfit: Overfit | None = None
    batch_mixing: Leak | None = None
    future_leak: Leak | None = None
    forgotten_length: int | None = None
    first_bad_step: BadStep | None = None
    ruined: BadStep | None = None
    spike_capture: str | None = None
    ranks: Ranks = field(default_factory=Ranks)
    loop_faults: dict[str, dict[str, float]] = field(default_factory=dict)

    measured: set[str] = field(default_factory=set)
    changed: set[str] = field(default_factory=set)
    unmeasured: dict[str, str] = field(default_factory=dict)
    incomplete: dict[str, str] = field(default_factory=dict)

    def touch(self, *topics: str) -> None:
        """Note new data on these topics, so that the rules which read them run again."""
        self.measured.update(topics)
        self.changed.update(topics)

    def ignores(self, name: str | None) -> bool:
        """Whether the user silenced this rule id or place."""
        return name is not None and any(
            is_within(name, pattern) or fnmatchcase(name, pattern) for pattern in self.ignore
        )

    def heeded(self, names: Iterable[str]) -> list[str]:
        return [name for name in names if not self.ignores(name)] if self.ignore else list(names)
