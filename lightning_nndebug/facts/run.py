"""Schedules, the results of the pre-flight, and steps that went wrong."""

from dataclasses import dataclass, field
from typing import Literal

Verdict = Literal["pass", "fail", "inconclusive"]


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

    verdict: Verdict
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
