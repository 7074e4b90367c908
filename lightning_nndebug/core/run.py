"""The one fact that the monitor makes itself: the plan of the run, and its steps so far."""

from collections import Counter, deque
from collections.abc import Iterable
from dataclasses import dataclass, field
from fnmatch import fnmatchcase
from itertools import islice
from math import isfinite
from statistics import median
from typing import Any, NamedTuple, TypeVar

from lightning_nndebug.core.facts import Fact
from lightning_nndebug.names import is_within

T = TypeVar("T")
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


@dataclass(eq=False)
class Track:
    """The steps of one optimizer: the first, the latest, and a thinned curve of all."""

    kind: str = ""
    adaptive: bool = False
    given_rate: float = 0.0
    maximizes: bool = False

    def __post_init__(self) -> None:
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


def last(steps: deque[T], count: int) -> list[T]:
    """The latest ``count`` steps, oldest first."""
    return list(islice(reversed(steps), count))[::-1]


@dataclass
class Plan:
    """What the loop knows of the run in advance.

    Attributes:
        steps: Optimizer steps that the run will take, unless it may stop early or is unbounded.
        most_steps: The same if nothing stops it early.
        epochs: The most that it will take, if the user has said.
        last_batch_size: The samples in an epoch's last batch, if that is a short one.
        clip_norm: The norm to which gradients are clipped, if the loop does that.
        clips_otherwise: Whether gradients may be clipped in some other way.
        repeats_on_purpose: Whether the user asked to train on the same few batches.
    """

    steps: int | None = None
    most_steps: int | None = None
    epochs: int | None = None
    steps_per_epoch: int | None = None
    batch_size: int | None = None
    last_batch_size: int | None = None
    dataset_size: int | None = None
    clip_norm: float | None = None
    clips_otherwise: bool = False
    repeats_on_purpose: bool = False


@dataclass
class Run(Fact):
    """How far the loop has come, and its steps. Measured once an optimizer has stepped.

    Attributes:
        step: The current step, on the loggers' x axis.
        age: Steps completed in this fit.
        epoch: That of the latest batch, from a loop that puts it into each row of its logs.
        finished: Whether the fit is over.
        is_rehearsal: Whether this is the pre-flight's fit on one batch.
        tracks: One for each optimizer.
        timings: Seconds before and within each recent batch.
    """

    missing = "no optimizer step was taken"
    is_given = True

    plan: Plan = field(default_factory=Plan)
    ignore: tuple[str, ...] = ()
    step: int = 0
    age: int = 0
    epochs: int = 0
    epoch: int | None = None
    resumed: bool = False
    finished: bool = False
    is_rehearsal: bool = False
    tracks: list[Track] = field(default_factory=list)
    timings: deque[tuple[float, float]] = field(default_factory=lambda: deque(maxlen=100))

    def ignores(self, name: str | None) -> bool:
        """Whether the user silenced this rule id or place."""
        return name is not None and any(
            is_within(name, pattern) or fnmatchcase(name, pattern) for pattern in self.ignore
        )

    def not_ignored(self, names: Iterable[str]) -> list[str]:
        return [name for name in names if not self.ignores(name)] if self.ignore else list(names)
