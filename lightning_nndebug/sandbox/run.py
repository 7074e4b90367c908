"""Runs the user's step on a copy, apart from the real run."""

import gc
import random
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext, suppress
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.nn.modules.module import register_module_forward_pre_hook
from torch.nn.parameter import is_lazy
from torch.optim import Optimizer

from lightning_nndebug.backends import private
from lightning_nndebug.backends.generators import CPU, generators_kept
from lightning_nndebug.backends.optimizers import parameters_of
from lightning_nndebug.backends.values import is_dense
from lightning_nndebug.errors import Unavailable
from lightning_nndebug.recording.patches import muted_warnings
from lightning_nndebug.sandbox.copying import copy_model, shared_data
from lightning_nndebug.sandbox.fence import Fence

_THROUGH_CLOSURE = "the training step reaches the real model through a closure"


@contextmanager
def isolated(device: torch.device) -> Iterator[None]:
    """Keep the global random streams, warnings and compiled code out of a side run."""
    with ExitStack() as stack:
        stack.callback(random.setstate, random.getstate())
        stack.callback(np.random.set_state, np.random.get_state())
        stack.enter_context(generators_kept({CPU} if device.type == "meta" else {CPU, device}))
        stack.enter_context(muted_warnings())
        stack.enter_context(torch.compiler.set_stance("force_eager"))
        stack.enter_context(torch.enable_grad())
        yield


def give_back_memory(device: torch.device) -> None:
    """After a side run on an accelerator, whose leftovers would crowd or fragment the real one."""
    if device.type != "cpu":
        gc.collect()
        torch.get_device_module(device).empty_cache()


def refusing_calls_to(model: nn.Module) -> AbstractContextManager[Any]:
    """A copy's step may reach the original through a closure, and would change its state."""
    stateful = {
        id(module)
        for module in model.modules()
        if (module.training and private.own_buffers(module))
        or any(p.requires_grad for p in module.parameters(recurse=False))
    }

    def refuse(module: nn.Module, args: Any) -> None:
        if id(module) in stateful:
            raise Unavailable(_THROUGH_CLOSURE)

    return register_module_forward_pre_hook(refuse)


class StopStep(BaseException):
    """Raised by a hook to end the run, past any ``except Exception`` in the user's step."""


def do_nothing(*args: Any, **kwargs: Any) -> None:
    return None


class Hooks(NamedTuple):
    """What one run of a sandbox calls on its way.

    Attributes:
        before_backward: With each loss.
        at_step: With an optimizer where it would step, also in a run without updates.
        before_update: With an optimizer once its gradients are complete and unscaled.
        after_update: With that optimizer after its step.
    """

    before_backward: Callable[[Tensor], object] = do_nothing
    at_step: Callable[[Optimizer], object] = do_nothing
    before_update: Callable[[Optimizer], object] = do_nothing
    after_update: Callable[[Optimizer], object] = do_nothing


NO_HOOKS = Hooks()


class Sandbox:
    """A copy of a model and its optimizers. Build and use it inside ``isolated``.

    Args:
        step: Takes the copy and a batch, and returns the loss.
        autocast: Makes the context in which the forward pass runs.
        share_weights: Read the real weights and large data where they lie. Such a copy cannot
            update, and its writes to them are left out.
        shared_types: Types of attributes that the copy refers to and does not copy.

    Attributes:
        batch_index: The batch's index in its epoch, for a step that takes one.
        loss_factor: What a returned loss is divided by, as under accumulation.
        closure: Computes the current step's loss and gradients once more, for LBFGS.
        updates: How many times an optimizer has stepped.
    """

    def __init__(
        self,
        model: nn.Module,
        optimizers: Sequence[Optimizer],
        step: Callable[[Any, Any], Any],
        autocast: Callable[[], AbstractContextManager[Any]] = nullcontext,
        scaler: Any = None,
        share_weights: bool = False,
        shared_types: tuple[type, ...] = (),
    ) -> None:
        shared = shared_data(model) if share_weights else {}
        views = {key: view for key, (_, view) in shared.items()} if share_weights else None
        self.model, self.optimizers = copy_model(model, optimizers, views, shared_types)
        self._shared = [real for real, _ in shared.values() if isinstance(real, Tensor)]
        self.autocast = autocast
        self.scaler = scaler
        self.batch_index = 0
        self.loss_factor = 1.0
        self.clip_norm: float | None = None
        self.updates = 0
        self._hooks = NO_HOOKS
        self._step = step
        self._originals = [p for p in model.parameters() if not is_lazy(p)]
        self._real_states = [optimizer.state for optimizer in optimizers]
        self._unproven: nn.Module | None = model
        self._losses: list[Tensor] = []
        self._backward = self._update = self._repeating = False
        self.closure: Callable[[], Any] | None = None

    def run(
        self, batch: Any, hooks: Hooks = NO_HOOKS, *, backward: bool = False, update: bool = False
    ) -> list[Tensor]:
        """Run one training step as far as asked, and return the losses that it produced."""
        self._losses, self._backward, self._update = [], backward or update, update
        self._hooks, self.closure = hooks, lambda: self._evaluate(batch)
        with suppress(StopStep), ExitStack() as stack:
            if self._shared or (dist.is_available() and dist.is_initialized()):
                stack.enter_context(Fence(self._shared))
            if self._unproven is not None:
                stack.enter_context(refusing_calls_to(self._unproven))
            if self._evaluate(batch) is not None:
                self.update(self.optimizers[0])
            self._unproven = None  # One clean pass is proof enough, and the hook is slow.
        losses, self._losses, self._hooks, self.closure = self._losses, [], NO_HOOKS, None
        return losses

    def release(self) -> None:
        """Free the copy's memory now. It is full of cycles, so discarded copies would pile up."""
        real = set(map(id, self._originals))
        for parameter in self.model.parameters():
            # A subclass, as for quantised weights, may refuse other data.
            if (
                type(parameter) is nn.Parameter
                and is_dense(parameter)
                and id(parameter) not in real
            ):
                parameter.grad, parameter.data = None, parameter.new_empty(0)
        for optimizer in self.optimizers:
            if not any(optimizer.state is state for state in self._real_states):
                optimizer.state.clear()

    def _evaluate(self, batch: Any) -> Tensor | None:
        with self.autocast():
            loss = self._step(self.model, batch)
        if loss is not None:
            if self._update:
                self.optimizers[0].zero_grad()
            self.backward(loss if self.loss_factor == 1 else loss / self.loss_factor)
        return loss

    def _repeat(self) -> Any:
        assert self.closure is not None
        self._repeating = True
        try:
            return self.closure()
        finally:
            self._repeating = False

    def backward(self, loss: Tensor, *args: Any, **kwargs: Any) -> None:
        if not self._repeating:
            self._losses.append(loss)
            self._hooks.before_backward(loss)
        if not self._backward:
            return
        # A closure over the real model is not copied, and would fill the real gradients.
        earlier = [(p, p.grad) for p in self._originals if p.requires_grad]
        for p, _ in earlier:
            p.grad = None
        try:
            (loss if self.scaler is None else self.scaler.scale(loss)).backward(*args, **kwargs)
        finally:
            reached = any(p.grad is not None for p, _ in earlier)
            for p, gradient in earlier:
                p.grad = gradient
        if reached:
            raise Unavailable(_THROUGH_CLOSURE)

    def update(self, optimizer: Optimizer) -> None:
        self._hooks.at_step(optimizer)
        if not self._update:
            return
        if self.scaler is not None:
            self.scaler.unscale_(optimizer)
        self._hooks.before_update(optimizer)
        if self.clip_norm:
            nn.utils.clip_grad_norm_(parameters_of(optimizer), self.clip_norm)
        if isinstance(optimizer, torch.optim.LBFGS):
            optimizer.step(self._repeat)
        elif self.scaler is None:
            optimizer.step()
        else:
            self.scaler.step(optimizer)
            self.scaler.update()
        self.updates += 1
        self._hooks.after_update(optimizer)
