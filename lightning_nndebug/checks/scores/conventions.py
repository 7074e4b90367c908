"""The standard scores under each of their usual conventions, from counts per class."""

import numpy as np

# The weights of true positives, false positives and false negatives under the fraction's line.
_DENOMINATORS = {
    "precision": (1, 1, 0), "recall": (1, 0, 1), "IoU": (1, 1, 1),
    "F1": (1, 0.5, 0.5), "Dice": (1, 0.5, 0.5),
}  # fmt: skip
KINDS = ("accuracy", *_DENOMINATORS)


def _ratio(above: np.ndarray, below: np.ndarray) -> np.ndarray:
    return above / np.maximum(below, np.finfo(float).tiny)


def scores(kind: str, counts: np.ndarray, is_multilabel: bool) -> np.ndarray:
    """One value for each convention, the commonest first.

    Args:
        counts: True positives, false positives, false negatives and true negatives along the last
            axis, and the classes or labels along the one before. Further axes are kept.
    """
    hits, false, missed, rest = np.moveaxis(counts, -1, 0)
    if kind == "accuracy":
        above, below = (hits + rest, counts.sum(-1)) if is_multilabel else (hits, hits + missed)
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
