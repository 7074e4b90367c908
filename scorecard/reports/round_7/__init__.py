"""The seventh round of public bug reports."""

from scorecard.reports.round_7 import control, structures, text, vision

__all__ = ["control", "structures", "text", "vision"]
