"""Does a next-step model see its own target?

If the targets are a tensor of the batch shifted in time, change that tensor at one position.
The prediction of the value at that position must stay as it was.
"""

from collections.abc import Iterator
from math import prod
from typing import NamedTuple

import torch
from torch import Tensor

from lightning_nndebug.backends.batch import tensors
from lightning_nndebug.checks.loss.probes import supervised
from lightning_nndebug.checks.preflight.perturb import UNSEEN_PART, Experiment, changed
from lightning_nndebug.checks.preflight.rules import Leak
from lightning_nndebug.core.criteria import Criterion
from lightning_nndebug.errors import Unavailable

_MOST_MATCHED = 2**22


class _Alignment(NamedTuple):
    """Along ``axis``, the target at ``t`` is batch tensor number ``leaf`` at ``t + shift``."""

    leaf: int
    axis: int
    shift: int
    shape: tuple[int, ...]
    counted: Tensor


def _alignments(criterion: Criterion, leaves: list[Tensor]) -> Iterator[_Alignment]:
    target = criterion.target
    for position in sorted(criterion.input_leaves - {-1}):
        leaf = leaves[position]
        if leaf.ndim < 2 or leaf.numel() > _MOST_MATCHED:
            continue
        for axis, length in enumerate(leaf.shape):
            others = prod(leaf.shape) // length
            kept = target.numel() // others
            if length < 3 or target.numel() % others or kept not in (length, length - 1):
                continue
            shape = (*leaf.shape[:axis], kept, *leaf.shape[axis + 1 :])
            arranged, counted = target.reshape(shape), criterion.counted.reshape(shape)
            for shift in (1, 0):
                span = min(kept, length - shift)
                wanted, mask = (t.narrow(axis, 0, span) for t in (arranged, counted))
                source = leaf.narrow(axis, shift, span).to(target)
                # Padding and constant data match at any shift, so the values must also vary.
                varies = (source != source.roll(1, axis))[mask].float().mean() > 0.1
                if varies and (wanted == source)[mask].float().mean() > 0.99:
                    yield _Alignment(position, axis, shift, shape, mask)
                    break


def is_time_major(experiment: Experiment) -> bool:
    """Whether each row's target is the next row, so that the rows are moments and not samples."""
    leaves = tensors(experiment.batch)
    found = {
        (aligned.axis, aligned.shift)
        for criterion in supervised(experiment.forward)
        for aligned in _alignments(criterion, leaves)
    }
    return (0, 1) in found and (1, 1) not in found


def _replace(leaf: Tensor, axis: int, position: int) -> None:
    """Put other valid values at one position: those from just before it."""
    # Unsigned tokens have few operators of their own.
    wide = leaf.clone() if leaf.is_floating_point() else leaf.to(torch.long, copy=True)
    original, first, second = (wide.select(axis, position - distance) for distance in range(3))
    leaf.select(axis, position).copy_(torch.where(first != original, first, second))


def _responding(criterion: Criterion, other: Criterion, aligned: _Alignment) -> Tensor | None:
    """Per position in time, whether any counted prediction changed."""
    mask = changed(criterion.prediction, other.prediction)
    if mask is None:
        return None
    mask = mask.any(1) if criterion.has_labels else mask
    if mask.numel() != prod(aligned.shape):
        return None
    mask = mask.reshape(aligned.shape).narrow(aligned.axis, 0, aligned.counted.shape[aligned.axis])
    return (mask & aligned.counted).movedim(aligned.axis, 0).flatten(1).any(1)


def find_future_leak(experiment: Experiment) -> Leak | None:
    leaves = tensors(experiment.batch)
    criteria = supervised(experiment.forward)
    if not criteria:
        raise Unavailable("no target from the batch was seen in the loss")
    for number, criterion in enumerate(criteria):
        for aligned in _alignments(criterion, leaves):
            # Unshifted, only tokens can be a next-step task: the rest are autoencoders.
            if aligned.shift == 0 and (not criterion.has_labels or aligned.axis > 1):
                continue
            for position in _positions(aligned):
                if leak := _test(experiment, number, aligned, position):
                    return leak
    return None


def _positions(aligned: _Alignment) -> list[int]:
    """Two neighbours, since one may end a packed document, a patch or an attention window."""
    used = aligned.counted.movedim(aligned.axis, 0).flatten(1).any(1).nonzero().flatten().tolist()
    # The last value of a sequence is often a target only, so stay clear of it.
    middle = len(used) // 2
    return [used[middle], used[middle - 1]] if len(used) > 2 else used[:1]


def _test(experiment: Experiment, number: int, aligned: _Alignment, position: int) -> Leak | None:
    criterion = supervised(experiment.forward)[number]
    leaf = tensors(experiment.batch)[aligned.leaf]
    start = position + aligned.shift
    edited = leaf.clone()
    variant = [edited if tensor is leaf else tensor for tensor in experiment.batch]
    _replace(edited, aligned.axis, start)
    others = supervised(experiment.run(variant)[0])
    responding = _responding(criterion, others[number], aligned) if number < len(others) else None
    if responding is not None and not responding.any() and experiment.has_unseen_part:
        raise Unavailable(UNSEEN_PART)
    if responding is None or not responding[position]:
        return None
    experiment.require_conclusive()
    if experiment.forward.lineage.draws_latent:
        raise Unavailable("a sampled latent may carry the whole sequence, as in a VAE")
    lookups = experiment.forward.lineage.lookups
    shapes = {shape for sources, shape in lookups if aligned.leaf in sources}
    if sum(len(shape) == leaf.ndim and 1 not in shape for shape in shapes) > 1:
        raise Unavailable("the tokens are embedded twice, as in a sequence autoencoder")
    if aligned.shift == 0:
        before, after = responding[:position], responding[position + 1 :]
        return Leak(None, shift=0) if position > 0 and not before.any() and after.any() else None
    lengths = leaf.shape[aligned.axis], leaf.shape[aligned.axis] - 1
    for output, (mask,) in experiment.responses(variant):
        axes = [axis for axis, length in enumerate(mask.shape) if length in lengths]
        if axes and all(mask.narrow(axis, 0, start).any() for axis in axes):
            return Leak(output.name, aligned.shift)
    return Leak(None, aligned.shift)
