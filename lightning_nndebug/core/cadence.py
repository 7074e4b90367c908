"""Which steps are sampled. ``age`` counts the steps of this fit, ``step`` those of the run."""

from itertools import count

OPENING_STEPS = 10
DEFAULT_SPACING = 50


def is_due(age: int, step: int, every_n_steps: int | None) -> bool:
    """Whether this step is on the cadence. Its steps are those on which Lightning logs."""
    if every_n_steps is not None:
        return age == 0 or (step + 1) % every_n_steps == 0
    if age < 100:
        return age < OPENING_STEPS or (age + 1) % (5 if age < 30 else 10) == 0
    return (step + 1) % DEFAULT_SPACING == 0


class Thinning:
    """Lets steps through at a spacing that grows with the run.

    Args:
        share: The spacing, as a share of the steps so far.
        most: The largest spacing.
    """

    def __init__(self, share: float, most: float = float("inf")) -> None:
        self._share = share
        self._most = most
        self._next = 0.0

    def admits(self, age: int) -> bool:
        if age < self._next:
            return False
        self._next = age + min(age * self._share, self._most)
        return True


def next_due(age: int, step: int, spacings: tuple[int | None, ...]) -> int:
    """How many steps from now the next sampled one is; 0 for this one."""
    if age < OPENING_STEPS:
        return 0
    if age < 100:
        return next(n for n in count() if any(is_due(age + n, step + n, s) for s in spacings))
    return min(-(step + 1) % (spacing or DEFAULT_SPACING) for spacing in spacings)
