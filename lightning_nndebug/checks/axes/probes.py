"""Looks at the softmaxes and reshapes of the first step."""

from typing import Any

from torch import Tensor, nn

from lightning_nndebug.backends.source import calling_line
from lightning_nndebug.backends.values import is_dense
from lightning_nndebug.checks.axes.rules import Axes, Site
from lightning_nndebug.core.forward import ForwardPass
from lightning_nndebug.core.probe import Interest, Probe

_CONVOLUTIONS = nn.Conv1d, nn.Conv2d, nn.Conv3d


class AxisProbe(Probe):
    makes = (Axes,)
    has_cadence = False
    _convolution: tuple[str, tuple[int, ...]] | None = None

    def interest(self) -> Interest | None:
        functions = "softmax", "view", "reshape"
        return None if self.run.age else Interest(modules=None, functions=functions)

    def on_module(self, forward: ForwardPass, name: str, module: nn.Module, output: Any) -> None:
        if isinstance(module, _CONVOLUTIONS) and isinstance(output, Tensor) and is_dense(output):
            self._convolution = name, tuple(output.shape)
        elif isinstance(module, nn.Linear | nn.RNNBase | nn.LayerNorm):
            self._convolution = None

    def on_function(
        self, forward: ForwardPass, name: str, args: Any, kwargs: Any, result: Any
    ) -> None:
        given = args[0] if args else None
        if not (isinstance(given, Tensor) and is_dense(given) and given.requires_grad):
            return
        axes, before, after = self.facts[Axes], tuple(given.shape), tuple(result.shape)
        if len(before) < 3:
            return
        if name == "softmax" and forward.layer is not None:
            axis = kwargs.get("dim", args[1] if len(args) > 1 else None)
            is_one_score = getattr(forward.layer[1], "out_features", None) == 1 == before[-1]
            if is_one_score and before[-2] > 1 and axis in (-1, len(before) - 1):
                site = Site(forward.layer[0], calling_line(), before, after)
                axes.softmax_over_one = axes.softmax_over_one or site
        elif name != "softmax" and self._convolution and before == self._convolution[1]:
            (rows, channels), positions = before[:2], given.shape[2:].numel()
            # With as many positions as channels, the shape does not show a transpose.
            is_clear = min(channels, positions) > 1 and channels not in (positions, *before[2:])
            if is_clear and after == (rows, positions, channels):
                site = Site(self._convolution[0], calling_line(), before, after)
                axes.scrambled = axes.scrambled or site

    def end_forward(self, forward: ForwardPass) -> None:
        self.facts.touch(Axes)
