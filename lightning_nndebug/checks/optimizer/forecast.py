"""The learning rates that one of torch's schedulers is going to set."""

from collections import Counter
from contextlib import suppress
from typing import Any

import numpy as np
from torch import Tensor
from torch.optim import lr_scheduler

from lightning_nndebug.checks.optimizer.sealing import sealed
from lightning_nndebug.errors import Unavailable


class _StandIn:
    """All that a scheduler asks of its optimizer. A real one would answer to global hooks."""

    _opt_called = True

    def __init__(self, optimizer: Any) -> None:
        self.param_groups: list[dict[str, Any]] = [{} for _ in optimizer.param_groups]
        for own, group in zip(self.param_groups, optimizer.param_groups, strict=True):
            for key in group.keys() - {"params"}:
                with suppress(Unavailable):  # The user may keep anything in a group.
                    own[key] = _inert_copy(group[key], {})

    def step(self) -> None:
        """Never called. A scheduler warns unless it finds this mark of its own on it."""

    step._wrapped_by_lr_sched = True  # type: ignore[attr-defined]


def _inert_copy(value: Any, known: dict[int, Any]) -> Any:
    """Unlike ``deepcopy``, it runs none of the user's code and shares none of their functions."""
    kind = type(value)
    if id(value) in known:
        return known[id(value)]
    if kind is Tensor and value.numel() == 1:
        return value.item()
    if kind in (list, tuple):
        return kind(_inert_copy(item, known) for item in value)
    if kind in (dict, Counter):
        return kind({sealed(key): _inert_copy(item, known) for key, item in value.items()})
    if kind.__module__ == lr_scheduler.__name__:
        copy = known[id(value)] = object.__new__(kind)
        vars(copy).update(_inert_copy(vars(value), known))
        return copy
    return sealed(value)


def forecast(scheduler: Any, calls: int) -> list[float]:
    """The highest learning rate before each of the next calls.

    Raises:
        Unavailable: If the scheduler holds code of which a call might be noticed.
    """
    optimizer = _StandIn(scheduler.optimizer)
    copy = _inert_copy(scheduler, {id(scheduler.optimizer): optimizer})
    rates = []
    with np.errstate(all="ignore"):
        for call in range(calls):
            if call:
                copy.step()
            rates.append(max(float(group["lr"]) for group in optimizer.param_groups))
    return rates
