"""The fifth round of public reports."""

from scorecard.reports.round_5 import generative, structured, text, vision

__all__ = ["generative", "structured", "text", "vision"]
