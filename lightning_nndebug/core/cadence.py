"""When things happen. ``age`` counts the steps of this fit, ``step`` those of the run."""

from functools import partial
from itertools import count
from typing import Generic, TypeVar

T = TypeVar("T")
_MOST_SPACED = 64  # The columns of a heat map.
OPENING_STEPS = 10
# Following every call is slow, so after these steps it takes a reason.
TRACED_STEPS = 3
DEFAULT_SPACING = 50
# Until then, samples come closer together, and each is logged and recorded.
DENSE_STEPS = 100
# Replays for the loss of guessing begin here, so that enough are made in the dense steps.
FIRST_EXCHANGE = 25
# However rare the samples, the rules must see each step before it leaves its track.
LONGEST_UNJUDGED = 500
# Ordinary steps wait to be booked together. After a training step the processor's caches are
# cold, which makes the same code several times slower than in a loop.
MOST_UNBOOKED = 50
# Samples that come further apart than this all get their per-layer series.
LAYERS_SECONDS = 2.0
# Pictures go by the clock, so that they cost a fast model the same small share as a slow one. The
# pause doubles from the first of these to the second.
PICTURES_SECONDS = 60.0, 3600.0


def is_due(age: int, step: int, every_n_steps: int | None) -> bool:
    """Whether this step is on the cadence. Its steps are those on which Lightning logs."""
    if every_n_steps is not None:
        return age == 0 or (step + 1) % every_n_steps == 0
    if age < DENSE_STEPS:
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
    if age < DENSE_STEPS:
        return next(n for n in count() if any(is_due(age + n, step + n, s) for s in spacings))
    return min(-(step + 1) % (spacing or DEFAULT_SPACING) for spacing in spacings)


def next_recorded(step: int) -> int:
    """The default cadence, at twice the spacing each time the run doubles past 5,000 steps."""
    spacing = DEFAULT_SPACING << (step // (100 * DEFAULT_SPACING)).bit_length()
    return ((step + 1) // spacing + 1) * spacing - 1


def next_fixed_batch(age: int) -> int:
    """The ranks replay one batch at the start, at the end of the opening, and ever more rarely."""
    return max(OPENING_STEPS - 1, 8 * age)


# Among the sampled steps: when the rules run, when per-layer series and histograms are written,
# when the ranks hash all of their tensors, and when attributes are searched for retained graphs.
judging = partial(Thinning, 0.15, most=200)
layer_series = partial(Thinning, 0.5)
histograms = partial(Thinning, 1.0, most=2000)
replica_hashes = partial(Thinning, 0.25, most=500)
graph_searches = partial(Thinning, 1.0, most=5000)
# And when a run that may not be learning is replayed.
exchanges = partial(Thinning, 0.05)
# And when second copies of the weights are compared with their first state.
copy_checks = partial(Thinning, 0.5)
# And which evaluations are scored again, by their count.
evaluations = partial(Thinning, 1.0, most=16)


class Spaced(Generic[T]):
    """Keeps the first item, the latest, and evenly many between them."""

    def __init__(self) -> None:
        self.items: list[T] = []
        self._seen, self._stride = 0, 1

    def keep(self, item: T) -> None:
        if self._seen and (self._seen - 1) % self._stride:
            self.items.pop()  # It was there only as the latest.
        if len(self.items) == _MOST_SPACED:
            self.items, self._stride = self.items[::2], self._stride * 2
        self.items.append(item)
        self._seen += 1
