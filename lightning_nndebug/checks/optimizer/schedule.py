"""The rule on learning-rate schedules."""

import re
from dataclasses import dataclass, field
from itertools import pairwise
from typing import Literal

from lightning_nndebug.backends.capability import Capability
from lightning_nndebug.checks.loss.learning import Learning, trend
from lightning_nndebug.core.facts import Fact
from lightning_nndebug.core.rule import rule
from lightning_nndebug.core.run import Run
from lightning_nndebug.finding import Finding

_LOWER_IS_BETTER = {
    "loss", "err", "error", "mse", "rmse", "mae", "mape", "smape",
    "nll", "ppl", "perplexity", "wer", "cer",
}  # fmt: skip
_HIGHER_IS_BETTER = {
    "acc", "accuracy", "f1", "auc", "auroc", "iou", "miou", "dice", "precision", "recall",
    "map", "r2", "psnr", "ssim", "bleu", "reward",
}  # fmt: skip
_Problem = tuple[str, str]  # What the scheduler does, and the fix.
_PER_STEP = 'Return the scheduler as {"scheduler": ..., "interval": "step"}.'
_PER_EPOCH = 'Step it with "interval": "epoch", or count its milestones in steps.'


@dataclass
class Schedule:
    """A learning-rate scheduler.

    Attributes:
        interval: Whether the loop steps it per ``"step"`` or ``"epoch"``, or the user does.
        horizon: The number of scheduler steps that it was configured to span, if it has one.
        calls: How often it has been stepped.
        planned_calls: How often it will be, if the length of the run is known.
        forecast: The rate at the first of those calls, from a copy of the scheduler.
        monitored: The values of the metric that a plateau scheduler was given.
    """

    kind: str
    interval: Literal["step", "epoch", "manual"]
    base_rate: float
    optimizer: int = 0
    horizon: int | None = None
    calls: int | None = None
    planned_calls: int | None = None
    forecast: list[float] = field(default_factory=list)
    mode: str | None = None
    monitor: str | None = None
    monitored: list[float] = field(default_factory=list)


@dataclass
class Schedules(Fact):
    """The schedulers that the loop knows of."""

    all: list[Schedule] = field(default_factory=list)


@rule(
    "lr-schedule", "optimizer", "heuristic", needs=(Schedules,), harms=False,
    explains=("weights-frozen", "updates-rounded-away", "lr-too-low", "labels-unrelated",
        "vanishing-gradient", "cannot-overfit", "constant-clipping"),
    requires=Capability.SCHEDULER, plot="rate",
)  # fmt: skip
def lr_schedule(run: Run, learning: Learning, schedules: Schedules) -> Finding | None:
    """The scheduler does not do what it was set up for.

    Evidence:
        A copy of the scheduler, run over the planned steps, or else the learning rates really used:
        a warm-up that outlasts the run, a rate under 1% of its peak for most of it, a cycle that
        ends at the wrong time, a plateau scheduler that waits for the wrong direction or is fed
        single batches, or a scheduler that is never stepped. A function of yours is run ahead only
        if it reaches nothing but numbers and mathematical functions.

    Fix:
        Match ``interval`` to the unit of the scheduler's arguments. Lightning's default is once
        per epoch, and manual optimization never steps a scheduler for you.

    False alarms:
        A short trial of a long schedule.
    """
    # A rate that is set by hand has a schedule too, known only by the rates really used.
    scheduled = {schedule.optimizer for schedule in schedules.all}
    by_hand = [
        Schedule("The code that sets the learning rate", "manual", 0.0, index)
        for index, track in enumerate(run.tracks)
        if index not in scheduled and track.first and track.first[0].rate != track.recent[-1].rate
    ]
    for schedule in (*schedules.all, *by_hand):
        problem = _plateau(run, learning, schedule) if schedule.mode else _misfit(run, schedule)
        if problem is not None:
            fault, fix = problem
            evidence = {k: v for k, v in vars(schedule).items() if not isinstance(v, list)}
            return Finding(message=f"{schedule.kind} {fault}.", fix=fix, evidence=evidence)
    return None


def _misfit(run: Run, schedule: Schedule) -> _Problem | None:
    steps, calls, horizon = run.plan.steps, schedule.planned_calls, schedule.horizon
    stepped = schedule.calls
    if schedule.interval == "manual" and stepped == 0 and run.epochs >= 3:
        fix = "Under manual optimization, call scheduler.step() yourself."
        return "has never been stepped", fix
    if calls and schedule.interval == "epoch" and (stepped or 0) > 3 * (run.epochs + 1):
        fault = f"is stepped by Lightning once per epoch, yet has been stepped {stepped} times"
        return fault, "Remove your own call to scheduler.step()."
    if steps and calls and horizon:
        if schedule.interval == "epoch" and horizon > 4 * calls and 0.5 <= horizon / steps <= 2:
            fault = f"spans {horizon} steps but is stepped once per epoch, {calls} times in all"
            return fault, _PER_STEP
        is_cosine = schedule.kind == "CosineAnnealingLR"
        if is_cosine and schedule.interval == "step" and calls > 4 * horizon:
            fault = f"has T_max={horizon} but is stepped {calls} times, so the learning rate swings"
            return fault, _PER_EPOCH
    rates = schedule.forecast
    if len(rates) == calls and (len(rates) > 1 or (steps or 0) >= 50):
        # The real rates are judged too, since a scheduler may also be stepped by hand.
        if problem := _curve(schedule, rates, 1.0):
            return problem
    elif len(rates) > 1 and max(rates[len(rates) // 2 :]) < 1e-3 * max(rates):
        steps_taken = f"{len(rates) // 2} of its {calls} steps"
        return f"takes the learning rate to nothing in {steps_taken}", _PER_EPOCH
    return _misfit_in_use(run, schedule)


def _misfit_in_use(run: Run, schedule: Schedule) -> _Problem | None:
    """By the learning rates really used."""
    track, steps = run.tracks[schedule.optimizer], run.plan.steps
    if run.resumed or not track.first or track.count < 20:
        return None
    used, now = [point.rate for point in track.curve], track.recent[-1].rate
    peak = max(*used, *(step.rate for step in track.first), now)
    # With no end in sight, a rate that is gone within the first epoch still cannot be meant.
    if not run.epochs and not steps and now < 1e-3 * peak:
        return f"took the learning rate from {peak:.3g} to {now:.3g} in the first epoch", _PER_EPOCH
    if steps is None and not run.finished:
        return None
    seen = 1.0 if run.finished else track.count / (steps or 1)
    is_rising = track.first[0].rate < peak == now
    if not schedule.base_rate and is_rising and seen > 0.5 and peak < 0.1 * track.given_rate:
        fix = "Count the warm-up in steps, with global_step, and end it a tenth into the run."
        return _unfinished_warm_up(peak, track.given_rate), fix
    return _curve(schedule, used, seen, peak)


def _unfinished_warm_up(peak: float, wanted: float) -> str:
    return f"never finishes its warm-up: the learning rate reaches {peak:.3g} of {wanted:.3g}"


def _curve(
    schedule: Schedule, rates: list[float], seen: float, peak: float = 0.0
) -> _Problem | None:
    """Judge the learning rates of the first share ``seen`` of the run."""
    if not rates:
        return None
    peak, base = max(peak, *rates), schedule.base_rate
    still_rises = len(rates) == 1 or rates[-1] > rates[-2] or not peak
    rising = still_rises and all(a <= b for a, b in pairwise(rates))
    if rising and seen > 0.5 and peak < 0.5 * base * seen:
        fault = f"is stepped per {schedule.interval} and {_unfinished_warm_up(peak, base)}"
        is_per_epoch = schedule.interval == "epoch"
        return fault, _PER_STEP if is_per_epoch else "Shorten the warm-up to a tenth of the run."
    # A base rate of 1 is how people let the function return the rate itself.
    if seen == 1 and 0 < peak < 0.02 * base < 0.01:
        return (
            f"never lets the learning rate over {peak:.3g}, although the optimizer was given "
            f"{base:.3g}",
            "Return a factor of about 1, which is multiplied by the optimizer's learning rate.",
        )
    spent = sum(rate <= 0.0101 * peak for rate in rates[rates.index(max(rates)) :]) / len(rates)
    if spent * seen > 0.5:
        fix = _PER_EPOCH if schedule.interval == "step" else "Decay more slowly or less often."
        low = f"under 1% of its peak ({peak:.3g})"
        return f"holds the learning rate {low} for {spent * seen:.0%} of the run", fix
    return None


def _plateau(run: Run, learning: Learning, schedule: Schedule) -> _Problem | None:
    words = set(re.findall("[a-z0-9]+", (schedule.monitor or "").lower()))
    # A dice loss is a loss.
    lower = bool(words & _LOWER_IS_BETTER)
    higher = bool(words & _HIGHER_IS_BETTER) and "loss" not in words
    wanted = None
    if lower != higher and not words & {"neg", "negative"}:
        wanted = "min" if lower else "max"
    elif len(schedule.monitored) >= 4 and (progress := learning.progress) and progress.fall > 0.2:
        # While the model improves, the metric moves the way that is better.
        direction = trend(schedule.monitored)
        wanted = "max" if direction > 0.9 else "min" if direction < -0.9 else None
    if wanted in (None, schedule.mode):
        return _cut_by_noise(run, schedule)
    fault = f'has mode="{schedule.mode}" on {schedule.monitor}, so progress cuts the learning rate'
    return fault, f'Pass mode="{wanted}".'


def _cut_by_noise(run: Run, schedule: Schedule) -> _Problem | None:
    track = run.tracks[schedule.optimizer]
    is_per_batch = (schedule.calls or 0) > max(run.age / 2, 3 * (run.epochs + 1))
    if not is_per_batch or not track.recent or track.recent[-1].rate > 0.0101 * schedule.base_rate:
        return None
    return (
        f"is stepped after every batch, where noise looks like a plateau, and has cut the learning "
        f"rate from {schedule.base_rate:.3g} to {track.recent[-1].rate:.3g}",
        "Step it once per epoch, on the validation loss.",
    )
