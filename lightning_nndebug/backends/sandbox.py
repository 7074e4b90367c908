"""A copy of the model that trains on the side and leaves no trace in the real run."""

import gc
import random
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.modules.module import register_module_forward_pre_hook
from torch.nn.parameter import is_lazy
from torch.optim import Optimizer
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from lightning_nndebug.backends import private
from lightning_nndebug.backends.copying import copy_model
from lightning_nndebug.backends.generators import generators_in_reach, rewinder
from lightning_nndebug.backends.optimizers import parameters_of
from lightning_nndebug.errors import Unavailable

_THROUGH_CLOSURE = "the training step reaches the real model through a closure"


@contextmanager
def isolated(device: torch.device) -> Iterator[None]:
    """Keep random streams, warnings, compiled code and other ranks out of a side run."""
    python_state, numpy_state = random.getstate(), np.random.get_state()
    with ExitStack() as stack:
        stack.callback(random.setstate, python_state)
        stack.callback(np.random.set_state, numpy_state)
        devices = [] if device.type == "cpu" else [device]
        stack.enter_context(torch.random.fork_rng(devices, device_type=device.type))
        stack.enter_context(warnings.catch_warnings())
        warnings.simplefilter("ignore")
        stack.enter_context(torch.compiler.set_stance("force_eager"))
        stack.enter_context(private.without_process_group())
        stack.enter_context(torch.enable_grad())
        yield


def give_back_memory(device: torch.device) -> None:
    """After a side run on an accelerator, whose leftovers would crowd or fragment the real one."""
    if device.type != "cpu":
        gc.collect()
        torch.get_device_module(device).empty_cache()


def reseed(device: torch.device, seed: int = 0) -> None:
    """Make the next forward pass draw the same noise as the last. Only inside ``isolated``."""
    random.seed(seed)
    np.random.seed(seed)
    torch.default_generator.manual_seed(seed)
    if device.type != "cpu":
        torch.get_device_module(device).manual_seed(seed)


class _ReadOnly(TorchDispatchMode):
    """Refuses any write to the given tensors' memory."""

    def __init__(self, tensors: Sequence[Tensor]) -> None:
        super().__init__()
        self._addresses = {tensor.untyped_storage().data_ptr() for tensor in tensors} - {0}

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func._schema.is_mutable:
            for position, argument in enumerate(func._schema.arguments):
                if argument.alias_info is not None and argument.alias_info.is_write:
                    value = args[position] if position < len(args) else kwargs.get(argument.name)
                    if any(map(self._is_protected, tree_leaves(value))):
                        raise Unavailable("the training step writes to the weights")
        return func(*args, **kwargs)

    def _is_protected(self, value: object) -> bool:
        dense = isinstance(value, Tensor) and value.layout is torch.strided
        return dense and value.untyped_storage().data_ptr() in self._addresses  # type: ignore[attr-defined]


class Sandbox:
    """A copy of a model and its optimizers. Build and use it inside ``isolated``.

    Args:
        step: Takes the copy and a batch, and returns the loss.
        autocast: Makes the context in which the forward pass runs.
        share_weights: Read the real weights where they lie. Such a copy cannot update.
        shared_types: Types of attributes that the copy refers to and does not copy.
        in_reach: Objects outside the model that the step may draw random numbers from.

    Attributes:
        batch_index: The batch's index in its epoch, for a step that takes one.
        loss_factor: What a returned loss is divided by, as under accumulation.
        closure: Computes the current step's loss and gradients once more, for LBFGS.
        before_backward: Called with each loss.
        at_step: Called with an optimizer where it would step, also in a run without updates.
        before_update: Called with an optimizer once its gradients are complete and unscaled.
        after_update: Called with that optimizer after its step.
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
        in_reach: Sequence[Any] = (),
    ) -> None:
        self.model, self.optimizers = copy_model(model, optimizers, share_weights, shared_types)
        self.autocast = autocast
        self.scaler = scaler
        self.batch_index = 0
        self.loss_factor = 1.0
        self.clip_norm: float | None = None
        self.at_step: Callable[[Optimizer], None] = lambda optimizer: None
        self.before_backward: Callable[[Tensor], None] = lambda loss: None
        self.before_update: Callable[[Optimizer], object] = lambda optimizer: None
        self.after_update: Callable[[Optimizer], None] = lambda optimizer: None
        self._step = step
        self._generators = generators_in_reach(model, [step, *in_reach])
        self._originals = [p for p in model.parameters() if not is_lazy(p)]
        self._real_states = [optimizer.state for optimizer in optimizers]
        self._real_modules = {id(m) for m in model.modules() if private.own_buffers(m)}
        self._share_weights = share_weights
        self._losses: list[Tensor] = []
        self._backward = self._update = self._repeating = False
        self.closure: Callable[[], Any] | None = None

    def run(self, batch: Any, backward: bool = False, update: bool = False) -> list[Tensor]:
        """Run one training step as far as asked, and return the losses that it produced."""
        self._losses, self._backward, self._update = [], backward or update, update
        with ExitStack() as stack:
            for rewind in filter(None, map(rewinder, self._generators)):
                stack.callback(rewind)
            if self._share_weights:
                stack.enter_context(_ReadOnly(self._originals))
            if self._real_modules:
                stack.enter_context(register_module_forward_pre_hook(self._refuse_real_module))
            self._run(batch)
        self._real_modules = set()  # One clean pass is proof enough, and the hook is slow.
        losses, self._losses, self.closure = self._losses, [], None
        return losses

    def release(self) -> None:
        """Free the copy's memory now. It is full of cycles, so discarded copies would pile up."""
        real = set(map(id, self._originals))
        for parameter in self.model.parameters():
            # A subclass, as for quantised weights, may refuse other data.
            if type(parameter) is nn.Parameter and id(parameter) not in real:
                parameter.grad, parameter.data = None, parameter.new_empty(0)
        for optimizer in self.optimizers:
            if not any(optimizer.state is state for state in self._real_states):
                optimizer.state.clear()

    def _refuse_real_module(self, module: nn.Module, args: Any) -> None:
        if id(module) in self._real_modules:
            raise Unavailable(_THROUGH_CLOSURE)

    def _run(self, batch: Any) -> None:
        self.closure = lambda: self._evaluate(batch)
        if self._evaluate(batch) is not None:
            self.update(self.optimizers[0])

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
            self.before_backward(loss)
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
        self.at_step(optimizer)
        if not self._update:
            return
        if self.scaler is not None:
            self.scaler.unscale_(optimizer)
        self.before_update(optimizer)
        if self.clip_norm:
            nn.utils.clip_grad_norm_(parameters_of(optimizer), self.clip_norm)
        if isinstance(optimizer, torch.optim.LBFGS):
            optimizer.step(self._repeat)
        elif self.scaler is None:
            optimizer.step()
        else:
            self.scaler.step(optimizer)
            self.scaler.update()
        self.after_update(optimizer)
