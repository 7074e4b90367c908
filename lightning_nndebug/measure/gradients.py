"""Per-layer gradient norms on sampled steps."""

from collections import deque
from math import hypot

import numpy as np

from lightning_nndebug.core.fit import Fit
from lightning_nndebug.core.probe import Probe, Sample
from lightning_nndebug.core.run import APPLIED, EMPTY, Step
from lightning_nndebug.facts.model import Gradients, Starved

_KEPT_SAMPLES = 5
NO_GRADIENT = -1.0


class GradientProbe(Probe):
    """Keeps the latest per-tensor norms, and which parameters have never had a gradient."""

    topics = ("gradients",)

    def __init__(self, fit: Fit) -> None:
        super().__init__(fit)
        self._fed: set[str] = set()
        self._latest: dict[int, dict[str, float | None]] = {}

    def before_update(self, index: int, step: Step, norms: dict[str, float | None]) -> None:
        history = self.history
        self._latest[index] = norms
        if step.outcome not in (APPLIED, EMPTY):
            return
        if step.is_typical:
            sample = Gradients(step.step, norms)
            history.first_gradients.setdefault(index, sample)
            history.gradients.setdefault(index, deque(maxlen=_KEPT_SAMPLES)).append(sample)
        for name in norms.keys() - self._fed:
            if norms[name]:
                self._fed.add(name)
                history.starved.pop(name, None)
                continue
            starved = history.starved.setdefault(name, Starved())
            starved.is_none &= norms[name] is None
            # At a rate of zero, a layer behind a zero-initialised one cannot be expected to wake.
            starved.steps += starved.is_none or step.rate != 0
        history.touch("gradients")

    def show(self, sample: Sample) -> None:
        norms = {name: norm for found in self._latest.values() for name, norm in found.items()}
        values = np.array([NO_GRADIENT if norm is None else norm for norm in norms.values()])
        sample.layers["grad_norm"] = list(norms), values


class ClippingProbe(Probe):
    """Measures the norm again after the update, where clipping is not by one known norm."""

    def __init__(self, fit: Fit) -> None:
        super().__init__(fit)
        self._before = self._after = 0.0
        self._clipped: deque[bool] = deque(maxlen=20)

    def before_update(self, index: int, step: Step, norms: dict[str, float | None]) -> None:
        self._before = step.norm if step.outcome == APPLIED else 0.0

    def after_update(self, index: int) -> None:
        if not (self.history.plan.clips_otherwise and self._before):
            return
        present, vector = self.fit.backend.gradient_reader(self.fit.optimized[index]).read([])
        if present and vector is not None:
            self._after = hypot(*vector.tolist())
            self._clipped.append(self._after < self._before * (1 - 1e-6))

    def show(self, sample: Sample) -> None:
        if self._clipped:
            sample.scalars["nndebug/grad_norm_clipped"] = self._after
            sample.scalars["nndebug/clipped_share"] = sum(self._clipped) / len(self._clipped)
