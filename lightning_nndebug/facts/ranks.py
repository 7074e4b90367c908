"""What the ranks found out about each other, as plain data."""

from dataclasses import dataclass, field
from typing import Literal


@dataclass(frozen=True)
class Difference:
    """Tensors that several ranks hold, and that are not bit-identical.

    Attributes:
        ranks: The ranks that differ from the majority, or on a tie from the lowest rank.
        reference: A rank that they differ from.
        of: How many tensors were compared.
    """

    step: int
    names: list[str]
    ranks: list[int]
    reference: int
    of: int


@dataclass
class Copies:
    """One kind of tensor that the ranks should agree on.

    Attributes:
        count: How many such tensors more than one rank holds.
        equal_at: The latest step on which all were equal.
        difference: The first that was found.
    """

    count: int = 0
    equal_at: int | None = None
    difference: Difference | None = None


@dataclass(frozen=True)
class FixedBatch:
    """Each rank's loss on one and the same batch, in eval mode.

    Attributes:
        cause: Why the losses differ, or None if they do not.
        names: The weights or buffers that differ.
        at_start: Whether this fit had not yet taken a step.
    """

    step: int
    losses: list[float]
    at_start: bool
    cause: Literal["weights", "buffers", "other"] | None = None
    names: list[str] = field(default_factory=list)


@dataclass
class Feeding:
    """What the ranks were given in the opening steps.

    Attributes:
        twins: Ranks that should get different batches and get the same.
        twin_part: The one tensor of the batch that they share, if they do not share all.
        strangers: Ranks that should work on one batch together and get different ones.
        same_noise: Where ranks with different batches draw the same random numbers.
        rows: The samples in one batch, for each group of ranks that has a batch of its own.
        accumulation: The batches in a window.
        loss_factor: What the loop divides the loss by.
        configured: The micro-batch size and accumulation that the engine was told of.
        batches_per_epoch: If the loop knows.
    """

    batches: int = 0
    twins: list[int] = field(default_factory=list)
    twin_part: str | None = None
    strangers: list[int] = field(default_factory=list)
    same_noise: str | None = None
    rows: list[int] = field(default_factory=list)
    accumulation: int = 1
    loss_factor: float = 1.0
    configured: tuple[int, int] | None = None
    batches_per_epoch: int | None = None


@dataclass
class Ranks:
    """Filled by RankConsistency, alike on every rank.

    Attributes:
        left_out: Trained parameters that the sharding engine does not know.
        first_buffers: The buffers that differed before the first step.
        statistics: The buffers that are a normalisation layer's running statistics.
        broadcasts_buffers: Whether rank 0's buffers replace the others before a forward pass.
    """

    weights: Copies = field(default_factory=Copies)
    gradients: Copies = field(default_factory=Copies)
    left_out: set[str] = field(default_factory=set)
    first_buffers: Difference | None = None
    buffers: Difference | None = None
    statistics: set[str] = field(default_factory=set)
    broadcasts_buffers: bool = False
    fixed_batch: FixedBatch | None = None
    feeding: Feeding = field(default_factory=Feeding)
