"""Validation data on another scale or that changes, and a validation that does not."""

from dataclasses import dataclass, field
from math import hypot
from typing import NamedTuple

from lightning_nndebug.checks.evaluation.rules import ValidationLosses
from lightning_nndebug.checks.loss.learning import PLAIN_GAIN, Learning
from lightning_nndebug.core.facts import Fact
from lightning_nndebug.core.rule import rule
from lightning_nndebug.finding import Finding

# No augmentation, and no later period of a series, changes the size of the inputs so much.
_OTHER_UNIT = 30
# Standardised values go this far under zero, and are spread this much wider than in 0 to 1.
_BELOW_ZERO, _WIDER = -0.3, 1.8
_WORSE = 1.25  # The validation loss over the training loss.
_EQUAL_VALIDATIONS = 3


class Spread(NamedTuple):
    """Of the data that one layer received."""

    low: float
    high: float
    mean: float
    std: float

    @property
    def size(self) -> float:
        return hypot(self.mean, self.std)

    def is_unit_range_beside(self, other: "Spread") -> bool:
        is_unit = 0 <= self.low < self.high <= 1
        return is_unit and other.low < _BELOW_ZERO and other.std > _WIDER * self.std

    def __str__(self) -> str:
        return f"a mean of {self.mean:.2g} and a std of {self.std:.2g}"


@dataclass
class SplitInputs(Fact):
    """By first layer, for a few batches of each split."""

    missing = "no validation batch was seen to enter a layer"

    training: dict[str, list[Spread]] = field(default_factory=dict)
    validation: dict[str, list[Spread]] = field(default_factory=dict)


@dataclass
class Revisits(Fact):
    """The first validation batch, when it came again with the same labels.

    Attributes:
        changed: The tensor that had other values then.
        factor: What it had been multiplied by, if it was only scaled and shifted.
    """

    missing = "no validation batch with labels came twice"

    changed: str | None = None
    factor: float | None = None


def _differ(one: Spread, other: Spread) -> bool:
    sizes = sorted([one.size, other.size])
    is_other_unit = 0 < _OTHER_UNIT * sizes[0] < sizes[1]
    return is_other_unit or one.is_unit_range_beside(other) or other.is_unit_range_beside(one)


@rule(
    "validation-scale", "evaluation", "heuristic", needs=(SplitInputs,), harms=False,
    explains=("overfitting", "labels-unrelated", "class-numbering"),
)  # fmt: skip
def validation_scale(
    learning: Learning, inputs: SplitInputs, validation: ValidationLosses
) -> Finding | None:
    """Validation inputs are on another scale than training inputs.

    Evidence:
        At a first layer, each of a few validation batches is 30 times larger or smaller than each
        of the first training batches. Or one split lies within 0 to 1, and the other looks
        standardised. It is a warning once the validation loss is a quarter over the training loss.

    Fix:
        Give both splits the same normalisation.

    False alarms:
        Heavy noise that only training adds, in a model that also overfits.
    """
    loss = learning.progress
    for where, held_out in inputs.validation.items():
        trained = inputs.training.get(where)
        if trained and all(_differ(one, other) for one in trained for other in held_out):
            latest = validation.losses[-1][1] if validation.losses else None
            is_harmed = loss and latest is not None and latest > _WORSE * loss.now > 0
            harm = f" The validation loss is {latest:.3g}." if is_harmed else ""
            return Finding(
                severity="warning" if is_harmed else "info",
                where=where or None,
                message=f"In validation the inputs have {held_out[0]}, and in training "
                f"{trained[0]}.{harm}",
                fix="Give the validation data the training data's normalisation.",
                evidence={"std": held_out[0].std, "training_std": trained[0].std},
            )
    return None


@rule(
    "validation-changes", "evaluation", "fact", needs=(Revisits,), harms=False,
    explains=("overfitting", "validation-scale", "loss-diverges"),
)  # fmt: skip
def validation_changes(revisits: Revisits) -> Finding | None:
    """The same validation rows have other values each time.

    Evidence:
        The first validation batch came again with the same varied class labels, and other inputs.
        If those are the old ones scaled and shifted, the data set is being changed in place.

    Fix:
        Give validation a transform without randomness. Clone a sample before changing it.

    False alarms:
        Test-time augmentation, and fresh noise for a model that is scored under noise.
    """
    if revisits.changed is None:
        return None
    if revisits.factor is None:
        what = "has other values each time, with the same labels, so the score is partly chance"
        fix = "Give validation a transform without randomness. Subsets share their data set's."
    else:
        what = f"came again shifted and {revisits.factor:.3g} times as large: it changes in place"
        fix = "Clone the sample in __getitem__ before normalising it."
    return Finding(message=f"In validation, batch{revisits.changed} {what}.", fix=fix)


@rule(
    "validation-constant", "evaluation", "fact", needs=(ValidationLosses,), harms=False,
)  # fmt: skip
def validation_constant(learning: Learning, validation: ValidationLosses) -> Finding | None:
    """Validation does not see the weights that are being trained.

    Evidence:
        Three validation losses in a row are equal to the last bit, and not zero, while the training
        loss falls by a fifth.

    Fix:
        Validate the trained model until its average has begun, and check what updates that copy.

    False alarms:
        A first phase that trains a part which validation does not use.
    """
    latest, loss = list(validation.losses)[-_EQUAL_VALIDATIONS:], learning.progress
    values = {value for _, value in latest}
    if loss is None or len(latest) < _EQUAL_VALIDATIONS or len(values) > 1 or not all(values):
        return None
    then = min([loss.start, *(p.loss for p in loss.track.curve if p.step <= latest[0][0])])
    if loss.now > then - PLAIN_GAIN * abs(then):
        return None
    return Finding(
        message=f"The validation loss has been exactly {latest[0][1]:.6g} since step "
        f"{latest[0][0]}, while the training loss fell to {loss.now:.3g}.",
        fix="Check which weights validation uses. An average may not have begun, or a copy may "
        "never be updated.",
        evidence={"validation_loss": latest[0][1], "since_step": latest[0][0]},
    )
