"""Follows frozen parts and second copies by fingerprints, which take no memory."""

import re
from collections import defaultdict
from collections.abc import Iterable
from functools import cache
from typing import Any

from torch import Tensor, nn
from torch.nn.parameter import is_lazy

from lightning_nndebug.backends.batch import fingerprint
from lightning_nndebug.backends.private import BatchNorm
from lightning_nndebug.checks.copies.kept import KeptProbe as KeptProbe
from lightning_nndebug.checks.copies.rules import Freezing, Twin, Twins
from lightning_nndebug.checks.copies.stored import StoredProbe as StoredProbe
from lightning_nndebug.core.cadence import OPENING_STEPS, copy_checks
from lightning_nndebug.core.events import Batch, Evaluation, EvaluationBatch
from lightning_nndebug.core.fit import Fit
from lightning_nndebug.core.forward import ForwardPass
from lightning_nndebug.core.probe import Interest, Probe
from lightning_nndebug.names import is_within, owner

_FLAG = re.compile(r"require[sd]?_?grad(ient)?s?_?")
_DEEPEST_TWIN = 3
_WEIGHTS_HASHED = 4  # Of one module: enough to tell whether it has been written to.


def _hash(fit: Fit, tensors: Iterable[Tensor | None]) -> str | None:
    return fingerprint([fit.backend.local(t) for t in tensors if t is not None and not is_lazy(t)])


def _weights(fit: Fit, module: nn.Module) -> str | None:
    weights = list(module.parameters())
    return _hash(fit, weights[:: max(1, len(weights) // _WEIGHTS_HASHED)] + weights[-1:])


def _statistics(fit: Fit, root: str) -> dict[str, str | None]:
    """By each BatchNorm layer's name within the root."""
    layers = fit.modules[root].named_modules()
    norms = ((name, m) for name, m in layers if isinstance(m, BatchNorm) and m.track_running_stats)
    return {name: _hash(fit, [layer.running_mean]) for name, layer in norms}


class FreezeProbe(Probe):
    makes = (Freezing,)
    has_cadence = False

    def __init__(self, fit: Fit) -> None:
        super().__init__(fit)
        self._first: dict[str, tuple[str | None, str | None]] = {}

    def begin_sample(self, batch: Batch) -> None:
        if self.run.age == 0:
            self._first = self._frozen_norms()
            self.facts.put(Freezing(flags=self._flags()))
        elif self.run.age == OPENING_STEPS - 1 and self._first:
            self.facts[Freezing].drifting = [
                name
                for name, (weights, mean) in self._frozen_norms().items()
                if name in self._first and weights == self._first[name][0]
                if mean != self._first[name][1]
            ]
            self.facts.touch(Freezing)

    def _frozen_norms(self) -> dict[str, tuple[str | None, str | None]]:
        """Those in train mode, each with a hash of the weights around it and of its mean."""
        fit, found, around = self.fit, {}, {}
        for name, layer in fit.modules.items():
            if not (isinstance(layer, BatchNorm) and layer.training and layer.affine):
                continue
            if layer.weight.requires_grad or not layer.track_running_stats:
                continue
            parent = fit.modules[owner(name)]
            if parent not in around:
                is_frozen = not any(p.requires_grad for p in parent.parameters())
                around[parent] = _weights(fit, parent) if is_frozen else None
            if around[parent] is not None:
                found[name] = around[parent], _hash(fit, [layer.running_mean])
        return found

    def _flags(self) -> dict[str, str]:
        held, found = self.fit.trained_ids(), {}
        things: dict[str, Any] = {**self.fit.modules, **self.fit.parameters}
        for name, thing in things.items():
            flags = [k for k, v in vars(thing).items() if v is False and _FLAG.fullmatch(k)]
            if flags and name:
                weights = list(thing.parameters()) if isinstance(thing, nn.Module) else [thing]
                if weights and held.issuperset(map(id, weights)):
                    found[name] = flags[0]
        return found


class TwinProbe(Probe):
    """Finds the copies before the first step, and looks at them ever more rarely."""

    makes = (Twins,)

    def __init__(self, fit: Fit) -> None:
        super().__init__(fit)
        self._twins = self.facts[Twins].all
        self._first: dict[str, tuple[str | None, dict[str, str | None]]] = {}
        self._cadence = copy_checks()
        self._leaves: dict[str, frozenset[int]] = defaultdict(frozenset)
        self._ran: set[str] = set()

    def begin_sample(self, batch: Batch) -> None:
        if self.run.age == 0:
            self._find()
            self.facts.touch(Twins)
        elif self._cadence.admits(self.run.age):
            self._look()

    def _find(self) -> None:
        fit, held = self.fit, self.fit.trained_ids()
        by_build: dict[Any, list[tuple[str, bool]]] = defaultdict(list)
        for name, module in fit.modules.items():
            if name and name.count(".") < _DEEPEST_TWIN:
                weights = list(module.parameters())
                if any(len(fit.shape(p)) > 1 for p in weights):
                    is_trained = any(id(p) in held for p in weights)
                    by_build[tuple(map(fit.shape, weights))].append((name, is_trained))
        weights_of = cache(lambda name: _weights(fit, fit.modules[name]))
        for alike in by_build.values():
            trained = [name for name, is_trained in alike if is_trained]
            for name in (name for name, is_trained in alike if trained and not is_trained):
                if any(is_within(name, known) for known in self._twins):
                    continue
                hashed = weights_of(name)
                same = (n for n in trained if weights_of(n) == hashed)
                if hashed and (original := next(same, None)):
                    self._twins[name] = Twin(original)
                    self._first[name] = hashed, _statistics(fit, name)
                    self._first[original] = hashed, _statistics(fit, original)

    def _look(self) -> None:
        fit = self.fit
        for name, twin in self._twins.items():
            if name not in fit.modules or twin.original not in fit.modules:
                continue
            weights, first = self._first[name]
            twin.has_moved = twin.has_moved or _weights(fit, fit.modules[name]) != weights
            own, theirs = _statistics(fit, name), self._first[twin.original][1].items()
            is_stale = own == first and not _statistics(fit, twin.original).items() <= theirs
            twin.stale_statistics = [f"{name}.{layer}" for layer in own] if is_stale else []
            twin.has_run_in_eval_mode = name in self._ran
            self.facts.touch(Twins)
        self._ran.clear()

    def interest(self) -> Interest | None:
        return Interest(modules=None, lineage=True) if self._twins and self.traces() else None

    def evaluation_interest(self, batch: EvaluationBatch) -> Interest | None:
        is_wanted = self._twins and batch.index == 0 and batch.stage == "validation"
        return Interest(modules=None) if is_wanted else None

    def on_module(self, forward: ForwardPass, name: str, module: nn.Module, output: Any) -> None:
        for root in self._first:
            if is_within(name, root):
                if isinstance(module, BatchNorm) and not module.training:
                    self._ran.add(root)
                if isinstance(output, Tensor):
                    self._leaves[root] |= forward.lineage.origin(output).leaves

    def end_forward(self, forward: ForwardPass) -> None:
        leaves, self._leaves = self._leaves, defaultdict(frozenset)
        is_moving = any(each.has_moving_target for each in forward.lineage.criteria)
        for name, twin in self._twins.items():
            own = leaves[name] - {-1}
            twin.bootstraps |= is_moving and bool(own) and own.isdisjoint(leaves[twin.original])

    def end_evaluation(self, evaluation: Evaluation) -> None:
        self._leaves.clear()
        if evaluation.stage == "validation":
            self._look()

    def finish(self) -> None:
        self._look()
