"""The rule on learning-rate schedules."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Literal

from lightning_nndebug.backends.capability import Capability
from lightning_nndebug.checks.evaluation.names import better_when
from lightning_nndebug.checks.loss.learning import Learning, trend
from lightning_nndebug.checks.optimizer.rates import (
    NEGLIGIBLE_SHARE,
    PER_EPOCH,
    PER_STEP,
    Course,
    Fault,
)
from lightning_nndebug.core.facts import Fact
from lightning_nndebug.core.rule import rule
from lightning_nndebug.core.run import Run, last
from lightning_nndebug.finding import Finding

# The most that fit into the opening steps, so that a rate of zero is told within them.
STEPS_AT_ZERO = 8
# Calls over those that the loop makes. Stepping it by hand as well doubles them at the least.
_SURPLUS_CALLS = 1.5
# A span this many times off the calls is in another unit, and no rounding or resumed run.
_OTHER_UNIT = 4
_MOST_EPOCHS = 1000  # A longer span is one of steps.
# Some step a scheduler every few epochs. The first is enough once the fit is over.
_EPOCHS_UNSTEPPED = 3, 10
# Where a metric's name says nothing, it must move steadily while the loss comes well down.
_VALUES_FOR_A_TREND, _STEADY, _CLEAR_FALL = 8, 0.9, 0.2
_MOST_BATCHES = 0.5


@dataclass
class Schedule:
    """A learning-rate scheduler.

    Attributes:
        interval: Whether the loop steps it per ``"step"`` or ``"epoch"``, or the user does.
        horizon: The number of scheduler steps that it was configured to span, if it has one.
        calls: How often it has been stepped in this fit.
        rate: The learning rate that it had set by then.
        steps_per_call: The steps between the loop's calls, if known.
        planned_calls: The most calls that the loop will make, if the run has an end.
        forecast: The rate before each call, from a copy of the scheduler. It may outlast the run.
        monitored: The values of the metric that a plateau scheduler was given.
    """

    kind: str
    interval: Literal["step", "epoch", "manual"]
    base_rate: float
    optimizer: int = 0
    horizon: int | None = None
    calls: int | None = None
    rate: float | None = None
    steps_per_call: int | None = None
    planned_calls: int | None = None
    forecast: list[float] = field(default_factory=list)
    mode: str | None = None
    monitor: str | None = None
    monitored: list[float] = field(default_factory=list)


@dataclass
class Schedules(Fact):
    """The schedulers that the loop knows of."""

    all: list[Schedule] = field(default_factory=list)


def _identify(finding: Finding) -> str:
    return f"{finding.evidence.get('scheduler')} {finding.evidence.get('aspect')}"


@rule(
    "lr-schedule", "optimizer", "fact", needs=(Schedules,), harms=False, min_steps=3,
    explains=("weights-frozen", "updates-rounded-away", "lr-too-low", "labels-unrelated",
        "vanishing-gradient", "cannot-overfit", "constant-clipping"),
    requires=Capability.SCHEDULER, plot="rate", identify=_identify,
)  # fmt: skip
def lr_schedule(run: Run, learning: Learning, schedules: Schedules) -> Iterator[Finding]:
    """The scheduler does not do what it was set up for.

    Evidence:
        Its settings, its calls, and a copy of it that is run ahead, or else the learning rates
        really used. Each fault of each scheduler is a finding: it is stepped twice, never or in
        the wrong unit; the rate is zero, stays far under the optimizer's, or is gone early; a
        plateau scheduler waits for the wrong direction or is fed single batches. A function of
        yours is run ahead only if it reaches nothing but numbers and mathematical functions.

    Fix:
        Match ``interval`` to the unit of the scheduler's arguments. Lightning's default is once
        per epoch, and manual optimization never steps a scheduler for you.

    False alarms:
        A cosine that is meant to swing, and a metric whose name suggests the other direction. A
        short trial that ends within its warm-up, and a decay that leaves little for the latter
        half of the run, are information unless the loss is stuck.
    """
    # A rate that is set by hand has a schedule too, known only by the rates really used.
    scheduled = {schedule.optimizer for schedule in schedules.all}
    by_hand = {
        f"optimizer {index}": Schedule(
            "The code that sets the learning rate", "manual", track.given_rate, index
        )
        for index, track in enumerate(run.tracks)
        if index not in scheduled and track.first and track.first[0].rate != track.recent[-1].rate
    }
    for label, schedule in (*enumerate(schedules.all), *by_hand.items()):
        for fault in _faults(run, learning, schedule):
            harm = None if fault.is_certain else learning.stuck
            which = f" of optimizer {schedule.optimizer}" * (len(run.tracks) > 1)
            settings = {k: v for k, v in vars(schedule).items() if not isinstance(v, list)}
            yield Finding(
                severity="warning" if fault.is_certain or harm else "info",
                message=f"{schedule.kind}{which} {fault.what}."
                + (f" Meanwhile {harm}." if harm else ""),
                fix=fault.fix,
                evidence={**settings, "scheduler": label, "aspect": fault.aspect},
            )


def _faults(run: Run, learning: Learning, schedule: Schedule) -> list[Fault]:
    unstepped = _never_stepped(run, schedule)
    if schedule.mode:
        found = unstepped or _cut_by_noise(run, schedule), _wrong_mode(learning, schedule)
        return list(filter(None, found))
    # Whatever else is odd about the rates follows from one of these.
    cause = unstepped or _stepped_twice(run, schedule) or _wrong_unit(run, schedule)
    if cause := cause or _zero(run, schedule):
        return [cause]
    faults: dict[str, Fault] = {}
    for course in filter(None, (_foreseen(run, schedule), _used(run, schedule))):
        for fault in course.faults():
            faults.setdefault(fault.aspect, fault)
    return list(faults.values())


def _never_stepped(run: Run, schedule: Schedule) -> Fault | None:
    first = run.tracks[schedule.optimizer].first
    is_idle = schedule.calls == 0 and bool(first) and schedule.rate in (None, first[0].rate)
    epochs = min(_EPOCHS_UNSTEPPED) if run.finished else max(_EPOCHS_UNSTEPPED)
    if schedule.interval != "manual" or not is_idle or run.epochs < epochs:
        return None
    fix = "Under manual optimization, call scheduler.step() yourself."
    return Fault("pace", f"has never been stepped in {run.epochs} epochs", fix)


def _stepped_twice(run: Run, schedule: Schedule) -> Fault | None:
    due = {"step": run.age, "epoch": run.epochs}.get(schedule.interval)
    if due is None or (schedule.calls or 0) <= _SURPLUS_CALLS * (due + 1):
        return None
    return Fault(
        "pace",
        f"is stepped by Lightning once per {schedule.interval}, and by other code as well: "
        f"{schedule.calls} times in {run.age} steps",
        "Remove your own call to scheduler.step(), and set the interval that you mean.",
    )


def _wrong_unit(run: Run, schedule: Schedule) -> Fault | None:
    steps, calls, span = run.plan.most_steps, schedule.planned_calls, schedule.horizon
    if not (steps and calls and span):
        return None
    # A count of batches may be one off in each epoch. Any looser, and a short trial would match.
    is_in_steps = abs(span - steps) <= calls or span > _MOST_EPOCHS
    if schedule.interval == "epoch" and min(span, steps) > _OTHER_UNIT * calls and is_in_steps:
        what = f"spans {span} steps but is stepped once per epoch, {calls} times in all"
        return Fault("pace", what, PER_STEP)
    size = run.plan.batch_size or 1
    # Each epoch may have a short last batch.
    slack = size * calls / (run.plan.steps_per_epoch or calls)
    if schedule.interval == "step" and size > _OTHER_UNIT and abs(span - calls * size) < slack:
        what = f"spans {span} steps, which is the number of samples, and the run has {calls}"
        return Fault("pace", what, "Give it trainer.estimated_stepping_batches.")
    is_cosine = schedule.kind == "CosineAnnealingLR"
    if is_cosine and schedule.interval == "step" and calls > _OTHER_UNIT * span:
        what = f"has T_max={span} but is stepped {calls} times, so the learning rate swings"
        return Fault("pace", what, PER_EPOCH)
    return None


def _zero(run: Run, schedule: Schedule) -> Fault | None:
    """A rate that has been zero all along, and is not about to rise."""
    track = run.tracks[schedule.optimizer]
    taken = last(track.recent, run.age) if run.resumed else (*track.first, *track.recent)
    if not taken or schedule.rate or any(step.rate for step in taken):
        return None
    if schedule.forecast:
        stays = not any(schedule.forecast[: schedule.planned_calls])
    else:
        has_had_its_turn = (schedule.calls or 0) >= (1 if run.epochs else STEPS_AT_ZERO)
        stays = has_had_its_turn or run.epochs > 1 or is_last_epoch(run)
    if not stays or run.age < STEPS_AT_ZERO:
        return None
    fix = "Check the scheduler's arguments and the optimizer's learning rate."
    if schedule.interval == "epoch":
        fix = f"It moves only after an epoch. {PER_STEP}"
    # One of several optimizers may be waiting for its phase.
    is_alone = not any(step.rate for other in run.tracks for step in last(other.recent, 1))
    return Fault("pace", "holds the learning rate at 0, so nothing is learned", fix, is_alone)


def is_last_epoch(run: Run) -> bool:
    """Whether no epoch is to come, at whose start a warm-up could raise the rate."""
    plan = run.plan
    return run.finished or 0 < (plan.most_steps or 0) <= (plan.steps_per_epoch or 0)


def _foreseen(run: Run, schedule: Schedule) -> Course | None:
    if not (schedule.forecast and schedule.steps_per_call):
        return None
    within, stride = schedule.forecast[: schedule.planned_calls], schedule.steps_per_call
    length = min(len(within) * stride, run.plan.most_steps or len(within) * stride)
    rates = {call * stride: rate for call, rate in enumerate(within)}
    beyond = tuple(schedule.forecast[len(within) :])
    is_per_epoch = schedule.interval == "epoch"
    return Course(run.plan, rates, length, schedule.base_rate, is_per_epoch, True, beyond)


def _used(run: Run, schedule: Schedule) -> Course | None:
    """Only where the forecast does not reach, since that knows more."""
    track = run.tracks[schedule.optimizer]
    foreseen = len(schedule.forecast) * (schedule.steps_per_call or 0)
    if run.resumed or not track.first or run.age <= foreseen:
        return None
    steps = {point.step: point.rate for point in track.curve}
    steps.update((each.step, each.rate) for each in (*track.first, *track.recent))
    rates = dict(sorted(steps.items()))
    is_per_epoch = schedule.interval != "step" and len(set(rates.values())) <= run.epochs + 1
    return Course(run.plan, rates, max(rates) + 1, schedule.base_rate, is_per_epoch)


def _wrong_mode(learning: Learning, schedule: Schedule) -> Fault | None:
    wanted = better_when(schedule.monitor or "")
    is_named = wanted is not None
    if not is_named:
        progress = learning.progress if len(schedule.monitored) >= _VALUES_FOR_A_TREND else None
        # While the model improves, the metric moves the way that is better, unless it overfits.
        direction = trend(schedule.monitored) if progress and progress.fall > _CLEAR_FALL else 0
        if abs(direction) <= _STEADY:
            return None
        wanted = "min" if direction < 0 else "max"
    if wanted == schedule.mode:
        return None
    what = f'has mode="{schedule.mode}" on {schedule.monitor}'
    if is_named:
        what += ", so progress cuts the learning rate"
        return Fault("mode", what, f'Pass mode="{wanted}".')
    what += ", which has moved steadily the other way while the training loss fell"
    return Fault("mode", what, f'If that way is better, pass mode="{wanted}".', is_certain=False)


def _cut_by_noise(run: Run, schedule: Schedule) -> Fault | None:
    calls, rate = schedule.calls or 0, schedule.rate
    is_per_batch = calls > max(_MOST_BATCHES * run.age, _OTHER_UNIT * (run.epochs + 1))
    if not is_per_batch or rate is None or rate >= NEGLIGIBLE_SHARE * schedule.base_rate:
        return None
    return Fault(
        "pace",
        f"is stepped after every batch, where noise looks like a plateau, and has cut the learning "
        f"rate from {schedule.base_rate:.3g} to {rate:.3g}",
        "Step it once per epoch, on the validation loss.",
    )
