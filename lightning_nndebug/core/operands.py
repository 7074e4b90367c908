"""Slips in what a loss is given, as following a forward pass finds them. No torch."""

from dataclasses import dataclass


@dataclass(frozen=True)
class SquashedInput:
    """Probabilities that were handed to a loss which expects something else."""

    where: str | None
    squash: str
    criterion: str
    line: str


@dataclass(frozen=True)
class Broadcast:
    """A prediction and a target whose shapes multiplied when they met.

    Attributes:
        criterion: The torch loss function in which they met. None in hand-written arithmetic.
        is_reduced: Whether that made one number of all the pairs.
    """

    prediction: tuple[int, ...]
    target: tuple[int, ...]
    result: tuple[int, ...]
    line: str
    criterion: str | None = None
    is_reduced: bool = False


@dataclass(frozen=True)
class SoftmaxMismatch:
    """A softmax that is held against targets which it cannot produce.

    Attributes:
        is_in_cross_entropy: Whether it is the one inside that function.
        labels: The most that one row of the targets has. None if the softmax has only one unit.
    """

    where: str | None
    line: str
    is_in_cross_entropy: bool
    labels: int | None
