"""Inputs and targets far from unit scale."""

from dataclasses import dataclass, field
from math import inf
from statistics import median
from typing import Any

from lightning_nndebug.checks.loss.learning import PLAIN_GAIN, Learning, Progress
from lightning_nndebug.checks.parameters.rules import Graph
from lightning_nndebug.core.cadence import OPENING_STEPS
from lightning_nndebug.core.facts import Fact
from lightning_nndebug.core.rule import rule
from lightning_nndebug.core.run import Run
from lightning_nndebug.finding import Finding
from lightning_nndebug.thresholds import Thresholds

_FROM_BAD_SCALE = (
    "activation-scale", "saturated-units", "dead-units", "exploding-gradient",
    "vanishing-gradient", "lr-too-high", "gradient-spike", "no-gradient",
)  # fmt: skip
_FEWEST_BATCHES = 3  # So that one outlier is not taken for the scale of the data.
_ROOM_FOR_ONE_COLUMN = 4  # Among sixteen, it adds a quarter of its size to the whole.
_BRIGHTEST_PIXELS = 200, 255  # Where the largest value of an image in bytes lies.
# Pixels that were divided by 255 twice differ by at most 0.004, and by ten times that if they were
# also standardised. The larger spread is faint only in a short sample or beside a large offset.
_FAINT, _SLIGHT = 0.01, 0.1
_SHORT_SAMPLE, _SHARE_OF_AN_OFFSET = 0.5, 0.03
# Outputs that have reached the targets' level do about as well as guessing, however poor the data.
_FAR_FROM_GUESSING = 2
_OTHER_UNIT, _FEW = 100, 32  # Two inputs with so many values alike are of one kind.


@dataclass
class Input:
    """The data that one first layer received.

    Attributes:
        largest_column: Root mean square of the feature for which it is largest.
        spread: The furthest that any value lay from its feature's mean over the batch.
        size: The values of one sample.
        sample_norm: Typical length of one sample.
        is_renormalised: Whether a new normalisation layer follows, and the columns are alike.
        has_gates: Whether the layer is a recurrent one, which squashes what it computes.
    """

    where: str
    low: float = inf
    high: float = -inf
    rms: float = inf
    largest_column: float = inf
    spread: float = 0.0
    sample_norm: float = 0.0
    is_renormalised: bool = False
    has_gates: bool = False
    size: int = 0

    def exceeds(self, most: float) -> bool:
        is_large = self.rms > most or self.largest_column > _ROOM_FOR_ONE_COLUMN * most
        return is_large and not self.is_renormalised

    @property
    def is_faint(self) -> bool:
        """Whether the samples differ by next to nothing, in themselves or beside an offset."""
        is_short = self.sample_norm < _SHORT_SAMPLE
        is_dwarfed = is_short or self.spread < _SHARE_OF_AN_OFFSET * self.rms
        return self.spread < (_SLIGHT if is_dwarfed else _FAINT)

    @property
    def evidence(self) -> dict[str, Any]:
        """As coarse as the message, since the extremes are values of the data."""
        return {k: float(f"{v:.3g}") if isinstance(v, float) else v for k, v in vars(self).items()}


@dataclass
class Inputs(Fact):
    """What the first layers received."""

    missing = "no tensor of the batch was seen to enter a layer"
    seen_in = "layers"

    layers: dict[str, Input] = field(default_factory=dict)


@dataclass
class TargetSizes(Fact):
    """Root mean squares in a regression loss. Empty for a loss of another kind.

    Attributes:
        targets: That of each opening batch.
        first_outputs: That of the predictions, before any update.
    """

    missing = "no target from the batch was seen in the loss"
    seen_in = "loss"

    targets: list[float] = field(default_factory=list)
    first_outputs: float | None = None


def _too_large(seen: Input) -> tuple[str, str]:
    least, most = _BRIGHTEST_PIXELS
    return (
        f"The inputs range from {seen.low:.3g} to {seen.high:.3g}, with a root mean square of "
        f"{seen.rms:.3g} ({seen.largest_column:.3g} in the largest column). Initial weights assume "
        "about 1.",
        "Divide the pixels by 255, then subtract the mean and divide by the std."
        if seen.low >= 0 and least < seen.high <= most
        else "Standardise each column with the training set's mean and std.",
    )


def _too_faint(seen: Input) -> tuple[str, str]:
    return (
        f"The inputs hardly differ: they range from {seen.low:.3g} to {seen.high:.3g}, and no "
        f"value is further than {seen.spread:.2g} from its mean over the batch.",
        "Look for a second division by 255 (ToTensor already divides), then standardise."
        if seen.spread
        else "Every sample is the same. Check that the dataset uses its index.",
    )


@rule(
    "input-scale", "data", "heuristic", needs=(Inputs,), min_steps=_FEWEST_BATCHES,
    explains=(*_FROM_BAD_SCALE, "target-scale"), plot="activation_std",
)  # fmt: skip
def input_scale(
    run: Run, learning: Learning, inputs: Inputs, graph: Graph, limits: Thresholds
) -> Finding | None:
    """The first layer receives values far from unit scale.

    Evidence:
        The data that meets a layer's weights in each of the first batches, alone or joined to
        embeddings, and over all calls of that layer: its root mean square overall and per column,
        and how far samples differ from each other. It is a warning if the loss starts far too high,
        the run is stuck, the values saturate a recurrent layer's gates, or a like input is a
        hundred times smaller. Otherwise information.

    Fix:
        Standardise each column, or divide pixels by 255 exactly once.

    False alarms:
        A run that fails for another reason, with a pretrained model that was trained on this very
        scale. Inputs that go through a normalisation layer first are not judged, nor is the overall
        scale if a new one follows the first layer.
    """
    layers = [inputs.layers[name] for name in run.not_ignored(inputs.layers)]
    # One faint input among several is a matter of weighting, not of preprocessing.
    is_all_faint = layers and all(layer.is_faint for layer in layers) and not graph.embeds
    if large := [layer for layer in layers if layer.exceeds(limits.max_input_scale)]:
        seen, (message, fix) = large[0], _too_large(large[0])
    elif is_all_faint and run.age >= OPENING_STEPS - 1:
        seen, (message, fix) = layers[0], _too_faint(layers[0])
    else:
        return None
    severity, message = learning.earned(message)
    # Other layers pass a scale on, and may learn all the same.
    if large and seen.has_gates and seen.rms > limits.max_input_scale:
        severity, message = "warning", f"{message} Such values hold this layer's gates at a bound."
    alike = (other for other in layers if other.size == seen.size > _FEW)
    for other in (other for other in alike if large and 0 < _OTHER_UNIT * other.rms < seen.rms):
        severity = "warning"
        message += f" {other.where} gets inputs of that shape with one of {other.rms:.3g}."
    where = seen.where or None
    return Finding(severity=severity, where=where, message=message, fix=fix, evidence=seen.evidence)


def _falls_short(loss: Progress) -> bool:
    """A start far above guessing proves no harm: any model starts there with such targets."""
    if loss.is_stuck and loss.now > _FAR_FROM_GUESSING * (loss.guess or inf):
        return True
    if not loss.had_its_chance or (loss.baseline and not loss.is_stuck):
        return False
    # Replays find the loss of guessing only once the outputs have the targets' level.
    left = 1 / _FAR_FROM_GUESSING if loss.is_stuck or not loss.guess else 1 - PLAIN_GAIN
    return loss.stays_over(left * loss.start, loss.track.count // 2)


@rule(
    "target-scale", "data", "heuristic", needs=(TargetSizes,), min_steps=_FEWEST_BATCHES,
    explains=_FROM_BAD_SCALE,
)  # fmt: skip
def target_scale(learning: Learning, sizes: TargetSizes, limits: Thresholds) -> Finding | None:
    """Regression targets are far from unit scale, and so are not the model's first outputs.

    Evidence:
        The targets as the loss receives them, and the predictions before any update. A model that
        rescales its own outputs is not reported. It is a warning if most of the run has passed and
        the outputs have not reached the targets, and otherwise information.

    Fix:
        Standardise the targets, and undo that on the predictions.

    False alarms:
        A run with such targets that fails for another reason.
    """
    if sizes.first_outputs is None or not sizes.targets:
        return None
    size, outputs, most = median(sizes.targets), sizes.first_outputs, limits.max_input_scale
    is_large = size > most * max(outputs, 1)
    is_small = 0 < size < min(outputs / most, _FAINT)
    if not (is_large or is_small):
        return None
    message = (
        f"The targets have a root mean square of {size:.3g}, and the model's first outputs one of "
        f"{outputs:.3g}."
    )
    loss = learning.progress
    is_harmed = loss is not None and _falls_short(loss)
    return Finding(
        severity="warning" if is_harmed else "info",
        message=f"{message} Meanwhile {loss}." if is_harmed else message,
        fix="Standardise the targets, and undo that on the predictions.",
        evidence={"target_rms": size, "output_rms": outputs, **(loss.evidence if loss else {})},
    )
