"""Units that have stopped responding: silent ReLUs, and tanh, sigmoid or softmax at a bound."""

from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from lightning_nndebug.backends import private
from lightning_nndebug.backends.batch import main_output, thin, to_host
from lightning_nndebug.backends.norms import gather
from lightning_nndebug.backends.values import computable, dense_values
from lightning_nndebug.checks.units.rules import Rectifier, Rectifiers, Saturation, Saturations
from lightning_nndebug.core.fit import Fit
from lightning_nndebug.core.forward import ForwardPass
from lightning_nndebug.core.model import has_matrix, is_layer
from lightning_nndebug.core.probe import Interest, Probe
from lightning_nndebug.core.sink import Sample

# A unit counts as dead after this many silent samples, or all so far if there were half as many.
SILENT_SAMPLES = 256
_MOST_SITES = 256
_SMALL_MODEL = 32
_CHANNELS_FIRST = (
    nn.Conv1d, nn.Conv2d, nn.Conv3d, nn.ConvTranspose1d, nn.ConvTranspose2d, nn.ConvTranspose3d,
    private.BatchNorm, nn.GroupNorm, nn.InstanceNorm1d, nn.InstanceNorm2d, nn.InstanceNorm3d,
)  # fmt: skip


class _SiteProbe(Probe):
    """Finds the calls of some activation functions, whether a module makes them or not.

    After the opening steps it watches only the modules that it found, and leaves the slower
    function mode off unless a plain function call needs it.
    """

    functions: frozenset[str]
    module_types: tuple[type[nn.Module], ...]

    def __init__(self, fit: Fit) -> None:
        super().__init__(fit)
        self._modules: set[str] = set()
        self._has_plain_calls = False
        self._calls: dict[str, int] = {}

    def interest(self) -> Interest | None:
        if self.traces() or self._has_plain_calls:
            return Interest(modules=None, functions=self.functions)
        return Interest(modules=self._modules) if self._modules else None

    def on_module(self, forward: ForwardPass, name: str, module: nn.Module, output: Any) -> None:
        if name and isinstance(module, self.module_types):
            self._modules.add(name)
            self._visit(forward, name, name, type(module).__name__, main_output(output))

    def on_function(
        self, forward: ForwardPass, name: str, args: Any, kwargs: Any, result: Any
    ) -> None:
        running = forward.names.modules.get(forward.where or "")
        if forward.layer is not None and not isinstance(running, self.module_types):
            kind, layer = name.rstrip("_"), forward.layer[0]
            self._has_plain_calls |= self._visit(forward, f"{layer}.{kind}", layer, kind, result)

    def _visit(self, forward: ForwardPass, name: str, where: str, kind: str, value: Any) -> bool:
        # What no gradient passes through is frozen, and cannot be helped by training.
        if value is None or value.ndim < 1 or not value.is_floating_point():
            return False
        if not value.requires_grad and (torch.is_grad_enabled() or not self._is_training(where)):
            return False
        values = dense_values(value)
        if values is None or not values.numel():
            return False
        calls = self._calls[name] = self._calls.get(name, 0) + 1
        if calls > 1:
            name, where = f"{name}#{calls}", forward.layer[0] if forward.layer else where
        return self.measure(forward, name, where, kind, computable(values))

    def _is_training(self, name: str) -> bool:
        """Re-entrant checkpointing runs a training layer's first pass with autograd off."""
        module = self.fit.modules.get(name)
        return module is not None and module.training

    def measure(
        self, forward: ForwardPass, site: str, where: str, kind: str, value: Tensor
    ) -> bool:
        """Reduce one output. Returns whether the site is worth watching after the opening."""
        raise NotImplementedError

    def end_forward(self, forward: ForwardPass) -> None:
        self._calls = {}


class RectifierProbe(_SiteProbe):
    """Counts, per ReLU unit, the samples since it last fired."""

    makes = (Rectifiers,)
    functions = frozenset({"relu", "relu_", "relu6"})
    module_types = (nn.ReLU, nn.ReLU6)

    def __init__(self, fit: Fit) -> None:
        super().__init__(fit)
        self._sites = self.facts[Rectifiers].sites
        self._axes: dict[str, int | None] = {}
        self._peaks: dict[str, tuple[str, int, Tensor]] = {}
        self._open_shares: dict[str, float] = {}
        self._silent_for: dict[str, np.ndarray] = {}

    def measure(
        self, forward: ForwardPass, site: str, where: str, kind: str, value: Tensor
    ) -> bool:
        if site not in self._axes and len(self._axes) < _MOST_SITES:
            self._axes[site] = self._unit_axis(forward, value)
        axis = self._axes.get(site)
        if axis is None or value.ndim < 2:
            return False
        axis %= value.ndim
        others = [dimension for dimension in range(value.ndim) if dimension != axis]
        # Positions within one sample are alike, so they count for a few samples only.
        samples = min(value.numel() // value.shape[axis], 4 * max(value.shape[0], 8))
        self._peaks[site] = where, samples, value.amax(others)
        if site not in self._sites:
            self._open_shares[site] = (value.amin(others) > 0).float().mean().item()
        return True

    @staticmethod
    def _unit_axis(forward: ForwardPass, value: Tensor) -> int | None:
        """None for a ReLU that has no units, such as the hinge of a loss."""
        if value.ndim < 2 or forward.layer is None:
            return None
        layer = forward.layer[1]
        for attribute in ("out_channels", "num_features", "num_channels", "out_features"):
            width = getattr(layer, attribute, None)
            if width is not None:
                axes = (1, -1) if isinstance(layer, _CHANNELS_FIRST) else (-1, 1)
                matching = next((axis for axis in axes if value.shape[axis] == width), None)
                # Inside a module, other widths come from concatenation or from adapters.
                return axes[0] if matching is None and forward.stack else matching
        return 1 if value.ndim > 3 else -1

    def end_forward(self, forward: ForwardPass) -> None:
        super().end_forward(forward)
        if not self._peaks:
            self.facts.touch(Rectifiers)

    def end_sample(self) -> None:
        """Not sooner: waiting for a device before backward would leave it idle."""
        peaks, self._peaks = self._peaks, {}
        if not peaks:
            return
        self.facts.unmeasured[Rectifiers] = "too few samples were seen"
        # NaN is not equal to zero, so a poisoned batch does not count as silence.
        silent = to_host([peak for *_, peak in peaks.values()]) == 0
        flags, end, has_verdict = silent.tobytes(), 0, False
        for site, (where, samples, peak) in peaks.items():
            start, end = end, end + peak.numel()
            units, quiet = end - start, flags.count(1, start, end)
            known = self._sites.get(site)
            before = self._silent_for.pop(site, 0)
            if known is None or known.units != units:
                known = Rectifier(where, units, 0, quiet / units, self._open_shares[site])
                self._sites[site], before = known, 0
            known.samples += samples
            known.dead_share = 0.0
            enough = min(max(known.samples, SILENT_SAMPLES // 2), SILENT_SAMPLES)
            if quiet:
                counts = self._silent_for[site] = (before + samples) * silent[start:end]
                is_all_silent = quiet == units and counts.min() == known.samples
                if is_all_silent and known.samples >= SILENT_SAMPLES // 8:
                    enough = known.samples  # A whole layer is not silent by chance.
                known.dead_share = int(np.count_nonzero(counts >= enough)) / units
            has_verdict |= known.samples >= enough
        if has_verdict:
            self.facts.touch(Rectifiers)

    def show(self, sample: Sample) -> None:
        known = {s: r for s, r in self._sites.items() if r.samples >= SILENT_SAMPLES // 2}
        if known:
            shares = np.array([rectifier.dead_share for rectifier in known.values()])
            sample.layers["dead"] = list(known), shares
            sample.scalars["nndebug/dead_units_max"] = float(shares.max())


class SaturationProbe(_SiteProbe):
    """Measures the share of each squashing function's outputs where its slope is under 2%."""

    makes = (Saturations,)
    functions = frozenset({"tanh", "tanh_", "sigmoid", "sigmoid_", "softmax"})
    module_types = (nn.Tanh, nn.Sigmoid, nn.Softmax, nn.RNN)

    def __init__(self, fit: Fit) -> None:
        super().__init__(fit)
        self._sites = self.facts[Saturations].sites
        self._shares: dict[str, tuple[str, str, int, Tensor]] = {}

    def on_function(
        self, forward: ForwardPass, name: str, args: Any, kwargs: Any, result: Any
    ) -> None:
        running = forward.stack.innermost
        # Inside a hand-written GELU or SiLU, saturation is how the function works.
        is_inner = running is not None and is_layer(running) and not has_matrix(running)
        if name == "softmax" or not is_inner:
            super().on_function(forward, name, args, kwargs, result)

    def measure(
        self, forward: ForwardPass, site: str, where: str, kind: str, value: Tensor
    ) -> bool:
        kind = kind.lower()
        if kind == "rnn":
            kind = getattr(self.fit.modules.get(where), "nonlinearity", "")
        if kind == "softmax":
            if not self.in_opening or value.shape[-1] < 4:
                return False
            at_bound = value.amax(-1).flatten()[-2048:] > 0.99
        elif kind in ("tanh", "sigmoid"):
            sample = thin(value, 2048)
            at_bound = (sample if kind == "tanh" else 2 * sample - 1).abs() > 0.99
        else:
            return False
        if site in self._sites or len(self._sites) < _MOST_SITES:
            self._shares[site] = where, kind, forward.matrix_calls, at_bound.float().mean()
        # A function mode slows every operation, which only a small model can afford for this.
        return kind != "softmax" and len(self.fit.modules) <= _SMALL_MODEL

    def end_forward(self, forward: ForwardPass) -> None:
        super().end_forward(forward)
        shares, self._shares = self._shares, {}
        values = gather([share for *_, share in shares.values()]).tolist() if shares else []
        for (site, (where, kind, before, _)), share in zip(shares.items(), values, strict=True):
            is_output = before == forward.matrix_calls
            new = Saturation(where, kind, share, share, is_output)
            self._sites.setdefault(site, new).share = share
        self.facts.touch(Saturations)
