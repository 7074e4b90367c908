"""What a Lightning Trainer can tell about its fit."""

from collections.abc import Sized
from math import ceil, isfinite
from typing import Any

from torch import Tensor

from lightning_nndebug.backends.distributed import Distributed
from lightning_nndebug.backends.roll_call import is_shared
from lightning_nndebug.backends.select import backend_for, is_named
from lightning_nndebug.core.events import Stage
from lightning_nndebug.core.fit import Fit, LoopState
from lightning_nndebug.core.run import Plan
from lightning_nndebug.integrations.lightning.private import (
    hyperparameter_options,
    logger_step,
    shows_logged_values,
    toggled_off,
    training_totals,
)
from lightning_nndebug.integrations.lightning.sandbox import TrainerSandbox
from lightning_nndebug.integrations.outputs import run_folder
from lightning_nndebug.sandbox.run import Sandbox
from lightning_nndebug.storage.location import locate

# What Lightning puts in when the user names no end.
_DEFAULT_MAX_EPOCHS = 1000
_SHARDING = "FSDPStrategy", "ModelParallelStrategy", "DeepSpeedStrategy"
_SETTINGS = "world_size", "precision", "accumulate_grad_batches", "gradient_clip_val"
# What a training step may read from its Trainer to tell how far the run has come.
PROGRESS = ("global_step", "current_epoch", "max_steps", "max_epochs", "num_training_batches")


def _overrides(module: object, method: str) -> bool:
    return not getattr(type(module), method).__qualname__.startswith("LightningModule.")


def stage_of(trainer: Any) -> Stage:
    if trainer.sanity_checking:
        return "sanity_check"
    return "test" if trainer.testing else "validation"


def _last_batch_size(loader: Any, batches: int | None) -> int | None:
    size, sampler = getattr(loader, "batch_size", None), getattr(loader, "sampler", None)
    if not (size and batches and isinstance(sampler, Sized)):
        return None
    rest = len(sampler) - (batches - 1) * size
    return rest if 0 < rest < size else None


class EvaluationFit(Fit):
    """Of ``validate`` or ``test``. The ranks only exchange their sums and findings."""

    trains, evaluates = False, True

    def __init__(self, trainer: Any) -> None:
        super().__init__(
            trainer.lightning_module, [], Distributed() if is_shared(trainer.world_size) else None
        )
        self.run.step = logger_step(trainer)
        self._may_shard = is_named(trainer.strategy, *_SHARDING)

    def cannot_replay(self) -> str | None:
        sharded = "the step of a sharded model cannot be replayed"
        return sharded if self._may_shard else super().cannot_replay()


class TrainerFit(Fit):
    def __init__(self, trainer: Any) -> None:
        self.trainer = trainer
        module = trainer.lightning_module
        scaler = getattr(trainer.precision_plugin, "scaler", None)
        backend = backend_for(trainer.model, trainer.optimizers, scaler, trainer.world_size > 1)
        super().__init__(module, trainer.optimizers, backend)
        self.several_passes = not module.automatic_optimization
        self.evaluates = trainer.enable_validation
        self.log_every_n_steps = trainer.log_every_n_steps if trainer.loggers else 0
        self.read_accumulation()
        if not trainer.barebones:
            folder = None
            try:
                if trainer.is_global_zero:
                    folder = str(run_folder(trainer.loggers, trainer.default_root_dir))
            finally:  # The other ranks are waiting for it.
                folder = trainer.strategy.broadcast(folder)
            if folder is None:
                raise OSError("rank 0 found no folder for this run's files")
            self.folder = locate(folder)

    def read_accumulation(self) -> None:
        """A GradientAccumulationScheduler changes the factor between epochs."""
        if not self.several_passes:
            self.accumulation = self.loss_factor = self.trainer.accumulate_grad_batches

    def settings(self) -> dict[str, Any]:
        trainer = self.trainer
        return {
            "model": type(self.model).__name__,
            "optimizers": [track.kind for track in self.run.tracks],
            "strategy": type(trainer.strategy).__name__,
            "device": trainer.strategy.root_device.type,
            **{name: getattr(trainer, name) for name in (*_SETTINGS, "max_steps", "max_epochs")},
        }

    def plan(self) -> Plan:
        trainer, loader = self.trainer, self.trainer.train_dataloader
        batches = self.batches_per_epoch()
        per_epoch = None if batches is None else ceil(batches / (self.accumulation or 1))
        ends = [trainer.max_steps] if trainer.max_steps > 0 else []
        if self.several_passes:  # There, max_steps counts the steps of every optimizer.
            ends = [end // len(self.optimizers) for end in ends if self.optimizers]
        epochs = None if trainer.max_epochs in (-1, _DEFAULT_MAX_EPOCHS) else trainer.max_epochs
        if per_epoch and epochs:
            ends.append(epochs * per_epoch)
        may_stop = any(is_named(each, "EarlyStopping", "Timer") for each in trainer.callbacks)
        batch_size = getattr(loader, "batch_size", None)
        clips = bool(trainer.gradient_clip_val)
        by_hand = self.several_passes or _overrides(self.model, "configure_gradient_clipping")
        by_norm = clips and not by_hand and trainer.gradient_clip_algorithm != "value"
        return Plan(
            steps=min(ends) if ends and not may_stop else None,
            most_steps=min(ends, default=None),
            epochs=epochs,
            steps_per_epoch=per_epoch,
            batch_size=batch_size,
            last_batch_size=_last_batch_size(loader, batches),
            dataset_size=batches * batch_size if batch_size and batches else None,
            clip_norm=float(trainer.gradient_clip_val) if by_norm else None,
            clips_otherwise=not by_norm and not self.several_passes and (clips or by_hand),
            repeats_on_purpose=bool(trainer.overfit_batches),
        )

    def schedulers(self) -> list[tuple[Any, str, int, str | None]]:
        by_hand = self.several_passes or _overrides(self.model, "lr_scheduler_step")
        return [
            (each.scheduler, "manual" if by_hand else each.interval, each.frequency, each.monitor)
            for each in self.trainer.lr_scheduler_configs
        ]

    def choosers(self) -> list[tuple[str, str, str]]:
        return [
            (type(each).__name__, each.monitor, each.mode)
            for each in self.trainer.callbacks
            if is_named(each, "ModelCheckpoint", "EarlyStopping") and each.monitor
        ]

    def attendants(self) -> dict[str, object]:
        kinds = {type(each): each for each in self.trainer.callbacks}
        return {k.__name__: each for k, each in kinds.items() if "lightning" not in k.__module__}

    def validates_by(self, epochs: int) -> bool:
        trainer = self.trainer
        spacing = trainer.check_val_every_n_epoch
        is_by_epochs = spacing and isinstance(trainer.val_check_interval, float)
        has_batches = self.evaluates and any(trainer.num_val_batches)
        # The first may be what a resume had left of it, and the latest may have been cut short.
        return bool(has_batches and is_by_epochs and epochs > spacing + 1)

    def loader(self) -> Any:
        return self.trainer.train_dataloader

    def batches_per_epoch(self) -> int | None:
        batches = self.trainer.num_training_batches
        return int(batches) if isfinite(batches) else None

    def metric(self, name: str) -> float | None:
        value = self.trainer.callback_metrics.get(name)
        return None if value is None else float(value)

    def step_logs(self) -> dict[str, Tensor]:
        return training_totals(self.trainer) if shows_logged_values(self.trainer) else {}

    def sandbox(self, share_weights: bool = False) -> Sandbox:
        optimizers = self.backend.optimizers_for_a_copy(self.optimizers, share_weights)
        sandbox = TrainerSandbox(self.trainer, optimizers, self.backend.scaler, share_weights)
        self.backend.detach_copy(sandbox.model)
        return sandbox

    def describe_for_replay(self) -> LoopState:
        module: Any = self.model
        names = ("precision", "accumulate_grad_batches", *PROGRESS)
        settings = {"trainer": {name: getattr(self.trainer, name) for name in names}}
        state = LoopState(settings, toggled_off(module), None if module.hparams_initial else {})
        is_logged, argument = hyperparameter_options(module)
        if is_logged:
            given = module.hparams_initial.items()
            state.hyperparameters = {k: v for k, v in given if not str(k).startswith("_")}
            state.argument = (argument, type(module.hparams)) if argument else None
        return state
