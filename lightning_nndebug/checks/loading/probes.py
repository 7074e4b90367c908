"""Compares the model, before its first batch, with what was loaded into it."""

import torch
from torch import Tensor

from lightning_nndebug.backends.private import own_parameters
from lightning_nndebug.checks.loading.ledger import LEDGER, Hit, Miss, sample_of
from lightning_nndebug.checks.loading.rules import EmptyLoad, LoadedMatrices, Loads
from lightning_nndebug.core.events import Batch, EvaluationBatch
from lightning_nndebug.core.fit import Fit
from lightning_nndebug.core.probe import Probe
from lightning_nndebug.names import joined

# Pruning nine weights in ten by size leaves about 0.6. A new draw seldom reaches 0.25.
_LEAST_CORRELATION = 0.3


def _is_redrawn(loaded: Tensor, now: Tensor) -> bool:
    """Also if it has been filled with one value, which has no correlation."""
    return not torch.corrcoef(torch.stack([loaded, now]))[0, 1].abs() >= _LEAST_CORRELATION


class LoadProbe(Probe):
    makes = (Loads,)
    has_cadence = False

    def __init__(self, fit: Fit) -> None:
        super().__init__(fit)
        self._has_looked = self._holds_ledger = False

    def begin_sample(self, batch: Batch) -> None:
        if self._holds_ledger:
            return
        self._holds_ledger = True
        LEDGER.running_fits += 1
        self._look()
        for module in self.fit.modules.values():
            LEDGER.forget(module)

    def begin_evaluation_batch(self, batch: EvaluationBatch) -> None:
        if not (self.fit.trains or self._has_looked):
            self._look()

    def _look(self) -> None:
        self._has_looked = True
        if Loads.are_followed:
            self.facts.put(Loads(self._empty_loads(), self._matrices()))
        if LEDGER.failure is not None:
            self.facts.incomplete[Loads] = LEDGER.failure

    def _empty_loads(self) -> list[EmptyLoad]:
        found: dict[Miss, list[str]] = {}
        for path, module in self.fit.modules.items():
            if (miss := LEDGER.miss_of(module)) is not None:
                own = (name for name, p in own_parameters(module).items() if p is not None)
                found.setdefault(miss, []).extend(joined(path, name) for name in own)
        return [
            EmptyLoad(miss.call, names, miss.offered, miss.example, miss.resembles)
            for miss, names in found.items()
        ]

    def _matrices(self) -> list[LoadedMatrices]:
        found: dict[Hit, LoadedMatrices] = {}
        seen: set[int] = set()
        for path, module in self.fit.modules.items():
            for name, then in LEDGER.values_of(module).items():
                parameter = own_parameters(module).get(name)
                now = sample_of(parameter)
                if parameter is None or now is None or parameter.shape != then.shape:
                    continue
                if id(parameter) in seen or not then.sample.std() > 0:  # Tied, or loaded as zeros.
                    continue
                seen.add(id(parameter))
                matrices = found.setdefault(then.hit, LoadedMatrices(then.hit.call))
                matrices.loaded.append(whole := joined(path, name))
                if _is_redrawn(then.sample, now):
                    matrices.redrawn.append(whole)
        return list(found.values())

    def close(self) -> None:
        LEDGER.running_fits -= self._holds_ledger
        self._holds_ledger = False
