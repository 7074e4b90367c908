"""What a loop or an engine can show us. It says what it lacks, and never names a rule."""

from enum import Flag, auto


class Capability(Flag):
    NONE = 0
    LOADER = auto()
    LOSS = auto()
    SCHEDULER = auto()
    GRADIENT_HOOKS = auto()  # Backward reaches the very parameters that are optimized.
    MATRIX_ROWS = auto()  # What a rank holds of a matrix still has its rows.
    WORKING_WEIGHTS = auto()  # The optimizer updates the weights, and not master copies.
