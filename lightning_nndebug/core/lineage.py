"""Follows the batch through a forward pass: what enters the model, and what meets in the loss."""

from dataclasses import dataclass
from typing import Any, NamedTuple
from weakref import ref

from torch import Size, Tensor, broadcast_shapes, nn
from torch.utils.weak import WeakIdKeyDictionary

from lightning_nndebug.backends.batch import of_any_layout
from lightning_nndebug.backends.source import calling_line
from lightning_nndebug.backends.values import dense_values, is_dense, is_sparse, whole_values
from lightning_nndebug.core.criteria import (
    CRITERIA,
    Criterion,
    first_predictions,
    plain_operands,
    read_criterion,
    read_gather,
)
from lightning_nndebug.core.operands import Broadcast, SquashedInput

_NORMALISING = {"batch_norm", "layer_norm", "group_norm", "instance_norm", "rms_norm"}
_CHANNELS_FIRST = {f"conv{kind}{n}d" for kind in ("", "_transpose") for n in (1, 2, 3)}
WEIGHING = {
    *_CHANNELS_FIRST,
    "linear", "matmul", "__matmul__", "mm", "addmm", "einsum", "multi_head_attention_forward",
    *(cell + end for cell in ("lstm", "gru", "rnn_tanh", "rnn_relu") for end in ("", "_cell")),
}  # fmt: skip
_REARRANGING = {
    "view", "view_as", "reshape", "reshape_as", "flatten", "unflatten", "squeeze", "unsqueeze",
    "transpose", "permute", "movedim", "t", "T", "mT", "contiguous", "clone", "__getitem__",
    "to", "float", "double", "half", "bfloat16", "type", "type_as", "cat", "stack", "mean",
    "clamp", "clip", "interpolate", "dropout",
}  # fmt: skip
_SUBTRACTING = {"sub", "subtract", "__sub__", "__rsub__"}
_ARITHMETIC = {*_SUBTRACTING, "mul", "__mul__", "__rmul__", "div", "true_divide", "__truediv__"}
_EXPECTS_NO_PROBABILITIES = {
    "cross_entropy", "log_softmax", "logsumexp", "nll_loss", "kl_div", "ctc_loss", "log_sigmoid",
    "binary_cross_entropy_with_logits", "soft_margin_loss", "multilabel_soft_margin_loss",
}  # fmt: skip
_GAUSSIAN = {"randn", "randn_like", "normal", "normal_"}
_JOINING = {"cat", "stack"}
_SHAPE_ONLY = {"to", "type_as", "view_as", "reshape_as", "expand_as"}


class Origin(NamedTuple):
    """Where a tensor's values come from.

    Attributes:
        leaves: Positions of the batch's tensors that went into it.
        weighted: Whether a parameter went into it.
        squash: The softmax, log_softmax, sigmoid or ReLU that made it, and where that ran.
        widened: Whether it was just given a further axis, as for a pairwise difference.
    """

    leaves: frozenset[int] = frozenset()
    weighted: bool = False
    squash: tuple[str, str | None] | None = None
    widened: bool = False

    @property
    def is_data(self) -> bool:
        return bool(self.leaves) and not self.weighted

    @property
    def made_by(self) -> str | None:
        return self.squash[0] if self.squash else None


_CONSTANT, _WEIGHT = Origin(), Origin(weighted=True)
_UNTRACED = Origin(frozenset({-1}), weighted=True)


@dataclass
class Entry:
    """Data as a first layer received it, and the module that normalises that layer's output."""

    where: str
    values: Tensor
    channels_first: bool
    normalises: bool
    normalised_by: str | None = None


def operands(args: Any, kwargs: Any) -> list[Tensor]:
    found = []
    for value in (*args, *kwargs.values()):
        if isinstance(value, Tensor):
            found.append(value)
        elif isinstance(value, list | tuple):
            found.extend(item for item in value if isinstance(item, Tensor))
    return found


def copies_only_shape(name: str) -> bool:
    return name.endswith("_like") or name.startswith("new_")


def _first_scores(given: Tensor) -> Tensor | None:
    """None unless there are several samples and classes, and all classes are on this rank."""
    values = whole_values(given) if is_dense(given) else None
    if values is None or values.ndim < 2 or min(values.shape[:2]) < 2 or not values.numel():
        return None
    return first_predictions(values)


class Lineage:
    """The origins of the tensors in one forward pass.

    Attributes:
        leaves: The batch's tensors, the dense ones first.
        leaf_names: The expression that leads to each, as in ``Batch.tensors``.
        entries: The floating-point data that met a weight.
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
        self.entries: list[Entry] = []
        self.criteria: list[Criterion] = []
        self.difference: Criterion | None = None
        self.squashed: SquashedInput | None = None
        self.broadcast: Broadcast | None = None
        self.lookups: set[tuple[frozenset[int], Size]] = set()
        self.uses_batch = self.draws_latent = self.counts_choices = False
        self._first_output: ref[Tensor] | None = None
        self._origins = WeakIdKeyDictionary()
        for position, leaf in enumerate(self.leaves):
            self._origins[leaf] = Origin(frozenset({position}))

    def origin(self, tensor: Tensor) -> Origin:
        if isinstance(tensor, nn.Parameter):
            return _WEIGHT
        known: Origin | None = self._origins.get(tensor)
        if known is not None:
            return known
        # Custom autograd functions and TorchScript hide their work from a function mode.
        return _UNTRACED if tensor.requires_grad else _CONSTANT

    def pass_through(self, args: Any, output: Any) -> None:
        """Bridge a module whose inside could not be seen."""
        # torch refuses to move a quantized or sharded parameter that has a weak reference.
        is_result = isinstance(output, Tensor) and not isinstance(output, nn.Parameter)
        if is_result and output not in self._origins:
            leaves = [self.origin(tensor).leaves for tensor in operands(args, {})]
            self._origins[output] = Origin(frozenset().union(*leaves), weighted=True)

    def follow(self, name: str, args: Any, kwargs: Any, result: Any, where: str | None) -> None:
        results = [args[0]] if name == "__setitem__" else operands([result], {})
        self.draws_latent |= self.uses_batch and name in _GAUSSIAN
        inputs = operands(args, kwargs)[: 1 if name in _SHAPE_ONLY else None] if results else []
        if not inputs or copies_only_shape(name):
            return
        origins = [self.origin(tensor) for tensor in inputs]
        leaves = frozenset().union(*(origin.leaves for origin in origins))
        weighted = any(origin.weighted for origin in origins)
        if weighted and leaves:
            self.uses_batch |= leaves != _UNTRACED.leaves
            self._note_entry(name, inputs, results[0], where)
            if results[0].requires_grad:
                self._note_squash(name, inputs[0], results[0], where)
                self._note_loss(name, args, kwargs, inputs, results[0])
            else:
                self.counts_choices |= name == "cumsum"
        squash = None
        if name in ("softmax", "log_softmax", "sigmoid", "sigmoid_", "relu", "relu_"):
            squash = name.rstrip("_"), where
        elif name in _REARRANGING and (name not in _JOINING or all(o.squash for o in origins)):
            squash = origins[0].squash
        widened = name in ("unsqueeze", "__getitem__") and results[0].ndim > inputs[0].ndim
        for tensor in results:
            if not isinstance(tensor, nn.Parameter):
                self._origins[tensor] = Origin(leaves, weighted, squash, widened)

    def _note_entry(self, name: str, inputs: list[Tensor], made: Tensor, where: str | None) -> None:
        normalises = name in _NORMALISING
        if (name in WEIGHING or normalises) and _WEIGHT in map(self.origin, inputs):
            data = (t for t in inputs if self.origin(t).is_data and t.is_floating_point())
            for values in map(dense_values, data):
                if values is not None and values.numel():
                    entry = Entry(where or "", values, name in _CHANNELS_FIRST, normalises)
                    self.entries.append(entry)
                    self._first_output = ref(made)
                    break
        if normalises and self._first_output and self._first_output() is inputs[0]:
            self.entries[-1].normalised_by = where
        if name == "embedding" and self.origin(inputs[0]).is_data and is_dense(inputs[0]):
            self.lookups.add((self.origin(inputs[0]).leaves, inputs[0].shape))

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
                self._note_broadcast(criterion.prediction, criterion.target, name)
        elif name in _ARITHMETIC and len(inputs) == 2:
            self._note_arithmetic(name, inputs if inputs[0].requires_grad else inputs[::-1])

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
        kind, place = self.origin(given).squash or (None, where)
        kind = None if kind == "relu" else kind
        if name not in _EXPECTS_NO_PROBABILITIES:
            kind = kind if kind == name == "sigmoid" else None
        elif kind == "log_softmax":  # Applying it twice changes nothing.
            kind = None
        elif kind is None and (rows := _first_scores(given)) is not None:
            # What was written by hand shows in the values.
            if name == "cross_entropy" and rows.min() >= 0 and (rows.sum(1) - 1).abs().max() < 1e-3:
                kind = None if rows.round().equal(rows) else "softmax"  # One-hot is a decision.
            elif name in ("nll_loss", "ctc_loss") and rows.max() > 1e-2:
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
        is_error = name in _SUBTRACTING and origins[1].is_data and is_real
        if is_error and prediction.shape == target.shape:
            self.difference = self._traced(Criterion("difference", *plain), *inputs)

    def _note_broadcast(self, prediction: Tensor, target: Tensor, criterion: str | None) -> None:
        shapes = tuple(prediction.shape), tuple(target.shape)
        if prediction.is_meta or shapes[0] == shapes[1]:
            return
        result = broadcast_shapes(*shapes)
        # A target that was itself broadcast, as in reward + value, is square already.
        is_square = shapes[1] == (prediction.numel(),) * 2 and criterion is not None
        counts_agree = prediction.numel() == target.numel() or is_square
        if self.broadcast is None and counts_agree and prediction.numel() < result.numel():
            self.broadcast = Broadcast(*shapes, tuple(result), calling_line(), criterion)
