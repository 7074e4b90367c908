"""Sets a copy of a model up as a fit would, and stops at its first batch."""

import copy
import gc
import logging
import tempfile
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from functools import wraps
from typing import Any, TypeVar

import torch
from torch.nn.parameter import is_lazy
from torch.utils.data import DataLoader, Dataset

from lightning_nndebug.backends.private import uncompiled
from lightning_nndebug.errors import NNDebugError, Unavailable
from lightning_nndebug.integrations.lightning.any_callback import AnyCallback
from lightning_nndebug.integrations.lightning.data_state import data_restored
from lightning_nndebug.integrations.lightning.fit import TrainerFit
from lightning_nndebug.integrations.lightning.private import forget_compilation
from lightning_nndebug.integrations.lightning.sandbox import lightning_package, shared_types
from lightning_nndebug.sandbox.copying import copy_model
from lightning_nndebug.sandbox.run import isolated, refusing_calls_to
from lightning_nndebug.thresholds import listed

T = TypeVar("T")
_LOGGERS = ("lightning.pytorch", "lightning.fabric", "pytorch_lightning", "lightning_fabric")
# People pass the settings of their real fit. These would start processes or write files.
_DROPPED = ("callbacks", "strategy", "num_nodes", "profiler", "sync_batchnorm", "barebones")
_LARGE_MODEL = 10**6


class _Done(Exception):
    pass


class _AtFirstBatch(AnyCallback):
    def __init__(self, work: Callable[[TrainerFit, Any], Any]) -> None:
        self.work = work
        self.results: list[Any] = []
        self.interrupt: KeyboardInterrupt | None = None

    def on_train_batch_start(
        self, trainer: Any, pl_module: Any, batch: Any, batch_idx: int
    ) -> None:
        fit = TrainerFit(trainer)
        fit.run.plan = fit.plan()
        try:
            self.results.append(self.work(fit, batch))
        except KeyboardInterrupt as interrupt:  # Lightning would end the whole process.
            self.interrupt = interrupt
        raise _Done


@contextmanager
def _process_settings_kept() -> Iterator[None]:
    """Silence Lightning, and undo the global flags that building a Trainer sets."""
    with ExitStack() as stack:
        for logger in map(logging.getLogger, _LOGGERS):
            stack.callback(logger.setLevel, logger.level)
            logger.setLevel(logging.ERROR)
        stack.callback(setattr, torch.backends.cudnn, "benchmark", torch.backends.cudnn.benchmark)
        stack.callback(
            torch.use_deterministic_algorithms,
            torch.are_deterministic_algorithms_enabled(),
            warn_only=torch.is_deterministic_algorithms_warn_only_enabled(),
        )
        yield


def _side_trainer(package: Any, folder: str, wanted: dict[str, Any]) -> Any:
    devices = wanted.get("devices")
    settings = {
        "max_epochs": None if "max_steps" in wanted else 1,
        **{key: value for key, value in wanted.items() if key not in _DROPPED},
        "devices": list(devices[:1]) if isinstance(devices, list | tuple) else 1,
        "limit_val_batches": 0,
        "default_root_dir": folder,
        "logger": package.loggers.logger.DummyLogger(),
        "enable_checkpointing": False,
        "enable_progress_bar": False,
        "enable_model_summary": False,
    }
    return package.Trainer(**settings)


def _freezers(package: Any, callbacks: Any) -> list[Any]:
    """Copies of the fine-tuning callbacks, without which the optimizer would lack layers."""
    kind = package.callbacks.BaseFinetuning
    return [copy.deepcopy(each) for each in listed(callbacks) if isinstance(each, kind)]


def _fit_a_copy(
    callback: _AtFirstBatch,
    model: Any,
    loader: Any,
    datamodule: Any,
    trainer_kwargs: dict[str, Any],
) -> None:
    package = lightning_package(model)
    data_types = DataLoader, Dataset, package.LightningDataModule
    held = [value for value in vars(model).values() if isinstance(value, data_types)]
    with ExitStack() as stack:
        stack.enter_context(isolated(model.device))
        stack.enter_context(_process_settings_kept())
        folder = stack.enter_context(tempfile.TemporaryDirectory())
        trainer = _side_trainer(package, folder, trainer_kwargs)
        trainer.callbacks = [*_freezers(package, trainer_kwargs.get("callbacks")), callback]
        stack.enter_context(isolated(trainer.strategy.root_device))

        def keep(data: T) -> T:
            stack.enter_context(data_restored(data, package.LightningDataModule, package.Trainer))
            return data

        keep([loader, datamodule, *held])
        if datamodule is not None:
            datamodule.on_exception = lambda exception: None  # Our early stop is no failure.
        try:
            clone, _ = copy_model(model, shared_types=shared_types(package))
            vars(clone)["configure_callbacks"] = list
            forget_compilation(clone)
            # The hook may hand out a data set that nothing else leads to, such as a global one.
            source = clone if datamodule is None else datamodule
            hook: Any = source.train_dataloader
            vars(source)["train_dataloader"] = wraps(hook)(lambda: keep(hook()))
            with suppress(_Done), refusing_calls_to(model):
                trainer.fit(clone, loader, datamodule=datamodule)
        except Unavailable as error:
            raise NNDebugError(f"Nothing can be tried on a copy, because {error}.") from error


def on_first_batch(
    work: Callable[[TrainerFit, Any], T],
    model: Any,
    loader: Any = None,
    datamodule: Any = None,
    **trainer_kwargs: Any,
) -> T:
    """Call ``work`` with a fit of a copy of the model, and its first batch on the device.

    ``setup``, ``configure_model``, ``configure_optimizers`` and the batch transfer hooks have run
    on the copy by then. The model, the loaders, the datamodule and the RNG streams are unchanged.
    The fit has one device, no logger or checkpoint, and no callback but those for fine-tuning.

    Raises:
        NNDebugError: If the model cannot be copied or run on the side.
    """
    model = uncompiled(model)
    package = lightning_package(model)
    if not isinstance(model, package.LightningModule):
        raise TypeError(f"model must be a LightningModule, got {type(model).__name__}.")
    if isinstance(loader, Iterator):
        raise TypeError("loader is an iterator, which would lose a batch. Pass the loader itself.")
    if datamodule is None and isinstance(loader, package.LightningDataModule):
        loader, datamodule = None, loader
    callback = _AtFirstBatch(work)
    _fit_a_copy(callback, model, loader, datamodule, trainer_kwargs)
    if sum(p.numel() for p in model.parameters() if not is_lazy(p)) > _LARGE_MODEL:
        gc.collect()  # The copies are held by cycles, and the real fit needs their memory.
    if callback.interrupt is not None:
        raise callback.interrupt
    if not callback.results:
        raise ValueError("The training loader gave no batch.")
    return callback.results[0]
