"""The interface of a place that a fit's results go to."""

from typing import TYPE_CHECKING

from lightning_nndebug.finding import Finding, Summary

if TYPE_CHECKING:
    from lightning_nndebug.core.probe import Sample
    from lightning_nndebug.core.run import History
    from lightning_nndebug.facts.run import Overfit


class Sink:
    """Only rank 0 has sinks. One that raises is dropped, and the fit goes on."""

    def begin(self, history: "History") -> None:
        """Before the first batch. The sink may keep the history, and only reads it."""

    def scalars(self, step: int, values: dict[str, float]) -> None:
        """Values for one logging window or one epoch."""

    def sample(self, sample: "Sample") -> None:
        """The latest sampled step, at most once per logging window."""

    def record(self, sample: "Sample") -> None:
        """A sampled step, at a spacing that widens with the run."""

    def finding(self, finding: Finding, is_cause: bool) -> None:
        """A finding that is new, graver or withdrawn. A symptom has ``is_cause`` false."""

    def status(self, text: str) -> None:
        """A line on long work, such as the pre-flight."""

    def preflight(self, result: "Overfit") -> None:
        """The outcome of the overfit test."""

    def internal_error(self, what: str, error: Exception) -> None:
        """One of our own parts failed and was turned off."""

    def finish(self, summary: Summary) -> None:
        """The end of the fit, also of one that raised."""
