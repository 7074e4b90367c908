"""Cases on which weights are trained, and how they move."""

from scorecard.cases.parameters import left_out, updates  # noqa: F401
