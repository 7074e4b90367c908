"""The two ends of a forward pass: the data that meets the weights, and that which the loss gets."""

from collections.abc import Callable
from functools import reduce
from operator import or_
from weakref import ref

import torch
from torch import Tensor

from lightning_nndebug.backends.batch import leading_rows, thin
from lightning_nndebug.backends.source import calling_line
from lightning_nndebug.backends.values import computable, dense_values, is_dense, whole_values
from lightning_nndebug.core.operands import SoftmaxMismatch
from lightning_nndebug.core.origin import (
    JOINING,
    MULTIPLYING,
    REARRANGING,
    SUBTRACTING,
    Comparison,
    Entry,
    Origin,
    Route,
)
from lightning_nndebug.recording.layers import WEIGHING

_NORMALISING = {"batch_norm", "layer_norm", "group_norm", "instance_norm", "rms_norm"}
_REGRESSING = {"mse_loss", "l1_loss", "smooth_l1_loss", "huber_loss", "gaussian_nll_loss"}
_OTHER_LOSSES = {
    "cross_entropy", "binary_cross_entropy", "binary_cross_entropy_with_logits", "kl_div", "xlogy",
}  # fmt: skip
_LOGARITHMS = {"log", "log1p", "log_softmax", "log_sigmoid"}
_KEEPING_LOGS = {*REARRANGING, "neg", "__neg__"}
_KEEPING_ORDER = {"view", "reshape", "flatten", "squeeze", "unsqueeze", "to", "float", "long"}
# What makes a loss of a difference. Without one it is a residual, as in x - net(x).
_PENALISING = {
    "abs", "__abs__", "pow", "__pow__", "square", "norm", "linalg_norm", "linalg_vector_norm",
    "cosh", "max", "maximum", "relu",
}  # fmt: skip
_MASKING = {*MULTIPLYING, "__getitem__", "masked_select", "masked_fill"}
_PICKING = {*MULTIPLYING, "gather", "__getitem__"}
_OF_NOTE = {*_NORMALISING, *_LOGARITHMS}
_PREDICTIONS_KEPT = 1024
_ELEMENTS_READ = 2**16
_ROUNDING_OF_A_SUM = 0.02  # Of probabilities in bfloat16.


def _is_binary(values: Tensor) -> bool:
    return bool(((values == 0) | (values == 1)).all())


def _is_mask(tensor: Tensor) -> bool:
    values = whole_values(tensor)
    return values is not None and _is_binary(computable(thin(values, _ELEMENTS_READ)))


def _labels_per_row(shares: Tensor, labels: Tensor) -> float:
    """The most labels that are set along an axis over which the shares add up to 1."""
    if not _is_binary(labels):
        return 0.0
    axes = (n for n in range(shares.ndim) if (shares.sum(n) - 1).abs().max() < _ROUNDING_OF_A_SUM)
    return min((labels.sum(axis).max().item() for axis in axes), default=0.0)


def of_data(name: str, inputs: list[Tensor], first: Origin, made: Tensor) -> Route:
    """The route of what a call made from the batch without any weight."""
    if name in _MASKING and len(inputs) == 2 and all(tensor is not made for tensor in inputs):
        return Route(factors=tuple(inputs))
    return first.route if name in _KEEPING_ORDER else Route()


class Ends:
    """Finds both, call by call.

    Attributes:
        first_input: The first data of any type that met a weight.
        mismatch: A softmax in the loss that cannot produce its targets.
    """

    def __init__(self, origin: Callable[[Tensor], Origin]) -> None:
        self.entries: list[Entry] = []
        self.comparisons: list[Comparison] = []
        self.first_input: Tensor | None = None
        self.mismatch: SoftmaxMismatch | None = None
        self._origin = origin
        self._first_output: tuple[ref[Tensor], list[Entry]] | None = None

    def follow(
        self, name: str, given: list[tuple[Tensor, Origin]], made: Tensor, where: str | None
    ) -> Route:
        """The route of what a call made from weights and the batch."""
        routes = [origin.route for _, origin in given]
        if len(given) == 1 and name not in _OF_NOTE and not any(routes[0][1:]):
            return routes[0]  # Most calls.
        entered = reduce(or_, (route.entered for route in routes))
        joined = tuple(dict.fromkeys(entry for route in routes for entry in route.joined))
        data = [(tensor, origin) for tensor, origin in given if origin.is_data]
        has_weight = any(origin.is_weight for _, origin in given)
        error = next((route.error for route in routes if route.error), None)
        if name in _NORMALISING and self._first_output and self._first_output[0]() is given[0][0]:
            for entry in self._first_output[1]:
                entry.normalised_by = where
        if name in JOINING:
            return Route(entered, (*joined, *self._entries(name, data)), error)
        if has_weight and (data or joined):
            self._note_first_input(data)
            entered |= self._enter([*self._entries(name, data), *joined], name, made, where)
        if has_weight and name in WEIGHING:
            return Route(entered)
        if data and (compared := self._compare(name, given, made)):
            error = compared
        elif error is not None:
            self._follow_error(name, given, error)
        is_log = name in _LOGARITHMS or (routes[0].is_log and name in _KEEPING_LOGS)
        return Route(entered, joined if name in REARRANGING else (), error, is_log)

    def _note_first_input(self, data: list[tuple[Tensor, Origin]]) -> None:
        if data and self.first_input is None:
            self.first_input = whole_values(data[0][0])

    def _entries(self, name: str, data: list[tuple[Tensor, Origin]]) -> list[Entry]:
        floats = {id(t): (dense_values(t), o.leaves) for t, o in data if t.is_floating_point()}
        return [
            Entry(values, leaves, (name, calling_line()))
            for values, leaves in floats.values()
            if values is not None and values.numel()
        ]

    def _enter(self, entries: list[Entry], name: str, made: Tensor, where: str | None) -> int:
        new = [entry for entry in entries if not entry.layer]
        for entry in new:
            entry.layer, entry.where = name, where or ""
        if new:
            self._first_output = ref(made), new
        self.entries += new
        return ((1 << len(new)) - 1) << (len(self.entries) - len(new))

    def _compare(
        self, name: str, given: list[tuple[Tensor, Origin]], made: Tensor
    ) -> Comparison | None:
        is_loss = name.endswith("_loss") or name in _OTHER_LOSSES
        if not (is_loss or name in SUBTRACTING or name in _PICKING):
            return None
        sides = given[:2] if is_loss else given
        output = next((pair for pair in sides if pair[1].is_output), None)
        target = next((pair[0] for pair in reversed(sides) if pair[1].is_data), None)
        if output is None or target is None or target.is_complex() or output[0].is_complex():
            return None
        prediction, origin = output
        if name in _PICKING and not (origin.route.is_log and target.dtype != torch.bool):
            return None
        source, masks = self._unmasked(target)
        if (values := whole_values(source)) is None or not values.numel():
            return None
        leaves, trains = self._origin(source).leaves, made.requires_grad
        found = Comparison(computable(values), leaves, origin.route.entered, trains, masks=masks)
        if name in _REGRESSING or name in SUBTRACTING:
            predicted = dense_values(prediction)
            if predicted is not None and predicted.numel():
                found.predictions = thin(predicted, _PREDICTIONS_KEPT).to(torch.float32, copy=True)
        if name not in SUBTRACTING:
            self.comparisons.append(found)
        if trains and self.mismatch is None and is_dense(prediction) and is_dense(target):
            self._note_mismatch(name, prediction, target)
        return found

    def _unmasked(self, target: Tensor) -> tuple[Tensor, list[Tensor]]:
        """A mask would part the target's rows from those of the inputs."""
        factors = self._origin(target).route.factors
        for source, mask in (factors, factors[::-1]) if factors else ():
            if not (self._origin(source).is_data and mask.ndim and _is_mask(mask)):
                continue
            if mask.dtype == torch.bool or not _is_mask(source):
                return source, [mask]
        return target, []

    def _follow_error(
        self, name: str, given: list[tuple[Tensor, Origin]], error: Comparison
    ) -> None:
        is_squared = name in MULTIPLYING and sum(o.route.error is error for _, o in given) > 1
        if (name in _PENALISING or is_squared) and error not in self.comparisons:
            self.comparisons.append(error)
        elif name in _MASKING:
            error.masks += [tensor for tensor, origin in given if not origin.weighted]

    def _note_mismatch(self, name: str, prediction: Tensor, target: Tensor) -> None:
        squash = self._origin(prediction).squash
        is_inside = name == "cross_entropy" and target.is_floating_point()
        is_before = squash and squash.kind == "softmax" and squash.elements == prediction.numel()
        if not (is_inside or is_before) or prediction.shape != target.shape:
            return
        scores, wanted = whole_values(prediction), whole_values(target)
        if scores is None or wanted is None:
            return
        if scores.ndim > 1:
            scores, wanted = (leading_rows(side, _ELEMENTS_READ) for side in (scores, wanted))
        scores, wanted, where = scores.float(), wanted.float(), squash.where if squash else None
        if is_inside:
            axis = min(1, scores.ndim - 1)
            is_one_unit = scores.ndim > 1 and scores.shape[axis] == 1
            labels = wanted.sum(axis).max().item() if _is_binary(wanted) else 0.0
        else:
            is_one_unit = bool(squash and squash.is_over_one_unit)
            labels = _labels_per_row(scores, wanted)
        # Among one candidate, that one is the right answer.
        if is_one_unit and (wanted != 1).any():
            self.mismatch = SoftmaxMismatch(where, calling_line(), is_inside, None)
        elif labels > 1:
            self.mismatch = SoftmaxMismatch(where, calling_line(), is_inside, int(labels))
