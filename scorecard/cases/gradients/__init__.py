"""Cases on where the gradient reaches, and how large it is."""

from scorecard.cases.gradients import missing, scale, spikes  # noqa: F401
