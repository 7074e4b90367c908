"""Scores an evaluation's outputs again."""

from collections import Counter
from collections.abc import Sized
from functools import reduce
from operator import add
from typing import Any

from torch import nn

from lightning_nndebug.backends.batch import row_count
from lightning_nndebug.checks.evaluation.names import score_named
from lightning_nndebug.checks.scores.pairs import Source
from lightning_nndebug.checks.scores.ranking import ranked
from lightning_nndebug.checks.scores.recount import Recount, Sums
from lightning_nndebug.checks.scores.rules import Scores
from lightning_nndebug.checks.scores.tally import Tally
from lightning_nndebug.core.cadence import evaluations
from lightning_nndebug.core.events import Evaluation, EvaluationBatch
from lightning_nndebug.core.fit import Fit
from lightning_nndebug.core.forward import ForwardPass
from lightning_nndebug.core.probe import Interest, Probe

_MOST_LOADERS = 16
_MOST_MISSES = 2  # A step in which no predictions were found so often has none.
_SCORE_OF_A_LOSS = {"mse_loss": "MSE", "l1_loss": "MAE"}


class _Loader:
    def __init__(self) -> None:
        self.source = Source()
        self.tally: Tally | None = None
        self.averaged: frozenset[str] = frozenset()
        self.is_on = True


class ScoreProbe(Probe):
    """Takes part in ever fewer of a fit's evaluations."""

    makes = (Scores,)
    has_cadence = False

    def __init__(self, fit: Fit) -> None:
        super().__init__(fit)
        self._cadence, self._count, self._is_due = evaluations(), 0, True
        self._loaders: dict[int | None, _Loader] = {}
        self._source = Source()
        self._earlier: dict[int | None, list[Sums]] = {}
        self._has_seen_all = True
        self._misses: Counter[int | None] = Counter()

    def evaluation_interest(self, batch: EvaluationBatch) -> Interest | None:
        if (
            self._is_due
            and batch.loader not in self._loaders
            and len(self._loaders) < _MOST_LOADERS
            and self._misses[batch.loader] < _MOST_MISSES
        ):
            self._loaders[batch.loader] = _Loader()
        if (loader := self._loaders.get(batch.loader)) is None or not loader.is_on:
            return None
        self._source = loader.source
        return loader.source.begin(batch.data)

    def on_module(self, forward: ForwardPass, name: str, module: nn.Module, output: Any) -> None:
        self._source.on_module(name, module, output)

    def on_function(
        self, forward: ForwardPass, name: str, args: Any, kwargs: Any, result: Any
    ) -> None:
        self._source.on_function(forward, name, args, kwargs, result)

    def end_evaluation_forward(self, forward: ForwardPass, batch: EvaluationBatch) -> None:
        loader = self._loaders[batch.loader]
        pair, layout = loader.source.end(), loader.source.layout
        if pair is not None and layout is not None:
            if loader.tally is None:
                loader.tally = Tally(layout, loader.source.criterion == "binary_cross_entropy")
                # What an earlier evaluation logged at its end is still listed, with nothing in it.
                loader.averaged = frozenset(n for n, total in batch.logged().items() if total.any())
            loader.is_on = loader.tally.add(pair, row_count(batch.data) or len(pair.target))
        else:
            loader.is_on = False
            self._misses[batch.loader] += layout is None

    def end_evaluation(self, evaluation: Evaluation) -> None:
        loaders, self._loaders = self._loaders, {}
        was_due, earlier, self._earlier = self._is_due, self._earlier, {}
        if evaluation.stage != "sanity_check":
            self._count += 1
            self._is_due = self._cadence.admits(self._count)
        self._has_seen_all &= was_due
        if not was_due:
            return
        own = {n: each.tally.result() for n, each in loaders.items() if each.is_on and each.tally}
        every, recounts = self.fit.backend.all_gather(own), {}
        for number, sums in own.items():
            parts = [found for ranks in every if (found := ranks.get(number))]
            if sums is None or len(parts) < len(every) or not all(map(sums.fits, parts)):
                continue
            whole = reduce(add, parts)
            before = [old for old in earlier.get(number, ()) if old.fits(whole)]
            if self._has_seen_all:
                is_first = self._count == 1 and evaluation.stage != "sanity_check"
                self._earlier[number] = [old + whole for old in before] or [whole]
                self._earlier[number] += [whole] * bool(is_first and before)
            recount = recounts[number] = Recount(whole, own=sums if parts[1:] else None)
            recount.earlier = before
            self._describe(recount, loaders[number], evaluation)
        if recounts and evaluation.stage != "sanity_check":
            self.facts.put(Scores(recounts, evaluation.logged))

    def _describe(self, recount: Recount, loader: _Loader, evaluation: Evaluation) -> None:
        tally, source = loader.tally, loader.source
        assert tally is not None
        recount.is_dense, recount.is_sure = tally.is_dense, source.is_sure
        recount.is_partial, recount.is_only = source.is_partial, source.is_only
        recount.averaged = loader.averaged
        recount.is_read_plainly = source.is_read_plainly
        recount.loss_kind = _SCORE_OF_A_LOSS.get(source.criterion or "", "loss")
        trained = getattr(self.fit.loader(), "dataset", None)
        sizes = self.run.plan.steps_per_epoch, len(trained) if isinstance(trained, Sized) else None
        recount.divisors = tuple(filter(None, sizes))
        if tally.confusion is not None:
            recount.confusion = tally.confusion[:-1, :-1].cpu().numpy()
        kinds = set(filter(None, map(score_named, evaluation.logged))) - {"loss"}
        if kinds and tally.kept and recount.own is None:
            recount.ranked = ranked(kinds, tally.kept, tally.layout.kind == "classes")

    def close(self) -> None:
        self._loaders, self._source = {}, Source()
