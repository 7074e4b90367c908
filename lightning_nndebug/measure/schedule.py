"""What the learning-rate schedulers are set to do, and what they have done."""

import copy
import dis
from contextlib import suppress
from typing import Any

import torch
from torch.optim import lr_scheduler

from lightning_nndebug.backends.sandbox import isolated
from lightning_nndebug.facts.run import Schedule
from lightning_nndebug.fit import Fit
from lightning_nndebug.measure.probe import Probe

_LONGEST_FORECAST = 2000
_KEPT_METRICS = 200
_STORES = {"STORE_ATTR", "STORE_DEREF", "STORE_GLOBAL", "STORE_SUBSCR"}
_STATEFUL_NAMES = frozenset({"global_step", "current_epoch", "next", "append", "pop", "update"})


def base_rate(group: dict[str, Any]) -> float:
    """The rate that a parameter group was given, before any scheduler scaled it."""
    return max(float(group.get(key) or 0.0) for key in ("lr", "initial_lr", "max_lr"))


def _is_pure(function: Any) -> bool:
    """Whether a user's function seems to depend on its argument alone, and to change nothing."""
    function = getattr(function, "func", function)
    code = getattr(function, "__code__", None) or type(function).__call__.__code__
    stores = {instruction.opname for instruction in dis.get_instructions(code)} & _STORES
    return not stores and _STATEFUL_NAMES.isdisjoint(code.co_names)


def _can_forecast(scheduler: Any) -> bool:
    """A copy shares the user's functions with the original."""
    return (
        type(scheduler).__module__ == lr_scheduler.__name__
        and all(map(_is_pure, getattr(scheduler, "lr_lambdas", ())))
        and all(map(_can_forecast, getattr(scheduler, "_schedulers", ())))
    )


def forecast(scheduler: Any, calls: int) -> list[float]:
    """The rate before each of the next calls, from a copy that drives a dummy optimizer."""
    groups = [
        {
            **copy.deepcopy({k: v for k, v in group.items() if k != "params"}),
            "params": [torch.zeros(1)],
        }
        for group in scheduler.optimizer.param_groups
    ]
    dummy = torch.optim.Optimizer(groups, {})
    twin = copy.deepcopy(scheduler, {id(scheduler.optimizer): dummy})
    rates = []
    for call in range(calls):
        if call:
            twin.step()
        rates.append(max(float(group["lr"]) for group in dummy.param_groups))
    return rates


class ScheduleProbe(Probe):
    """Describes the schedulers at the start, and follows their progress."""

    topics = ("schedules",)

    def __init__(self, fit: Fit) -> None:
        super().__init__(fit)
        self._schedulers: list[Any] = []

    def begin_sample(self, batch: Any) -> None:
        if self.history.age == 0:
            for scheduler, interval, frequency, monitor in self.fit.schedulers():
                self._schedulers.append(scheduler)
                self.history.schedules.append(
                    self._describe(scheduler, interval, frequency, monitor)
                )
            self.history.touch("schedules")
        self._count_calls()

    def _count_calls(self) -> None:
        for scheduler, schedule in zip(self._schedulers, self.history.schedules, strict=True):
            schedule.calls = getattr(scheduler, "last_epoch", None)

    def _describe(
        self, scheduler: Any, interval: Any, frequency: int, monitor: str | None
    ) -> Schedule:
        plan = self.history.plan
        horizons = [
            getattr(scheduler, key, None) for key in ("T_max", "total_steps", "total_iters")
        ]
        schedule = Schedule(
            type(scheduler).__name__,
            interval,
            base_rate=max(map(base_rate, scheduler.optimizer.param_groups)),
            optimizer=next(
                (i for i, o in enumerate(self.fit.optimizers) if o is scheduler.optimizer), 0
            ),
            horizon=next((int(horizon) for horizon in horizons if horizon), None),
        )
        if isinstance(scheduler, lr_scheduler.ReduceLROnPlateau):
            schedule.mode, schedule.monitor = scheduler.mode, monitor
            return schedule
        per_call = {"step": 1, "epoch": plan.steps_per_epoch}.get(interval)
        if plan.steps and per_call and not self.history.resumed:
            schedule.planned_calls = -(-plan.steps // (per_call * frequency))
            # If the user's own function fails, the real run will show why.
            with suppress(Exception), isolated(self.fit.device):
                if _can_forecast(scheduler):
                    calls = min(schedule.planned_calls, _LONGEST_FORECAST)
                    schedule.forecast = forecast(scheduler, calls)
        return schedule

    def end_epoch(self) -> None:
        self._count_calls()
        for schedule in self.history.schedules:
            value = self.fit.metric(schedule.monitor) if schedule.monitor else None
            if value is not None and len(schedule.monitored) < _KEPT_METRICS:
                schedule.monitored.append(value)
            self.history.touch("schedules")
