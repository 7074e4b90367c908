"""Decides whether the difference between two samples of one step lies in one layer."""

from dataclasses import dataclass
from functools import cached_property
from math import isfinite

import numpy as np

from lightning_nndebug.names import layer_of, owner, place, some
from lightning_nndebug.output.record_reader import RecordedSample
from lightning_nndebug.tools.compare.result import Parting

# From cause to effect within a step.
_MEASURES = {"grad_norm": "gradient norm", "update_ratio": "update", "weight_scale": "weight RMS"}
_STANDS_OUT = 10
_LEAST_OUTLIER = 0.5
_NOISE = 1e-5


def gaps(a: np.ndarray, b: np.ndarray) -> np.ndarray:
    """Relative differences. NaN agrees with NaN alone, and an infinity with the same infinity."""
    with np.errstate(all="ignore"):
        relative = np.abs(a - b) / np.maximum(np.abs(a), np.abs(b))
    return np.where((a == b) | (np.isnan(a) & np.isnan(b)), 0.0, np.nan_to_num(relative, nan=1.0))


@dataclass(frozen=True)
class LayerPair:
    """The same step of two runs."""

    a: RecordedSample
    b: RecordedSample
    tolerance: float

    @cached_property
    def _mute(self) -> set[str]:
        """Tensors that say nothing in either run: frozen, or with rounding error for a gradient,
        as a bias before BatchNorm has.
        """
        left, right = (_by_name(sample, "grad_norm") for sample in (self.a, self.b))
        floor = _NOISE * max((norm for norm in left.values() if isfinite(norm)), default=0.0)
        tensors = {*left, *_by_name(self.a, "weight_scale")}
        return {n for n in tensors if left.get(n, 0) < floor and right.get(n, 0) < floor}

    def _shared(self, topic: str) -> tuple[list[str], np.ndarray, np.ndarray]:
        left, right = (_by_name(sample, topic) for sample in (self.a, self.b))
        names = [name for name in left if name in right and name not in self._mute]
        return names, np.array([left[n] for n in names]), np.array([right[n] for n in names])

    def _parting(self, names: list[str], detail: str) -> Parting:
        where = place(names) if len({owner(name) for name in names}) > 1 else owner(names[0])
        return Parting("layer", self.a.step, detail, where or names[0])

    def differing(self) -> list[str]:
        """The tensors and call sites with any measure that differs."""
        found: dict[str, None] = {}
        for topic in (*_MEASURES, "activation_std"):
            names, a, b = self._shared(topic)
            found.update((names[i], None) for i in np.flatnonzero(gaps(a, b) > self.tolerance))
        return list(found)

    def switched_off(self) -> Parting | None:
        """Tensors that train in one run only. No drift between two runs does that."""
        for side, ours, theirs in (("A", self.a, self.b), ("B", self.b, self.a)):
            here, there = _by_name(ours, "grad_norm"), _by_name(theirs, "grad_norm")
            # A negative norm stands for no gradient.
            names = [
                n for n, norm in there.items() if here and not norm < 0 and here.get(n, -1) < 0
            ]
            if names:
                return self._parting(names, f"no gradient in {side} for {some(names)}")
            moved, should = _by_name(ours, "update_ratio"), _by_name(theirs, "update_ratio")
            names = [n for n, ratio in should.items() if ratio > 0 and moved.get(n) == 0]
            # A zero gradient may be a mere effect, and when nothing moves no layer is to blame.
            names = [name for name in names if here.get(name) != 0]
            if names and any(ratio > 0 for ratio in moved.values()):
                return self._parting(names, f"no update in {side} for {some(names)}")
        return None

    def odd_one_out(self) -> Parting | None:
        """The one module that differs, or differs far more than any other."""
        for topic, measure in _MEASURES.items():
            names, a, b = self._shared(topic)
            if not names:
                continue
            apart = gaps(a, b)
            worst = int(apart.argmax())
            outside = [i for i, name in enumerate(names) if owner(name) != owner(names[worst])]
            if not outside or apart[worst] <= self.tolerance:
                continue
            rest = apart[outside].max()
            # As factors, since a relative difference cannot pass 1 however far apart the runs are.
            stands_out = max(1 - apart[worst], 0) < max(1 - rest, 0) ** _STANDS_OUT
            if rest <= self.tolerance or (stands_out and apart[worst] > _LEAST_OUTLIER):
                values = f"{a[worst]:.6g} against {b[worst]:.6g}"
                return self._parting([names[worst]], f"{measure} of {names[worst]} is {values}")
        return None

    def first_output(self) -> Parting | None:
        """The layer at which the forward passes part, if an earlier one agrees."""
        sites, a, b = self._shared("activation_std")
        apart = np.flatnonzero(gaps(a, b) > self.tolerance)
        if not len(apart) or apart[0] == 0:
            return None
        first = apart[0]
        detail = f"the first watched output to differ; std {a[first]:.6g} against {b[first]:.6g}"
        return Parting("layer", self.a.step, detail, layer_of(sites[first]))


def _by_name(sample: RecordedSample, topic: str) -> dict[str, float]:
    names, values = sample.layers.get(topic, ([], np.empty(0)))
    return dict(zip(names, values.tolist(), strict=True))
