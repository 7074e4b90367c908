"""Follows a Trainer's optimizer steps, and has a guard's skip undone before anybody can look."""

from itertools import takewhile
from math import log2
from typing import Any

from torch import Tensor
from torch.optim import Optimizer

from lightning_nndebug.backends import private
from lightning_nndebug.backends.select import is_named
from lightning_nndebug.core.boundary import Boundary, contained
from lightning_nndebug.core.cadence import OPENING_STEPS
from lightning_nndebug.core.meter import Reading
from lightning_nndebug.core.model import is_metric
from lightning_nndebug.core.monitor import Monitor
from lightning_nndebug.integrations.gate import Gate
from lightning_nndebug.integrations.lightning.private import ends_window
from lightning_nndebug.integrations.patch import Patch

# A loss scale is a power of two, and no scaler starts lower.
_LEAST_SCALE = 128


def real_optimizers(trainer: Any) -> list[Optimizer]:
    """Without the stand-in that Lightning makes when ``configure_optimizers`` returns None."""
    return [each for each in trainer.optimizers if not is_named(each, "_MockOptimizer")]


def _overrides(instance: Any, hook: str, base: str) -> bool:
    method = getattr(instance, hook)
    return callable(method) and not getattr(method, "__qualname__", "").startswith(base)


def _is_users(hook: Any) -> bool:
    module = getattr(hook, "__module__", None) or ""
    return callable(hook) and not module.startswith(("lightning.", "pytorch_lightning."))


class TrainerSteps(Gate):
    """Replaces nothing if Lightning's hooks tell enough: with its own stepping, and no guard.

    Attributes:
        stepped: Whether the current batch has come to an optimizer's step.
        others_look: Whether code of the user's runs after each batch, also in mid-window.
    """

    def __init__(self, boundary: Boundary, monitor: Monitor, trainer: Any, ours: Any) -> None:
        super().__init__(boundary, monitor)
        self.stepped = False
        self._trainer, self._ours = trainer, ours
        self._scales_by_hand = False
        module = trainer.lightning_module
        self._is_manual = not module.automatic_optimization
        self._is_gated = self._is_manual or bool(monitor.roster.guards)
        self._steps_by_hand = _overrides(module, "optimizer_step", "LightningModule.")
        others = [callback for callback in trainer.callbacks if callback is not ours]
        earlier = takewhile(lambda callback: callback is not ours, trainer.callbacks)
        # These come before our own `on_before_optimizer_step`, and may clip.
        self._others_edit_first = (
            _overrides(module, "on_after_backward", "ModelHooks.")
            or any(_is_users(callback.on_after_backward) for callback in others)
            or any(_is_users(callback.on_before_optimizer_step) for callback in earlier)
        )
        self._others_may_edit = (
            self._others_edit_first
            or _overrides(module, "on_before_optimizer_step", "ModelHooks.")
            or _overrides(module, "configure_gradient_clipping", "LightningModule.")
            or any(_overrides(c, "on_before_optimizer_step", "Callback.") for c in others)
        )
        self.others_look = _overrides(module, "on_train_batch_end", "ModelHooks.") or any(
            _is_users(callback.on_train_batch_end) for callback in others
        )
        # Lightning raises if it is to clip for a fused optimizer in mixed precision.
        is_mixed = is_named(trainer.precision_plugin, "MixedPrecision")
        monitor.updates.on_device.fusing_helps = not (is_mixed and trainer.gradient_clip_val)
        self._known: list[Any] = []
        self._unclipped: Reading | None = None
        self._ungated: int | None = None
        boundary.undo.callback(self.close)
        if self._is_manual and monitor.window is not None:
            patch = Patch(trainer.strategy, "post_training_step", self._after_training_step)
            boundary.undo.callback(patch.close)
        self.follow_optimizers()

    def follow_optimizers(self) -> None:
        """The user may build new ones in mid-fit."""
        if self._trainer.optimizers != self._known:
            self._known = list(self._trainer.optimizers)
            self._fit.optimizers = real_optimizers(self._trainer)
            self._fit.refresh()
            if self._is_gated:
                self.open()

    def is_listening(self) -> bool:
        """Lightning's tuners train in mid-fit, with callbacks of their own."""
        return self._ours in self._trainer.callbacks

    def can_learn_late(self) -> bool:
        """A checkpoint takes a persistent metric's state before we hear of it."""
        metrics = (module for module in self._fit.modules.values() if is_metric(module))
        is_saved = any(metric.state_dict() for metric in metrics)
        return not (self._is_manual or self._steps_by_hand or is_saved)

    @property
    def needs_after_backward(self) -> bool:
        has_reason = self._steps_by_hand or self.others_look or self._others_edit_first
        return self._is_manual or (self._is_gated and has_reason)

    def before_backward(self, loss: Tensor) -> None:
        """With a loss scaler of the module's own, the gradients are true only at the step."""
        if self._is_manual and self._scaler is None and self._fit.run.age < OPENING_STEPS:
            with private.unobserved():
                factor = private.constant_factor(loss) or 1.0
            self._scales_by_hand |= factor >= _LEAST_SCALE and log2(factor).is_integer()

    def after_backward(self) -> None:
        """From here on, a module that steps by hand may clip the gradients, or move along them."""
        if self._is_manual:
            self.follow_optimizers()
            is_repeat = any(call.evaluations for call in self.calls.values())
            measures = not (is_repeat or self._scales_by_hand)
        elif not self._is_gated:
            return
        elif self.calls or ends_window(self._trainer):
            measures = self._steps_by_hand and self._scaler is None and not self.calls
            is_plain = self._fit.optimizers and self._fit.backend.engine is None
            if self._others_edit_first and is_plain and not measures:
                self.before_clipping(self._fit.optimizers[0])
        else:
            self._monitor.undo(checks_loss=self.others_look)
            return
        if measures and self._fit.backend.engine is None:  # DeepSpeed clips inside its step.
            for index in range(len(self._fit.optimizers)):
                self.readings.measure(index, list(self._monitor.meter.losses))

    def before_clipping(self, optimizer: Any) -> None:
        """Lightning's hook. With a closure that is evaluated again, only the first time counts."""
        if self._is_manual or not self._fit.backend.is_updating():
            return
        if not self._is_gated:
            self.follow_optimizers()
        index = self._index(optimizer)
        is_repeat = self._ungated is not None or any(c.evaluations for c in self.calls.values())
        if index is None or is_repeat:
            return
        self.stepped = True
        if not self._is_gated:
            self._ungated = index
            self._monitor.before_update(index)
        elif self._unclipped is None:
            # An `optimizer_step` that ran the closure itself may have clipped since.
            reading = self.readings.latest(index)[0] if self._steps_by_hand else None
            self._unclipped = reading or self._monitor.before_clipping(index, self._others_may_edit)

    def earlier_reading(self, index: int) -> tuple[Reading | None, bool]:
        self.stepped = True
        reading, self._unclipped = self._unclipped, None
        if reading is None:
            return super().earlier_reading(index)
        is_from_backward = self._steps_by_hand and self.readings.latest(index)[0] is reading
        return reading, self._others_may_edit or is_from_backward

    def end_step(self, index: int, skipped: bool) -> None:
        # Until the last optimizer's step, a backward to come may have saved the buffers.
        if len(self._monitor.updated) == len(self._fit.optimizers):
            self._monitor.undo(ends_batch=not self._is_manual)

    def _after_training_step(self, post_training_step: Any) -> None:
        self._undo_batch()
        post_training_step()

    @contained
    def _undo_batch(self) -> None:
        if self.is_listening():
            self._monitor.undo(ends_batch=True, checks_loss=self.others_look)

    def end_batch(self) -> None:
        if self._ungated is not None:
            self._monitor.after_update(self._ungated)
        # The loss scaler does not step if the window's last batch has returned no loss.
        if self._unclipped is not None and self._monitor.window is not None:
            self._monitor.window.is_open = False
        self._ungated = self._unclipped = None
