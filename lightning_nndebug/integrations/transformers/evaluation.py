"""Turns one run of the Trainer's ``evaluation_loop`` into events."""

from collections.abc import Mapping
from typing import Any

from torch import Tensor
from torch.utils.data import DataLoader

from lightning_nndebug.checks.evaluation.names import words
from lightning_nndebug.core.boundary import Boundary, contained
from lightning_nndebug.core.events import Evaluation, EvaluationBatch, Stage
from lightning_nndebug.core.monitor import Monitor

_OUTPUTS = "loss", "logits", "labels"


def stage_of(description: str | None, prefix: str) -> Stage | None:
    """None for the training set's own scores, whose rows would be taken for a leak.

    ``predict`` calls every data set a test, and is as often given the validation set.
    """
    if "train" in words(prefix):
        return None
    return "test" if "test" in words(prefix) and description != "Prediction" else "validation"


class EvaluationPass:
    """One data set's batches, and then the metrics: the loss and what ``compute_metrics`` gave."""

    def __init__(self, boundary: Boundary, monitor: Monitor, stage: Stage) -> None:
        self.boundary = boundary
        self._monitor, self._stage = monitor, stage
        self._batches = 0

    def prediction_step(self, step: Any, model: Any, inputs: Any, *args: Any, **kwargs: Any) -> Any:
        # A loss function of the user's, and label smoothing, pop the labels out of the inputs.
        data = dict(inputs) if isinstance(inputs, Mapping) else inputs
        batch = EvaluationBatch(data, self._batches, self._stage)
        self._batches += 1
        self.boundary.run(self._monitor.begin_evaluation_batch, batch)
        try:
            outputs = step(model, inputs, *args, **kwargs)
            batch.outputs = dict(zip(_OUTPUTS, outputs, strict=False))
            if isinstance(loss := batch.outputs["loss"], Tensor):
                batch.logged = lambda: {"loss": loss}
        finally:
            self.boundary.run(self._monitor.end_evaluation_batch, batch)
        return outputs

    @contained
    def end(self, loader: Any, metrics: Mapping[str, Any] | None) -> dict[str, float]:
        """Returns the metrics that are numbers."""
        logged = {k: float(v) for k, v in (metrics or {}).items() if isinstance(v, int | float)}
        self._monitor.end_evaluation(Evaluation(self._stage, logged, [_described(loader)]))
        return logged


def _described(loader: Any) -> Any:
    """Accelerate keeps the size of a batch and ``drop_last`` only in the loader's sampler."""
    batches: Any = getattr(loader, "batch_sampler", None)
    if not (hasattr(batches, "drop_last") and getattr(batches, "batch_size", None)):
        return loader
    size = loader.total_batch_size if hasattr(loader, "total_batch_size") else batches.batch_size
    return DataLoader(loader.dataset, size, drop_last=batches.drop_last)
