"""Does one sample change another's output?

Change one half of the samples, then the other. If samples are independent, no output element
responds both times. That holds for any layout of the outputs, so none has to be guessed.
"""

import random
from typing import Any, NamedTuple

import torch
from torch import Tensor

from lightning_nndebug.backends.batch import map_tensors, row_count, tensors
from lightning_nndebug.checks.loss.probes import supervised
from lightning_nndebug.checks.preflight.future import is_time_major
from lightning_nndebug.checks.preflight.outputs import Output
from lightning_nndebug.checks.preflight.perturb import Experiment, changed
from lightning_nndebug.checks.preflight.rules import Leak
from lightning_nndebug.core.forward import ForwardPass
from lightning_nndebug.errors import Unavailable

# An adaptive solver picks its steps for the whole batch, which moves each sample by this much.
_SOLVER_TOLERANCE = 1e-2


def _halves(count: int) -> Tensor:
    """Irregular, since a wrong view or a flip mixes samples at regular distances."""
    sides = [False, True] * (count // 2) + [True] * (count % 2)
    middle = sides[2:-1]
    random.Random(0).shuffle(middle)
    return torch.tensor([False, True, *middle, True])


def _swapped(batch: Any, axis: int, count: int, half: bool) -> Any:
    """Each sample of one half replaced by its neighbour, so that the batch stays valid."""
    order = (torch.arange(count) + (_halves(count) == half)) % count

    def swap(tensor: Tensor) -> Tensor:
        along = axis if tensor.ndim > axis else 0
        is_samples = tensor.ndim > 0 and tensor.shape[along] == count
        return tensor.index_select(along, order.to(tensor.device)) if is_samples else tensor

    return map_tensors(batch, swap)


class _Response(NamedTuple):
    """Which elements respond to one changed batch. None where the shape itself did.

    Attributes:
        entries: For the data as the first layers get it.
        outputs: For the last layer's output and the prediction.
        is_same: Whether those two stayed as they were, bit for bit.
    """

    entries: list[Tensor | None]
    outputs: list[Tensor | None]
    is_same: bool


def _overlap(one: Tensor | None, other: Tensor | None, samples: int | None = None) -> bool:
    """Whether an element responds to both changes, or a row if there is one for each sample."""
    if one is None or other is None:
        return False
    if one.ndim > 1 and len(one) == samples:
        one, other = one.flatten(1).any(1), other.flatten(1).any(1)
    return bool((one & other).any())


def _watches_prediction(experiment: Experiment) -> bool:
    """Not one that relates samples on purpose."""
    last, rows = experiment.outputs[-1].value, row_count(experiment.batch)
    for criterion in supervised(experiment.forward)[:1]:
        prediction = criterion.prediction
        if prediction.ndim == 2 and len(prediction) == rows:
            # Scores against the other samples.
            if prediction.shape[1] % rows in (0, rows - 1):
                return experiment.has_fixed_width(prediction) and prediction.shape == last.shape
            # Or against prototypes that are made with their labels.
            if criterion.input_leaves.isdisjoint(criterion.target_leaves):
                return True
        return prediction.numel() == last.numel()
    return False


def _watched(forward: ForwardPass, outputs: list[Output], with_prediction: bool) -> list[Tensor]:
    criteria = supervised(forward)[:with_prediction]
    return [outputs[-1].value, *(criterion.prediction for criterion in criteria)]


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


def _respond(experiment: Experiment, variant: Any, with_prediction: bool) -> _Response:
    """Only the masks are kept, since the logits of three passes may not fit."""
    forward, outputs = experiment.run(variant)
    if _is_reordered(forward) or _is_reordered(experiment.forward):
        raise Unavailable("the step puts the samples into another order")
    entries = zip(experiment.forward.lineage.entries, forward.lineage.entries, strict=False)
    base = _watched(experiment.forward, experiment.outputs, with_prediction)
    pairs = list(zip(base, _watched(forward, outputs, with_prediction), strict=False))
    return _Response(
        [changed(old.values, new.values) for old, new in entries],
        [changed(old, new, _SOLVER_TOLERANCE) for old, new in pairs],
        all(old.equal(new) for old, new in pairs),
    )


def _mixes(experiment: Experiment, variants: list[Any]) -> bool:
    with_prediction = _watches_prediction(experiment)
    one, other = (_respond(experiment, variant, with_prediction) for variant in variants)
    # Mixup, CutMix and per-batch standardisation relate the samples before the model sees them.
    samples = experiment.samples
    if any(_overlap(*masks, samples) for masks in zip(one.entries, other.entries, strict=False)):
        return False
    if not one.is_same:
        return any(_overlap(*masks) for masks in zip(one.outputs, other.outputs, strict=False))
    # The output may be read from a token that, along the wrong axis, never meets the input.
    responses = [masks for _, masks in experiment.responses(*variants)]
    if any(_overlap(first, second) for first, second in responses):
        return True
    if not (responses and any(mask.any() for mask in responses[-1])):
        raise Unavailable("the recorded output does not respond to the batch")
    return False


def find_batch_mixing(experiment: Experiment) -> Leak | None:
    batch, size = experiment.batch, experiment.fit.run.plan.batch_size
    if len(experiment.fit.optimizers) > 1:
        raise Unavailable("a discriminator may relate samples on purpose")
    rows = row_count(batch)
    widths = {tensor.shape[1] for tensor in tensors(batch) if tensor.ndim > 1}
    width = widths.pop() if len(widths) == 1 else None
    if width is not None and is_time_major(experiment):
        axes = [(1, width)]
    elif rows is not None and experiment.samples:
        # Unless the batch size rules it out, the batch may be time-major: then try both axes.
        axes = [(0, rows)] + ([(1, width)] if width and size in (None, width) else [])
    elif size is not None and width == size:
        axes = [(1, size)]
    else:
        raise Unavailable("the batch is not a set of samples along one axis")
    if min(count for _, count in axes) < 3:
        raise Unavailable("the batch has under three samples")
    pairs = [[_swapped(batch, axis, count, half) for half in (False, True)] for axis, count in axes]
    if not all(_mixes(experiment, variants) for variants in pairs):
        return None
    experiment.require_conclusive()
    if experiment.forward.lineage.counts_choices:
        raise Unavailable("the samples compete for the capacity of experts")
    responses = experiment.responses(*pairs[0])
    culprit = next((output for output, (one, other) in responses if _overlap(one, other)), None)
    # A hand-written BatchNorm and a mixup of features mix on purpose.
    if experiment.forward.depends_on_mode if culprit is None else culprit.depends_on_mode:
        raise Unavailable("the samples meet in code that is meant for training only")
    return Leak(None if culprit is None else culprit.name)
