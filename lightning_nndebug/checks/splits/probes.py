"""Looks at the first validation batches: what the layers get, and whether it stays the same."""

from torch import Tensor

from lightning_nndebug.backends.batch import (
    fingerprint,
    named_tensors,
    row_count,
    telling_labels,
    thin,
)
from lightning_nndebug.backends.values import computable, whole_values
from lightning_nndebug.checks.splits.rules import Revisits, SplitInputs, Spread
from lightning_nndebug.checks.splits.statistics import StatisticsProbe as StatisticsProbe
from lightning_nndebug.core.events import EvaluationBatch
from lightning_nndebug.core.fit import Fit
from lightning_nndebug.core.forward import ForwardPass
from lightning_nndebug.core.probe import Interest, Probe

_BATCHES, _MOST_LAYERS, _MOST_VALUES = 3, 8, 4096
_MOST_VISITS = 3
_ON_A_LINE = 1e-6  # The share of the variance that rounding leaves unexplained.


def _sample(tensor: Tensor) -> Tensor:
    return computable(thin(tensor, _MOST_VALUES)).cpu().double().clone()


def _note(forward: ForwardPass, spreads: dict[str, list[Spread]]) -> None:
    firsts = {entry.where: entry for entry in reversed(forward.lineage.entries[:_MOST_LAYERS])}
    for where, entry in firsts.items():
        values = _sample(entry.values)
        if len(values) > 1 and values.isfinite().all():
            low, high, mean, std = map(float, (*values.aminmax(), values.mean(), values.std()))
            images = entry.values
            is_colour = entry.channels_first and images.ndim == 4 and images.shape[1] == 3
            colours = (
                [_sample(each).mean().item() for each in images.unbind(1)] if is_colour else []
            )
            spreads.setdefault(where, []).append(Spread(low, high, mean, std, colours))


class SplitProbe(Probe):
    makes = (SplitInputs,)
    has_cadence = False

    def __init__(self, fit: Fit) -> None:
        super().__init__(fit)
        self._traced = 0
        self.facts[SplitInputs].afterwards = {}

    def interest(self) -> Interest | None:
        return Interest(lineage=True) if self.run.age < _BATCHES else None

    def end_forward(self, forward: ForwardPass) -> None:
        _note(forward, self.facts[SplitInputs].training)

    def evaluation_interest(self, batch: EvaluationBatch) -> Interest | None:
        is_wanted = batch.stage != "sanity_check" and not batch.loader and self._traced < _BATCHES
        return Interest(lineage=True) if is_wanted else None

    def end_evaluation_forward(self, forward: ForwardPass, batch: EvaluationBatch) -> None:
        self._traced += 1
        inputs = self.facts[SplitInputs]
        _note(forward, inputs.validation if self.fit.trains else inputs.afterwards)
        if inputs.validation or inputs.afterwards:
            self.facts.touch(SplitInputs)


class RevisitProbe(Probe):
    """Keeps a few values of the first validation batch, in memory only."""

    makes = (Revisits,)
    has_cadence = False

    def __init__(self, fit: Fit) -> None:
        super().__init__(fit)
        self._visits = 0
        self._labels: str | None = None
        self._inputs: dict[str, Tensor] = {}

    def begin_evaluation_batch(self, batch: EvaluationBatch) -> None:
        if batch.index or batch.loader or batch.stage == "test" or self._visits >= _MOST_VISITS:
            return
        self._visits += 1
        given = {name: whole_values(tensor) for name, tensor in named_tensors(batch.data)}
        plain = {name: t for name, t in given.items() if t is not None and not t.is_complex()}
        inputs = {n: _sample(t) for n, t in plain.items() if t.is_floating_point() and t.ndim > 1}
        labels = telling_labels(batch.data)
        # Several inputs for one row are views, or an input and its noise.
        if not (labels and len(inputs) == 1 and row_count(batch.data)):
            return
        known, self._labels = self._labels, fingerprint(labels)
        earlier, self._inputs = self._inputs, inputs
        if known == self._labels and earlier.keys() == inputs.keys():
            ((name, now),) = inputs.items()
            self._compare(name, earlier[name].nan_to_num(), now.nan_to_num())

    def _compare(self, name: str, before: Tensor, now: Tensor) -> None:
        self.facts.touch(Revisits)
        if before.shape != now.shape or before.allclose(now, atol=_ON_A_LINE):
            return
        before, now = before - before.mean(), now - now.mean()
        factor = before.dot(now) / before.dot(before)
        is_scaled = (now - factor * before).square().sum() < _ON_A_LINE * now.square().sum()
        self.facts.put(Revisits(name, factor.item() if is_scaled else None))
