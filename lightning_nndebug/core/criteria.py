"""Loss functions whose operands are understood, and the loss of guessing under each."""

from dataclasses import dataclass
from math import log
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from lightning_nndebug.backends.batch import leading_rows
from lightning_nndebug.backends.values import computable, dense_values, whole_values

_CLASSIFYING = {"cross_entropy", "nll_loss"}
_BINARY = {"binary_cross_entropy", "binary_cross_entropy_with_logits"}
_REGRESSING = {"mse_loss", "l1_loss", "smooth_l1_loss", "huber_loss"}
CRITERIA = _CLASSIFYING | _BINARY | _REGRESSING


@dataclass
class Criterion:
    """One call of a loss function.

    Attributes:
        prediction: On the meta device if this rank does not hold all of it.
        value: Its result, if that is one number.
        is_plain: Whether it has no class weights, smoothing or other option that moves its level.
        emphasis: How many times more its weights make one class count than another.
        input_leaves: Positions of the batch's tensors that went into the prediction.
        target_leaves: The same for the target. Empty if the model or a constant made it.
        has_moving_target: Whether weights went into the target.
    """

    name: str
    prediction: Tensor
    target: Tensor
    value: Tensor | None = None
    ignore_index: int = -100
    is_plain: bool = True
    has_weights: bool = False
    emphasis: float = 1.0
    is_sum: bool = False
    is_rectified: bool = False
    input_leaves: frozenset[int] = frozenset()
    target_leaves: frozenset[int] = frozenset()
    has_moving_target: bool = False

    @property
    def is_elementwise(self) -> bool:
        return self.name not in _CLASSIFYING

    @property
    def has_labels(self) -> bool:
        return not self.is_elementwise and not self.target.is_floating_point()

    @property
    def classes(self) -> int | None:
        if self.is_elementwise:
            return 2 if self.name in _BINARY else None
        return self.prediction.shape[min(1, self.prediction.ndim - 1)]

    @property
    def counted(self) -> Tensor:
        """Which target elements enter the loss."""
        if self.has_labels:
            return self.target != self.ignore_index
        return torch.ones_like(self.target, dtype=torch.bool)

    @property
    def terms(self) -> int:
        """The factor between its value and the mean over the targets."""
        if not self.is_sum:
            return 1
        per_term = 1 if self.is_elementwise or self.has_labels else self.classes or 1
        return int(self.counted.sum()) // per_term

    def counted_targets(self) -> Tensor:
        # A mask costs eight bytes for each element and axis.
        return self.target.flatten()[self.counted.flatten()] if self.has_labels else self.target

    def target_rows(self) -> Tensor:
        """The targets with one row per sample or position, to be pooled over batches."""
        target = self.target
        if self.has_labels:
            return self.counted_targets()
        if not self.is_elementwise:
            classes_last = target.movedim(min(1, target.ndim - 1), -1)
            return classes_last.reshape(-1, self.classes or 1).float()
        return target.reshape(-1, target.shape[1] if target.ndim == 2 else 1).float()

    def predicted_labels(self) -> tuple[Tensor, Tensor] | None:
        """The predicted and the true classes, for a loss that classifies."""
        if self.prediction.is_meta:
            return None
        if self.has_labels and self.prediction.ndim > 1:
            return self.prediction.argmax(1)[self.counted], self.target[self.counted]
        if self.name in _BINARY and ((self.target == 0) | (self.target == 1)).all():
            threshold = 0.5 if self.name == "binary_cross_entropy" else 0.0
            return (self.prediction > threshold).flatten().long(), self.target.flatten().long()
        return None


def first_predictions(prediction: Tensor) -> Tensor:
    """A few rows in float32, which take little memory beside the whole."""
    return leading_rows(prediction, 2**20)[:64].float()


def plain_operands(prediction: Tensor, target: Tensor) -> tuple[Tensor, Tensor]:
    """Both as plain tensors. What has no values here keeps its shape, on the meta device."""
    found = whole_values(prediction), dense_values(target)
    scores, wanted = (
        torch.empty(given.shape, dtype=given.dtype, device="meta") if v is None else computable(v)
        for given, v in zip((prediction, target), found, strict=True)
    )
    return scores if wanted.numel() == target.numel() else scores.to("meta"), wanted


def read_criterion(
    name: str, prediction: Tensor, target: Tensor, options: dict[str, Any], result: Tensor
) -> Criterion:
    """torch's loss functions hand all their options to a function mode by keyword."""
    reduction = options.get("reduction", "mean")
    return Criterion(
        name,
        *plain_operands(prediction, target),
        value=None if reduction == "none" else whole_values(result),
        is_sum=reduction == "sum",
        ignore_index=options.get("ignore_index", -100),
        is_plain=options.get("weight") is None
        and options.get("pos_weight") is None
        and not options.get("label_smoothing")
        and options.get("beta", 1.0) == options.get("delta", 1.0) == 1.0,
        has_weights=options.get("weight") is not None,
        emphasis=_emphasis(options.get("weight" if name in _CLASSIFYING else "pos_weight")),
    )


def _emphasis(weights: Tensor | None) -> float:
    weights = None if weights is None else dense_values(weights)
    if weights is None or not (weights > 0).any():
        return 1.0
    ratio = weights.max().item() / min(1.0, weights[weights > 0].min().item())
    # A larger one is the inverse frequency of a class that never occurs.
    return ratio if ratio < 1e4 else 1.0


def read_gather(args: Any, kwargs: dict[str, Any], picked: Tensor) -> Criterion | None:
    """A cross-entropy written by hand: one log-probability gathered per label."""
    given = {**dict(zip(("input", "dim", "index"), args, strict=False)), **kwargs}
    axis, values = given["dim"], whole_values(picked)
    scores, labels = plain_operands(given["input"], given["index"])
    if values is None or labels.is_meta or scores.ndim < 2:
        return None
    if labels.shape[axis] != 1 or labels.numel() * scores.shape[axis] != scores.numel():
        return None
    return Criterion("nll_loss", scores.movedim(axis, 1), labels.squeeze(axis), -values.mean())


def guessing_loss(criterion: Criterion, rows: Tensor, on_new_data: bool = False) -> float | None:
    """The mean loss of the best constant prediction for these targets, or for more like them."""
    name, classes, is_plain = criterion.name, criterion.classes, criterion.is_plain
    if not len(rows):
        return None
    rows = rows.cpu()  # Which of these operators a device has depends on the version of torch.
    if name in _CLASSIFYING:
        shares = rows.mean(0) if rows.is_floating_point() else rows.unique(return_counts=True)[1]
        shares = shares / shares.sum()
        entropy = torch.special.entr(shares).sum().item()
        if on_new_data:  # A sample's entropy is too low by this much (Miller and Madow).
            entropy += (len(shares) - 1) / (2 * len(rows))
        # Weights and smoothing raise the level towards that of a uniform guess.
        if not is_plain and entropy < 0.9 * torch.tensor(float(classes or 1)).log():
            return None
        return entropy
    if not is_plain:
        return None
    if name in _BINARY:
        share = rows.mean(0)
        return (torch.special.entr(share) + torch.special.entr(1 - share)).mean().item()
    centre = rows.mean(0) if name == "mse_loss" else rows.median(0).values
    return float(getattr(F, name)(centre.expand_as(rows), rows))


def loss_at_zero(criterion: Criterion, rows: Tensor) -> float:
    """The mean loss of a model whose logits or outputs are all zero."""
    if criterion.classes:
        return log(criterion.classes)
    return float(getattr(F, criterion.name)(torch.zeros_like(rows), rows))
