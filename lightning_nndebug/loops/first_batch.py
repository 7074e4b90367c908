"""Sets a copy of a model up as a fit would, and stops at its first batch."""

import copy
import logging
import tempfile
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from typing import Any, TypeVar

import torch

from lightning_nndebug.backends.sandbox import copy_model, isolated
from lightning_nndebug.loops.trainer import AnyCallback
from lightning_nndebug.loops.trainer_fit import TrainerFit
from lightning_nndebug.loops.trainer_sandbox import lightning_package, shared_types

T = TypeVar("T")
_LOGGERS = ("lightning.pytorch", "lightning.fabric", "pytorch_lightning", "lightning_fabric")


class _Done(Exception):
    pass


class _AtFirstBatch(AnyCallback):
    def __init__(self, work: Callable[[TrainerFit, Any], Any]) -> None:
        self.work = work
        self.results: list[Any] = []

    def on_train_batch_start(
        self, trainer: Any, pl_module: Any, batch: Any, batch_idx: int
    ) -> None:
        fit = TrainerFit(trainer)
        fit.history.plan = fit.plan()
        self.results.append(self.work(fit, batch))
        raise _Done


@contextmanager
def _quiet_lightning() -> Iterator[None]:
    with ExitStack() as stack:
        for logger in map(logging.getLogger, _LOGGERS):
            stack.callback(logger.setLevel, logger.level)
            logger.setLevel(logging.ERROR)
        yield


def on_first_batch(
    work: Callable[[TrainerFit, Any], T],
    model: Any,
    loader: Any = None,
    datamodule: Any = None,
    **trainer_kwargs: Any,
) -> T:
    """Call ``work`` with a fit of a copy of the model, and its first batch on the device.

    ``setup``, ``configure_model``, ``configure_optimizers`` and the batch transfer hooks have run
    on the copy by then. The model, the loader's own generator and the RNG streams are unchanged.
    """
    package = lightning_package(model)
    if not isinstance(model, package.LightningModule):
        raise TypeError(f"model must be a LightningModule, got {type(model).__name__}.")
    callback = _AtFirstBatch(work)
    with ExitStack() as stack, isolated(model.device), _quiet_lightning():
        for holder in (loader, getattr(loader, "sampler", None)):
            if isinstance(generator := getattr(holder, "generator", None), torch.Generator):
                stack.callback(generator.set_state, generator.get_state())
        if getattr(loader, "persistent_workers", False):
            loader = copy.copy(loader)  # Its workers would keep the state of this iteration.
            loader._iterator = None
        clone, _ = copy_model(model, shared_types=shared_types(package))
        vars(clone).update(configure_callbacks=list, _compiler_ctx=None)
        settings = {
            "devices": 1,
            "max_epochs": 1,
            "limit_val_batches": 0,
            "default_root_dir": stack.enter_context(tempfile.TemporaryDirectory()),
            "logger": package.loggers.logger.DummyLogger(),
            **dict.fromkeys(
                ("enable_checkpointing", "enable_progress_bar", "enable_model_summary"), False
            ),
        }
        trainer = package.Trainer(**{**settings, **trainer_kwargs})
        trainer.callbacks = [callback]
        with suppress(_Done):
            trainer.fit(clone, loader, datamodule=datamodule)
    if not callback.results:
        raise ValueError("The training loader gave no batch.")
    return callback.results[0]
