"""The interface of a place that a fit's results go to."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass, field

import numpy as np

from lightning_nndebug.core.facts import Fact, Facts
from lightning_nndebug.finding import Finding, Summary

PROBLEMS = "nndebug/problems"


@dataclass
class Sample:
    """What a sampled step has to show.

    Attributes:
        scalars: Headline values by their whole tag.
        layers: Per topic, the layers' names in order and their values. NaN is not finite.
        histograms: Values by their whole tag.
        fingerprint: A hash of the batch.
        data_layers: The layers whose output is the data itself, and so must not be written down.
    """

    step: int
    scalars: dict[str, float] = field(default_factory=dict)
    layers: dict[str, tuple[list[str], np.ndarray]] = field(default_factory=dict)
    histograms: dict[str, np.ndarray] = field(default_factory=dict)
    fingerprint: str | None = None
    data_layers: Collection[str] = ()


class Sink:
    """Only rank 0 has sinks. One that raises is dropped, and the fit goes on.

    Attributes:
        facts: The fit's, to be read only. The reporter sets it.
    """

    facts: Facts

    def begin(self) -> None:
        """Before the first batch."""

    def scalars(self, step: int, values: dict[str, float]) -> None:
        """Values for one logging window or one epoch."""

    def sample(self, sample: Sample) -> None:
        """The latest sampled step, at most once per logging window."""

    def record(self, sample: Sample) -> None:
        """A sampled step, at a spacing that widens with the run."""

    def finding(self, finding: Finding, is_cause: bool) -> None:
        """A finding that is new, graver or withdrawn. A symptom has ``is_cause`` false."""

    def standing(self, alarms: Sequence[Finding]) -> None:
        """The warnings and errors that now hold, root cause first, whenever they have changed."""

    def status(self, text: str) -> None:
        """A line that the user must see at once, such as that a guard cannot guard."""

    def progress(self, text: str) -> None:
        """A line on long work, such as the pre-flight."""

    def result(self, fact: Fact) -> None:
        """The outcome of an experiment, such as the overfit test."""

    def internal_error(self, what: str, error: Exception) -> None:
        """One of our own parts failed and was turned off."""

    def finish(self, summary: Summary) -> None:
        """The end of the fit, also of one that raised."""
