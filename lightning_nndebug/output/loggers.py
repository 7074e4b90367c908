"""Scalars for every Lightning logger."""

from collections import deque
from collections.abc import Callable
from time import monotonic, thread_time
from typing import Any

from lightning_nndebug.core.cadence import DENSE_STEPS, LAYERS_SECONDS, layer_series
from lightning_nndebug.core.run import Run
from lightning_nndebug.core.sink import Sample, Sink
from lightning_nndebug.finding import Summary
from lightning_nndebug.names import spread_evenly
from lightning_nndebug.output.histories import History, stock_method
from lightning_nndebug.output.redaction import redacted_sample
from lightning_nndebug.output.tags import LayerTags

MOST_SERIES = 32
# A logger that computes for so many seconds on each write gets this share of the time.
_SLOW_WRITE, _SHARE_OF_A_SLOW_LOGGER = 0.02, 0.01


class ScalarSink(Sink):
    """Turns samples into tagged scalars, with a bounded and stable set of layers per topic.

    Args:
        thins: Whether per-layer series may leave out samples where writing them all would show in
            the step time: in a long fit whose samples come under two seconds apart, or with a
            logger that is slow.
    """

    def __init__(self, thins: bool = False) -> None:
        self._tags = LayerTags()
        self._chosen: dict[str, set[str]] = {}
        self._thinning = layer_series() if thins else None
        self._written_at = 0.0
        self._costs = deque([0.0], maxlen=2)
        self._left_out: Sample | None = None

    def sample(self, sample: Sample) -> None:
        values = dict(sample.scalars)
        self._left_out = None if self._is_time_for_layers(sample.step) else sample
        if self._left_out is None:
            values.update(self._layer_scalars(sample))
        began = thread_time()
        if values:
            self.scalars(sample.step, values)
        if self._left_out is None:
            self._costs.append(thread_time() - began)

    def finish(self, summary: Summary) -> None:
        if self._left_out is not None and (values := self._layer_scalars(self._left_out)):
            self.scalars(self._left_out.step, values)

    def _is_time_for_layers(self, step: int) -> bool:
        now, cost = monotonic(), min(self._costs)
        allowed = max(_SLOW_WRITE, _SHARE_OF_A_SLOW_LOGGER * (now - self._written_at))
        if self._thinning and cost > allowed:
            return False
        is_due = self._thinning is None or self._thinning.admits(step) or step < DENSE_STEPS
        if is_due or now - self._written_at >= LAYERS_SECONDS:
            self._written_at = now
            return True
        return False

    def _layer_scalars(self, sample: Sample) -> dict[str, float]:
        values = {}
        for topic, (names, numbers) in redacted_sample(sample).layers.items():
            pairs = list(zip(names, numbers.tolist(), strict=True))
            # The activation probe has chosen already, and the user may have asked for more.
            if not topic.startswith("activation"):
                chosen = self._choose(topic, names)
                pairs = [(name, value) for name, value in pairs if name in chosen and not value < 0]
            values.update({self._tags.of(topic, name): value for name, value in pairs})
        return values

    def _choose(self, topic: str, names: list[str]) -> set[str]:
        chosen = self._chosen.setdefault(topic, set())
        if len(chosen) < MOST_SERIES:
            new = [name for name in names if name not in chosen]
            room = MOST_SERIES - len(chosen)
            weights = [name for name in new if not name.endswith("bias")] or new
            chosen.update(new if len(new) <= room else spread_evenly(weights, room))
        return chosen


class LoggerSink(ScalarSink):
    """Goes past ``self.log``, which is slow and keeps only the last value before a write."""

    def __init__(self, logger: Any, thins: bool = False) -> None:
        super().__init__(thins)
        self._logger = logger
        self._log: Callable[..., None] | None = self._log_first

    def scalars(self, step: int, values: dict[str, float]) -> None:
        run = self.facts[Run]
        epoch = {} if run.epoch is None else {"epoch": run.epoch}
        if self._log is not None:
            # What the end of the fit has left over goes to its last step. W&B has one axis for all
            # series, and takes its latest value for the run's.
            self._log(values | epoch, step=max(step, run.step))

    def _log_first(self, values: dict[str, float], step: int) -> None:
        """A logger that turns out to keep a history gets the rest past it, or not at all."""
        logger, history = self._logger, History(self._logger, values)
        try:
            logger.log_metrics(values, step=step)
        finally:
            self._log = stock_method(logger) if history.take_back() else logger.log_metrics
