"""Keeps the NaN of a skipped step out of the values that Lightning's callbacks decide by.

EarlyStopping, ModelCheckpoint and a plateau scheduler read an epoch's mean or its last step's
value. Only what the step made NaN or infinite is taken back, and a logger still gets that step's
own values.
"""

from typing import Any

from torch import Tensor
from torchmetrics import Metric

from lightning_nndebug.core.fit import Fit
from lightning_nndebug.core.model import is_metric
from lightning_nndebug.integrations.lightning import private

# A larger state, such as FID's covariance, is not worth a copy at every step.
_MOST_VALUES = 2**16


def _is_bad(value: Any) -> bool:
    return isinstance(value, Tensor) and value.is_floating_point() and not value.isfinite().all()


class _MetricState:
    """What a torchmetrics object has accumulated."""

    def __init__(self, metric: Metric) -> None:
        self.metric = metric
        self.count = metric.update_count
        self._lengths: dict[str, int] = {}
        self._values: dict[str, Tensor] = {}
        for name, state in metric.metric_state.items():
            if isinstance(state, Tensor):
                self._values[name] = state.detach().clone()
            else:
                self._lengths[name] = len(state)

    def mend(self) -> None:
        metric, states = self.metric, self.metric.metric_state
        added = (item for name, length in self._lengths.items() for item in states[name][length:])
        changed = (
            states[name]
            for name, before in self._values.items()
            # The extreme of no values yet is infinite on purpose.
            if not (self.count and _is_bad(before))
        )
        if metric.update_count == self.count or not any(map(_is_bad, (*added, *changed))):
            return
        for name, value in self._values.items():
            setattr(metric, name, value.clone())
        for name, length in self._lengths.items():
            del getattr(metric, name)[length:]
        private.set_update_count(metric, self.count)


def _can_turn_bad(metric: Metric) -> bool:
    states = metric.metric_state.values()
    tensors = [state for state in states if isinstance(state, Tensor)]
    has_floats = len(tensors) < len(states) or any(t.is_floating_point() for t in tensors)
    return has_floats and sum(tensor.numel() for tensor in tensors) <= _MOST_VALUES


class LoggedValues:
    """What ``self.log`` and the module's metrics held before the current window."""

    def __init__(self, trainer: Any, fit: Fit) -> None:
        self._trainer, self._results = trainer, private.training_results(trainer)
        self._fit = fit
        self._layout = -1
        self._totals: dict[str, tuple[Any, Any]] = {}
        self._latest: dict[str, Any] = {}
        self._states: list[_MetricState] = []
        self._taken_back: set[str] = set()

    def take(self) -> None:
        # Lightning replaces these tensors and never writes to them, so they need no copy.
        self._totals = {
            key: (result.value, vars(result).get("cumulated_batch_size"))
            for key, result in self._results.items()
            if result.is_tensor and result.meta.on_epoch
        }
        self._taken_back.clear()
        self._latest = dict(private.logged_metrics(self._trainer))
        if self._layout != self._fit.layout:
            self._layout = self._fit.layout
            metrics = (m for m in self._fit.modules.values() if is_metric(m))
            self._states = [_MetricState(metric) for metric in metrics if _can_turn_bad(metric)]
        for position, state in enumerate(self._states):
            if state.metric.update_count != state.count:
                self._states[position] = _MetricState(state.metric)

    def mend(self) -> None:
        """After a window that did not train. May be called again, for what was logged since."""
        values = private.logged_metrics(self._trainer)
        for key, result in self._results.items():
            meta = result.meta
            is_total = result.is_tensor and meta.on_epoch
            if is_total and (key in self._taken_back or _is_bad(result.value)):
                self._taken_back.add(key)
                self._take_back(key, result)
            for name in {meta.name, meta.forked_name(on_step=True)} if meta.on_step else ():
                if name in self._latest and _is_bad(values.get(name)):
                    values[name] = self._latest[name]
        for state in self._states:
            state.mend()

    def _take_back(self, key: str, result: Any) -> None:
        value, count = self._totals.get(key, (private.empty_total(result), 0))
        result.value = value.to(result.value.device)
        if result.meta.is_mean_reduction:
            result.cumulated_batch_size = result.cumulated_batch_size * 0 + count
