"""Scalars for every Lightning logger."""

import re
from functools import lru_cache
from typing import Any

from lightning_nndebug.measure.probe import Sample
from lightning_nndebug.names import spread_evenly
from lightning_nndebug.output.sink import Sink

MOST_SERIES = 32


@lru_cache(maxsize=4096)
def layer_tag(topic: str, name: str) -> str:
    """A tag that every logger accepts. MLflow is the strictest."""
    return f"nndebug_{topic}/" + re.sub(r"[^\w.\- ]", "_", name)


class Series:
    """Turns samples into tagged scalars, with a bounded and stable set of layers per topic."""

    def __init__(self) -> None:
        self._chosen: dict[str, set[str]] = {}

    def scalars(self, sample: Sample) -> dict[str, float]:
        values = dict(sample.scalars)
        for topic, (names, numbers) in sample.layers.items():
            # The activation probe has chosen already, and the user may have asked for more.
            if not topic.startswith("activation"):
                chosen = self._choose(topic, names)
                pairs = [
                    (n, v)
                    for n, v in zip(names, numbers.tolist(), strict=True)
                    if n in chosen and not v < 0
                ]
            else:
                pairs = list(zip(names, numbers.tolist(), strict=True))
            values.update((layer_tag(topic, name), value) for name, value in pairs)
        return values

    def _choose(self, topic: str, names: list[str]) -> set[str]:
        chosen = self._chosen.setdefault(topic, set())
        if len(chosen) < MOST_SERIES:
            new = [name for name in names if name not in chosen]
            room = MOST_SERIES - len(chosen)
            weights = [name for name in new if not name.endswith("bias")]
            chosen.update(new if len(new) <= room else spread_evenly(weights, room))
        return chosen


class LoggerSink(Sink):
    """Goes past ``self.log``, which is slow and keeps only the last value before a write."""

    def __init__(self, logger: Any) -> None:
        self._logger = logger
        self._series = Series()

    def scalars(self, step: int, values: dict[str, float]) -> None:
        self._logger.log_metrics(dict(values), step=step)

    def sample(self, sample: Sample) -> None:
        if values := self._series.scalars(sample):
            self.scalars(sample.step, values)
