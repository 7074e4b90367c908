"""Runs a copy of a LightningModule's training step with no Trainer behind it."""

import inspect
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import partial
from importlib import import_module
from typing import Any

import torch
from lightning_utilities import apply_to_collection
from torch import Tensor
from torch.optim import Optimizer

from lightning_nndebug.backends.optimizers import side_run_scaler
from lightning_nndebug.errors import Unavailable
from lightning_nndebug.integrations.lightning.private import (
    attach,
    forget_compilation,
    logged_metrics,
    toggled_off,
)
from lightning_nndebug.sandbox.run import Sandbox, do_nothing

_READABLE = {
    "accumulate_grad_batches", "current_epoch", "datamodule", "default_root_dir",
    "estimated_stepping_batches", "fast_dev_run", "global_step", "gradient_clip_val",
    "gradient_clip_algorithm", "is_last_batch", "log_every_n_steps", "max_epochs", "max_steps",
    "num_training_batches", "precision", "train_dataloader", "training", "sanity_checking",
    "validating", "testing", "predicting", "val_dataloaders", "state", "global_rank",
    "local_rank", "node_rank", "is_global_zero", "world_size", "num_devices", "num_nodes",
}  # fmt: skip


def lightning_package(instance: object) -> Any:
    """``lightning.pytorch`` or ``pytorch_lightning``, whichever this object comes from."""
    is_standalone = any(
        k.__module__.startswith("pytorch_lightning.") for k in type(instance).__mro__
    )
    return import_module("pytorch_lightning" if is_standalone else "lightning.pytorch")


def shared_types(package: Any) -> tuple[type, ...]:
    """What a copy of a LightningModule refers to and does not copy."""
    return package.Trainer, package.LightningDataModule, package.loggers.Logger, package.Callback


def _gather_alone(world_size: int, data: Any, *args: Any, **kwargs: Any) -> Any:
    """As if every rank held this one's data."""
    if world_size == 1:
        return data
    return apply_to_collection(data, Tensor, lambda tensor: torch.stack([tensor] * world_size))


class DeniedToACopy(AttributeError):
    """The step has asked for a part of the Trainer through which it could change the real fit."""


class _StandInTrainer:
    """Answers questions about the real Trainer, and lets the copy do nothing to it."""

    def __init__(self, trainer: Any, **own: Any) -> None:
        self._real = trainer
        vars(self).update(own)

    def __getattr__(self, name: str) -> Any:
        if name in _READABLE:
            return getattr(self._real, name)
        raise DeniedToACopy(f"trainer.{name} is not available to a copy of the model")


class _Proxy:
    """An object with some of its attributes replaced."""

    def __init__(self, target: Any, **replaced: Any) -> None:
        vars(self).update(replaced, _target=target)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._target, name)

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        """Lets the user's ``isinstance`` checks pass."""
        return type(self._target)


def _one_or_list(items: Sequence[Any]) -> Any:
    return items[0] if len(items) == 1 else list(items) or None


class TrainerSandbox(Sandbox):
    """Stands in for logging, optimizers, schedulers and backward. Schedulers do not step."""

    def __init__(
        self, trainer: Any, optimizers: Sequence[Optimizer], scaler: Any, share_weights: bool
    ) -> None:
        module, package = trainer.lightning_module, lightning_package(trainer)
        parameters = inspect.signature(type(module).training_step).parameters
        if "dataloader_iter" in parameters:
            raise Unavailable("the training step reads from the loader itself")
        super().__init__(
            module,
            optimizers,
            self._training_step,
            trainer.precision_plugin.train_step_context,
            scaler and side_run_scaler(module.device),
            share_weights,
            shared_types(package),
        )
        variadic = any(p.kind is p.VAR_POSITIONAL for p in parameters.values())
        self._takes_index = variadic or len(parameters) > 2
        self._stand_in(trainer, package)
        # A copy that is made in mid-step starts its own step with no optimizer toggled.
        for parameter, trainable in toggled_off(self.model).items():
            parameter.requires_grad = trainable
        toggled_off(self.model).clear()

    def pretend(self, **attributes: Any) -> None:
        """Let the copy read these values from ``self.trainer``."""
        vars(self.model.trainer).update(attributes)

    def _stand_in(self, trainer: Any, package: Any) -> None:
        logger = package.loggers.logger.DummyLogger()
        steppers = [self._stepper(optimizer) for optimizer in self.optimizers]
        schedulers = [
            _Proxy(config.scheduler, step=do_nothing) for config in trainer.lr_scheduler_configs
        ]
        stand_in = _StandInTrainer(
            trainer,
            logger=logger,
            loggers=[logger],
            optimizers=self.optimizers,
            lr_scheduler_configs=[
                _Proxy(config, scheduler=scheduler)
                for config, scheduler in zip(trainer.lr_scheduler_configs, schedulers, strict=True)
            ],
            callback_metrics=dict(logged_metrics(trainer)),
            lightning_module=self.model,
        )
        for module in self.model.modules():
            if isinstance(module, package.LightningModule):
                attach(module, stand_in)
                forget_compilation(module)
                vars(module).update(
                    log=do_nothing,
                    log_dict=do_nothing,
                    print=do_nothing,
                    all_gather=partial(_gather_alone, trainer.world_size),
                    clip_gradients=self._clip,
                    manual_backward=self.backward,
                    optimizers=lambda use_pl_optimizer=True: _one_or_list(steppers),
                    lr_schedulers=lambda: _one_or_list(schedulers),
                )

    def _stepper(self, optimizer: Optimizer) -> _Proxy:
        def step(closure: Any = None, **kwargs: Any) -> None:
            if closure is not None:
                closure()
            self.closure = closure
            self.update(optimizer)

        @contextmanager
        def toggle_model(sync_grad: bool = True) -> Iterator[None]:
            with self.model.toggled_optimizer(optimizer):  # type: ignore[operator]
                yield

        return _Proxy(optimizer, step=step, optimizer=optimizer, toggle_model=toggle_model)

    def _clip(
        self, optimizer: Any, gradient_clip_val: float | None = None, *args: Any, **kwargs: Any
    ) -> None:
        self.clip_norm = gradient_clip_val

    def _training_step(self, module: Any, batch: Any) -> Tensor | None:
        module.on_train_batch_start(batch, self.batch_index)
        output = module.training_step(*(batch, self.batch_index)[: 1 + self._takes_index])
        if not module.automatic_optimization:
            return None
        return output.get("loss") if isinstance(output, Mapping) else output
