"""Follows the losses of a hand-written loop to their backward passes, and to their windows."""

from dataclasses import dataclass, field
from functools import partial
from math import isclose, isfinite

from torch import Tensor, nn

from lightning_nndebug.backends import private
from lightning_nndebug.core.boundary import Boundary, contained
from lightning_nndebug.core.cadence import OPENING_STEPS
from lightning_nndebug.core.events import Loss
from lightning_nndebug.core.monitor import Monitor
from lightning_nndebug.errors import InputError
from lightning_nndebug.integrations.backward import BackwardReadings

# No loop weights its loss by this much, and no scaler starts lower.
_SURELY_A_SCALE = 100


@dataclass
class _Window:
    """One optimizer's backward passes since its last step.

    Attributes:
        witness: A parameter that has a gradient. Once it has none, the loop has cleared them.
    """

    losses: list[Tensor] = field(default_factory=list)
    witness: nn.Parameter | None = None

    @property
    def is_cleared(self) -> bool:
        """Under FSDP there may be no witness, since all the gradients may lie on other ranks."""
        return self.witness is not None and self.witness.grad is None


class Accumulation:
    """Has the gradients measured when each backward ends, before the loop can clip them.

    Attributes:
        has_seen_backward: Whether any loss that was handed in has reached backward.
    """

    def __init__(self, boundary: Boundary, monitor: Monitor, readings: BackwardReadings) -> None:
        self.boundary = boundary
        self._monitor = monitor
        self._fit = monitor.fit
        self._readings = readings
        self._windows = [_Window() for _ in self._fit.optimizers]
        self._divisor: float | None = None
        self.has_seen_backward = self._knows_scale = False

    def expect(self, loss: Tensor) -> None:
        """Take a loss that backward may be called on. It counts once that happens."""
        monitor, scaler = self._monitor, self._fit.backend.scaler
        # A copy either way, since `loss /= n` may follow.
        value = self._fit.backend.local(loss).float()
        value = value.mean() if value.ndim else value.clone()
        monitor.before_backward(Loss(value if scaler is None else scaler.scale(value), loss))
        in_opening = self._fit.run.age < OPENING_STEPS
        factor = private.constant_factor(loss) if in_opening else None
        loss.register_hook(partial(self._begin_backward, monitor.meter.losses.pop(), factor))

    @contained
    def _begin_backward(self, loss: Tensor, factor: float | None, gradient: Tensor) -> None:
        if factor or not self._knows_scale:
            backend = self._fit.backend
            scale = backend.loss_scale()
            weight = backend.local(gradient).abs().max().item()
            size = 1.0 if scale is None else scale.item()
            if not self._knows_scale and loss.isfinite().all():  # Or the weight may be the NaN's.
                self._knows_scale = True
                _require_matching_scaler(factor, weight, size)
            self._divisor = 1 / factor if factor and weight == size else None
        self.has_seen_backward = True
        if (kept := self._monitor.window) is not None:
            kept.note_backward()
            # The loop has thrown away an earlier batch's gradients, perhaps for a NaN.
            kept.is_suspect |= len(kept.batches) > 1 and any(w.is_cleared for w in self._windows)
        for window in self._windows:
            if window.witness is None or window.witness.grad is None:
                window.losses = []
            window.losses.append(loss)
        private.after_backward(self._measure)

    @contained
    def _measure(self) -> None:
        for index, window in enumerate(self._windows):
            self._readings.measure(index, list(window.losses))
            with_gradient = (p for p in self._fit.optimized[index] if p.grad is not None)
            window.witness = next(with_gradient, None)

    def take(self, index: int) -> list[Tensor]:
        """End the window. Returns its losses, unless the loop has cleared their gradients."""
        window, self._windows[index] = self._windows[index], _Window()
        batches = len(window.losses)
        # A loss that came divided by the length of its window, and went to backward as it was.
        if self._divisor and batches > 1 and isclose(self._divisor, batches):
            self._fit.loss_factor = batches
        self._divisor = None
        return [] if window.is_cleared else window.losses


def _require_matching_scaler(factor: float | None, weight: float, scale: float) -> None:
    """The loss was multiplied by ``factor`` just before we got it, and by ``weight`` after."""
    if scale == 1 and (weight >= _SURELY_A_SCALE or not isfinite(weight)):
        raise InputError(
            f"The loss was multiplied by {weight:.6g} after watcher.loss(). Pass your GradScaler "
            "as watch(..., scaler=scaler), or call watcher.loss() on the multiplied loss."
        )
    if scale >= _SURELY_A_SCALE and (weight == 1 or factor == scale):
        raise InputError(
            "The loss was not scaled after watcher.loss(). Call watcher.loss(loss) first, and "
            "then scaler.scale(loss).backward()."
        )
