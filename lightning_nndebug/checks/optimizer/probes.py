"""What the learning-rate schedulers are set to do, and what they have done."""

from contextlib import suppress
from typing import Any

from torch.optim import lr_scheduler

from lightning_nndebug.backends.optimizers import base_rate, groups_with_a_rate
from lightning_nndebug.checks.optimizer.forecast import forecast
from lightning_nndebug.checks.optimizer.rates import LONGEST_WARM_UP_EPOCHS
from lightning_nndebug.checks.optimizer.schedule import Schedule, Schedules
from lightning_nndebug.core.events import Batch
from lightning_nndebug.core.fit import Fit
from lightning_nndebug.core.probe import Probe

_LONGEST_FORECAST = 2000
_KEPT_METRICS = 200


def _position(scheduler: Any) -> int | None:
    return getattr(scheduler, "last_epoch", None)


class ScheduleProbe(Probe):
    """Describes the schedulers at the start, and follows their progress."""

    makes = (Schedules,)

    def __init__(self, fit: Fit) -> None:
        super().__init__(fit)
        self._schedulers: list[tuple[Any, int | None]] = []
        self._schedules = self.facts[Schedules].all

    def begin_sample(self, batch: Batch) -> None:
        if self.run.age == 0:
            for scheduler, interval, frequency, monitor in self.fit.schedulers():
                self._schedulers.append((scheduler, _position(scheduler)))
                self._schedules.append(self._describe(scheduler, interval, frequency, monitor))
            self.facts.touch(Schedules)
        self._count_calls()

    def _count_calls(self) -> None:
        for (scheduler, first), schedule in zip(self._schedulers, self._schedules, strict=True):
            now = _position(scheduler)
            schedule.calls = None if first is None or now is None else now - first
            groups = groups_with_a_rate([scheduler.optimizer])
            schedule.rate = max((float(group["lr"]) for group in groups), default=None)

    def _describe(
        self, scheduler: Any, interval: Any, frequency: int, monitor: str | None
    ) -> Schedule:
        plan = self.run.plan
        spans = (getattr(scheduler, key, None) for key in ("T_max", "total_steps", "total_iters"))
        indices = (i for i, each in enumerate(self.fit.optimizers) if each is scheduler.optimizer)
        rate = max(map(base_rate, scheduler.optimizer.param_groups))
        horizon = next((int(span) for span in spans if span), None)
        schedule = Schedule(type(scheduler).__name__, interval, rate, next(indices, 0), horizon)
        if isinstance(scheduler, lr_scheduler.ReduceLROnPlateau):
            schedule.mode, schedule.monitor = scheduler.mode, monitor
            return schedule
        per_call = {"step": 1, "epoch": plan.steps_per_epoch}.get(interval)
        if not per_call or self.run.resumed:
            return schedule
        schedule.steps_per_call = per_call * frequency
        if plan.most_steps:
            schedule.planned_calls = -(-plan.most_steps // schedule.steps_per_call)
        # Looking past the end tells a short trial from a warm-up that was counted in steps.
        ahead = LONGEST_WARM_UP_EPOCHS + 1
        usual = ahead if interval == "epoch" else _LONGEST_FORECAST
        planned = min(schedule.planned_calls or usual, _LONGEST_FORECAST)
        for calls in dict.fromkeys((max(planned, ahead), planned)):
            # A scheduler may refuse to go so far. Without a forecast, the rates used are judged.
            with suppress(Exception):
                schedule.forecast = forecast(scheduler, calls)
                break
        return schedule

    def end_epoch(self) -> None:
        self._count_calls()
        for schedule in self._schedules:
            value = self.fit.metric(schedule.monitor) if schedule.monitor else None
            if value is not None and len(schedule.monitored) < _KEPT_METRICS:
                schedule.monitored.append(value)
            self.facts.touch(Schedules)
