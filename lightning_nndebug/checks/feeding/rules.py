"""An order that stays, a data set that does not, lost samples, and masks that are out of line."""

from collections import Counter, defaultdict
from dataclasses import dataclass, field

from lightning_nndebug.backends.capability import Capability
from lightning_nndebug.checks.parameters.rules import Graph
from lightning_nndebug.core.facts import Fact
from lightning_nndebug.core.rule import rule
from lightning_nndebug.core.run import Run
from lightning_nndebug.finding import Finding

_FEWEST_BATCHES, _FEWEST_SAMPLES = 3, 16
_NEARLY_ALL = 0.8
_MANY = 0.3  # A flip that only the image gets spoils half of the samples.
NEGLIGIBLE_SHARE = 0.05  # Of a run's steps. Half an epoch in ten is no more.
# Shrinking without antialiasing blends only some of the borders. Thin objects make far fewer ramps.
_BLENDED, _FEWEST_RAMPS = 0.15, 24
_MANY_LAYERS = 5  # Fewer thin classes than this may really lie between two others.


@dataclass
class Feeding(Fact):
    """What the first batches and epochs showed.

    Attributes:
        same_order: The sampler or data set that is to shuffle, if three epochs opened alike.
        same_noise: The line of a draw that gave the same values on three steps.
        copied_generator: One that no worker seeds, their number, and whether it is surely used.
        changing: The data set's array that changed in two epochs, and its std then and now.
        too_few: The samples and the batch size of a loader that has no batch.
        sizes: The rows of each opening batch that a collate function of the user's made.
    """

    missing = "no batch was seen"

    same_order: str | None = None
    same_noise: str | None = None
    copied_generator: tuple[str, int, bool] | None = None
    changing: tuple[str, float, float] | None = None
    too_few: tuple[int, int | None] | None = None
    sizes: list[int] = field(default_factory=list)


@dataclass
class Alignment(Fact):
    """The opening samples with an image and a mask, and those whose mask fits elsewhere.

    Attributes:
        borders: By two class ids that are far apart, how often which ids led from one to the other.
    """

    missing = "no batch was seen"

    samples: int = 0
    shifted: int = 0
    flipped: int = 0
    borders: defaultdict[tuple[int, int], Counter[tuple[int, ...]]] = field(
        default_factory=lambda: defaultdict(Counter)
    )


@dataclass
class Resumption(Fact):
    """The step at which a fit resumed, and for how many it then repeats its epoch's batches."""

    missing = "the fit was not resumed"

    step: int = 0
    repeated: int = 0


@rule("no-batches", "data", "fact", needs=(Feeding,), requires=Capability.LOADER)
def no_batches(feeding: Feeding) -> Finding | None:
    """The training loader is empty, so the fit ends without a step.

    Evidence:
        Its length is zero.

    Fix:
        Check the data set's path and filter. With ``drop_last=True``, lower the batch size.

    False alarms:
        None known.
    """
    if feeding.too_few is None:
        return None
    samples, size = feeding.too_few
    return Finding(
        severity="error",
        message=f"No step was taken: the training set has {samples} samples"
        + (f", and a batch of {size} that is not full is dropped." if samples else "."),
        fix="Lower the batch size, or pass drop_last=False."
        if samples
        else "Check the data set's path and filter.",
    )


def _copied_generator(path: str, workers: int, is_certain: bool) -> Finding:
    who = f"each of the {workers} workers" if workers > 1 else "each epoch's worker"
    return Finding(
        severity="warning" if is_certain else "info",
        message=f"The random generator {path} is copied into {who} in the same state, so they "
        f"{'draw' if is_certain else 'would draw'} the same numbers from it.",
        fix="Draw from torch's, NumPy's or Python's global generator, which each worker seeds. Or "
        "seed this one in a worker_init_fn, from get_worker_info().seed.",
        evidence={"generator": path, "workers": workers},
    )


@rule("fixed-randomness", "data", "fact", needs=(Feeding,), harms=False)
def fixed_randomness(run: Run, feeding: Feeding) -> Finding | None:
    """What is meant to be random is the same each time.

    Evidence:
        A loader that is to shuffle opens three epochs with the same batch. Or a draw from the
        global generator gives the same values on three steps. Or the code that fetches a sample
        uses a generator of its own, which the loader's workers copy and nothing seeds there. That
        is information if the draw lies in a branch that may never be taken.

    Fix:
        Seed once, before the fit. Let a sampler's seed depend on the epoch. In a data set, draw
        from the global generators.

    False alarms:
        An order that is shuffled once on purpose. A loader that does not shuffle is not judged.
        Nor is a data set whose code or ``worker_init_fn`` may set a seed.
    """
    if feeding.same_noise:
        return Finding(
            message=f"A random draw ({feeding.same_noise}) gives the same values on every step.",
            fix="Remove the call that sets the seed within the step.",
        )
    if feeding.same_order is None or run.plan.repeats_on_purpose:
        return _copied_generator(*feeding.copied_generator) if feeding.copied_generator else None
    return Finding(
        message=f"{feeding.same_order} is to shuffle, and three epochs began alike.",
        fix="Call set_epoch on it, and do not set the same seed before each epoch.",
    )


@rule(
    "data-changes", "data", "fact", needs=(Feeding,), requires=Capability.LOADER,
    explains=("overfitting", "labels-unrelated", "validation-scale", "input-scale"),
)  # fmt: skip
def data_changes(feeding: Feeding) -> Finding | None:
    """The training set is changed in place, so each epoch works on the last one's result.

    Evidence:
        An array that the data set holds differs after each of two epochs, and still resembles what
        it was. What a loader's workers do to their own copies is missed.

    Fix:
        Clone the sample in ``__getitem__`` before changing it.

    False alarms:
        Pseudo-labels or priorities that are updated on purpose.
    """
    if feeding.changing is None:
        return None
    name, then, now = feeding.changing
    return Finding(
        message=f"The stored data ({name}) changes with every epoch. Its std has gone from "
        f"{then:.3g} to {now:.3g}.",
        fix="Clone the sample in __getitem__ before a transform writes to it.",
        evidence={"first_std": then, "std": now},
    )


@rule("samples-dropped", "data", "fact", needs=(Feeding,), harms=False, requires=Capability.LOADER)
def samples_dropped(run: Run, feeding: Feeding) -> Finding | None:
    """The collate function returns fewer samples than it is given.

    Evidence:
        Four in five of the opening batches have fewer rows than the loader's ``batch_size``.

    Fix:
        Check what the collate function filters, slices or overwrites.

    False alarms:
        A collate function that leaves out unusable samples on purpose.
    """
    sizes, full = feeding.sizes, run.plan.batch_size or 0
    short = [size for size in sizes if size < full]
    if len(short) < max(_FEWEST_BATCHES, _NEARLY_ALL * len(sizes)):
        return None
    return Finding(
        message=f"The loader gives the collate function {full} samples, and gets {min(short)} to "
        f"{max(short)} rows back.",
        fix="Check what the collate function filters, slices or overwrites.",
        evidence={"rows": sizes},
    )


@rule(
    "mask-misaligned", "data", "heuristic", needs=(Alignment,),
    explains=("labels-unrelated", "overfitting"),
)  # fmt: skip
def mask_misaligned(seen: Alignment) -> Finding | None:
    """Images and their masks are out of line.

    Evidence:
        In a third of the opening samples, the mask's outline fits the image's edges well when it is
        shifted or turned, and far less as it is. Objects without clear edges are missed.

    Fix:
        Draw each random crop or flip once, and apply it to both.

    False alarms:
        A mask of where an object will be in a later frame.
    """
    moved = seen.shifted + seen.flipped
    if seen.samples < _FEWEST_SAMPLES or moved < _MANY * seen.samples:
        return None
    return Finding(
        message=f"In {moved} of {seen.samples} samples, the mask fits the image far better when it "
        "is shifted or flipped.",
        fix="Draw each random crop, flip or rotation once, and apply it to image and mask alike.",
        evidence={"samples": seen.samples, "shifted": seen.shifted, "flipped": seen.flipped},
    )


@rule("mask-blended", "data", "fact", needs=(Alignment,), harms=False)
def mask_blended(seen: Alignment) -> Finding | None:
    """Class masks were resized or turned with smoothing, which puts other classes along borders.

    Evidence:
        Where two regions meet whose ids are three or more apart, a few pixels often hold ids in
        between, and not always the same. It is a warning from five such ids on. Only the labels of
        a cross-entropy are judged, and not those of three classes or fewer.

    Fix:
        Use nearest-neighbour interpolation for masks.

    False alarms:
        Many classes that are ordered, such as bins of depth or thin layers of tissue.
    """
    blended: Counter[tuple[int, int]] = Counter()
    for pair, kinds in seen.borders.items():
        ramps = [count for ramp, count in kinds.items() if ramp]
        if ramps and max(ramps) < _NEARLY_ALL * sum(ramps):
            blended[pair] = sum(ramps)
    share = blended.total() / max(sum(kinds.total() for kinds in seen.borders.values()), 1)
    if blended.total() < _FEWEST_RAMPS or share < _BLENDED:
        return None
    (((low, high), _),) = blended.most_common(1)
    is_clear = any(len(set().union(*seen.borders[pair])) >= _MANY_LAYERS for pair in blended)
    return Finding(
        severity="warning" if is_clear else "info",
        message=f"At {share:.0%} of the borders between distant class ids, such as {low} and "
        f"{high}, the masks hold a thin line of the ids in between, as smoothing leaves it.",
        fix="Resize, rotate and warp the masks with nearest-neighbour interpolation.",
        evidence={"share": share, "classes": [low, high]},
    )


@rule("resume-repeats", "copies and checkpoints", "fact", needs=(Resumption,), harms=False)
def resume_repeats(run: Run, graph: Graph, seen: Resumption) -> Finding | None:
    """A fit that resumes in mid-epoch trains on that epoch's opening batches again.

    Evidence:
        Its first batch hashes like the one that opened the epoch, and the repeat is over a
        twentieth of the run. It is information if the run has epochs and no set end. A loader that
        starts again in another order is missed.

    Fix:
        Use a loader with ``state_dict`` and ``load_state_dict``, or resume from an epoch's end.

    False alarms:
        None known.
    """
    plan = run.plan
    repeated = min(seen.repeated, plan.most_steps - seen.step) if plan.most_steps else seen.repeated
    steps = plan.most_steps or max(seen.step + repeated, repeated * (plan.epochs or 1))
    # A batch that the step never looks at only counts the steps.
    is_idle = plan.repeats_on_purpose or (graph.was_seen and not graph.uses_batch)
    if is_idle or repeated <= NEGLIGIBLE_SHARE * steps:
        return None
    return Finding(
        severity="warning" if plan.most_steps or not plan.steps_per_epoch else "info",
        message=f"The fit resumed in mid-epoch, at step {seen.step}, and the loader began that "
        f"epoch again. Up to {repeated} steps repeat its batches, in place of those yet to come.",
        fix="Use a loader with state_dict and load_state_dict, such as torchdata's "
        "StatefulDataLoader, or resume from an epoch's end. In transformers, leave "
        "ignore_data_skip off.",
        evidence={"resumed_at": seen.step, "repeated_steps": repeated},
    )


FEEDING_RULES = (
    no_batches, data_changes, mask_misaligned, mask_blended, fixed_randomness, samples_dropped,
)  # fmt: skip
