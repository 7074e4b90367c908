"""The sixth round of public bug reports."""

from scorecard.reports.round_6 import dynamics, representations, text, vision

__all__ = ["dynamics", "representations", "text", "vision"]
