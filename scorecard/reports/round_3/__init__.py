"""The third round of public reports."""

from scorecard.reports.round_3 import generative, sequences, structured, vision

__all__ = ["generative", "sequences", "structured", "vision"]
