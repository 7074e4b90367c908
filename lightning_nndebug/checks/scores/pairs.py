"""Finds an evaluation step's predictions and their targets."""

from collections import Counter
from math import isclose, isfinite
from typing import Any, NamedTuple
from weakref import ref

from torch import Size, Tensor, nn

from lightning_nndebug.backends.batch import first_float, named_tensors, thin
from lightning_nndebug.backends.values import whole_values
from lightning_nndebug.core.criteria import CRITERIA, Criterion, read_criterion
from lightning_nndebug.core.forward import ForwardPass
from lightning_nndebug.core.layouts import (
    MOST_CLASSES,
    Layout,
    fits,
    is_binary,
    only_layout,
    without_ones,
)
from lightning_nndebug.core.lineage import operands
from lightning_nndebug.core.model import has_matrix, is_metric
from lightning_nndebug.core.probe import Interest

_ROUNDING = 1e-6
_COMPARED = 256
_LARGEST_COUNT = 10**4  # Far above it, that rounding lets any number pass for a whole one.


class Pair(NamedTuple):
    """``loss`` is the mean that a loss function has made of them, if one has."""

    output: Tensor
    target: Tensor
    loss: Tensor | None = None


def plain_tensors(data: Any) -> dict[str, Tensor]:
    found = {name: whole_values(tensor) for name, tensor in named_tensors(data)}
    return {n: t for n, t in found.items() if t is not None and t.ndim and t.numel()}


def _layout_of(criterion: Criterion) -> Layout | None:
    if criterion.has_labels:
        layout = Layout("classes")
    elif not criterion.is_elementwise:
        return None
    else:
        is_yes_or_no = criterion.classes and is_binary(criterion.target)
        layout = Layout("yes or no" if is_yes_or_no else "numbers")
    is_plain = not (criterion.prediction.is_meta or criterion.target.is_meta)
    is_whole = is_plain and criterion.target.ndim and criterion.target.numel()
    return layout if is_whole and fits(layout, criterion.prediction, criterion.target) else None


def _kept(criterion: Criterion) -> Criterion:
    """The step may go on in place. Of a vocabulary's logits only the shape will be read."""
    if not (criterion.has_labels and (criterion.classes or 0) > MOST_CLASSES):
        criterion.prediction = criterion.prediction.clone()
    return criterion


def _pair_of(criterion: Criterion) -> Pair:
    target, is_mean = criterion.target, criterion.is_plain and not criterion.is_sum
    if criterion.has_labels and criterion.ignore_index >= 0:
        target = target.where(criterion.counted, -1)
    return Pair(criterion.prediction, target, criterion.value if is_mean else None)


def _decide_alike(layout: Layout, given: Pair | None, pair: Pair) -> bool:
    """Whether a module's output picks the same classes as what the loss has got."""
    if layout.kind != "classes" or given is None or given.output.shape != pair.output.shape:
        return True
    return given.output.argmax(layout.axis).equal(pair.output.argmax(layout.axis))


class Source:
    """Learns from a loader's first batch where its pairs are, and then takes them from there.

    It goes by the one loss function that holds an output against data or, without one, by the last
    module whose output fits a tensor of the batch. A module's hook is the cheaper to follow.

    Attributes:
        criterion: The name of that loss function.
        is_sure: Whether there is one, and no other layer's output has that shape.
        is_only: Whether the step has no other predictions, as of a second head or before a margin.
        is_partial: Whether its targets are only some of the batch's.
    """

    def __init__(self) -> None:
        self.layout: Layout | None = None
        self.criterion: str | None = None
        self.is_sure = self.is_only = self.is_partial = False
        self._reads_the_mean = self._reads_a_term = False
        self._module: tuple[str, str] | None = None
        self._call: tuple[int, bool] | None = None
        self._last_layer: str | None = None
        self.begin(None)

    @property
    def is_read_plainly(self) -> bool:
        """Whether Python takes the loss function's plain mean, and nothing that could join it."""
        return self._reads_the_mean and not self._reads_a_term

    def begin(self, data: Any) -> Interest:
        self._batch = {} if self._call or data is None else plain_tensors(data)
        self._pair: Pair | None = None
        self._calls: Counter[str] = Counter()
        self._criteria: list[tuple[Criterion, tuple[int, bool], str | None]] = []
        self._samples: dict[str, Tensor] = {}
        self._outputs: dict[str, ref[Tensor]] = {}
        self._shapes: Counter[int] = Counter()
        self._layouts: dict[Size, tuple[str, Layout] | None] = {}
        self._fitting: tuple[str, str, Layout] | None = None
        if self.layout is None:
            return Interest(modules=None, functions={*CRITERIA, "item"}, lineage=True)
        if self._module:
            return Interest(self._module[:1])
        return Interest(functions=CRITERIA, after=self._last_layer)

    def on_module(self, name: str, module: nn.Module, output: Any) -> None:
        given = first_float(output) if name and not is_metric(module) else None
        if given is None or (value := whole_values(given)) is None:
            return
        if name in self._samples and thin(value, _COMPARED).equal(self._samples[name]):
            return  # Many steps run the model once for the loss, and again for a score.
        self._calls[name] += 1
        if self.layout is None and has_matrix(module):
            self._last_layer = None if self._calls[""] or self._calls[name] > 1 else name
        if self._module is not None:
            target = self._batch.get(self._module[1])
        else:
            self._outputs[name] = ref(given)
            self._shapes[value.numel()] += has_matrix(module) and self._calls[name] == 1
            if value.shape not in self._layouts:
                self._layouts[value.shape] = only_layout(value, self._batch)
            if (found := self._layouts[value.shape]) is None:
                return
            self._fitting, target = (name, *found), self._batch[found[0]]
        if target is not None:
            self._pair = Pair(value.clone(), target)  # The step may go on in place.
            self._samples[name] = thin(value, _COMPARED).clone()

    def on_function(
        self, forward: ForwardPass, name: str, args: Any, kwargs: Any, result: Any
    ) -> None:
        if name == "item":
            self._note_read(result)
            return
        sides, ordinal = operands(args, kwargs)[:2], self._calls[""]
        self._calls[""] += 1
        if self._call is not None:
            if (ordinal, name) == (self._call[0], self.criterion):
                output, target = sides[::-1] if self._call[1] else sides
                self._pair = _pair_of(_kept(read_criterion(name, output, target, kwargs, result)))
            return
        is_swapped = not forward.lineage.origin(sides[0]).weighted
        output, target = sides[::-1] if is_swapped else sides
        if forward.lineage.origin(output).weighted and forward.lineage.origin(target).is_data:
            criterion = read_criterion(name, output, target, kwargs, result)
            criterion.target_leaves = forward.lineage.origin(target).leaves
            criterion = criterion if self._criteria else _kept(criterion)
            self._criteria.append((criterion, (ordinal, is_swapped), self._maker(output)))

    def _note_read(self, number: Any) -> None:
        means = (c.value for c, *_ in self._criteria if c.is_plain and not c.is_sum)
        if any(mean is not None and mean.item() == number for mean in means):
            self._reads_the_mean = True
        elif isinstance(number, float) and isfinite(number):
            # A count of the targets, or a share of them, is a score and no term of the loss.
            counts = (number * target.numel() for target in self._batch.values())
            telling = (n for n in counts if abs(n) <= _LARGEST_COUNT)
            self._reads_a_term |= not any(isclose(n, round(n), rel_tol=_ROUNDING) for n in telling)

    def _maker(self, output: Tensor) -> str | None:
        """The outermost module that returned these very values."""
        for name, weak in reversed(self._outputs.items()):
            if (made := weak()) is not None and made.is_contiguous() and output.is_contiguous():
                is_alike = without_ones(made.shape) == without_ones(output.shape)
                if is_alike and type(made) is Tensor and made.data_ptr() == output.data_ptr():
                    return name
        return None

    def _choose(self) -> None:
        tasks = {(c.target_leaves, c.prediction.shape) for c, *_ in self._criteria}
        if len(tasks) == 1 and (layout := _layout_of(self._criteria[0][0])):
            criterion, call, module = self._criteria[0]
            given, pair = self._pair, _pair_of(criterion)
            self._pair = pair
            self.is_only = module is not None or _decide_alike(layout, given, pair)
            self.layout, self.criterion = layout, criterion.name
            self.is_sure = len(self._criteria) == 1 and self._shapes[pair.output.numel()] <= 1
            self.is_partial = all(t.numel() != pair.target.numel() for t in self._batch.values())
            same = (n for n, t in self._batch.items() if t.shape == pair.target.shape)
            target = next(
                (n for n in same if self._batch[n].to(pair.target).equal(pair.target)), ""
            )
            is_narrow = (criterion.classes or 0) <= MOST_CLASSES and criterion.ignore_index < 0
            if module and target and is_narrow and self._fitting and self._fitting[2] == layout:
                self._module = module, target
            else:
                self._call, self.is_sure = call, self.is_sure and self._calls[module or ""] == 1
        elif self._fitting is not None:
            self._module, self.layout = self._fitting[:2], self._fitting[2]
            self.is_only = len(tasks) <= 1
        self.is_only &= self._pair is not None and self._shapes[self._pair.output.numel()] <= 1

    def end(self) -> Pair | None:
        """None if this batch has none, and then the loader cannot be scored."""
        if self.layout is None:
            self._choose()
        pair, layout = self._pair, self.layout
        # Several calls for one batch are views or draws, which the step joins in its own way.
        is_single = self._module is None or self._calls[self._module[0]] == 1
        self.begin(None)
        return pair if pair and layout and is_single and fits(layout, *pair[:2]) else None
