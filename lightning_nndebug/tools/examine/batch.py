"""Describes the tensors of a batch."""

from typing import Any

import torch
from torch import Tensor

from lightning_nndebug.backends.batch import of_any_layout, row_count
from lightning_nndebug.backends.values import computable, is_dense, readable_values, values_of
from lightning_nndebug.core.criteria import Criterion
from lightning_nndebug.output.table import cell
from lightning_nndebug.tools.examine.operands import dtype_name
from lightning_nndebug.tools.examine.result import BatchTensor

_SAMPLES = 5
_VALUES_PER_SAMPLE = 4
_ROLES = {(True, False): "input", (False, True): "target", (True, True): "both"}


def shape_of(tensor: Tensor) -> tuple[int, ...]:
    """Of a nested tensor, with -1 where its samples differ."""
    if not tensor.is_nested:
        return tuple(tensor.shape)
    shapes = [sample.shape for sample in tensor.detach().unbind()]
    axes = zip(*shapes, strict=True)
    return len(shapes), *(sizes[0] if len(set(sizes)) == 1 else -1 for sizes in axes)


def _by_position(batch: Any) -> list[tuple[str, Tensor]]:
    """In the order in which the lineage numbers them."""
    return sorted(of_any_layout(batch, "batch"), key=lambda pair: not is_dense(pair[1]))


def _statistics(tensor: Tensor) -> list[float]:
    values = readable_values(tensor)
    if values is None or values.is_complex():
        return []
    kind = float if values.is_floating_point() else int
    values = values.cpu().double()
    values = values[values.isfinite()]
    if not len(values):
        return []
    span = [kind(end) for end in values.aminmax()]
    return [*span, float(values.mean()), float(values.std(correction=0))]


def describe_batch(batch: Any, inputs: set[int], targets: set[int]) -> list[BatchTensor]:
    """``inputs`` and ``targets`` are positions among the batch's tensors."""
    return [
        BatchTensor(
            name,
            _ROLES.get((position in inputs, position in targets)),
            shape_of(tensor),
            dtype_name(tensor),
            str(tensor.device),
            *_statistics(tensor),
        )
        for position, (name, tensor) in enumerate(_by_position(batch))
    ]


def non_finite_tensors(batch: Any) -> list[str]:
    found = ((name, values_of(tensor)) for name, tensor in _by_position(batch))
    return [name for name, v in found if v is not None and not computable(v).isfinite().all()]


def first_samples(batch: Any, targets: set[int]) -> dict[str, list[str]]:
    """The first values of the first samples, with the targets in the last columns."""
    found = list(enumerate(_by_position(batch)))
    found.sort(key=lambda pair: pair[0] in targets)
    readable = [(name, t) for _, (name, t) in found if t.ndim]
    rows = row_count(batch) or (readable[-1][1].size(0) if readable else 0)
    columns = {name: _leading(tensor) for name, tensor in readable if tensor.size(0) == rows}
    count = min(map(len, filter(None, columns.values())), default=0)
    return {name: [*map(_start_of, found[:count])] for name, found in columns.items() if found}


def _leading(tensor: Tensor) -> list[Tensor]:
    if tensor.is_nested:
        return list(tensor.detach().unbind()[:_SAMPLES])
    values = readable_values(tensor)
    return [] if values is None else list(values[:_SAMPLES])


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
