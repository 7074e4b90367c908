"""The standard scores under each of their usual conventions, from sums that add up over rows.

Each function gives one value for each convention along the last axis, the commonest first, and
keeps any leading axes.
"""

import numpy as np

# The weights of true positives, false positives and false negatives under the fraction's line.
_DENOMINATORS = {
    "precision": (1, 1, 0), "recall": (1, 0, 1), "IoU": (1, 1, 1),
    "F1": (1, 0.5, 0.5), "Dice": (1, 0.5, 0.5),
}  # fmt: skip
AVERAGES = 9  # The conventions that come before the scores of single classes.
OF_COUNTS = ("accuracy", "specificity", *_DENOMINATORS)
KINDS = {
    "counts": OF_COUNTS, "counts at 0.5": OF_COUNTS,
    "errors": ("MSE", "RMSE", "MAE", "MAPE", "R²"), "losses": ("loss", "perplexity"),
}  # fmt: skip
# The same sums, had the predictions and the targets changed places.
SWAPPED = {"counts": [0, 2, 1, 3], "errors": [0, 1, 2, 4, 3, 7, 8, 5, 6]}


def _ratio(above: np.ndarray, below: np.ndarray) -> np.ndarray:
    return above / np.maximum(below, np.finfo(float).tiny)


def two_classes(counts: np.ndarray) -> np.ndarray:
    """For one label: a hit for one class is a true negative for the other."""
    return np.concatenate([counts[..., ::-1], counts], -2)


def _of_counts(kind: str, counts: np.ndarray, is_multilabel: bool) -> np.ndarray:
    """From true positives, false positives, false negatives and true negatives, for each class."""
    hits, false, missed, rest = np.moveaxis(counts, -1, 0)
    if kind == "accuracy":
        above, below = (hits + rest, counts.sum(-1)) if is_multilabel else (hits, hits + missed)
    elif kind == "specificity":
        above, below = rest, rest + false
    else:
        above, below = hits, counts[..., :-1] @ np.array(_DENOMINATORS[kind])
    each, support = _ratio(above, below), hits + missed
    occurs, all_classes = support + false > 0, np.ones_like(hits)
    foreground = all_classes.copy()
    foreground[..., 0] = is_multilabel
    micro = [_ratio((above * w).sum(-1), (below * w).sum(-1)) for w in (all_classes, foreground)]
    weights = occurs, all_classes, support > 0, support, occurs * foreground, foreground
    macro = [_ratio((each * w).sum(-1), w.sum(-1)) for w in weights]
    macro.append(np.where(below > 0, each, 1).mean(-1))  # A class that is absent counts as right.
    is_binary = counts.shape[-2] == 2 and kind != "accuracy"
    usual = [micro[1], micro[0]] if is_binary else micro
    return np.concatenate([np.stack([*usual, *macro], -1), each], -1)


def _of_errors(kind: str, errors: np.ndarray) -> np.ndarray:
    """Over all columns, and the mean of the columns' own.

    Args:
        errors: For each column the count, the squared and the absolute error, that relative to the
            target and to the prediction, and for each of those two its sum and that of its squares.
    """
    sums = np.concatenate([errors.sum(-2, keepdims=True), errors], -2)
    count, squared, absolute, relative, _, total, squares, *_ = np.moveaxis(sums, -1, 0)
    if kind == "R²":
        each = 1 - _ratio(squared, squares - total**2 / count)
    else:
        above = {"MAE": absolute, "MAPE": relative}.get(kind, squared)
        each = (above / count) ** (0.5 if kind == "RMSE" else 1)
    return np.stack([each[..., 0], each[..., 1:].mean(-1)], -1)


def scores(kind: str, sums: np.ndarray, is_multilabel: bool = False) -> np.ndarray:
    with np.errstate(all="ignore"):
        if kind in OF_COUNTS:
            return _of_counts(kind, sums, is_multilabel)
        if kind in KINDS["errors"]:
            return _of_errors(kind, sums)
        mean = _ratio(sums[..., :1], sums[..., 1:])
        return np.exp(mean) if kind == "perplexity" else mean
