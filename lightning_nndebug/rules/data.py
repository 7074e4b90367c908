"""Rules on inputs, targets and batches."""

from statistics import fmean
from typing import Any

from lightning_nndebug.core.run import History
from lightning_nndebug.facts.data import Input
from lightning_nndebug.finding import Finding
from lightning_nndebug.rules.progress import Progress, progress, stalled, verdict_step
from lightning_nndebug.rules.rule import rule
from lightning_nndebug.thresholds import Thresholds

_FEWEST_SAMPLES = 1000
_FROM_BAD_SCALE = (
    *("activation-scale", "saturated-units", "dead-units", "exploding-gradient"),
    *("vanishing-gradient", "lr-too-high", "gradient-spike", "no-gradient"),
)


@rule("input-scale", "data", ("inputs",), reads=("steps",), min_steps=3, explains=_FROM_BAD_SCALE)
def input_scale(history: History, limits: Thresholds) -> Finding | None:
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
    inputs = [history.inputs[name] for name in history.heeded(history.inputs)]
    for seen in inputs:
        is_large = (
            seen.rms > limits.max_input_scale or seen.largest_column > 4 * limits.max_input_scale
        )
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
                evidence=_rounded(seen),
            )
    # One faint input among several is a matter of weighting, not of preprocessing.
    faint = list(filter(_is_faint, inputs))
    if inputs and len(faint) == len(inputs) and not history.graph.embeds and history.age >= 9:
        seen = faint[0]
        return Finding(
            where=seen.where or None,
            message=f"The inputs hardly differ: they range from {seen.low:.3g} to {seen.high:.3g}, "
            f"and no value is further than {seen.spread:.2g} from its mean over the batch.",
            fix="Look for a second division by 255 (ToTensor already divides), then standardise."
            if seen.spread
            else "Every sample is the same. Check that the dataset uses its index.",
            evidence=_rounded(seen),
        )
    return _unreachable_targets(history, limits)


def _rounded(seen: Input) -> dict[str, Any]:
    """As coarse as the message, since the extremes are values of the data."""
    return {k: float(f"{v:.3g}") if isinstance(v, float) else v for k, v in vars(seen).items()}


def _is_faint(seen: Input) -> bool:
    """Whether the samples differ by next to nothing, in themselves or beside a common offset."""
    is_dwarfed = seen.sample_norm < 0.5 or seen.spread < 0.03 * seen.rms
    return seen.spread < 0.01 or (seen.spread < 0.1 and is_dwarfed)


def _unreachable_targets(history: History, limits: Thresholds) -> Finding | None:
    scale = history.targets.rms
    if history.objective.classes or scale < 10 * limits.max_input_scale or history.age < 99:
        return None
    run = stalled(history)
    # One outlier among the targets does not raise the first loss.
    if not (run and run.baseline) or min(run.start, run.now) < 2 * run.baseline or run.fall > 0.5:
        return None
    return Finding(
        message=f"The targets have a root mean square of {scale:.3g}, which the outputs do not "
        f"reach: {run}.",
        fix="Standardise the targets, and undo that on the predictions.",
        evidence={"target_rms": scale, **run.evidence},
    )


@rule(
    "constant-target",
    "data",
    ("targets",),
    min_steps=10,
    explains=("no-gradient", "dead-units", "saturated-units", "vanishing-gradient"),
    provisional=True,
)
def constant_target(history: History, limits: Thresholds) -> Finding | None:
    """Every target that reaches the loss is the same.

    Evidence:
        The targets of at least ten batches, as the loss function received them.

    Fix:
        Check how labels are read and cast. If the data is sorted by class, shuffle it.

    False alarms:
        A class so rare that the first batches hold none. The finding is withdrawn when one comes.
        Class weights, and candidates that are scored with the right one first, are allowed for.
    """
    targets = history.targets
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
    if targets.same_share < 1 or targets.elements < max(32, 10 * history.objective.emphasis):
        return None
    return Finding(
        message=f"All {targets.elements} targets seen so far are {targets.first_value:g}, so the "
        "loss can fall without the model learning anything.",
        fix="Check how the labels are read and cast: a mask divided by 255 and then cast to an "
        "integer is all zeros. If the data is sorted by class, pass shuffle=True.",
        evidence={"value": targets.first_value, "targets": targets.elements},
    )


@rule(
    "target-leak", "data", ("targets",), reads=("inputs", "validation_rows", "steps"), harms=False
)
def target_leak(history: History, limits: Thresholds) -> Finding | None:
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
    leak = history.targets.leaking_column
    run = progress(history)
    is_used = bool(run and run.baseline and run.now < 0.1 * run.baseline)
    repeats = leak and (leak.is_copy or leak.correlation > 0.995)
    # Recalling an early value of a sequence is a task, and may be a hard one.
    if leak and repeats and history.age >= 4 and (is_used or not leak.in_sequence):
        where, column, correlation, *_ = leak
        return Finding(
            where=where or None,
            message=f"Input column {column} repeats the target (correlation {correlation:.4f}), "
            "so the model can copy the answer.",
            fix="Remove the target, and anything computed from it, from the features.",
            evidence={"column": column, "correlation": correlation},
        )
    rows = history.repeats
    if "validation_rows" not in history.measured or history.plan.repeats_on_purpose:
        return None
    share = min(1.0, rows.shared_rows / rows.validation_rows / rows.coverage)
    # Where training rows coincide among themselves, some validation rows must as well.
    if rows.shared_rows < 5 or share < 0.1 + 2 * rows.duplicate_share / rows.coverage:
        return None
    return Finding(
        message=f"{rows.shared_rows} of {rows.validation_rows} validation rows are also training "
        "rows, so the validation score is too good.",
        fix="Split the data once, before any oversampling, and give each loader its own part.",
        evidence={**vars(rows), "estimated_share": share},
    )


@rule(
    "repeated-batch",
    "data",
    ("batches",),
    reads=("graph",),
    explains=("input-scale", "constant-target", "dead-units"),
)
def repeated_batch(history: History, limits: Thresholds) -> Finding | None:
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
    seen = history.repeats
    if history.plan.repeats_on_purpose or seen.is_one_item or not history.graph.uses_batch:
        return None
    if seen.repeated < max(3, seen.batches / 4):
        return None
    return Finding(
        message=f"{seen.repeated} of the first {seen.batches} batches hold the very rows of an "
        "earlier one in the same epoch.",
        fix="With an IterableDataset, shard or seed by get_worker_info().id. Otherwise check that "
        "__getitem__ uses its index and that nothing resets the seed for each batch.",
        evidence={"repeated": seen.repeated, "batches": seen.batches},
    )


def _is_on_its_way_down(run: Progress, baseline: float) -> bool:
    """Whether a model that began far worse than guessing has yet to get there."""
    levels = [point.loss for point in run.track.curve]
    return run.now > 1.15 * baseline and fmean(levels[-2:]) < 0.9 * fmean(levels[-5:-3] or [0.0])


def _ignores_the_pairing(history: History, run: Progress) -> bool:
    """Whether another sample's targets fit the predictions as well as their own."""
    pairings = history.objective.pairings
    # Neighbours in an unshuffled series are alike, and the model may be good at all of them.
    if len(pairings) != pairings.maxlen or not 0.5 < run.now / (run.baseline or 0.0) < 1.5:
        return False
    own, exchanged = map(fmean, zip(*pairings, strict=True))
    return exchanged - own < 0.1 * ((run.baseline or 0.0) - own)


@rule(
    "labels-unrelated",
    "data",
    ("steps", "baseline"),
    reads=("validation_loss",),
    min_steps=75,
    explains=("overfitting",),
    provisional=True,
)
def labels_unrelated(history: History, limits: Thresholds) -> Finding | None:
    """The machinery works, yet the loss stays at that of guessing.

    Evidence:
        The training loss against that of the best constant prediction, once the run is well
        under way; a validation loss that never beats guessing while the model memorises; or
        masks or sequences that the predictions fit no better than another sample's.

    Fix:
        Look at a few inputs beside their labels. Check that both are shuffled, sorted, filtered
        and augmented together.

    False alarms:
        A task with a long plateau at the start, or with very little signal. The finding is
        withdrawn if the loss leaves the plateau.
    """
    run = progress(history)
    if run is None or not run.baseline or run.track.count < verdict_step(history, 150, 0.3, 2000):
        return None
    samples = run.track.count * (history.plan.batch_size or _FEWEST_SAMPLES)
    if history.objective.reconstructs or samples < _FEWEST_SAMPLES:
        return None
    level = fmean(step.loss for step in run.track.typical)
    guessing = 0.95 * run.baseline < min(level, 1.03 * run.now) and level < 1.5 * run.baseline
    learns = run.beats_guessing or history.objective.is_paired
    guessing = guessing and not (learns or _is_on_its_way_down(run, run.baseline))
    losses = [loss for _, loss in history.validation_losses]
    # A validation loss on another scale says nothing about this baseline.
    comparable = bool(losses) and 0.5 * run.baseline < losses[0] < 2 * run.baseline
    best = min(losses, default=None)
    if best is not None and comparable:
        # From the second epoch on, the training loss can fall by memorising alone.
        is_recent = history.validation_losses[-1][0] > 0.7 * history.step
        memorising = history.epochs > 1 and is_recent and best < losses[-1] and level < run.baseline
        # A few hundred real-valued targets may happen to vary much less than the training set's.
        near = 0.8 if guessing and not history.objective.classes else 0.93
        guessing = (guessing or memorising) and best > near * run.baseline
    # A few hundred rows are memorised whatever their labels, so they prove nothing about them.
    rows = history.plan.dataset_size or _FEWEST_SAMPLES
    guessing = guessing and not (rows < _FEWEST_SAMPLES / 2 and run.now < 0.5 * run.baseline)
    if not (guessing or _ignores_the_pairing(history, run)):
        return None
    failure = "is no better than guessing" if guessing else "has only learned the average target"
    if guessing and run.now < 0.9 * run.baseline:
        failure = "has only memorised its training set"
    validation = f", and the validation loss never went under {best:.3g}" if comparable else ""
    memorises = history.overfit is not None and history.overfit.verdict == "pass"
    proof = " It can memorise one batch, so the machinery works." if memorises else ""
    return Finding(
        message=f"After {run.track.count} steps the model {failure}: {run}"
        f"{validation}.{proof} The labels may not belong to the inputs.",
        fix="Print a few inputs beside their labels. Check that both are shuffled, sorted, "
        "filtered and augmented together.",
        evidence={**run.evidence, "best_validation_loss": best},
        derived=True,
    )
