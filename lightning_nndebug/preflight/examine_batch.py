"""Describes the tensors of a batch."""

from typing import Any

import torch
from torch import Tensor

from lightning_nndebug.measure.batch import named_tensors, row_count
from lightning_nndebug.measure.criteria import Criterion
from lightning_nndebug.preflight.examine_operands import dtype_name
from lightning_nndebug.preflight.examine_result import BatchTensor
from lightning_nndebug.preflight.tables import cell

_SAMPLES = 5
_VALUES_PER_SAMPLE = 4
_ROLES = {(True, False): "input", (False, True): "target", (True, True): "both"}


def _statistics(tensor: Tensor) -> list[float]:
    if tensor.is_meta or tensor.is_complex():
        return []
    values = tensor.cpu().double()
    values = values[values.isfinite()]
    if not len(values):
        return []
    span = [float(end) if tensor.is_floating_point() else int(end) for end in values.aminmax()]
    return [*span, float(values.mean()), float(values.std(correction=0))]


def describe_batch(batch: Any, inputs: set[int], targets: set[int]) -> list[BatchTensor]:
    """``inputs`` and ``targets`` are positions among the batch's tensors."""
    return [
        BatchTensor(
            name,
            _ROLES.get((position in inputs, position in targets)),
            tuple(tensor.shape),
            dtype_name(tensor),
            str(tensor.device),
            *_statistics(tensor),
        )
        for position, (name, tensor) in enumerate(named_tensors(batch, "batch"))
    ]


def non_finite_tensors(batch: Any) -> list[str]:
    found = named_tensors(batch, "batch")
    return [name for name, tensor in found if not tensor.is_meta and not tensor.isfinite().all()]


def first_samples(batch: Any, targets: set[int]) -> dict[str, list[str]]:
    """The first values of the first samples, with the targets in the last columns."""
    found = list(enumerate(named_tensors(batch, "batch")))
    found.sort(key=lambda pair: pair[0] in targets)
    readable = [(name, t) for _, (name, t) in found if t.ndim and not t.is_meta]
    rows = row_count(batch) or (len(readable[-1][1]) if readable else 0)
    return {
        name: [_start_of(sample) for sample in tensor[:_SAMPLES]]
        for name, tensor in readable
        if len(tensor) == rows
    }


def _start_of(sample: Tensor) -> str:
    values = sample.flatten()
    more = " ..." if len(values) > _VALUES_PER_SAMPLE else ""
    return " ".join(map(cell, values[:_VALUES_PER_SAMPLE].tolist())) + more


def class_counts(criterion: Criterion | None) -> dict[int, int]:
    """How often each class is the target, for a loss that classifies."""
    if criterion is None or not criterion.classes:
        return {}
    target = criterion.target
    if not criterion.is_elementwise and target.shape == criterion.prediction.shape:
        labels = target.float().argmax(min(1, target.ndim - 1)).flatten()
    else:
        labels = target[criterion.counted].float()
        if not torch.equal(labels, labels.round()):
            return {}
    classes, counts = labels.long().unique(return_counts=True)
    return dict(zip(classes.tolist(), counts.tolist(), strict=True))
