"""Cases on the inputs, the targets and the loader."""

from scorecard.cases.data import input_scale, repeated_batch, target_leak, targets  # noqa: F401
