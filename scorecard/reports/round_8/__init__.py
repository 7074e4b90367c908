"""The eighth round of public bug reports."""

from scorecard.reports.round_8 import control, generative, graphs, sequences, vision

__all__ = ["control", "generative", "graphs", "sequences", "vision"]
