"""Looks at an evaluation's metric objects, its loaders and what it logs."""

from collections import Counter
from collections.abc import Sized
from math import isfinite

from torch.utils.data import DataLoader, DistributedSampler, IterableDataset
from torchmetrics import Metric

from lightning_nndebug.backends import private
from lightning_nndebug.backends.select import is_named
from lightning_nndebug.checks.evaluation.names import ERRORS, is_bare, is_loss, measure_named
from lightning_nndebug.checks.scores.bookkeeping import (
    Choosers,
    Course,
    Coverage,
    MetricStates,
    Rounds,
    Stale,
)
from lightning_nndebug.checks.scores.formulas import FormulaProbe as FormulaProbe
from lightning_nndebug.checks.scores.second_opinion import ScoreProbe as ScoreProbe
from lightning_nndebug.core.events import Batch, Evaluation, EvaluationBatch
from lightning_nndebug.core.fit import Fit
from lightning_nndebug.core.model import is_metric
from lightning_nndebug.core.probe import Probe
from lightning_nndebug.names import is_within

_ROUND = 0.125
# Where rows are few or predictions whole numbers, and for the logarithm of a perplexity.
_MAY_AGREE = {"counts", "average precision", "ndcg", "bleu", *ERRORS}, {"entropy", "perplexity"}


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
        found = {n: m for n, m in self.fit.modules.items() if is_metric(m)}
        keepers = [n for n, m in found.items() if is_named(m, "WrapperMetric")]
        return {
            name: metric
            for name, metric in found.items()
            if not is_named(metric, "MaxMetric", "MinMetric")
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
            elif isinstance(sampler, DistributedSampler) and batches[index] == len(loader):
                self.facts[Coverage].shared_out[index] = sampler.total_size, len(sampler.dataset)  # type: ignore[arg-type]


class ChooserProbe(Probe):
    makes = (Choosers,)
    has_cadence = False

    def begin_sample(self, batch: Batch) -> None:
        if self.run.age == 0:
            self.facts.put(Choosers(self.fit.choosers()))


def _twins(logged: dict[str, float]) -> dict[str, tuple[str, float]]:
    """A round number is a bound or a default, which many measures share."""
    firsts: dict[float, tuple[str, str]] = {}
    found = {}
    for name, value in logged.items():
        if (measure := measure_named(name)) and isfinite(value) and value % _ROUND:
            other, its_measure = firsts.setdefault(value, (name, measure))
            both = {measure, its_measure}
            if len(both) > 1 and not any(both <= group for group in _MAY_AGREE):
                found[name] = other, value
    return found


class RoundsProbe(Probe):
    makes = (Rounds,)
    has_cadence = False

    def end_evaluation(self, evaluation: Evaluation) -> None:
        if evaluation.stage == "sanity_check":
            return
        rounds = self.facts[Rounds]
        rounds.count += 1
        for name, value in evaluation.logged.items():
            if is_bare(name) and not is_loss(name):
                rounds.scores.setdefault(name, Course(value, value)).add(value)
        if rounds.count == 1:
            rounds.twins = _twins(evaluation.logged)
        self.facts.touch(Rounds)

    def end_epoch(self) -> None:
        self.facts[Rounds].are_due = self.fit.validates_by(self.run.epochs)
        self.facts.touch(Rounds)
