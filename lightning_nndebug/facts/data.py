"""What the probes found out about inputs, targets and the loss."""

from collections import deque
from dataclasses import dataclass, field
from typing import NamedTuple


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


@dataclass
class Objective:
    """The loss, as far as its operands show it.

    Attributes:
        criterion: The name of the loss function, if the training loss is that and little else.
        baseline: The loss of the best constant prediction for the targets seen.
        classes: The number of classes, for a classification loss.
        terms: How many elements the loss adds up; 1 for a mean.
        emphasis: How many times more its weights make one class count than another.
        first_output_std: Spread of the first batch's predictions; for logits, over the classes.
        reconstructs: Whether the target is made from the input, as in an autoencoder.
        is_dense: Whether a sample has many targets, as with a mask or a sequence.
        ranks_candidates: Whether the classes are candidates, with the right one always first.
        is_rectified: Whether the predictions come straight from a ReLU.
        pairings: The latest losses, each with that for exchanged targets, while the two are alike.
        is_paired: Whether new samples fit their own targets better, by however little.
        is_negated: Whether the training loss is minus a loss function.
    """

    criterion: str | None = None
    baseline: float | None = None
    classes: int | None = None
    terms: int = 1
    emphasis: float = 1.0
    first_output_std: float | None = None
    reconstructs: bool = False
    is_dense: bool = False
    ranks_candidates: bool = False
    is_rectified: bool = False
    pairings: deque[tuple[float, float]] = field(default_factory=lambda: deque(maxlen=8))
    is_paired: bool = False
    is_negated: bool = False
    squashed: SquashedInput | None = None
    broadcast: Broadcast | None = None


@dataclass
class Input:
    """The data that one first layer received.

    Attributes:
        largest_column: Root mean square of the feature for which it is largest.
        spread: The furthest that any value lay from its feature's mean over the batch.
        sample_norm: Typical length of one sample.
        is_renormalised: Whether a new normalisation layer follows, and the columns are alike.
    """

    where: str
    low: float
    high: float
    rms: float
    largest_column: float
    spread: float
    sample_norm: float
    is_renormalised: bool


class Column(NamedTuple):
    """One column of a first layer's flattened input, and its correlation with the target.

    Attributes:
        is_copy: Whether it equals the target in most rows.
    """

    where: str
    position: int
    correlation: float
    in_sequence: bool
    is_copy: bool = False


@dataclass
class Targets:
    """The targets that the loss received.

    Attributes:
        first_value: The first target element.
        same_share: Share of the target elements that equal it.
        is_sorted: Whether another value took over after batches that held only one.
        leaking_column: The input column that comes closest to the target.
    """

    batches: int = 0
    elements: int = 0
    first_value: float | None = None
    same_share: float = 0.0
    is_sorted: bool = False
    rms: float = 0.0
    leaking_column: Column | None = None


@dataclass
class Repeats:
    """How often batches and rows came again, from their hashes.

    Attributes:
        repeated: Batches equal to an earlier one of the same epoch.
        is_one_item: Whether a data set of whole batches returns the same one at every index.
        duplicate_share: Share of the first epoch's rows that may equal an earlier one by chance.
        coverage: Share of the training set that was hashed.
        shared_rows: Validation rows that are also training rows.
    """

    batches: int = 0
    repeated: int = 0
    is_one_item: bool = False
    duplicate_share: float = 0.0
    coverage: float = 1.0
    validation_rows: int = 0
    shared_rows: int = 0
