"""The second round of public reports."""

from . import policies, signals, text, vision

__all__ = ["policies", "signals", "text", "vision"]
