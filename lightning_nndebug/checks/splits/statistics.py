"""Holds what BatchNorm layers get against their running statistics."""

from typing import Any

from torch import Tensor

from lightning_nndebug.backends.batch import leading_rows
from lightning_nndebug.backends.private import BatchNorm
from lightning_nndebug.backends.values import whole_values
from lightning_nndebug.checks.evaluation.rules import ValidationLosses
from lightning_nndebug.checks.splits.rules import Misfit, RunningStatistics, is_far_worse
from lightning_nndebug.core.events import Batch, EvaluationBatch
from lightning_nndebug.core.fit import Fit
from lightning_nndebug.core.forward import ForwardPass
from lightning_nndebug.core.probe import Interest, Probe

_MOST_VALUES, _FEWEST_VALUES, _MOST_LOOKS = 2**20, 16, 8
_TRIAL_PASSES = 10  # As for a summary, or to find a size. Old checkpoints count no batch at all.


def _factor(given: Tensor, mean: Tensor, variance: Tensor) -> float | None:
    """How many times further from the running mean the values are than usual."""
    values = whole_values(given)
    if values is None or values.ndim < 2 or values.numel() < _FEWEST_VALUES * len(mean):
        return None
    columns = leading_rows(values, _MOST_VALUES).float().movedim(1, 0).flatten(1)
    ratios = (columns - mean.float()[:, None]).square().mean(1) / variance.float()
    return ratios.nanmedian().sqrt().item()


class StatisticsProbe(Probe):
    """A trained first layer at the first step, and all layers once validation has gone badly."""

    makes = (RunningStatistics,)
    reads = (ValidationLosses,)
    has_cadence = False

    def __init__(self, fit: Fit) -> None:
        super().__init__(fit)
        self._first: tuple[str, Tensor, Tensor] | None = None
        self._found: list[Misfit] = []
        self._looks = 0

    def begin_sample(self, batch: Batch) -> None:
        if self.run.age:
            return
        self.facts.touch(RunningStatistics)
        name, first = next(
            ((n, m) for n, m in self.fit.modules.items() if isinstance(m, BatchNorm)), ("", None)
        )
        if first is None or first.running_mean is None or first.running_var is None:
            return
        if 0 < int(first.num_batches_tracked or 0) < _TRIAL_PASSES:
            return
        if type(first.running_var) is Tensor and not first.running_var.eq(1).all():
            self._first = name, first.running_mean.clone(), first.running_var.clone()

    def interest(self) -> Interest | None:
        return None if self._first is None else Interest(functions=("batch_norm",))

    def evaluation_interest(self, batch: EvaluationBatch) -> Interest | None:
        if batch.index or batch.loader or self._looks >= _MOST_LOOKS:
            return None
        if not is_far_worse(self.run, self.facts[ValidationLosses]):
            return None
        self._looks += 1
        return Interest(functions=("batch_norm",))

    def on_function(
        self, forward: ForwardPass, name: str, args: Any, kwargs: Any, result: Any
    ) -> None:
        where, first, self._first = forward.where or "", self._first, None
        if first is not None:
            # Behind another layer with weights, the data's scale is no longer what shows.
            factor = _factor(args[0], *first[1:]) if where == first[0] else None
            if factor and forward.matrix_calls <= 1:
                self.facts[RunningStatistics].at_first = Misfit(where, factor)
        elif kwargs.get("training") is False and (factor := _factor(*args[:3])):
            self._found.append(Misfit(where, factor))

    def end_forward(self, forward: ForwardPass) -> None:
        self._first, self._found = None, []
        self.facts.touch(RunningStatistics)

    def end_evaluation_forward(self, forward: ForwardPass, batch: EvaluationBatch) -> None:
        found, self._found = self._found, []
        self.facts[RunningStatistics].in_validation = max(found, key=lambda m: m.size, default=None)
        self.facts.touch(RunningStatistics)
