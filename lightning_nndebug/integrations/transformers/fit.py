"""What transformers' Trainer can tell about its fit."""

from collections.abc import Iterable, Mapping, Sized
from math import ceil
from pathlib import Path
from typing import Any

import torch.nn.functional as F
from torch import Tensor, nn
from torch.optim import Optimizer

from lightning_nndebug.backends.private import unwrap_module
from lightning_nndebug.backends.select import backend_for, is_named
from lightning_nndebug.core.fit import Fit
from lightning_nndebug.core.run import Plan
from lightning_nndebug.integrations.transformers import private
from lightning_nndebug.integrations.transformers.sandbox import sandbox_of
from lightning_nndebug.integrations.transformers.trackers import reporting_callbacks
from lightning_nndebug.sandbox.run import Sandbox
from lightning_nndebug.storage.folders import FOLDER

# These update each layer during backward, and leave the Trainer's own step nothing to do.
_UPDATING_IN_BACKWARD = "LayerWiseDummyOptimizer", "Lomo", "AdaLomo"
_ON_A_METRIC = "ReduceLROnPlateau", "GreedyLR"
_IGNORED = -100
# push_to_hub uploads all of the output folder but for what begins with an underscore.
_NOT_PUSHED = "_local"


def _optimizers(trainer: Any) -> list[Optimizer]:
    optimizer = trainer.optimizer
    while is_named(optimizer, "AcceleratedOptimizer"):
        optimizer = optimizer.optimizer
    return [] if is_named(optimizer, *_UPDATING_IN_BACKWARD) else [optimizer]


def _length(source: Any) -> int | None:
    try:
        return len(source) if isinstance(source, Sized) else None
    except TypeError:  # A loader has the method also if its data set has none.
        return None


def _is_causal(modules: Iterable[nn.Module]) -> bool:
    from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

    outermost = next((module for module in modules if is_named(module, "PreTrainedModel")), None)
    return type(outermost).__name__ in MODEL_FOR_CAUSAL_LM_MAPPING_NAMES.values()


class TransformersFit(Fit):
    """Built once the Trainer has prepared its model, optimizer and loader.

    Attributes:
        items_in_window: The labels in the current window, by which the model divides its loss.
        evaluated: The latest value of each metric.
    """

    def __init__(self, trainer: Any) -> None:
        self.trainer, args = trainer, trainer.args
        optimizers, scaler = _optimizers(trainer), trainer.accelerator.scaler
        backend = backend_for(trainer.model_wrapped, optimizers, scaler, args.world_size > 1)
        backend.is_configured_by_loop = True
        super().__init__(unwrap_module(trainer.model), optimizers, backend)
        self.accumulation = self.loss_factor = args.gradient_accumulation_steps
        self.evaluates = args.eval_strategy != "no"
        self.log_every_n_steps = self._steps_between_logs() if reporting_callbacks(trainer) else 0
        self.items_in_window: Any = None
        self.evaluated: dict[str, float] = {}
        root = Path(private.output_dir(trainer))
        self.folder = (root / _NOT_PUSHED if args.push_to_hub else root) / FOLDER

    def steps_per_epoch(self) -> int | None:
        batches = _length(self.loader())
        return ceil(batches / (self.accumulation or 1)) if batches else None

    def _steps_between_logs(self) -> int:
        state, strategy = self.trainer.state, self.trainer.args.logging_strategy
        if strategy == "epoch":
            return self.steps_per_epoch() or state.max_steps
        return int(state.logging_steps) if strategy == "steps" else 0

    def settings(self) -> dict[str, Any]:
        trainer = self.trainer
        return {
            "model": type(self.model).__name__,
            "optimizers": [track.kind for track in self.run.tracks],
            "strategy": type(trainer).__name__,
            "device": self.device.type,
            "world_size": self.backend.world_size,
            "precision": str(trainer.accelerator.mixed_precision),
            "gradient_accumulation_steps": self.accumulation,
            "max_grad_norm": trainer.args.max_grad_norm,
            "max_steps": trainer.state.max_steps,
        }

    def plan(self) -> Plan:
        trainer, args, loader = self.trainer, self.trainer.args, self.loader()
        size, batches = private.batch_size(trainer), _length(loader)
        rows = _length(getattr(loader, "dataset", None))
        # Several processes fill their last batches up.
        rest = rows - (batches - 1) * size if rows and batches and args.world_size == 1 else 0
        callbacks = private.callbacks_of(trainer)
        may_stop = any(is_named(each, "EarlyStoppingCallback") for each in callbacks)
        return Plan(
            steps=None if may_stop else trainer.state.max_steps,
            most_steps=trainer.state.max_steps,
            epochs=None if args.max_steps > 0 else ceil(args.num_train_epochs),
            steps_per_epoch=self.steps_per_epoch(),
            batch_size=size,
            last_batch_size=rest if 0 < rest < size else None,
            dataset_size=batches * size if batches else None,
            clip_norm=float(args.max_grad_norm) if args.max_grad_norm > 0 else None,
        )

    def _best_metric(self) -> str | None:
        name = self.trainer.args.metric_for_best_model
        return name and "eval_" + name.removeprefix("eval_")

    def schedulers(self) -> list[tuple[Any, str, int, str | None]]:
        scheduler = getattr(self.trainer.lr_scheduler, "scheduler", self.trainer.lr_scheduler)
        if not (self.optimizers and hasattr(scheduler, "optimizer")):
            return []
        if is_named(scheduler, *_ON_A_METRIC):  # It steps after each evaluation.
            return [(scheduler, "manual", 1, self._best_metric())]
        return [(scheduler, "step", 1, None)]

    def choosers(self) -> list[tuple[str, str, str]]:
        name, mode = self._best_metric(), "max" if self.trainer.args.greater_is_better else "min"
        return [("TrainingArguments", name, mode)] if name else []

    def attendants(self) -> dict[str, object]:
        kinds = {type(each): each for each in private.callbacks_of(self.trainer)}
        stock = "transformers.", "trl.", "lightning_nndebug."
        return {k.__name__: each for k, each in kinds.items() if not k.__module__.startswith(stock)}

    def loader(self) -> Any:
        return self.trainer.callback_handler.train_dataloader

    def metric(self, name: str) -> float | None:
        return self.evaluated.get(name)

    def token_labels(self, batch: Mapping[str, Tensor]) -> Tensor | None:
        """TRL's SFT and label smoothing shift a causal model's labels by one, as it would."""
        trainer, labels = self.trainer, batch.get("['labels']")
        source = getattr(trainer.compute_loss, "__module__", None)
        smooths = source == "transformers.trainer" and trainer.label_smoother is not None
        if not (smooths or source == "trl.trainer.sft_trainer") or trainer.compute_loss_func:
            return None
        if labels is None or labels.ndim != 2 or not _is_causal(self.modules.values()):
            return None
        return batch.get("['shift_labels']", F.pad(labels[:, 1:], (0, 1), value=_IGNORED))

    def sandbox(self, share_weights: bool = False) -> Sandbox:
        optimizers = self.backend.optimizers_for_a_copy(self.optimizers, share_weights)
        items = self.items_in_window
        sandbox = sandbox_of(self.trainer, self.model, optimizers, items, share_weights)
        self.backend.detach_copy(sandbox.model)
        return sandbox
