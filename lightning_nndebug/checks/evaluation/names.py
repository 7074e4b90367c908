"""What the name of a logged value says about it."""

import re
from typing import Literal

_LOWER_IS_BETTER = {
    "loss", "err", "error", "mse", "rmse", "mae", "mape", "smape",
    "nll", "ppl", "perplexity", "wer", "cer",
}  # fmt: skip
_HIGHER_IS_BETTER = {
    "acc", "accuracy", "f1", "auc", "auroc", "iou", "miou", "dice", "precision", "recall",
    "map", "r2", "psnr", "ssim", "bleu", "reward",
}  # fmt: skip
_SCORES = {
    "acc": "accuracy", "accuracy": "accuracy", "f1": "F1", "precision": "precision",
    "recall": "recall", "dice": "Dice", "iou": "IoU", "miou": "IoU", "jaccard": "IoU",
}  # fmt: skip
_NO_SCORE = {"loss", "best", "max", "min", "std", "var", "average", "at", "train", "step"}
_STAGES = {"val", "valid", "validation", "test", "eval", "dev", "epoch", "dataloader", "idx"}


def words(name: str) -> set[str]:
    spaced = re.sub("(?<=[a-z0-9])(?=[A-Z][a-z0-9])", " ", name)
    return set(re.findall("[a-z0-9]+", spaced.lower()))


def better_when(name: str) -> Literal["min", "max"] | None:
    """None if the name does not tell."""
    said = words(name)
    lower = bool(said & _LOWER_IS_BETTER)
    higher = bool(said & _HIGHER_IS_BETTER) and "loss" not in said  # A dice loss is a loss.
    if lower == higher or said & {"neg", "negative", "minus", "gap", "std"} or name.startswith("-"):
        return None
    return "min" if lower else "max"


def score_named(name: str) -> str | None:
    """The standard score that the name stands for."""
    said = words(name)
    kinds = {_SCORES[word] for word in said & _SCORES.keys()}
    return kinds.pop() if len(kinds) == 1 and not said & _NO_SCORE and "@" not in name else None


def is_bare(name: str) -> bool:
    """Whether it says no more than the score and the stage, unlike ``val_knn_acc``."""
    return words(name.partition("/dataloader_idx_")[0]) <= _STAGES | _SCORES.keys()
