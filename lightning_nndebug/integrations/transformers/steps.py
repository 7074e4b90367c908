"""Follows the Trainer's batches and optimizer steps. Its hooks show neither a batch nor a loss."""

from typing import Any

from torch import Tensor

from lightning_nndebug.backends.private import unobserved
from lightning_nndebug.core.boundary import Boundary, contained
from lightning_nndebug.core.events import Batch, Loss
from lightning_nndebug.core.meter import Reading
from lightning_nndebug.core.monitor import Monitor
from lightning_nndebug.integrations.gate import Gate
from lightning_nndebug.integrations.patch import Patch
from lightning_nndebug.integrations.transformers import private
from lightning_nndebug.integrations.transformers.fit import TransformersFit


class TransformersSteps(Gate):
    """A batch begins once its inputs are prepared, which in GRPO includes generating them."""

    _fit: TransformersFit

    def __init__(self, boundary: Boundary, monitor: Monitor, trainer: Any) -> None:
        super().__init__(boundary, monitor)
        self._trainer = trainer
        self._index_in_epoch = 0
        self._awaits_inputs = self._has_loss = False
        self._prepares_inputs = True
        self._unclipped: Reading | None = None
        boundary.undo.callback(self.close)
        self.open()
        for owner, name, replacement in (
            (trainer, "training_step", self._training_step),
            (trainer, private.PREPARE_INPUTS, self._prepare_inputs),
            (trainer.accelerator, "backward", self._backward),
        ):
            boundary.undo.callback(Patch(owner, name, replacement).close)

    def begin_epoch(self, is_first: bool) -> None:
        """A resumed fit may begin in the middle of one."""
        fit, steps = self._fit, self._fit.steps_per_epoch()
        done = self._trainer.state.global_step % steps if is_first and steps else 0
        self._index_in_epoch = done * (fit.accumulation or 1)

    def is_listening(self) -> bool:
        return self._monitor.in_batch

    def _training_step(self, step: Any, model: Any, inputs: Any, *args: Any, **kwargs: Any) -> Any:
        self._expect(inputs, args[0] if args else kwargs.get("num_items_in_batch"))
        loss = step(model, inputs, *args, **kwargs)
        self._after_training_step(loss)
        return loss

    @contained
    def _expect(self, inputs: Any, items_in_window: Any) -> None:
        self._fit.items_in_window = items_in_window
        # Divided by its window's batches or by their labels, the losses add up to the step's.
        self._fit.loss_factor = self._trainer.current_gradient_accumulation_steps
        self._awaits_inputs, self._has_loss = True, False
        if not self._prepares_inputs:
            self._begin_batch(inputs)

    def _prepare_inputs(self, prepare: Any, *args: Any, **kwargs: Any) -> Any:
        inputs = prepare(*args, **kwargs)
        if self._awaits_inputs:
            self.boundary.run(self._begin_batch, inputs)
        return inputs

    def _begin_batch(self, inputs: Any) -> None:
        self._awaits_inputs = False
        batch = Batch(inputs, self._index_in_epoch)
        self._index_in_epoch += 1
        self._monitor.begin_batch(batch, self._trainer.state.global_step)

    def _require_batch(self) -> None:
        """For a ``training_step`` that takes its inputs as they come. Later ones begin with it."""
        if self._awaits_inputs:
            self._prepares_inputs = False
            self._begin_batch(None)

    def _backward(self, backward: Any, loss: Tensor, *args: Any, **kwargs: Any) -> Any:
        self._take_loss(loss)
        return backward(loss, *args, **kwargs)

    @contained
    def _take_loss(self, loss: Tensor) -> None:
        self._require_batch()
        if self._monitor.in_batch:
            self._has_loss = True
            self._monitor.before_backward(Loss(self._scaled(loss)))

    def _scaled(self, loss: Tensor) -> Tensor:
        return loss if self._scaler is None else self._scaler.scale(loss)

    @contained
    def _after_training_step(self, loss: Tensor) -> None:
        monitor = self._monitor
        self._require_batch()
        if not self._has_loss:  # The step has run backward past Accelerate.
            monitor.sampler.end_forward()
            with unobserved():
                monitor.before_backward(Loss(self._scaled(loss.detach())))
        if not self._trainer.accelerator.sync_gradients:
            monitor.undo(ends_batch=True, checks_loss=True)
            monitor.end_batch(ends_step=False)
        elif self._fit.optimizers and self._fit.backend.engine is None:
            self._unclipped = monitor.before_clipping(0, will_be_edited=True)

    def earlier_reading(self, index: int) -> tuple[Reading | None, bool]:
        """The Trainer clips by all of the model's gradients, also those that no optimizer has."""
        reading, self._unclipped = self._unclipped, None
        return reading, True

    def end_step(self, index: int, skipped: bool) -> None:
        self._monitor.undo(ends_batch=True)

    def end_window(self) -> None:
        """After the optimizer and the scheduler have stepped."""
        if self._monitor.in_batch:
            self._monitor.end_batch(ends_step=True)
