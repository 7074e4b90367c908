"""Targets that are constant or given away, and batches that come again."""

from dataclasses import dataclass, field
from math import isfinite, sqrt

from lightning_nndebug.backends.capability import Capability
from lightning_nndebug.checks.loss.learning import Learning, has_run_its_course
from lightning_nndebug.checks.loss.rules import Objective, Targets
from lightning_nndebug.checks.parameters.rules import Graph
from lightning_nndebug.core.cadence import OPENING_STEPS
from lightning_nndebug.core.facts import Fact
from lightning_nndebug.core.rule import rule
from lightning_nndebug.core.run import Run
from lightning_nndebug.finding import Finding, Severity

# The share of the target's variance that a copy may leave unexplained: a correlation of 0.9999.
# That allows for half precision, and is closer than yesterday's value of a slow series comes.
EXACT = 2e-4
_COPYING_LOSS = 0.1  # Of the loss of guessing: the model has found the copy.
# A class that comes once in 2,000 samples is missing from so many in under 1% of the runs.
_SAMPLES_WITHOUT_A_RARE_CLASS = 10_000
# Fewer equal targets may be chance, as may fewer than a weighted class needs to come ten times.
_FEWEST_TARGETS, _EXPECTED_OF_A_WEIGHTED_CLASS = 32, 10
# Real data sets hold a few duplicates, which move no score.
_FEWEST_SHARED_ROWS, _LEAST_SHARED = 5, 0.1
_MARGIN_OVER_CHANCE = 2  # Where training rows coincide, some validation rows must as well.
# Sampling with replacement repeats a small batch now and then. Two workers repeat every other one.
_FEWEST_REPEATS, _LEAST_REPEATED = 3, 0.25


@dataclass
class Copy:
    """Columns of a first layer's flattened input that repeat the target.

    Attributes:
        position: That of the first of them.
        steps: How many values the target has for each sample.
        error: The share of the target's variance that they leave unexplained.
        stands_out: Whether the other inputs are far from telling as much.
        is_in_most_rows: Whether the column equals the target in most rows, though not in all.
        reaches_the_loss: For several steps, whether the last one's copy moved the loss in a replay.
    """

    where: str
    position: int
    steps: int
    error: float
    stands_out: bool
    is_in_most_rows: bool
    in_sequence: bool
    reaches_the_loss: bool | None = None


@dataclass
class Answers(Fact):
    """Whether the target is among the data that the prediction was made from."""

    missing = "no target from the batch was seen in the loss"
    seen_in = "layers"

    copy: Copy | None = None
    cannot_replay: bool = False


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
        are_received: Whether the step hands the same on from them in both. None if that is unseen.
    """

    duplicate_share: float = 0.0
    coverage: float = 1.0
    validation_rows: int = 0
    shared_rows: int = 0
    are_received: bool | None = True


@dataclass
class KnownRows(Fact):
    """Hashes of a fit's first rows, and how many rows of a later test were among them."""

    outlives_fit = True

    training: set[int] = field(default_factory=set)
    validation: set[int] = field(default_factory=set)
    by_chance: float = 0.0
    tested: int = 0
    in_training: int = 0
    in_validation: int = 0


@rule(
    "constant-target", "data", "fact", needs=(Targets,), min_steps=OPENING_STEPS,
    explains=("no-gradient", "dead-units", "saturated-units", "vanishing-gradient"),
    provisional=True,
)  # fmt: skip
def constant_target(run: Run, objective: Objective, targets: Targets) -> Finding | None:
    """Every target that reaches the loss is the same.

    Evidence:
        The targets as the loss function received them. Since a rare class may yet come, it is
        information until a whole epoch, the whole run or 10,000 samples have held no other.

    Fix:
        Check how labels are read and cast. If the data is sorted by class, shuffle it.

    False alarms:
        None known at error, which is for labels that are all ignored, where that makes the loss
        NaN. The warning is withdrawn if a class rarer than one in 10,000 comes after all. Class
        weights, and candidates that are scored with the right one first, are allowed for.
    """
    if targets.batches < OPENING_STEPS:
        return None
    epoch, samples = run.plan.steps_per_epoch, targets.batches * (run.plan.batch_size or 1)
    has_seen_all = has_run_its_course(run) or (run.epochs and epoch and targets.batches >= epoch)
    is_earned = has_seen_all or samples >= _SAMPLES_WITHOUT_A_RARE_CLASS
    severity: Severity = "warning" if is_earned else "info"
    if not targets.elements:
        losses = [step.loss for track in run.tracks for step in track.recent]
        return Finding(
            severity="error" if losses and not any(map(isfinite, losses)) else severity,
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
    fewest = max(_FEWEST_TARGETS, _EXPECTED_OF_A_WEIGHTED_CLASS * objective.emphasis)
    if targets.same_share < 1 or targets.elements < fewest:
        return None
    return Finding(
        severity=severity,
        message=f"The first {targets.elements} targets seen are all {targets.first_value:g}, so "
        "the loss can fall without the model learning anything.",
        fix="Check how the labels are read and cast: a mask divided by 255 and then cast to an "
        "integer is all zeros. If the data is sorted by class, pass shuffle=True.",
        evidence={"value": targets.first_value, "targets": targets.elements},
    )


def _copied_target(learning: Learning, answers: Answers) -> Finding | None:
    copy, loss = answers.copy, learning.progress
    if copy is None:
        return None
    is_exact = copy.error < EXACT or copy.is_in_most_rows
    if copy.steps > 1:
        is_open = bool(copy.reaches_the_loss) or answers.cannot_replay
        is_shown, is_used = is_open and is_exact and copy.stands_out, copy.reaches_the_loss
        what = f"From column {copy.position} on, the input repeats all {copy.steps} target values"
    else:
        is_shown = is_exact or copy.stands_out
        # Recalling an early value of a sequence is a task, and may be a hard one.
        is_found = loss is not None and 0 <= loss.now < _COPYING_LOSS * (loss.guess or loss.start)
        is_used = is_found or not copy.in_sequence
        what = f"Input column {copy.position} repeats the target"
    if not is_shown:
        return None
    correlation = sqrt(1 - copy.error)
    return Finding(
        severity="warning" if is_exact and copy.stands_out and is_used else "info",
        where=copy.where or None,
        message=f"{what} (correlation {correlation:.4f}), so the model can copy the answer.",
        fix="Remove the target, and anything computed from it, from the features and covariates.",
        evidence={"column": copy.position, "correlation": correlation},
    )


def _shared_rows(run: Run, repeats: Repeats, rows: ValidationRows | None) -> Finding | None:
    if rows is None or rows.are_received is False or run.plan.repeats_on_purpose:
        return None
    share = min(1.0, rows.shared_rows / rows.validation_rows / rows.coverage)
    by_chance = _MARGIN_OVER_CHANCE * rows.duplicate_share / rows.coverage
    if rows.shared_rows < _FEWEST_SHARED_ROWS or share < _LEAST_SHARED + by_chance:
        return None
    unless = "" if rows.are_received else ", unless the step cuts the split itself"
    return Finding(
        severity="warning" if rows.are_received else "info",
        message=f"{rows.shared_rows} of {rows.validation_rows} validation rows are also training "
        f"rows, so the validation score is too good{unless}.",
        fix="Split the data once, before any oversampling, and give each loader its own part.",
        evidence={**vars(repeats), **vars(rows), "estimated_share": share},
    )


@rule(
    "target-leak", "data", "heuristic", needs=(Answers,), harms=False, searches=(ValidationRows,),
)  # fmt: skip
def target_leak(
    run: Run, learning: Learning, answers: Answers, repeats: Repeats, rows: ValidationRows | None
) -> Finding | None:
    """The answer is among the inputs, or validation rows are training rows.

    Evidence:
        Inputs that equal what the loss holds the prediction against, up to a shift and a scale for
        each column or row, while the other inputs are far from it. A target of several steps must
        be there in full, and a replay must show that the last step's copy reaches the loss. A
        correlation between 0.995 and 0.9999 is information. Or validation rows that hash like rows
        of the first hundred batches, and of which the step makes the same inputs and targets.

    Fix:
        Drop the column. Split the data before sampling, oversampling or augmenting it.

    False alarms:
        A feature that truly is that good, and a task that is to recall one value. A model with
        several tasks or a sampled latent, or whose target is most of its input, is not judged.
        Copies that were augmented at random, and a label among tokens, are missed.
    """
    found = filter(None, [_copied_target(learning, answers), _shared_rows(run, repeats, rows)])
    return max(found, key=lambda finding: finding.is_alarm, default=None)


@rule(
    "repeated-batch", "data", "fact", needs=(Repeats,),
    explains=("input-scale", "constant-target", "dead-units", "fixed-randomness"),
    searches=(Graph,), requires=Capability.LOADER, works="without an optimizer",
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
        is the full batch, and a dummy loader whose batches never reach the model are recognised,
        and so is a stream without workers that gives each batch a few times over, as for PPO.
    """
    if run.plan.repeats_on_purpose or repeats.is_one_item or not graph.uses_batch:
        return None
    if repeats.repeated < max(_FEWEST_REPEATS, _LEAST_REPEATED * repeats.batches):
        return None
    return Finding(
        message=f"{repeats.repeated} of the first {repeats.batches} batches hold the very rows of "
        "an earlier one in the same epoch.",
        fix="With an IterableDataset, shard or seed by get_worker_info().id. Otherwise check that "
        "__getitem__ uses its index and that nothing resets the seed for each batch.",
        evidence={"repeated": repeats.repeated, "batches": repeats.batches},
    )
