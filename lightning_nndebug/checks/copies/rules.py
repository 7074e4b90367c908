"""Weights that should stay, follow or be stored, and do not."""

from dataclasses import dataclass, field
from statistics import median

from lightning_nndebug.checks.loss.learning import PLAIN_GAIN
from lightning_nndebug.core.cadence import OPENING_STEPS
from lightning_nndebug.core.facts import Fact
from lightning_nndebug.core.rule import Rung, rule
from lightning_nndebug.core.run import Run
from lightning_nndebug.finding import MOST_LISTED, Finding
from lightning_nndebug.names import common_prefix, counted, place, some

_RUNG: Rung = "copies and checkpoints"
# A target network that is synchronised more rarely than this would have a longer run.
_STEPS_WITHOUT_A_SYNC = 200
_STEPS_BEFORE, _STEPS_AFTER, _LOST = 10, 3, 0.5
_FEWEST_VALIDATIONS = 3


@dataclass
class Freezing(Fact):
    """What was meant to be frozen.

    Attributes:
        drifting: BatchNorm layers whose statistics move, among weights that do not.
        flags: By module or parameter, a plain attribute that was set to freeze it.
    """

    drifting: list[str] = field(default_factory=list)
    flags: dict[str, str] = field(default_factory=dict)


@dataclass
class Twin:
    """A module that no optimizer holds, and that began with a trained module's weights.

    Attributes:
        stale_statistics: Its BatchNorm layers whose statistics stay, though the original's move.
        bootstraps: Whether it turns other inputs than the original's into the loss's target.
    """

    original: str
    has_moved: bool = False
    has_run_in_eval_mode: bool = False
    stale_statistics: list[str] = field(default_factory=list)
    bootstraps: bool = False


@dataclass
class Twins(Fact):
    """By the copy's name."""

    all: dict[str, Twin] = field(default_factory=dict)


@dataclass
class Stored(Fact):
    """What checkpoints held, and what a resumed fit began with.

    Attributes:
        unsaved: Trained tensors that a checkpoint lacked.
        lost: Trained tensors that are not as they were when the checkpoint was written.
        lost_moments: Optimizers that had state then, and have none now.
        restarted: Schedulers that had been stepped then, and have not now.
    """

    missing = "no checkpoint was written or loaded"

    unsaved: list[str] = field(default_factory=list)
    lost: list[str] = field(default_factory=list)
    lost_moments: list[str] = field(default_factory=list)
    restarted: list[str] = field(default_factory=list)


@dataclass
class Kept(Fact):
    """Attributes of the model or of a callback.

    Attributes:
        aliases: Those named like a copy, each with the trained weights that it is.
        unbeaten: Best scores that still have a starting value.
    """

    missing = "the fit was too short"

    aliases: dict[str, str] = field(default_factory=dict)
    unbeaten: dict[str, float] = field(default_factory=dict)
    validations: int = 0


@rule(
    "copy-is-live", _RUNG, "fact", needs=(Kept,), harms=False,
    explains=("loss-constant", "same-operands"),
)  # fmt: skip
def copy_is_live(run: Run, kept: Kept) -> Finding | None:
    """A snapshot, a reference or a target network is the live model, and no copy of it.

    Evidence:
        An attribute of the model or of a callback has a name such as ``best_state``, ``ema`` or
        ``ref_model``, and holds the very tensors that are being trained.

    Fix:
        Use ``copy.deepcopy``. ``state_dict()`` and ``.data`` copy no values.

    False alarms:
        A second name that is meant for the same weights.
    """
    for name in run.not_ignored(kept.aliases):
        return Finding(
            where=name,
            message=f"{name} shares its memory with {kept.aliases[name]}, so it changes with every "
            "step.",
            fix="Take copy.deepcopy of it. state_dict() and .data copy no values.",
        )
    return None


@rule("best-not-kept", _RUNG, "fact", needs=(Kept,), harms=False)
def best_not_kept(run: Run, kept: Kept) -> Finding | None:
    """A best score of your own never leaves its starting value.

    Evidence:
        At the end of a fit with several validations, an attribute such as ``best_acc`` or
        ``best_loss`` is still zero or infinite, although a method uses it.

    Fix:
        Start a score at minus infinity and a loss at infinity. Check the comparison, and the name
        that the new best is assigned to.

    False alarms:
        A score that really was zero throughout.
    """
    is_due = kept.validations >= _FEWEST_VALIDATIONS and run.finished
    for name in run.not_ignored(kept.unbeaten) if is_due else ():
        return Finding(
            where=name,
            message=f"After {kept.validations} validations {name} is still {kept.unbeaten[name]}, "
            "so it has not told the best epoch from the others.",
            fix="Check its starting value, the direction of the comparison, and the name that the "
            "new best is assigned to.",
        )
    return None


def _jump(run: Run) -> tuple[float, float] | None:
    """The loss before a resume and after it, if half of what had been gained is gone."""
    if not run.resumed or len(run.tracks) != 1 or not _STEPS_AFTER <= run.age <= OPENING_STEPS:
        return None
    (track,) = run.tracks
    losses = [step.loss for step in track.typical]
    before, after = losses[: -run.age][-_STEPS_BEFORE:], losses[-run.age :][:_STEPS_AFTER]
    if len(before) < _STEPS_BEFORE or min(after) <= max(before):
        return None
    start, then, now = track.first[0].loss, median(before), median(after)
    has_gained = start - then > PLAIN_GAIN * abs(start)
    return (then, now) if has_gained and now - then > _LOST * (start - then) else None


@rule("frozen-statistics", _RUNG, "fact", needs=(Freezing,), harms=False, min_steps=OPENING_STEPS)
def frozen_statistics(run: Run, freezing: Freezing) -> Finding | None:
    """A frozen backbone's BatchNorm layers go on changing their statistics.

    Evidence:
        In the first ten steps a BatchNorm layer's running mean moved, while no weight of the module
        around it is trainable or has changed.

    Fix:
        Call ``.eval()`` on the frozen part, also after each ``.train()`` of the whole.

    False alarms:
        Statistics that are meant to adapt to a new domain. A momentum teacher is recognised.
    """
    names = run.not_ignored(freezing.drifting)
    if not names:
        return None
    return Finding(
        where=common_prefix(names) or names[0],
        message=f"{counted(len(names), 'frozen BatchNorm layer')} ({some(names)}) run in train "
        "mode, so they use each batch's statistics and overwrite the trained ones.",
        fix="Call .eval() on the frozen part, also after each .train() of the whole model.",
        evidence={"layers": names[:MOST_LISTED]},
    )


@rule("freeze-without-effect", _RUNG, "fact", needs=(Freezing,), harms=False)
def freeze_without_effect(run: Run, freezing: Freezing) -> Finding | None:
    """An attribute was set to freeze some weights, and torch does not read it.

    Evidence:
        A module has ``requires_grad = False``, or a parameter has a misspelt flag such as
        ``require_grad``, while those weights are trainable and in an optimizer.

    Fix:
        Call ``.requires_grad_(False)``.

    False alarms:
        A module that keeps such an attribute for its own use, and trains a part of itself.
    """
    names = run.not_ignored(freezing.flags)
    if not names:
        return None
    return Finding(
        where=place(names) if len(names) > 1 else names[0],
        message=f"{names[0]}.{freezing.flags[names[0]]} = False only sets a plain attribute, and "
        f"the weights go on training ({counted(len(names), 'such place')}).",
        fix="Call .requires_grad_(False) on the module or the parameter.",
        evidence={"places": names[:MOST_LISTED]},
    )


@rule(
    "copy-out-of-step",
    _RUNG,
    "fact",
    needs=(Twins,),
    explains=("validation-constant",),
    harms=False,
)
def copy_out_of_step(run: Run, twins: Twins) -> Finding | None:
    """An average or a target network does not follow the model that is trained.

    Evidence:
        A module began with a trained one's weights. It ran in eval mode with weights that have
        moved and BatchNorm statistics that have not. Or it makes the loss's targets from other
        inputs, as in Q-learning, and has not changed by the end of a fit of 200 steps or more.

    Fix:
        Copy the buffers along with the weights. Check the direction of ``load_state_dict``.

    False alarms:
        A fit that ends before its first synchronisation. A fixed teacher or reference, which gets
        the same inputs, is recognised.
    """
    for name in run.not_ignored(twins.all):
        twin = twins.all[name]
        if twin.has_moved and twin.stale_statistics and twin.has_run_in_eval_mode:
            return Finding(
                where=name,
                message=f"The weights of {name} follow {twin.original}, but the statistics of "
                f"{some(twin.stale_statistics)} are still the first ones, and it is run with them.",
                fix="Copy or average the buffers too, or recompute them before each use.",
                evidence={"layers": twin.stale_statistics[:MOST_LISTED]},
            )
        is_overdue = run.finished and run.age >= _STEPS_WITHOUT_A_SYNC
        if twin.bootstraps and not twin.has_moved and is_overdue:
            return Finding(
                where=name,
                message=f"{name} makes the targets for {twin.original}, and in {run.age} steps it "
                "has never taken over its weights.",
                fix=f"Synchronise it: {name}.load_state_dict({twin.original}.state_dict()).",
            )
    return None


@rule("lost-state", _RUNG, "fact", needs=(Stored,), harms=False)
def lost_state(run: Run, stored: Stored) -> Finding | None:
    """A checkpoint lacks something that was trained, or a resumed fit begins without it.

    Evidence:
        A tensor that an optimizer updates is not in the checkpoint's weights. Or, after resuming,
        such a tensor hashes otherwise than at the save, an optimizer's state is empty, or a
        scheduler is back at its start, or the loss has lost half of what it had gained.

    Fix:
        Check any override of ``state_dict``, and what runs after loading.

    False alarms:
        Weights that are stored in a file of their own or swapped after loading, and a warm start
        with a new schedule or on other data. What the model's own ``on_save_checkpoint`` removes
        shows only on resuming.
    """
    evidence = {name: value[:MOST_LISTED] for name, value in vars(stored).items() if value}
    if names := run.not_ignored(stored.lost):
        what = f"After resuming, {counted(len(names), 'trained tensor')} ({some(names)}) differ "
        what += "from what the model held when the checkpoint was written."
        fix = "Look for keys that are not saved or loaded, and for an initialisation after loading."
    elif names := run.not_ignored(stored.unsaved):
        what = f"The checkpoint lacks {counted(len(names), 'trained tensor')} ({some(names)})."
        fix = "Keep them in state_dict()."
    elif stored.lost_moments or stored.restarted:
        lost = [f"{kind} has lost its state" for kind in stored.lost_moments]
        lost += [f"{kind} is back at its start" for kind in stored.restarted]
        what = f"After resuming, {some(lost)}."
        fix = "Do not build the optimizer or the scheduler again after the checkpoint is loaded."
    elif jump := _jump(run):
        what = f"On resuming, the loss jumped from {jump[0]:.3g} to {jump[1]:.3g}."
        fix = "Check what is built again and is in no checkpoint: a vocabulary, a table of "
        fix += "classes, a scaler, or a tensor that is no buffer."
    else:
        return None
    return Finding(where=place(names) if names else None, message=what, fix=fix, evidence=evidence)


COPY_RULES = (
    lost_state, copy_is_live, copy_out_of_step, best_not_kept, freeze_without_effect,
    frozen_statistics,
)  # fmt: skip
