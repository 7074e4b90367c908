"""What the name of a logged value says about it."""

import re
from typing import Literal

LOADER_SUFFIX = "/dataloader_idx_"
_SCORES = {
    "acc": "accuracy", "accuracy": "accuracy", "f1": "F1", "f1score": "F1", "fscore": "F1",
    "precision": "precision", "recall": "recall", "sensitivity": "recall", "tpr": "recall",
    "specificity": "specificity", "tnr": "specificity", "dice": "Dice", "dsc": "Dice",
    "iou": "IoU", "miou": "IoU", "jaccard": "IoU", "auc": "AUROC", "auroc": "AUROC", "roc": "AUROC",
    "auprc": "average precision", "aupr": "average precision", "r2": "R²",
    "mse": "MSE", "rmse": "RMSE", "mae": "MAE", "mape": "MAPE",
    "ppl": "perplexity", "perplexity": "perplexity",
}  # fmt: skip
ERRORS = "MSE", "RMSE", "MAE", "MAPE"
_LOSSES = {"loss", "bce", "ce", "elbo", "mae", "mse", "nll", "rmse"}
_LOWER_IS_BETTER = {"loss", "err", "error", "smape", "nll", "wer", "cer", "fid", "eer"} | {
    word for word, kind in _SCORES.items() if kind in (*ERRORS, "perplexity")
}
_HIGHER_IS_BETTER = (_SCORES.keys() - _LOWER_IS_BETTER) | {
    "map", "psnr", "ssim", "sdr", "snr", "bleu", "rouge", "ndcg", "mrr", "hr", "mcc", "kappa",
    "pearson", "spearman", "reward",
}  # fmt: skip
# Micro averages and single classes make any two scores of counts equal.
_MEASURES = {
    word: kind if kind in (*ERRORS, "R²", "perplexity", "average precision") else "counts"
    for word, kind in _SCORES.items()
} | {word: word for word in ("entropy", "psnr", "ssim", "bleu", "fid", "smape", "ndcg")}
_OF_TRAINING = {"train", "training", "trn", "tr", "step", "batch"}
# A best value starts at infinity, and the spread of a single value is NaN.
_NO_MEAN = {"best", "lowest", "max", "min", "std", "var"}
_NO_SCORE = _NO_MEAN | {"average", "at", "pr", "train", "step"}
_NEUTRAL = {
    "val", "vali", "valid", "validation", "test", "eval", "dev", "epoch", "mean", "avg", "macro",
    "micro", "weighted", "score", "metric", "metrics", "coef", "top1", "overall", "pixel", "token",
}  # fmt: skip


def words(name: str) -> set[str]:
    spaced = re.sub("(?<=[a-z0-9])(?=[A-Z][a-z0-9])", " ", name.partition(LOADER_SUFFIX)[0])
    return set(re.findall("[a-z0-9]+", spaced.lower()))


def is_loss(name: str) -> bool:
    said = words(name)
    return ("loss" in name.lower() or bool(said & _LOSSES)) and not said & _NO_MEAN


def better_when(name: str) -> Literal["min", "max"] | None:
    """None if the name does not tell."""
    said = words(name)
    lower = bool(said & _LOWER_IS_BETTER)
    higher = bool(said & _HIGHER_IS_BETTER) and "loss" not in said  # A dice loss is a loss.
    if lower == higher or said & {"neg", "negative", "minus", "gap", "std"} or name.startswith("-"):
        return None
    return "min" if lower else "max"


def score_named(name: str) -> str | None:
    """The standard score that the name stands for, or ``loss``."""
    said = words(name)
    kinds = {"loss"} if "loss" in said else {_SCORES[word] for word in said & _SCORES.keys()}
    return kinds.pop() if len(kinds) == 1 and not said & _NO_SCORE and "@" not in name else None


def without_training(name: str) -> str:
    """The name that an evaluation would give to this value of a training step."""
    return "_".join(sorted(words(name) - _OF_TRAINING)) + "@" * ("@" in name)


def measure_named(name: str) -> str | None:
    """Values of different measures are never equal but by chance, and a loss may be any error."""
    said = words(name)
    kinds = {_MEASURES[word] for word in said & _MEASURES.keys()}
    return kinds.pop() if len(kinds) == 1 and "loss" not in said else None


def is_bare(name: str) -> bool:
    """Whether it says no more than the score and the stage, unlike ``val_knn_acc``."""
    said = words(re.sub(r"@\d+", "", name))
    return better_when(name) is not None and said <= _NEUTRAL | _LOWER_IS_BETTER | _HIGHER_IS_BETTER
