"""Follows the batch through a forward pass: what enters the model, and what meets in the loss."""

from functools import partial, reduce
from operator import or_
from typing import Any

from torch import Size, Tensor, broadcast_shapes, nn

from lightning_nndebug.backends.batch import of_any_layout
from lightning_nndebug.backends.source import calling_line
from lightning_nndebug.backends.tensor_table import TensorTable
from lightning_nndebug.backends.values import is_dense, is_sparse, whole_values
from lightning_nndebug.core.criteria import (
    CRITERIA,
    Criterion,
    first_predictions,
    plain_operands,
    read_criterion,
    read_gather,
)
from lightning_nndebug.core.ends import Ends, of_data
from lightning_nndebug.core.operands import Broadcast, SquashedInput
from lightning_nndebug.core.origin import (
    JOINING,
    MULTIPLYING,
    REARRANGING,
    SUBTRACTING,
    Origin,
    Route,
    Squash,
)
from lightning_nndebug.recording.effects import valued

_SQUASHING = {"softmax", "log_softmax", "sigmoid", "sigmoid_", "relu", "relu_"}
_ARITHMETIC = {*SUBTRACTING, *MULTIPLYING, "div", "true_divide", "__truediv__"}
_EXPECTS_NO_PROBABILITIES = {
    "cross_entropy", "log_softmax", "logsumexp", "nll_loss", "kl_div", "ctc_loss", "log_sigmoid",
    "binary_cross_entropy_with_logits", "soft_margin_loss", "multilabel_soft_margin_loss",
}  # fmt: skip
_NEAR_A_LOSS = {*_EXPECTS_NO_PROBABILITIES, *CRITERIA, *_ARITHMETIC, "sigmoid", "gather"}
_GAUSSIAN = {"randn", "randn_like", "normal", "normal_"}
_SIMPLE = frozenset({int, float, bool, str, slice, type(None)})
_ROUNDING_OF_A_SUM = 1e-3
_ROUNDING_OF_A_LOG = 1e-2  # A log-probability in half precision may come out above zero.

_CONSTANT, _WEIGHT = Origin(), Origin(weighted=True)
_UNTRACED = Origin(frozenset({-1}), weighted=True, route=Route(entered=-1))


def operands(args: Any, kwargs: Any) -> list[Tensor]:
    found = []
    for value in (*args, *kwargs.values()) if kwargs else args:
        # Asking `isinstance` of a value that is no tensor is slow.
        if (kind := type(value)) is Tensor or (kind not in _SIMPLE and isinstance(value, Tensor)):
            found.append(value)
        elif kind not in _SIMPLE and isinstance(value, list | tuple):
            found += [item for item in value if isinstance(item, Tensor)]
    return found


def _first_scores(given: Tensor) -> Tensor | None:
    """None unless there are several samples and classes, and all classes are on this rank."""
    values = whole_values(given) if is_dense(given) else None
    if values is None or values.ndim < 2 or min(values.shape[:2]) < 2 or not values.numel():
        return None
    return first_predictions(values)


def _origin_in(origins: TensorTable[Origin], tensor: Tensor) -> Origin:
    if type(tensor) is not Tensor and isinstance(tensor, nn.Parameter):
        return _WEIGHT
    known = origins.get(tensor)
    if known is not None:
        return known
    # Custom autograd functions and TorchScript hide their work from a function mode.
    return _UNTRACED if tensor.requires_grad else _CONSTANT


def _squash(name: str, args: Any, kwargs: Any, made: Tensor, where: str | None) -> Squash:
    axis = kwargs.get("dim", args[1] if len(args) > 1 else None)
    axis = int(made.ndim not in (0, 1, 3)) if axis is None else axis  # torch's implicit choice.
    has_axis = name == "softmax" and is_dense(made) and made.ndim > 0
    return Squash(name.rstrip("_"), where, made.numel(), has_axis and made.size(axis) == 1)


class Lineage:
    """The origins of the tensors in one forward pass.

    Attributes:
        leaves: The batch's tensors, the dense ones first.
        leaf_names: The expression that leads to each, as in ``Batch.tensors``.
        origin: Gives that of any tensor.
        ends: The data that met the weights, and that which the loss received.
        entries: The former.
        criteria: The loss functions that were called.
        difference: The last subtraction of data from a prediction, as in a hand-written loss.
        lookups: The origin and shape of each tensor of tokens that was embedded.
        draws_latent: Whether Gaussian noise was drawn after the batch had met a weight.
        counts_choices: Whether the model's own hard choices were counted, as for an expert's queue.
        uses_batch: Whether anything from the batch met anything weighted.
    """

    def __init__(self, batch: Any) -> None:
        named = sorted(of_any_layout(batch), key=lambda pair: not is_dense(pair[1]))
        self.leaf_names, self.leaves = [name for name, _ in named], [leaf for _, leaf in named]
        self.criteria: list[Criterion] = []
        self.difference: Criterion | None = None
        self.squashed: SquashedInput | None = None
        self.broadcast: Broadcast | None = None
        self.lookups: set[tuple[frozenset[int], Size]] = set()
        self.uses_batch = self.draws_latent = self.counts_choices = False
        self._origins = TensorTable[Origin]()
        # No method, since a cycle would keep the pass's tensors until a garbage collection.
        self.origin = partial(_origin_in, self._origins)
        self.ends = Ends(self.origin)
        self.entries = self.ends.entries
        for position, leaf in enumerate(self.leaves):
            self._origins[leaf] = Origin(frozenset({position}))

    def pass_through(self, args: Any, output: Any) -> None:
        """Bridge a module whose inside could not be seen."""
        # torch refuses to move a quantized or sharded parameter that has a weak reference.
        is_result = isinstance(output, Tensor) and not isinstance(output, nn.Parameter)
        if is_result and output not in self._origins:
            origins = [self.origin(tensor) for tensor in operands(args, {})]
            leaves = frozenset().union(*(origin.leaves for origin in origins))
            route = Route(reduce(or_, (origin.route.entered for origin in origins), 0))
            self._origins[output] = Origin(leaves, weighted=True, route=route)

    def follow(self, name: str, args: Any, kwargs: Any, result: Any, where: str | None) -> None:
        results = [args[0]] if name == "__setitem__" else operands([result], {})
        self.draws_latent |= self.uses_batch and name in _GAUSSIAN
        inputs = valued(name, operands(args, kwargs)) if results else []
        if not inputs:
            return
        origins = list(map(self.origin, inputs))
        if name == "broadcast_tensors":  # As in torch's distributions. Each stays what it was.
            self._assign(results, origins)
            return
        leaves, weighted, made = origins[0].leaves, origins[0].weighted, results[0]
        for origin in origins[1:]:
            leaves, weighted = leaves | origin.leaves, weighted or origin.weighted
        route = _CONSTANT.route if weighted else of_data(name, inputs, origins[0], made)
        if weighted and leaves:
            self.uses_batch |= leaves != _UNTRACED.leaves
            route = self.ends.follow(name, list(zip(inputs, origins, strict=True)), made, where)
            if name == "embedding" and origins[0].is_data and is_dense(inputs[0]):
                self.lookups.add((origins[0].leaves, inputs[0].shape))
            if name in _NEAR_A_LOSS and made.requires_grad:
                self._note_squash(name, inputs[0], made, where)
                self._note_loss(name, args, kwargs, inputs, made)
            self.counts_choices |= name == "cumsum" and not made.requires_grad
        squash = None
        if name in _SQUASHING:
            squash = _squash(name, args, kwargs, made, where)
        elif name in REARRANGING and (name not in JOINING or all(o.squash for o in origins)):
            squash = origins[0].squash
        widened = name in ("unsqueeze", "__getitem__") and made.ndim > inputs[0].ndim
        self._assign(results, [Origin(leaves, weighted, squash, widened, route)] * len(results))

    def _assign(self, tensors: list[Tensor], origins: list[Origin]) -> None:
        for tensor, origin in zip(tensors, origins, strict=True):
            if type(tensor) is Tensor or not isinstance(tensor, nn.Parameter):
                self._origins[tensor] = origin

    def _note_loss(
        self, name: str, args: Any, kwargs: Any, inputs: list[Tensor], result: Tensor
    ) -> None:
        if name == "gather" and self.origin(inputs[0]).made_by == "log_softmax":
            if self.origin(inputs[-1]).is_data and (picked := read_gather(args, kwargs, result)):
                self.criteria.append(self._traced(picked, inputs[0], inputs[-1]))
        elif name in CRITERIA and len(inputs) > 1:
            # The arguments may have been swapped, which MSE allows.
            prediction, target = inputs[:2] if inputs[0].requires_grad else inputs[1::-1]
            criterion = read_criterion(name, prediction, target, kwargs, result)
            if criterion.target.is_meta or prediction.is_complex():
                return
            criterion.is_rectified = self.origin(prediction).made_by == "relu"
            self.criteria.append(self._traced(criterion, prediction, target))
            if criterion.is_elementwise:
                self._note_elementwise(criterion)
        elif name in _ARITHMETIC and len(inputs) == 2:
            self._note_arithmetic(name, inputs if inputs[0].requires_grad else inputs[::-1])

    def _note_elementwise(self, criterion: Criterion) -> None:
        """Left unreduced, a loss function also serves to compute the distances of all pairs."""
        prediction, target = criterion.prediction, criterion.target
        if criterion.value is not None:
            self._note_broadcast(prediction, target, criterion.name, is_reduced=True)
        elif prediction.ndim != target.ndim or prediction.numel() != target.numel():
            self._note_broadcast(prediction, target, criterion.name)

    def _traced(self, criterion: Criterion, prediction: Tensor, target: Tensor) -> Criterion:
        criterion.input_leaves = self.origin(prediction).leaves
        criterion.has_moving_target = self.origin(target).weighted
        if self.origin(target).is_data:
            criterion.target_leaves = self.origin(target).leaves
        return criterion

    def _note_squash(self, name: str, given: Tensor, result: Tensor, where: str | None) -> None:
        # Unreduced, nll_loss also serves to pick out the probability of the label.
        if self.squashed is not None or (name == "nll_loss" and result.ndim > 0):
            return
        if name not in _EXPECTS_NO_PROBABILITIES and name != "sigmoid":
            return
        kind, place, *_ = self.origin(given).squash or (None, where)
        kind = None if kind == "relu" else kind
        if name not in _EXPECTS_NO_PROBABILITIES:
            kind = kind if kind == name == "sigmoid" else None
        elif kind == "log_softmax":  # Applying it twice changes nothing.
            kind = None
        elif kind is None and (rows := _first_scores(given)) is not None:
            # What was written by hand shows in the values.
            adds_up = (rows.sum(1) - 1).abs().max() < _ROUNDING_OF_A_SUM
            if name == "cross_entropy" and rows.min() >= 0 and adds_up:
                kind = None if rows.round().equal(rows) else "softmax"  # One-hot is a decision.
            elif name in ("nll_loss", "ctc_loss") and rows.max() > _ROUNDING_OF_A_LOG:
                kind = "layer"
        if kind is not None:
            self.squashed = SquashedInput(place, kind, name, calling_line())

    def _note_arithmetic(self, name: str, inputs: list[Tensor]) -> None:
        """The prediction comes first."""
        origins = [self.origin(tensor) for tensor in inputs]
        if inputs[1].requires_grad or not (origins[0].leaves and origins[1].leaves):
            return
        if inputs[0].is_nested != inputs[1].is_nested or any(map(is_sparse, inputs)):
            return
        prediction, target = plain = plain_operands(*inputs)
        if target.is_meta:
            return
        wider = int(target.ndim > prediction.ndim)
        # Equal ranks, or a new inner axis, are how people ask for all pairs on purpose.
        pairwise = origins[wider].widened and plain[wider].shape[-1] > 1
        if prediction.ndim != target.ndim and not pairwise:
            self._note_broadcast(prediction, target, None)
        is_real = not (prediction.is_complex() or target.is_complex())
        is_error = name in SUBTRACTING and origins[1].is_data and is_real
        if is_error and prediction.shape == target.shape:
            self.difference = self._traced(Criterion("difference", *plain), *inputs)

    def _note_broadcast(
        self, prediction: Tensor, target: Tensor, criterion: str | None, is_reduced: bool = False
    ) -> None:
        shapes = tuple(prediction.shape), tuple(target.shape)
        if prediction.is_meta or shapes[0] == shapes[1]:
            return
        result = broadcast_shapes(*shapes)
        # A target that was itself broadcast, as in reward + value, is square already.
        is_square = shapes[1] == (prediction.numel(),) * 2 and criterion is not None
        counts_agree = prediction.numel() == target.numel() or is_square
        if self.broadcast is None and counts_agree and prediction.numel() < result.numel():
            self.broadcast = Broadcast(
                *shapes, tuple(result), calling_line(), criterion, is_reduced
            )
