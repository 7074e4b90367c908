"""The fourth round of public reports."""

from scorecard.reports.round_4 import adaptation, graphs, language, vision

__all__ = ["adaptation", "graphs", "language", "vision"]
