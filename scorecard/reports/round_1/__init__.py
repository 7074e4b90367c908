"""Round 1 of the public reports."""

from scorecard.reports.round_1 import decisions, generative, sequences, supervised

__all__ = ["decisions", "generative", "sequences", "supervised"]
