"""Statistics of the layers' outputs, from a bounded sample of each."""

from collections.abc import Callable
from itertools import accumulate
from typing import Any

import numpy as np
from torch import Tensor, nn

from lightning_nndebug.backends import private
from lightning_nndebug.backends.batch import main_output, thin, to_host
from lightning_nndebug.backends.values import computable, dense_values, is_zero, unpacked_shape
from lightning_nndebug.checks.activations.rules import Activations, LayerStatistics
from lightning_nndebug.core.fit import Fit
from lightning_nndebug.core.forward import ForwardPass
from lightning_nndebug.core.model import is_layer, is_matrix
from lightning_nndebug.core.probe import Interest, Probe
from lightning_nndebug.core.sink import Sample
from lightning_nndebug.names import layer_of, spread_evenly

EXACT_ELEMENTS = 4096
SAMPLED_ELEMENTS = 2048
MOST_LAYERS = 32
MOST_CHOSEN_LAYERS = 512
MOST_CALLS = 8
STATISTICS = ("mean", "std", "min", "max", "zeros")
_PASSIVE = (nn.Identity, nn.Flatten, nn.Unflatten, private.Dropout, private.Loss)


def summarise(samples: list[Tensor]) -> tuple[dict[str, np.ndarray], list[np.ndarray]]:
    """The statistics of each sample's finite values, after one transfer for all."""
    values = to_host(samples)
    ends = list(accumulate(map(len, samples)))
    starts = [0, *ends[:-1]]
    parts = [values[start:end] for start, end in zip(starts, ends, strict=True)]
    low, high = np.minimum.reduceat(values, starts), np.maximum.reduceat(values, starts)
    # Masks are -inf or the most negative float, and would hide everything else.
    for position in np.flatnonzero(~((low > -1e37) & (high < np.inf))):
        part = parts[position]
        parts[position] = part = part[(part > -1e37) & (part < np.inf)]
        low[position], high[position] = (part.min(), part.max()) if len(part) else (np.nan, np.nan)
    # In float64 the variance of float32 values survives a large mean.
    wide = [part.astype(float) for part in parts]
    ones = np.ones(max(map(len, wide)))  # A dot product with these is the fastest sum.
    pairs = zip(wide, parts, strict=True)
    sums = [(w.dot(ones[: len(w)]), w.dot(w), np.count_nonzero(p == 0), len(w)) for w, p in pairs]
    totals = np.array(sums).T
    mean, square, zeros = totals[:3] / totals[3]
    std = np.sqrt(np.maximum(square - mean * mean, 0)) * (low != high)
    return {"mean": mean, "std": std, "min": low, "max": high, "zeros": zeros}, parts


class ActivationProbe(Probe):
    """Samples the outputs of the chosen layers, or of layers spread evenly through the model."""

    makes = (Activations,)

    def __init__(self, fit: Fit, chooses: Callable[[str, nn.Module], bool] | None = None) -> None:
        super().__init__(fit)
        self._chooses = chooses
        self._watched: set[str] | None = None
        self._layout = -1
        self._samples: dict[str, Tensor] = {}
        self._unsummarised: dict[str, Tensor] = {}
        self._matrix_layers: dict[str, bool] = {}
        self._values: dict[str, np.ndarray] = {}
        self._seen = self.facts[Activations]
        if chooses is not None:
            self.facts.unmeasured[Activations] = "no layer that `layers=` names was called"

    def interest(self) -> Interest | None:
        if self._seen.first is not None and not self.is_shown:  # Other subjects read no more.
            return None
        if self._layout != self.fit.layout:
            self._layout, self._watched = self.fit.layout, None
        return Interest(modules=self._watched, lineage=self._watched is None)

    def _is_wanted(self, name: str, module: nn.Module) -> bool:
        if self._chooses is not None:
            return bool(name) and self._chooses(name, module)
        return bool(name) and is_layer(module) and not isinstance(module, _PASSIVE)

    def on_module(self, forward: ForwardPass, name: str, module: nn.Module, output: Any) -> None:
        if self._watched is None and not self._is_wanted(name, module):
            return
        found = main_output(output)
        value = None if found is None else dense_values(found)
        if found is None or value is None or not value.numel():
            self.facts.unmeasured[Activations] = "no layer's output held real numbers to read"
            return
        site, calls = name, 1
        while site in self._samples:
            calls += 1
            if calls > MOST_CALLS:
                return
            site = f"{name}#{calls}"
        most = EXACT_ELEMENTS if value.numel() <= EXACT_ELEMENTS else SAMPLED_ELEMENTS
        self._samples[site] = computable(thin(value, most)).clone()
        if name not in self._matrix_layers:
            if not forward.lineage.origin(found).weighted:
                self._seen.data_layers.add(name)
            self._matrix_layers[name] = any(
                is_matrix(unpacked_shape(p)) and not is_zero(self.fit.backend.local(p))
                for p in private.own_parameters(module).values()
                if p is not None
            )

    def end_forward(self, forward: ForwardPass) -> None:
        samples, self._samples = self._samples, {}
        if not samples:
            return
        if self._watched is None:
            self._watched = self._choose(list(dict.fromkeys(map(layer_of, samples))), forward)
            samples = {s: v for s, v in samples.items() if layer_of(s) in self._watched}
        self._unsummarised = samples
        if self._seen.first is None:
            self.settle()

    def settle(self) -> None:
        """Only the latest sample is ever read, so the others are not reduced."""
        samples, self._unsummarised = self._unsummarised, {}
        if not samples:
            return
        with np.errstate(all="ignore"):
            statistics, parts = summarise(list(samples.values()))
        self._values = dict(zip(samples, parts, strict=True))
        matrices = [self._matrix_layers[layer_of(s)] and len(v) > 1 for s, v in samples.items()]
        self._seen.latest = LayerStatistics(list(samples), np.array(matrices), **statistics)
        self._seen.first = self._seen.first or self._seen.latest
        self.facts.touch(Activations)

    def _choose(self, called: list[str], forward: ForwardPass) -> set[str]:
        most = MOST_LAYERS if self._chooses is None else MOST_CHOSEN_LAYERS
        if len(called) <= most:
            # There is room for layers that this batch did not reach, such as an expert.
            modules = forward.names.modules.items()
            idle = [n for n, m in modules if n not in called and self._is_wanted(n, m)]
            return {*called, *idle[: most - len(called)]}
        # Like is compared with like through depth, so weight layers have priority.
        matrices = spread_evenly([name for name in called if self._matrix_layers[name]], most)
        others = [name for name in called if not self._matrix_layers[name]]
        return {*matrices, *spread_evenly(others, most - len(matrices))}

    def show(self, sample: Sample) -> None:
        seen = self._seen.latest
        if seen is not None:
            for statistic in STATISTICS:
                sample.layers[f"activation_{statistic}"] = seen.sites, getattr(seen, statistic)
            sample.histograms.update(self._values)
            sample.data_layers = self._seen.data_layers
