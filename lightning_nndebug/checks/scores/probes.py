"""Scores an evaluation's outputs again, and looks at the metric objects that scored it."""

from collections import Counter
from collections.abc import Sized
from typing import Any

import torch.distributed as dist
from torch import Tensor, nn
from torch.utils.data import DataLoader, IterableDataset
from torchmetrics import Metric
from torchmetrics.aggregation import MaxMetric, MinMetric
from torchmetrics.wrappers.abstract import WrapperMetric

from lightning_nndebug.backends import private
from lightning_nndebug.backends.batch import first_float, named_tensors
from lightning_nndebug.backends.values import whole_values
from lightning_nndebug.checks.scores.bookkeeping import Choosers, Coverage, MetricStates, Stale
from lightning_nndebug.checks.scores.rules import Scores
from lightning_nndebug.checks.scores.tally import Layout, Tally, fits, only_layout
from lightning_nndebug.core.cadence import evaluations
from lightning_nndebug.core.events import Batch, Evaluation, EvaluationBatch
from lightning_nndebug.core.fit import Fit
from lightning_nndebug.core.forward import ForwardPass
from lightning_nndebug.core.probe import Interest, Probe
from lightning_nndebug.names import is_within

_MOST_LOADERS = 16


def _plain_tensors(batch: EvaluationBatch) -> dict[str, Tensor]:
    found = {name: whole_values(tensor) for name, tensor in named_tensors(batch.data)}
    return {name: t for name, t in found.items() if t is not None and t.ndim and t.numel()}


class ScoreProbe(Probe):
    """Takes the last output of a module that fits a target, on ever fewer of the evaluations."""

    makes = (Scores,)
    has_cadence = False

    def __init__(self, fit: Fit) -> None:
        super().__init__(fit)
        self._cadence, self._count, self._is_due = evaluations(), 0, True
        self._tallies: dict[int | None, tuple[str, Tally] | None] = {}
        self._batch: dict[str, Tensor] = {}
        self._chosen: tuple[str, Tally] | None = None
        self._found: tuple[str, Layout, Tensor] | None = None
        self._calls: Counter[str] = Counter()

    def evaluation_interest(self, batch: EvaluationBatch) -> Interest | None:
        if batch.stage == "sanity_check" or not self._is_due:
            return None
        if dist.is_available() and dist.is_initialized() and dist.get_world_size() > 1:
            self.facts.unmeasured[Scores] = "a logged value may combine the ranks"
            return None
        is_new = batch.loader not in self._tallies and len(self._tallies) < _MOST_LOADERS
        self._chosen = self._tallies.get(batch.loader)
        if not (is_new or self._chosen):
            return None
        self._batch, self._found, self._calls = _plain_tensors(batch), None, Counter()
        return Interest(modules=self._chosen and self._chosen[:1])

    def on_module(self, forward: ForwardPass, name: str, module: nn.Module, output: Any) -> None:
        value = first_float(output) if name and not isinstance(module, Metric) else None
        if value is None or (value := whole_values(value)) is None:
            return
        self._calls[name] += 1
        if self._chosen is not None:
            layout: Layout | None = self._chosen[1].layout
        elif self._found is not None and value.shape == self._found[2].shape:
            layout = self._found[1]
        else:
            layout = only_layout(value, self._batch)
        target = layout and self._batch.get(layout.target)
        if layout is not None and target is not None and fits(layout, value, target):
            self._found = name, layout, value.clone()  # The step may go on in place.

    def end_evaluation_forward(self, forward: ForwardPass, batch: EvaluationBatch) -> None:
        found, targets = self._found, self._batch
        self.close()
        # Several calls for one batch are views or draws, which the step joins in its own way.
        if found is None or self._calls[found[0]] > 1:
            self._tallies[batch.loader] = None
            return
        name, layout, output = found
        chosen = self._tallies[batch.loader] = self._chosen or (name, Tally(layout))
        if not chosen[1].add(output, targets[layout.target]):
            self._tallies[batch.loader] = None

    def end_evaluation(self, evaluation: Evaluation) -> None:
        tallies, self._tallies = self._tallies, {}
        if evaluation.stage == "sanity_check":
            return
        self._count += 1
        self._is_due = self._cadence.admits(self._count)
        if recounts := {loader: kept[1].result() for loader, kept in tallies.items() if kept}:
            self.facts.put(Scores(recounts, evaluation.logged))

    def close(self) -> None:
        self._found, self._batch = None, {}


class MetricProbe(Probe):
    """Counts the updates of the model's torchmetrics objects. It calls none of their methods."""

    makes = (MetricStates,)
    has_cadence = False

    def __init__(self, fit: Fit) -> None:
        super().__init__(fit)
        self._before: dict[str, tuple[Metric, int]] | None = None
        self._latest: dict[str, int] = {}
        self._left: dict[str, int] = {}

    def _metrics(self) -> dict[str, Metric]:
        """But for those that are meant to remember, as a best-so-far does."""
        found = {n: m for n, m in self.fit.modules.items() if isinstance(m, Metric)}
        keepers = [n for n, m in found.items() if isinstance(m, WrapperMetric)]
        return {
            name: metric
            for name, metric in found.items()
            if not isinstance(metric, MaxMetric | MinMetric)
            if not any(is_within(name, keeper) for keeper in keepers)
        }

    def begin_evaluation_batch(self, batch: EvaluationBatch) -> None:
        if self._before is None:
            self._before = {name: (m, m.update_count) for name, m in self._metrics().items()}
            self._latest = {name: count for name, (_, count) in self._before.items()}

    def end_evaluation_batch(self, batch: EvaluationBatch) -> None:
        before = self._before or {}
        for name, (metric, _) in before.items():
            if metric.update_count < self._latest[name]:
                before[name] = metric, 0  # The step resets it.
            self._latest[name] = metric.update_count

    def end_evaluation(self, evaluation: Evaluation) -> None:
        before, self._before = self._before or {}, None
        states = self.facts[MetricStates]
        for name, (metric, old) in before.items():
            was_read = private.has_computed(metric) or metric.update_count == 0
            if evaluation.stage != "sanity_check" and was_read and 0 < old < self._latest[name]:
                is_shared = old != self._left.get(name)
                states.stale[name] = Stale(old, self._latest[name] - old, is_shared)
            self._left[name] = metric.update_count
        self.facts.touch(MetricStates)


class CoverageProbe(Probe):
    makes = (Coverage,)
    has_cadence = False

    def __init__(self, fit: Fit) -> None:
        super().__init__(fit)
        self._batches: Counter[int] = Counter()

    def end_evaluation_batch(self, batch: EvaluationBatch) -> None:
        self._batches[batch.loader or 0] += 1

    def end_evaluation(self, evaluation: Evaluation) -> None:
        batches, self._batches = self._batches, Counter()
        for index, loader in enumerate(evaluation.loaders):
            if not isinstance(loader, DataLoader) or isinstance(loader.dataset, IterableDataset):
                continue
            self.facts.touch(Coverage)
            size, sampler = loader.batch_size, loader.sampler
            rows = len(sampler) if isinstance(sampler, Sized) else 0
            # Under a limit on the batches, the last is never reached.
            if loader.drop_last and size and rows and batches[index] == rows // size:
                self.facts[Coverage].rows[index] = batches[index] * size, rows


class ChooserProbe(Probe):
    makes = (Choosers,)
    has_cadence = False

    def begin_sample(self, batch: Batch) -> None:
        if self.run.age == 0:
            self.facts.put(Choosers(self.fit.choosers()))
