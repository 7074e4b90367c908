"""Weights that are no longer finite."""

from math import isfinite
from typing import Any

from torch import Tensor
from torch.nn.parameter import is_lazy

from lightning_nndebug.backends.norms import norms_of
from lightning_nndebug.facts.run import BadStep
from lightning_nndebug.fit import Fit
from lightning_nndebug.forensics.culprit import update_culprit
from lightning_nndebug.measure.probe import Probe


class RuinProbe(Probe):
    """Checks the optimized weights after sampled updates, and all weights on request."""

    def __init__(self, fit: Fit) -> None:
        super().__init__(fit)
        self._masks: set[str] | None = None

    def begin_sample(self, batch: Any) -> None:
        if self._masks is None:
            # A CRF or an attention bias may hold -inf from the start, on purpose.
            self._masks = {n for n, t in self._suspects(self._all()).items() if not t.isnan().any()}

    def after_update(self, index: int) -> None:
        names, weights = self.fit.parameter_names, self.history.weights
        # The weight probe has just taken these norms, if it is in use.
        if (
            weights is not None
            and weights.step == self.history.step
            and isfinite(weights.scale.sum())
        ):
            return
        ruined = self.check([names[id(p)] for p in self.fit.optimized[index] if id(p) in names])
        steps = self.history.tracks[index].recent
        if ruined is not None and steps and isfinite(steps[-1].norm):
            update_culprit(self.fit.backend.inner(self.fit.optimizers[index])).describe(ruined)

    def finish(self) -> None:
        self.check()

    def _all(self) -> list[str]:
        return [name for name, parameter in self.fit.parameters.items() if not is_lazy(parameter)]

    def _suspects(self, names: list[str]) -> dict[str, Tensor]:
        values = {name: self.fit.backend.local(self.fit.parameters[name]) for name in names}
        values = {n: v for n, v in values.items() if v.is_floating_point() and v.element_size() > 1}
        norms = norms_of(list(values.values()))
        return {
            name: value
            for (name, value), norm in zip(values.items(), norms, strict=True)
            if not isfinite(norm) and not value.isfinite().all()
        }

    def check(self, names: list[str] | None = None) -> BadStep | None:
        """Returns the ruin if it is news. A collective when sharded."""
        known = set(self._all())
        names = [
            name for name in (self.fit.parameters if names is None else names) if name in known
        ]
        bad = [
            name
            for name, value in self._suspects(names).items()
            if name not in (self._masks or ()) or value.isnan().any()
        ]
        bad = self.fit.backend.combine(bad, lambda shards: sorted(set().union(*shards)))
        if not bad or self.history.ruined is not None:
            return None
        self.history.ruined = BadStep(self.history.step, None, bad, len(names), in_weights=True)
        self.history.touch("non_finite")
        return self.history.ruined
