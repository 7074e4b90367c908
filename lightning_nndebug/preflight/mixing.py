"""Does one sample change another's output?

Change the even samples, then the odd ones. If samples are independent, no output element responds
both times. That holds for any layout of the outputs, so none has to be guessed.
"""

from typing import Any

import torch
from torch import Tensor

from lightning_nndebug.errors import Unavailable
from lightning_nndebug.facts.run import Leak
from lightning_nndebug.measure.batch import map_tensors, row_count, tensors
from lightning_nndebug.measure.forward import ForwardPass
from lightning_nndebug.measure.objective import supervised
from lightning_nndebug.preflight.future import is_time_major
from lightning_nndebug.preflight.perturb import Experiment, changed
from lightning_nndebug.preflight.trace import Output


def _swapped(batch: Any, axis: int, count: int, parity: int) -> Any:
    """Every second sample replaced by its neighbour, so that the batch stays valid."""
    order = torch.arange(count)
    # The last one counts as odd, or a batch that is flipped would keep each sample's parity.
    is_odd = (order % 2 == 1) | (order == count - 1)
    order = (order + (is_odd == bool(parity))) % count

    def swap(tensor: Tensor) -> Tensor:
        along = axis if tensor.ndim > axis else 0
        is_samples = tensor.ndim > 0 and tensor.shape[along] == count
        return tensor.index_select(along, order.to(tensor.device)) if is_samples else tensor.clone()

    return map_tensors(batch, swap)


def _overlap(base: Tensor, even: Tensor, odd: Tensor, samples: int | None = None) -> bool:
    """Whether an element responds to both changes, or a row if there is one for each sample."""
    first, second = changed(base, even), changed(base, odd)
    if first is None or second is None:
        return False
    if base.ndim > 1 and len(base) == samples:
        first, second = first.flatten(1).any(1), second.flatten(1).any(1)
    return bool((first & second).any())


def _watched(forward: ForwardPass, outputs: list[Output]) -> list[Tensor]:
    """The last layer's output, and the prediction unless it relates samples on purpose."""
    last, rows = outputs[-1].value, row_count(forward.lineage.leaves)
    for criterion in supervised(forward)[:1]:
        prediction = criterion.prediction
        # Scores against the other samples, or against prototypes made with their labels.
        is_per_sample = (
            prediction.ndim == 2
            and len(prediction) == rows
            and prediction.shape[1] % rows not in (0, rows - 1)
            and criterion.input_leaves.isdisjoint(criterion.target_leaves)
        )
        if is_per_sample or prediction.numel() == last.numel():
            return [last, prediction]
    return [last]


def _is_reordered(forward: ForwardPass) -> bool:
    """Whether the loss gets the batch's targets in another order, as after sorting by length."""
    for criterion in supervised(forward):
        target = criterion.target.flatten()
        for position in criterion.target_leaves:
            leaf = forward.lineage.leaves[position].flatten().to(target)
            is_one_per_sample = len(leaf) == len(target) == row_count(forward.lineage.leaves)
            if is_one_per_sample and not leaf.equal(target) and leaf.msort().equal(target.msort()):
                return True
    return False


def _mixes(experiment: Experiment, variants: list[Any]) -> bool:
    passes = [(experiment.forward, experiment.outputs), *map(experiment.run, variants)]
    if any(_is_reordered(forward) for forward, _ in passes):
        raise Unavailable("the step puts the samples into another order")
    # Mixup, CutMix and per-batch standardisation relate the samples before the model sees them.
    entries = [[entry.values for entry in forward.lineage.entries] for forward, _ in passes]
    samples = row_count(experiment.batch) if experiment.is_cut else None
    if any(_overlap(base, even, odd, samples) for base, even, odd in zip(*entries, strict=False)):
        return False
    watched = [_watched(*one) for one in passes]
    if all(base.equal(even) for base, even, _ in zip(*watched, strict=False)):
        # The output may be read from a token that, along the wrong axis, never meets the input.
        return any((even & odd).any() for _, (even, odd) in experiment.responses(*variants))
    return any(_overlap(*values) for values in zip(*watched, strict=False))


def find_batch_mixing(experiment: Experiment) -> Leak | None:
    batch, size = experiment.batch, experiment.fit.history.plan.batch_size
    if len(experiment.fit.optimizers) > 1:
        raise Unavailable("a discriminator may relate samples on purpose")
    rows = row_count(batch)
    widths = {tensor.shape[1] for tensor in tensors(batch) if tensor.ndim > 1}
    width = widths.pop() if len(widths) == 1 else None
    if width is not None and is_time_major(experiment):
        axes = [(1, width)]
    elif rows is not None and (experiment.is_cut or rows == size):
        # Unless the batch size rules it out, the batch may be time-major: then try both axes.
        axes = [(0, rows)] + ([(1, width)] if width and size in (None, width) else [])
    elif size is not None and width == size:
        axes = [(1, size)]
    else:
        raise Unavailable("the batch is not a set of samples along one axis")
    if axes[0][1] < 3:
        raise Unavailable("the batch has under three samples")
    pairs = [[_swapped(batch, axis, count, parity) for parity in (0, 1)] for axis, count in axes]
    if not all(_mixes(experiment, variants) for variants in pairs):
        return None
    experiment.require_repeatable()
    if experiment.forward.lineage.counts_choices:
        raise Unavailable("the samples compete for the capacity of experts")
    culprits = (o.name for o, (even, odd) in experiment.responses(*pairs[0]) if (even & odd).any())
    where = next(culprits, None)
    return Leak(where) if _mixes_in_eval_too(experiment, pairs[0]) else None


def _mixes_in_eval_too(experiment: Experiment, variants: list[Any]) -> bool:
    """A hand-written batch normalisation mixes on purpose, and only in training."""
    experiment.sandbox.model.eval()
    try:
        experiment.forward, experiment.outputs = experiment.run(experiment.batch)
        return _mixes(experiment, variants)
    except Exception:  # Some models return no loss in eval mode.
        return True
