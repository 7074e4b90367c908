"""Weights that training has made NaN or infinite."""

from itertools import takewhile
from math import inf, isfinite, isnan, sqrt
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.parameter import is_lazy

from lightning_nndebug.backends.norms import norms_of
from lightning_nndebug.backends.values import computable, is_packed, pieces, weight_values
from lightning_nndebug.checks.non_finite.culprit import epsilon_vanishes, update_culprit
from lightning_nndebug.checks.non_finite.rules import BadStep, NonFinite
from lightning_nndebug.checks.parameters.rules import Weights
from lightning_nndebug.core.events import Batch, Update
from lightning_nndebug.core.fit import Fit
from lightning_nndebug.core.probe import Probe
from lightning_nndebug.core.run import APPLIED, NON_FINITE


def _vast(dtype: torch.dtype) -> float:
    """From here on a square overflows: 256 in float16 and 2e19 in float32."""
    return sqrt(torch.finfo(dtype).max)


class _Flaws(NamedTuple):
    """What is not finite in one tensor, and as ``peak`` its largest finite magnitude."""

    has_nan: bool
    infinities: int
    peak: float
    dtype: torch.dtype


def _flaws(values: Tensor) -> _Flaws:
    has_nan, infinities, peak = False, 0, 0.0
    for piece in map(computable, pieces(values)):
        has_nan |= bool(piece.isnan().any())
        infinities += int(piece.isinf().sum())
        peak = max(peak, piece.nan_to_num(0.0, 0.0, 0.0).abs().max().item())
    return _Flaws(has_nan, infinities, peak, values.dtype)


class RuinProbe(Probe):
    """Checks the optimized weights after sampled updates, and all trained weights on request.

    A NaN is a ruin. An infinity is one only if an update can have overflowed, or if the fit ends in
    steps that it spoils. Any other is a mask or a bound, which the user may set at any time.
    """

    reuses = (Weights,)

    def __init__(self, fit: Fit) -> None:
        super().__init__(fit)
        self._nans = self.facts[NonFinite]
        self._trained: set[str] = set()
        self._blamed: str | None = None
        self._looked_at = 0
        self._first_infinities: dict[str, int] | None = None

    def begin_sample(self, batch: Batch) -> None:
        if self._first_infinities is None:
            suspects = self._suspects(self._trained_names())
            self._first_infinities = {name: flaws.infinities for name, flaws in suspects.items()}

    def after_update(self, update: Update) -> None:
        self._trained.update(update.norms)
        if self._is_known_sound(update.optimizer):
            return
        index, names = update.optimizer, self.fit.names.of_parameter
        ruined = self.check([names[id(p)] for p in self.fit.optimized[index] if id(p) in names])
        steps = self.run.tracks[index].recent
        if ruined is not None and steps and isfinite(steps[-1].norm):
            update_culprit(self.fit.backend.inner(self.fit.optimizers[index])).describe(ruined)

    def _is_known_sound(self, index: int) -> bool:
        """From the scales that the weight probe has just taken, if it is in use."""
        weights = self.facts.get(Weights)
        if weights is None or weights.step != self.run.step:
            return False
        # They leave out infinities, so they tell only while nothing is near an overflow.
        since, self._looked_at = self._looked_at, self.run.step
        sizes = (weights.scale * weights.size**0.5).max(), self._largest_update(since)
        kinds = {p.dtype for p in self.fit.optimized[index] if p.requires_grad}
        limit = min(map(_vast, kinds), default=0.0)
        return all(size < limit for size in sizes)

    def finish(self) -> None:
        bad = self._nans.first_bad_step
        lasts = [track.recent[-1].outcome for track in self.run.tracks if track.recent]
        # Until the end, the next batch might have shown that the infinity does no harm.
        if bad is not None and bad.evidence.get("stage") == "weight" and NON_FINITE in lasts:
            self._blamed = bad.where
        self.check()

    def _trained_names(self) -> list[str]:
        """A weight that is frozen now may have been trained before, as under a toggle."""
        parameters = self.fit.parameters
        self._trained.update(
            name for name, p in parameters.items() if p.requires_grad or p.grad is not None
        )
        trained = ((name, p) for name, p in parameters.items() if name in self._trained)
        return [name for name, p in trained if not (is_lazy(p) or is_packed(p))]

    def _suspects(self, names: list[str]) -> dict[str, _Flaws]:
        local = [self.fit.backend.local(self.fit.parameters[name]) for name in names]
        return {
            name: _flaws(values)
            for name, weight, norm in zip(names, local, norms_of(local), strict=True)
            if not isfinite(norm) and (values := weight_values(weight)) is not None
        }

    def _largest_update(self, since: int = 0) -> float:
        """Roughly the most that a recent step can have moved a weight."""
        if any(epsilon_vanishes(self.fit.backend.inner(o)) for o in self.fit.optimizers):
            return inf
        # An adaptive optimizer moves by its rate, however small the gradient.
        sizes = [
            (1.0 if isnan(step.rate) else step.rate) * max(step.norm, 1.0)
            for track in self.run.tracks
            for step in takewhile(lambda step: step.step >= since, reversed(track.recent))
            if step.outcome == APPLIED
        ]
        return max(sizes, default=0.0) if isfinite(sum(sizes)) else inf

    def _is_ruined(self, name: str, flaws: _Flaws) -> bool:
        if flaws.has_nan or flaws.infinities <= (self._first_infinities or {}).get(name, 0):
            return flaws.has_nan
        is_vast = max(flaws.peak, self._largest_update()) >= _vast(flaws.dtype)
        return is_vast or name == self._blamed

    def check(self, names: list[str] | None = None) -> BadStep | None:
        """Returns newly non-finite weights. A collective when sharded."""
        chosen = None if names is None else set(names)
        names = [name for name in self._trained_names() if chosen is None or name in chosen]
        own = [n for n, flaws in self._suspects(names).items() if self._is_ruined(n, flaws)]
        bad = self.fit.backend.combine(own, lambda shards: sorted(set().union(*shards)))
        if not bad or self._nans.ruined is not None:
            return None
        self._nans.ruined = BadStep(self.run.step, None, bad, len(names), in_weights=True)
        self.facts.touch(NonFinite)
        return self._nans.ruined
