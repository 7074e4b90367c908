"""What can be told about a hand-written loop from its model and optimizers."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import nullcontext
from typing import Any

import torch
from torch import nn
from torch.nn.parallel import DistributedDataParallel
from torch.optim import Optimizer

from lightning_nndebug.backends import private
from lightning_nndebug.backends.optimizers import side_run_scaler
from lightning_nndebug.backends.select import backend_for, is_named
from lightning_nndebug.core.fit import Fit
from lightning_nndebug.core.run import Plan
from lightning_nndebug.errors import Unavailable
from lightning_nndebug.sandbox.run import Sandbox

StepFunction = Callable[[Any, Any], Any]


def _refuse_deepspeed(part: Any) -> None:
    if type(part).__module__.startswith("deepspeed.runtime"):
        raise TypeError("watch() cannot follow DeepSpeed's engine. Use a Trainer with callbacks.")


def _own_optimizer(optimizer: Any) -> Optimizer:
    """The optimizer that Fabric or Accelerate steps in the end."""
    while is_named(optimizer, "_FabricOptimizer", "AcceleratedOptimizer"):
        optimizer = optimizer.optimizer
    _refuse_deepspeed(optimizer)
    if not isinstance(optimizer, Optimizer):
        raise TypeError(f"optimizer must be a torch optimizer, got {type(optimizer).__name__}.")
    return optimizer


def _own_module(model: nn.Module) -> nn.Module:
    model = private.unwrap_module(model)
    _refuse_deepspeed(model)  # Without ZeRO, its optimizer is the user's own.
    is_parallel = isinstance(model, DistributedDataParallel | nn.DataParallel)
    return private.unwrap_module(model.module) if is_parallel else model


class LoopFit(Fit):
    """Takes its arguments as the user has them, wrapped by Fabric, Accelerate, DDP or compile.

    Attributes:
        has_batch: Whether the current batch came from the user, so that ``step`` can take it.
        runs_a_copy: Whether ``step`` is running, which may call the watcher as the loop does.
    """

    sets_modes_late = True

    def __init__(
        self,
        model: nn.Module | Mapping[str, nn.Module],
        optimizers: Sequence[Any],
        scaler: Any,
        schedulers: Sequence[Any],
        step: StepFunction | None,
    ) -> None:
        parts = dict(model) if isinstance(model, Mapping) else {"": model}
        if not parts or not all(isinstance(part, nn.Module) for part in parts.values()):
            raise TypeError(
                f"model must be a module or a dict of modules, got {type(model).__name__}."
            )
        if not optimizers:
            raise ValueError("optimizer must not be empty.")
        own = [_own_optimizer(optimizer) for optimizer in optimizers]
        if len(set(own)) < len(own):
            raise ValueError("An optimizer is in the list twice. Keep one.")
        self._precision = private.fabric_precision(optimizers[0])
        if scaler is None:
            scaler = getattr(self._precision or optimizers[0], "scaler", None)
        elif not isinstance(scaler, torch.amp.GradScaler):
            raise TypeError(f"scaler must be a GradScaler, got {type(scaler).__name__}.")
        self._given = [module for part in parts.values() for module in part.modules()]
        roots = {name: _own_module(part) for name, part in parts.items()}
        backend = backend_for(next(iter(parts.values())), own, scaler)
        super().__init__(roots[""] if "" in roots else nn.ModuleDict(roots), own, backend)
        self.several_passes = len(own) > 1
        self.has_batch = self.runs_a_copy = False
        self._schedulers = [getattr(scheduler, "scheduler", scheduler) for scheduler in schedulers]
        if not all(hasattr(scheduler, "optimizer") for scheduler in self._schedulers):
            raise TypeError("scheduler must be a learning-rate scheduler, or a list of them.")
        self._step = step
        self._loader: Any = None
        self._plan = Plan(clips_otherwise=True)

    def is_compiled(self) -> bool:
        return private.uses_compile(self._given)

    def hides_a_scheduler(self) -> bool:
        groups = [group for optimizer in self.optimizers for group in optimizer.param_groups]
        return not self._schedulers and any("initial_lr" in group for group in groups)

    def read_loader(self, loader: Any) -> None:
        self._loader = loader
        size = self._plan.batch_size = getattr(loader, "batch_size", None)
        if size and hasattr(getattr(loader, "dataset", None), "__len__"):
            self._plan.dataset_size = len(loader) * size

    def loader(self) -> Any:
        return self._loader

    def plan(self) -> Plan:
        return self._plan

    def schedulers(self) -> list[tuple[Any, str, int, str | None]]:
        return [(scheduler, "manual", 1, None) for scheduler in self._schedulers]

    def settings(self) -> dict[str, Any]:
        return {
            "model": type(self.model).__name__,
            "optimizers": [type(optimizer).__name__ for optimizer in self.optimizers],
            "strategy": "watch",
            "device": self.device.type,
            "world_size": self.backend.world_size,
        }

    def sandbox(self, share_weights: bool = False) -> Sandbox:
        if self._step is None:
            raise Unavailable("watch() was not given step=")
        if not self.has_batch:
            raise Unavailable("the batch did not come through watcher.batches() or watcher.batch()")
        autocast = self._precision.forward_context if self._precision else nullcontext
        scales = self.backend.scaler is not None and not self.several_passes

        def step(model: nn.Module, batch: Any) -> Any:
            self.runs_a_copy = True
            try:
                return self._step and self._step(model, batch)
            finally:
                self.runs_a_copy = False

        optimizers = self.backend.optimizers_for_a_copy(self.optimizers, share_weights)
        scaler = side_run_scaler(self.device) if scales else None
        return _OneLossSandbox(self.model, optimizers, step, autocast, scaler, share_weights)


class _OneLossSandbox(Sandbox):
    """The step function returns one loss, and every optimizer steps on it."""

    def update(self, optimizer: Optimizer) -> None:
        super().update(optimizer)
        for other in self.optimizers[1:] if self._update else ():
            super().update(other)
            other.zero_grad()
