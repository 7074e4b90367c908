"""The scores that take all rows at once: areas under curves, top-k, and other thresholds."""

from collections.abc import Callable, Collection

import numpy as np
import torch
from torch import Tensor
from torchmetrics.functional.classification import binary_auroc, binary_average_precision

from lightning_nndebug.checks.scores.conventions import OF_COUNTS, scores, two_classes
from lightning_nndebug.checks.scores.recount import BATCH_MEAN, HARD, LAST_BATCH, Reading
from lightning_nndebug.recording.patches import muted_warnings

_AREAS: dict[str, Callable[..., Tensor]] = {
    "AUROC": binary_auroc,
    "average precision": binary_average_precision,
}
_TOP_K = 2, 3, 5, 10
_CUTS = torch.linspace(0.02, 0.98, 49)
_MOST_LABELS, _MOST_BATCHES = 128, 256


def _areas(area: Callable[..., Tensor], chances: Tensor, truth: Tensor) -> np.ndarray:
    """The mean over the labels that occur, over all, by their rows, and of all as one."""
    pairs = zip(chances.T, truth.T, strict=True)
    each = np.array([float(area(*pair, validate_args=False)) for pair in pairs])
    if len(each) == 1:
        return each
    support, pooled = truth.sum(0).numpy(), area(chances.flatten(), truth.flatten())
    weights = support > 0, np.ones_like(each), support
    return np.array([*(w @ each / max(w.sum(), 1) for w in weights), float(pooled), *each])


def _area(kind: str, chances: Tensor, truth: Tensor, sizes: list[int]) -> Reading:
    area, several = _AREAS[kind], chances.shape[1] > 1
    hard = chances == chances.amax(1, keepdim=True) if several else chances > 0.5
    slips = {HARD: [_areas(area, hard.float(), truth)[:1]]}
    if not several and 1 < len(sizes) <= _MOST_BATCHES:
        batches = zip(chances.split(sizes), truth.split(sizes), strict=True)
        each = np.stack([_areas(area, *batch) for batch in batches])
        slips |= {BATCH_MEAN: [np.average(each, 0, sizes), each.mean(0)], LAST_BATCH: [each[-1]]}
    return Reading(_areas(area, chances, truth), [], slips)


def _at_each_cut(chances: Tensor, truth: Tensor) -> np.ndarray:
    said, truth = chances > _CUTS, truth.bool()
    counts = [said & truth, said & ~truth, ~said & truth, ~said & ~truth]
    return two_classes(torch.stack([each.sum(0) for each in counts], 1)[:, None].double().numpy())


def ranked(
    kinds: Collection[str], kept: list[tuple[Tensor, Tensor, list[int]]], has_classes: bool
) -> dict[str, Reading]:
    """The readings of these kinds. For one that counts answers, only its further fair values."""
    outputs, targets, parts = zip(*kept, strict=True)
    output, target, sizes = torch.cat(outputs), torch.cat(targets), [n for p in parts for n in p]
    found: dict[str, Reading] = {}
    width = output.shape[1]
    if not output.isfinite().all() or (has_classes and (target.min() < 0 or target.max() >= width)):
        return found
    is_raw = bool((output < 0).any() or (output > 1).any())
    if has_classes:
        chances = output.softmax(1) if is_raw else output
        truth = target[:, None] == torch.arange(width)
        ranks = (output > output[truth][:, None]).sum(1)
        top = np.array([(ranks < k).double().mean() for k in _TOP_K])
        found["accuracy"] = Reading(top, [top], {})
        chances, truth = (side[:, int(width == 2) :] for side in (chances, truth))
    else:
        chances, truth = output.sigmoid() if is_raw else output, target == 1
    if chances.shape[1] == 1:
        counts = _at_each_cut(chances, truth)
        for kind in set(kinds).intersection(OF_COUNTS):
            each = scores(kind, counts)
            found[kind] = Reading(each[0], [each.ravel()], {})
    with muted_warnings():
        for kind in _AREAS.keys() & kinds if width <= _MOST_LABELS else ():
            found[kind] = _area(kind, chances, truth.long(), sizes)
    return found
