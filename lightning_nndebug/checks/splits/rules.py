"""Validation data on another scale or that changes, and a validation that does not."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from math import hypot
from typing import NamedTuple

from lightning_nndebug.checks.data.rules import KnownRows
from lightning_nndebug.checks.evaluation.rules import ValidationLosses
from lightning_nndebug.checks.loss.learning import PLAIN_GAIN, Learning
from lightning_nndebug.checks.scores.bookkeeping import Choosers
from lightning_nndebug.core.facts import Fact
from lightning_nndebug.core.rule import rule
from lightning_nndebug.core.run import Run, last
from lightning_nndebug.finding import Finding

# No augmentation, and no later period of a series, changes the size of the inputs so much.
_OTHER_UNIT = 30
# Standardised values go this far under zero, and are spread this much wider than in 0 to 1.
_BELOW_ZERO, _WIDER = -0.3, 1.8
_TINT = 0.2  # Red less blue, in stds.
_WORSE = 1.25  # The validation loss over the training loss.
_EQUAL_VALIDATIONS = 3
# Factors on a std. Another domain's images stay within the first, and one batch within the second.
_OTHER_SCALE, _MISFIT = 8, 3
_FAR_WORSE, _STEPS_TO_SETTLE = 3, 100
_LITTLE_LEARNED = 0.5  # Of the first training loss.
_LEAST_SHARED, _FEWEST_SHARED = 0.1, 5


class Spread(NamedTuple):
    """Of the data that one layer received. ``colours`` are an image's three means."""

    low: float
    high: float
    mean: float
    std: float
    colours: Sequence[float] = ()

    @property
    def size(self) -> float:
        return hypot(self.mean, self.std)

    def is_unit_range_beside(self, other: "Spread") -> bool:
        is_unit = 0 <= self.low < self.high <= 1
        return is_unit and other.low < _BELOW_ZERO and other.std > _WIDER * self.std

    def __str__(self) -> str:
        means = ", ".join(f"{mean:.2g}" for mean in self.colours)
        means = f"channel means of {means}" if means else f"a mean of {self.mean:.2g}"
        return f"{means} and a std of {self.std:.2g}"


@dataclass
class SplitInputs(Fact):
    """By first layer, for a few batches of each split, and of a later ``validate`` or ``test``."""

    outlives_fit = True
    missing = "no validation batch was seen to enter a layer"

    training: dict[str, list[Spread]] = field(default_factory=dict)
    validation: dict[str, list[Spread]] = field(default_factory=dict)
    afterwards: dict[str, list[Spread]] = field(default_factory=dict)


class Misfit(NamedTuple):
    """A BatchNorm layer, and how many times wider its input is than its statistics expect."""

    where: str
    factor: float

    @property
    def size(self) -> float:
        return max(self.factor, 1 / self.factor)

    def __str__(self) -> str:
        return f"{self.size:.2g} times {'larger' if self.factor > 1 else 'smaller'}"


@dataclass
class RunningStatistics(Fact):
    """The first layer's if it came trained, and the worst of a validation that went badly."""

    at_first: Misfit | None = None
    in_validation: Misfit | None = None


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


def _look_different(one: Spread, other: Spread) -> bool:
    """For colour images, whose splits are alike: another contrast, or red and blue exchanged."""
    if not (one.colours and other.colours):
        return False
    (red, _, blue), (other_red, _, other_blue) = one.colours, other.colours
    tints = (red - blue) / (one.std or 1), (other_blue - other_red) / (other.std or 1)
    is_exchanged = min(tints) > _TINT or max(tints) < -_TINT
    return is_exchanged or max(one.std, other.std) > _WIDER * min(one.std, other.std)


def _differ(one: Spread, other: Spread) -> bool:
    sizes = sorted([one.size, other.size])
    is_other_unit = 0 < _OTHER_UNIT * sizes[0] < sizes[1]
    return (
        is_other_unit
        or _look_different(one, other)
        or one.is_unit_range_beside(other)
        or other.is_unit_range_beside(one)
    )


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
        standardised. Or colour images have twice the contrast, or red and blue exchanged. It is a
        warning once the validation loss is a quarter over the training loss.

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


def is_far_worse(run: Run, validation: ValidationLosses) -> bool:
    """Whether validation gives several times the training loss, and more than half of its first."""
    if len(run.tracks) != 1 or run.age < _STEPS_TO_SETTLE or not validation.losses:
        return False
    (track,), held_out = run.tracks, validation.losses[-1][1]
    now = max((step.loss for step in last(track.typical, _EQUAL_VALIDATIONS)), default=0.0)
    return held_out > _FAR_WORSE * now > 0 and held_out > _LITTLE_LEARNED * track.first[0].loss


@rule(
    "statistics-misfit", "data", "fact", needs=(RunningStatistics,),
    explains=("input-scale", "overfitting", "frozen-statistics"),
)  # fmt: skip
def statistics_misfit(
    run: Run, statistics: RunningStatistics, validation: ValidationLosses
) -> Finding | None:
    """What a BatchNorm layer gets does not fit its running statistics.

    Evidence:
        At the first step, a pretrained model's first such layer gets values eight times larger or
        smaller than it was trained on. Or, after 100 steps, validation is far worse than training,
        and some layer's input in it is off by a factor of three.

    Fix:
        Preprocess as in pretraining. torch's ``momentum`` is the share of the new batch, so 0.1.

    False alarms:
        A model that is moved to data of another scale on purpose, and fine-tuned whole.
    """
    if (first := statistics.at_first) and first.size > _OTHER_SCALE:
        return Finding(
            where=first.where,
            message=f"This layer comes trained, and its input is {first} than what it was trained "
            "on.",
            fix="Scale and normalise the inputs as in pretraining.",
            evidence={"factor": first.factor},
        )
    worst = statistics.in_validation
    if worst is None or worst.size < _MISFIT or not is_far_worse(run, validation):
        return None
    return Finding(
        where=worst.where,
        message=f"In validation its input is {worst} than its running statistics expect, and the "
        f"loss is {validation.losses[-1][1]:.3g}, far over training's.",
        fix="Check its momentum, which in torch is the share of the new batch, that the layer is "
        "not shared by inputs of different kinds, and that both splits are prepared alike.",
        evidence={"factor": worst.factor},
        derived=True,
    )


@rule(
    "test-split", "evaluation", "heuristic", needs=(SplitInputs,), harms=False,
    works="without training",
)  # fmt: skip
def split_of_the_test(inputs: SplitInputs, rows: KnownRows, choosers: Choosers) -> Finding | None:
    """The test data is prepared otherwise than the fit's, or was a part of it.

    Evidence:
        In ``test`` or ``validate`` with the Trainer that made the fit: the inputs are on another
        scale than both of the fit's splits, or a tenth of the test rows hash like training rows.
        Test rows that are the validation's are information, unless a callback chose by those.

    Fix:
        Give all splits the same normalisation, and keep the test rows apart.

    False alarms:
        Scoring the training set on purpose with ``test``. A new Trainer knows nothing of the fit.
    """
    for where, tested in inputs.afterwards.items():
        known = inputs.training.get(where, []) + inputs.validation.get(where, [])
        if known and all(_differ(one, other) for one in known for other in tested):
            return Finding(
                where=where or None,
                message=f"Here the inputs have {tested[0]}, and in the fit they had {known[0]}.",
                fix="Give this data the training data's normalisation.",
            )
    least = max(_FEWEST_SHARED, (_LEAST_SHARED + rows.by_chance) * rows.tested)
    if rows.in_training >= least:
        return Finding(
            message=f"{rows.in_training} of {rows.tested} test rows are also training rows.",
            fix="Split the data once, and give each loader its own part.",
        )
    if rows.in_validation >= least:
        return Finding(
            severity="warning" if choosers.all else "info",
            message=f"{rows.in_validation} of {rows.tested} test rows are the validation's."
            + "".join(f" {kind} chose by {name}." for kind, name, _ in choosers.all),
            fix="Report a score on rows that had no say in the checkpoint or the settings.",
        )
    return None
