"""Looks at what the user's objects keep for later: snapshots of the weights, and a best score."""

from collections.abc import Iterator, Mapping
from inspect import isfunction
from math import inf
from typing import Any

from torch import Tensor, nn

from lightning_nndebug.backends import private
from lightning_nndebug.backends.values import is_dense
from lightning_nndebug.checks.copies.rules import Kept
from lightning_nndebug.checks.evaluation.names import words
from lightning_nndebug.core.cadence import OPENING_STEPS, copy_checks
from lightning_nndebug.core.events import Evaluation
from lightning_nndebug.core.fit import Fit
from lightning_nndebug.core.probe import Probe
from lightning_nndebug.names import joined, some

_OF_A_COPY = {
    "best", "old", "prev", "previous", "ema", "shadow", "backup", "snapshot", "ref", "reference",
    "teacher", "initial", "original", "frozen", "target",
}  # fmt: skip
# So that tied embeddings of a source and a target are none.
_OF_A_NETWORK = {"model", "net", "network", "q", "critic", "actor", "policy"}
_OF_A_PLACE = {"epoch", "step", "iter", "iteration", "index", "idx", "count", "wait", "since"}
_MOST_ITEMS = 4096


def _attributes(fit: Fit) -> Iterator[tuple[str, Any]]:
    for prefix, holder in {"": fit.model, **fit.attendants()}.items():
        children = private.own_children(holder) if isinstance(holder, nn.Module) else {}
        found = {**vars(type(holder)), **getattr(holder, "__dict__", {}), **children}
        yield from ((joined(prefix, name), value) for name, value in found.items())


class KeptProbe(Probe):
    """Goes by the names of the model's and the callbacks' own attributes."""

    makes = (Kept,)
    has_cadence = False

    def __init__(self, fit: Fit) -> None:
        super().__init__(fit)
        self._cadence = copy_checks()

    def end_sample(self) -> None:
        if self.run.age == OPENING_STEPS - 1:
            self._look()

    def end_epoch(self) -> None:
        if self._cadence.admits(self.run.epochs):
            self._look()

    def end_evaluation(self, evaluation: Evaluation) -> None:
        self.facts[Kept].validations += evaluation.stage == "validation"

    def finish(self) -> None:
        self._look()

    def _look(self) -> None:
        kept, attributes = self.facts[Kept], dict(_attributes(self.fit))
        kept.unbeaten = {}
        for name, value in attributes.items():
            said = words(name.rpartition(".")[2])
            if type(value) in (int, float) and "best" in said:
                if not said & _OF_A_PLACE and value in (0, inf, -inf) and self._is_read(name):
                    kept.unbeaten[name] = value
            elif said & _OF_A_COPY and (live := self._live(name, said, value, attributes)):
                kept.aliases[name] = live
        self.facts.touch(Kept)

    def _is_read(self, name: str) -> bool:
        """Whether a method other than the constructor names it."""
        prefix, _, attribute = name.rpartition(".")
        holder = self.fit.attendants().get(prefix, self.fit.model)
        methods = (
            m for kind in type(holder).__mro__ for n, m in vars(kind).items() if n != "__init__"
        )
        return any(attribute in m.__code__.co_names for m in methods if isfunction(m))

    def _live(self, name: str, said: set[str], value: Any, others: dict[str, Any]) -> str | None:
        """The trained weights that this seeming copy is."""
        fit, held = self.fit, self.fit.trained_ids()
        if isinstance(value, nn.Module):
            own = [id(p) for p in value.parameters()]
            is_network = said & _OF_A_NETWORK or said <= _OF_A_COPY
            same = (
                other
                for other, module in others.items()
                if isinstance(module, nn.Module) and not words(other) & _OF_A_COPY
                if [id(p) for p in module.parameters()] == own
            )
            return next(same, None) if is_network and held.intersection(own) else None
        items = list(value.values()) if isinstance(value, Mapping) else value
        if not isinstance(items, list | tuple) or len(items) > _MOST_ITEMS:
            return None
        trained = {
            p.data_ptr(): known
            for known, p in fit.parameters.items()
            if id(p) in held and type(p) is nn.Parameter and not fit.backend.is_sharded(p)
            if is_dense(p)
        }
        places = (item.data_ptr() for item in items if type(item) is Tensor and is_dense(item))
        return some([trained[place] for place in places if place and place in trained]) or None
