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
    """

    prediction: tuple[int, ...]
    target: tuple[int, ...]
    result: tuple[int, ...]
    line: str
    criterion: str | None = None
