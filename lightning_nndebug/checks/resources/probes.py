"""Attributes that keep every step's autograd graph alive."""

from itertools import islice
from typing import Any

from torch import Tensor

from lightning_nndebug.backends.autograd import upstream
from lightning_nndebug.backends.batch import all_tensors
from lightning_nndebug.checks.resources.rules import RetainedGraphs
from lightning_nndebug.core.cadence import graph_searches
from lightning_nndebug.core.events import Batch
from lightning_nndebug.core.fit import Fit
from lightning_nndebug.core.model import user_attributes
from lightning_nndebug.core.probe import Probe

_LONGEST_WALK = 20_000


def _graphs_held(value: Any) -> int:
    """The length of a list of attached tensors, or the size of one tensor's graph."""
    if isinstance(value, Tensor):
        return sum(1 for _ in islice(upstream(value.grad_fn, set()), _LONGEST_WALK))
    if not isinstance(value, list | dict) or not value:
        return 0
    newest = value[-1] if isinstance(value, list) else value[next(reversed(value))]
    if isinstance(newest, list):
        return _graphs_held(newest)
    return len(value) if any(tensor.grad_fn is not None for tensor in all_tensors(newest)) else 0


class RetentionProbe(Probe):
    """Follows the size of what the model's plain attributes hold, at a widening spacing."""

    makes = (RetainedGraphs,)

    def __init__(self, fit: Fit) -> None:
        super().__init__(fit)
        self._spacing = graph_searches()

    def begin_sample(self, batch: Batch) -> None:
        if self.run.age >= 2 and self._spacing.admits(self.run.age):
            self._scan()

    def finish(self) -> None:
        self._scan()

    def _scan(self) -> None:
        run, known, retained = self.run, self.facts[RetainedGraphs].sizes, {}
        for name, value in user_attributes(self.fit.modules):
            size = _graphs_held(value)
            if size:
                earlier = known.get(name, [])
                grew = earlier and (size > earlier[-1][1] or size == _LONGEST_WALK)
                retained[name] = [*(earlier[-8:] if grew else []), (run.age, size)]
        self.facts.put(RetainedGraphs(retained))
