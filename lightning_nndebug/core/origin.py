"""What is known of one tensor of a forward pass, and of the data at that pass's two ends."""

from dataclasses import dataclass, field
from typing import NamedTuple

from torch import Tensor

from lightning_nndebug.recording.layers import CONVOLUTIONS

REARRANGING = {
    "view", "view_as", "reshape", "reshape_as", "flatten", "unflatten", "squeeze", "unsqueeze",
    "transpose", "permute", "movedim", "t", "T", "mT", "contiguous", "clone", "__getitem__",
    "to", "float", "double", "half", "bfloat16", "type", "type_as", "cat", "stack", "mean",
    "clamp", "clip", "interpolate", "dropout",
}  # fmt: skip
JOINING = {"cat", "concat", "concatenate", "stack", "hstack", "column_stack"}
SUBTRACTING = {"sub", "subtract", "__sub__", "__rsub__"}
MULTIPLYING = {"mul", "multiply", "__mul__", "__rmul__"}


@dataclass(eq=False)
class Entry:
    """Floating-point data as it met the model's weights, alone or joined to weighted values.

    Attributes:
        leaves: Positions of the batch's tensors that went into it.
        call: The name and the source line of the torch function that took it.
        layer: The name of the function with the weights. Empty while it has only been joined.
        normalised_by: The module that normalises that layer's output.
    """

    values: Tensor
    leaves: frozenset[int]
    call: tuple[str, str]
    where: str = ""
    layer: str = ""
    normalised_by: str | None = None

    @property
    def channels_first(self) -> bool:
        return self.layer in CONVOLUTIONS


@dataclass(eq=False)
class Comparison:
    """Data that a prediction was held against, in a loss of any kind.

    Attributes:
        target: From before any mask was applied to it.
        leaves: Positions of the batch's tensors that went into that.
        entered: Bit ``n`` is set if entry ``n`` went into the prediction.
        trains: Whether a gradient flows back from it.
        predictions: A few of them, if they are meant to equal the target.
        masks: What selects or weighs the target or the errors.
    """

    target: Tensor
    leaves: frozenset[int]
    entered: int
    trains: bool
    predictions: Tensor | None = None
    masks: list[Tensor] = field(default_factory=list)


class Route(NamedTuple):
    """Where a tensor lies between the model's inputs and its loss.

    Attributes:
        entered: Bit ``n`` is set if entry ``n`` went into it.
        joined: Data that it holds unchanged beside weighted values.
        error: The comparison from which it was computed, with no layer in between.
        is_log: Whether it is a logarithm, as of a probability.
        factors: For data, the two tensors of which one may have masked the other to make it.
    """

    entered: int = 0
    joined: tuple[Entry, ...] = ()
    error: Comparison | None = None
    is_log: bool = False
    factors: tuple[Tensor, ...] = ()


class Squash(NamedTuple):
    """A softmax, log_softmax, sigmoid or ReLU, where it ran, and how many values it made."""

    kind: str
    where: str | None
    elements: int
    is_over_one_unit: bool


class Origin(NamedTuple):
    """Where a tensor's values come from.

    Attributes:
        leaves: Positions of the batch's tensors that went into it.
        weighted: Whether a parameter went into it.
        squash: What made it, with only rearranging since.
        widened: Whether it was just given a further axis, as for a pairwise difference.
    """

    leaves: frozenset[int] = frozenset()
    weighted: bool = False
    squash: Squash | None = None
    widened: bool = False
    route: Route = Route()

    @property
    def is_data(self) -> bool:
        return bool(self.leaves) and not self.weighted

    @property
    def is_weight(self) -> bool:
        return self.weighted and not self.leaves

    @property
    def is_output(self) -> bool:
        return self.weighted and bool(self.leaves)

    @property
    def made_by(self) -> str | None:
        return self.squash.kind if self.squash else None
