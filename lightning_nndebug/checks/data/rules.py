"""Inputs, targets and batches."""

from dataclasses import dataclass, field
from math import inf
from typing import Any, NamedTuple

from lightning_nndebug.backends.capability import Capability
from lightning_nndebug.checks.loss.learning import Learning
from lightning_nndebug.checks.loss.rules import Objective, Targets
from lightning_nndebug.checks.parameters.rules import Graph
from lightning_nndebug.core.facts import Fact
from lightning_nndebug.core.rule import rule
from lightning_nndebug.core.run import Run
from lightning_nndebug.finding import Finding
from lightning_nndebug.thresholds import Thresholds

_FROM_BAD_SCALE = (
    "activation-scale", "saturated-units", "dead-units", "exploding-gradient",
    "vanishing-gradient", "lr-too-high", "gradient-spike", "no-gradient",
)  # fmt: skip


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
    low: float = inf
    high: float = -inf
    rms: float = inf
    largest_column: float = inf
    spread: float = 0.0
    sample_norm: float = 0.0
    is_renormalised: bool = False

    @property
    def is_faint(self) -> bool:
        """Whether the samples differ by next to nothing, in themselves or beside an offset."""
        is_dwarfed = self.sample_norm < 0.5 or self.spread < 0.03 * self.rms
        return self.spread < 0.01 or (self.spread < 0.1 and is_dwarfed)

    @property
    def evidence(self) -> dict[str, Any]:
        """As coarse as the message, since the extremes are values of the data."""
        return {k: float(f"{v:.3g}") if isinstance(v, float) else v for k, v in vars(self).items()}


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
class Inputs(Fact):
    """What the first layers received, and the column that comes closest to the target."""

    missing = "no tensor of the batch was seen to enter a layer"
    seen_in = "layers"

    layers: dict[str, Input] = field(default_factory=dict)
    leaking_column: Column | None = None


@dataclass
class Repeats(Fact):
    """How often batches came again, from their hashes.

    Attributes:
        repeated: Batches equal to an earlier one of the same epoch.
        is_one_item: Whether a data set of whole batches returns the same one at every index.
    """

    missing = "the batches hold no tensors"

    batches: int = 0
    repeated: int = 0
    is_one_item: bool = False


@dataclass
class ValidationRows(Fact):
    """The rows of the first validation, against the training rows that were hashed.

    Attributes:
        duplicate_share: Share of the first epoch's rows that may equal an earlier one by chance.
        coverage: Share of the training set that was hashed.
        shared_rows: Validation rows that are also training rows.
    """

    duplicate_share: float = 0.0
    coverage: float = 1.0
    validation_rows: int = 0
    shared_rows: int = 0


@rule(
    "input-scale", "data", "heuristic", needs=(Inputs,), min_steps=3, explains=_FROM_BAD_SCALE,
    plot="activation_std",
)  # fmt: skip
def input_scale(
    run: Run, learning: Learning, targets: Targets, inputs: Inputs, graph: Graph, limits: Thresholds
) -> Finding | None:
    """The first layer receives values far from unit scale.

    Evidence:
        The tensor that meets the first weight, in each of the first batches: its root mean
        square overall and per column, and how far samples differ from each other. Regression
        targets count too, if they are in the hundreds and the model cannot reach them.

    Fix:
        Standardise each column, or divide pixels by 255 exactly once.

    False alarms:
        A pretrained model that was trained on this very scale. Inputs that go through a
        normalisation layer first are not judged, nor is the overall scale if a new one follows the
        first layer.
    """
    layers = [inputs.layers[name] for name in run.not_ignored(inputs.layers)]
    most = limits.max_input_scale
    for seen in layers:
        is_large = seen.rms > most or seen.largest_column > 4 * most
        if is_large and not seen.is_renormalised:
            pixels = seen.low >= 0 and 200 < seen.high <= 255
            return Finding(
                where=seen.where or None,
                message=f"The inputs range from {seen.low:.3g} to {seen.high:.3g}, with a root "
                f"mean square of {seen.rms:.3g} ({seen.largest_column:.3g} in the largest "
                "column). Initial weights assume about 1.",
                fix="Divide the pixels by 255, then subtract the mean and divide by the std."
                if pixels
                else "Standardise each column with the training set's mean and std.",
                evidence=seen.evidence,
            )
    # One faint input among several is a matter of weighting, not of preprocessing.
    if layers and all(seen.is_faint for seen in layers) and not graph.embeds and run.age >= 9:
        seen = layers[0]
        return Finding(
            where=seen.where or None,
            message=f"The inputs hardly differ: they range from {seen.low:.3g} to {seen.high:.3g}, "
            f"and no value is further than {seen.spread:.2g} from its mean over the batch.",
            fix="Look for a second division by 255 (ToTensor already divides), then standardise."
            if seen.spread
            else "Every sample is the same. Check that the dataset uses its index.",
            evidence=seen.evidence,
        )
    return _unreachable_targets(learning, targets.rms, limits)


def _unreachable_targets(learning: Learning, scale: float, limits: Thresholds) -> Finding | None:
    if learning.objective.classes or scale < 10 * limits.max_input_scale or learning.run.age < 99:
        return None
    loss = learning.stuck
    if not (loss and loss.baseline) or loss.fall > 0.5:
        return None
    # One outlier among the targets does not raise the first loss.
    if min(loss.start, loss.now) < 2 * loss.baseline:
        return None
    return Finding(
        message=f"The targets have a root mean square of {scale:.3g}, which the outputs do not "
        f"reach: {loss}.",
        fix="Standardise the targets, and undo that on the predictions.",
        evidence={"target_rms": scale, **loss.evidence},
    )


@rule(
    "constant-target", "data", "fact", needs=(Targets,), min_steps=10,
    explains=("no-gradient", "dead-units", "saturated-units", "vanishing-gradient"),
    provisional=True,
)  # fmt: skip
def constant_target(objective: Objective, targets: Targets) -> Finding | None:
    """Every target that reaches the loss is the same.

    Evidence:
        The targets of at least ten batches, as the loss function received them.

    Fix:
        Check how labels are read and cast. If the data is sorted by class, shuffle it.

    False alarms:
        A class so rare that the first batches hold none. The finding is withdrawn when one comes.
        Class weights, and candidates that are scored with the right one first, are allowed for.
    """
    if targets.batches < 10:
        return None
    if not targets.elements:
        return Finding(
            severity="error",
            message=f"Every target of the first {targets.batches} batches is the ignore index.",
            fix="Check the masking of the labels, and that truncation leaves some of the answer.",
            evidence={"batches": targets.batches},
        )
    if targets.is_sorted:
        return Finding(
            message=f"Batch after batch held only the target {targets.first_value:g}, and then "
            "another took over: the data is sorted by class.",
            fix="Pass shuffle=True to the training loader.",
            evidence={"value": targets.first_value},
        )
    # A heavy class weight says that the class is known to be rare.
    if targets.same_share < 1 or targets.elements < max(32, 10 * objective.emphasis):
        return None
    return Finding(
        message=f"All {targets.elements} targets seen so far are {targets.first_value:g}, so the "
        "loss can fall without the model learning anything.",
        fix="Check how the labels are read and cast: a mask divided by 255 and then cast to an "
        "integer is all zeros. If the data is sorted by class, pass shuffle=True.",
        evidence={"value": targets.first_value, "targets": targets.elements},
    )


@rule(
    "target-leak", "data", "heuristic", needs=(Targets,), harms=False,
    searches=(Inputs, ValidationRows),
)  # fmt: skip
def target_leak(
    run: Run, learning: Learning, inputs: Inputs, repeats: Repeats, rows: ValidationRows | None
) -> Finding | None:
    """The answer is among the inputs, or validation rows are training rows.

    Evidence:
        An input column with a correlation to the target over 0.995, far above the rest, or equal
        to it in most rows; or validation rows that hash like rows of the first hundred batches.

    Fix:
        Drop the column. Split the data before sampling, oversampling or augmenting it.

    False alarms:
        A feature that truly is that good. Copies that were augmented at random, and a label
        among tokens, are missed.
    """
    leak, loss = inputs.leaking_column, learning.progress
    is_used = bool(loss and loss.baseline and loss.now < 0.1 * loss.baseline)
    is_repeat = leak and (leak.is_copy or leak.correlation > 0.995)
    # Recalling an early value of a sequence is a task, and may be a hard one.
    if leak and is_repeat and run.age >= 4 and (is_used or not leak.in_sequence):
        where, column, correlation, *_ = leak
        return Finding(
            where=where or None,
            message=f"Input column {column} repeats the target (correlation {correlation:.4f}), "
            "so the model can copy the answer.",
            fix="Remove the target, and anything computed from it, from the features.",
            evidence={"column": column, "correlation": correlation},
        )
    if rows is None or run.plan.repeats_on_purpose:
        return None
    share = min(1.0, rows.shared_rows / rows.validation_rows / rows.coverage)
    # Where training rows coincide among themselves, some validation rows must as well.
    if rows.shared_rows < 5 or share < 0.1 + 2 * rows.duplicate_share / rows.coverage:
        return None
    return Finding(
        message=f"{rows.shared_rows} of {rows.validation_rows} validation rows are also training "
        "rows, so the validation score is too good.",
        fix="Split the data once, before any oversampling, and give each loader its own part.",
        evidence={**vars(repeats), **vars(rows), "estimated_share": share},
    )


@rule(
    "repeated-batch", "data", "fact", needs=(Repeats,),
    explains=("input-scale", "constant-target", "dead-units"), searches=(Graph,),
    requires=Capability.LOADER, works="without an optimizer",
)  # fmt: skip
def repeated_batch(run: Run, repeats: Repeats, graph: Graph) -> Finding | None:
    """The same batch comes several times in one epoch.

    Evidence:
        Hashes of the first hundred batches.

    Fix:
        Give each loader worker its own seed or its own shard, and make ``__getitem__`` use its
        index.

    False alarms:
        A stream that repeats one batch on purpose. ``overfit_batches``, a data set whose every item
        is the full batch, and a dummy loader whose batches never reach the model are recognised.
    """
    if run.plan.repeats_on_purpose or repeats.is_one_item or not graph.uses_batch:
        return None
    if repeats.repeated < max(3, repeats.batches / 4):
        return None
    return Finding(
        message=f"{repeats.repeated} of the first {repeats.batches} batches hold the very rows of "
        "an earlier one in the same epoch.",
        fix="With an IterableDataset, shard or seed by get_worker_info().id. Otherwise check that "
        "__getitem__ uses its index and that nothing resets the seed for each batch.",
        evidence={"repeated": repeats.repeated, "batches": repeats.batches},
    )
