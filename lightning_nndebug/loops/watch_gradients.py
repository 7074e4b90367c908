"""Measures a hand-written loop's gradients when backward ends, before the loop can clip them."""

from dataclasses import dataclass, field
from functools import partial
from math import isclose, isfinite

import torch
from torch import Tensor, nn

from lightning_nndebug.backends import private
from lightning_nndebug.cadence import OPENING_STEPS
from lightning_nndebug.measure.steps import Reading
from lightning_nndebug.monitor import Monitor

# No loop weights its loss by this much, and no scaler starts lower.
_SURELY_A_SCALE = 100


@dataclass
class _Window:
    """One optimizer's backward passes since its last step.

    Attributes:
        witness: A parameter that has a gradient. Once it has none, the loop has cleared them.
    """

    losses: list[Tensor] = field(default_factory=list)
    reading: Reading | None = None
    witness: nn.Parameter | None = None


class Accumulation:
    """Nobody says which backward is a window's last, so each one is measured and the latest kept.

    Attributes:
        has_seen_backward: Whether any loss that was handed in has reached backward.
    """

    def __init__(self, monitor: Monitor) -> None:
        self._monitor = monitor
        self._fit = monitor.fit
        self._windows = [_Window() for _ in self._fit.optimizers]
        self._divisor: float | None = None
        self.has_seen_backward = False

    def expect(self, loss: Tensor) -> None:
        """Take a loss that backward may be called on. It counts once that happens."""
        monitor, scaler = self._monitor, self._fit.backend.scaler
        # A copy either way, since `loss /= n` may follow.
        value = loss.detach().float()
        value = value.mean() if value.ndim else value.clone()
        monitor.before_backward(value if scaler is None else scaler.scale(value), loss)
        in_opening = self._fit.history.age < OPENING_STEPS
        factor = private.constant_factor(loss) if in_opening else None
        loss.register_hook(partial(self._begin_backward, monitor.meter.losses.pop(), factor))

    def _begin_backward(self, loss: Tensor, factor: float | None, gradient: Tensor) -> None:
        if factor or not self.has_seen_backward:
            scale = self._fit.backend.loss_scale()
            weight, size = gradient.abs().max().item(), 1.0 if scale is None else scale.item()
            if not self.has_seen_backward:
                _require_matching_scaler(factor, weight, size)
            self._divisor = 1 / factor if factor and weight == size else None
        self.has_seen_backward = True
        for window in self._windows:
            if window.witness is None or window.witness.grad is None:
                window.losses = []
            window.losses.append(loss)
        private.after_backward(self._measure)

    def _measure(self) -> None:
        meter, owed = self._monitor.meter, self._monitor.sampler.owed
        with torch.no_grad():
            for index, window in enumerate(self._windows):
                meter.losses = list(window.losses)
                reading = window.reading = meter.measure(index, is_ordinary=index not in owed)
                parameters = self._fit.optimized[index]
                held = (parameters[position] for position in reading.present)
                window.witness = next((p for p in held if p.grad is not None), None)

    def latest(self, index: int) -> Reading | None:
        """The gradients of optimizer ``index`` as backward left them, unless they were cleared."""
        window = self._windows[index]
        if window.witness is None:  # Under FSDP, all the gradients may lie on other ranks.
            return window.reading if window.reading and window.reading.present else None
        return None if window.witness.grad is None else window.reading

    def take(self, index: int) -> Reading | None:
        """End the window."""
        reading, batches = self.latest(index), len(self._windows[index].losses)
        self._windows[index] = _Window()
        # A loss that came divided by the length of its window, and went to backward as it was.
        if self._divisor and batches > 1 and isclose(self._divisor, batches):
            self._fit.loss_factor = batches
        self._divisor = None
        return reading


def _require_matching_scaler(factor: float | None, weight: float, scale: float) -> None:
    """The loss was multiplied by ``factor`` just before we got it, and by ``weight`` after."""
    if scale == 1 and (weight >= _SURELY_A_SCALE or not isfinite(weight)):
        raise ValueError(
            f"The loss was multiplied by {weight:.6g} after watcher.loss(). Pass your GradScaler "
            "as watch(..., scaler=scaler), or call watcher.loss() on the multiplied loss."
        )
    if scale >= _SURELY_A_SCALE and (weight == 1 or factor == scale):
        raise ValueError(
            "The loss was not scaled after watcher.loss(). Call watcher.loss(loss) first, and "
            "then scaler.scale(loss).backward()."
        )
