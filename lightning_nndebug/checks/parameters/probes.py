"""What is trainable, optimized, registered and in which mode, and how the weights begin."""

import re
from collections import defaultdict
from collections.abc import Iterator
from math import prod
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.parameter import is_lazy

from lightning_nndebug.backends.batch import digest, fingerprint, thin
from lightning_nndebug.backends.private import BatchNorm
from lightning_nndebug.backends.values import computable, is_dense, is_zero, weight_values
from lightning_nndebug.checks.parameters.graph import GraphProbe as GraphProbe
from lightning_nndebug.checks.parameters.graph import known_parameters
from lightning_nndebug.checks.parameters.rules import InitialWeights, Parameter, Uniform, Wiring
from lightning_nndebug.checks.parameters.weights import WeightProbe as WeightProbe
from lightning_nndebug.core.events import Batch, Loss, Update
from lightning_nndebug.core.fit import Fit
from lightning_nndebug.core.model import acts_in_training_only, is_matrix, user_attributes
from lightning_nndebug.core.probe import Probe
from lightning_nndebug.names import owner

_MOST_ITEMS = 1000
_LAST_LOOK = 100
_SCANNED_STEPS = (0, 1, 4)
_RECHECK_STEP = 5
_MOST_ELEMENTS = 2**22
# The rows of these layers are units. In a hand-written layer, either axis may be.
_HAS_UNITS = (nn.Linear, nn.Conv1d, nn.Conv2d, nn.Conv3d, nn.RNNBase, nn.MultiheadAttention)
_NORMS = (BatchNorm, nn.LayerNorm, nn.GroupNorm)
_TABLES = (nn.Embedding, nn.EmbeddingBag)  # Their units are the columns.


def _learnable(value: Any, depth: int = 0) -> Iterator[Tensor]:
    """The leaves of the autograd graph that an attribute holds."""
    if isinstance(value, nn.Module):
        yield from value.parameters()
    elif isinstance(value, Tensor):
        # `nn.Parameter(...).to(device)` and `nn.Parameter(...) * 0.02` are one step from theirs.
        nodes = [] if value.grad_fn is None else [n for n, _ in value.grad_fn.next_functions]
        leaves = [getattr(node, "variable", None) for node in nodes]
        yield from [value] if value.is_leaf else [p for p in leaves if isinstance(p, nn.Parameter)]
    elif isinstance(value, list | tuple | dict | set) and depth < 3 and len(value) <= _MOST_ITEMS:
        for item in value.values() if isinstance(value, dict) else value:
            yield from _learnable(item, depth + 1)


class WiringProbe(Probe):
    """Rebuilds the description of the model whenever its structure or a flag has changed."""

    makes = (Wiring,)

    def __init__(self, fit: Fit) -> None:
        super().__init__(fit)
        self._signature: tuple[Any, ...] = (None,)
        self._wiring = self.facts[Wiring]
        self._left_out: dict[str, str | None] = {}
        self._hidden: dict[str, str | None] = {}
        self._fed: set[int] = set()

    def begin_sample(self, batch: Batch) -> None:
        self._look()

    def on_loss(self, loss: Loss) -> None:
        if self.fit.sets_modes_late:
            self._look()

    def _look(self) -> None:
        fit = self.fit
        if fit.walked_at != self.run.age and self._signature[0] == fit.layout:
            return
        signature = (
            fit.layout,
            [parameter.requires_grad for parameter in fit.parameters.values()],
            [module.training for module in fit.modules.values()],
            self.run.age == 0,  # Lazy parameters take their shape in the first batch.
        )
        if signature != self._signature:
            self._signature = signature
            self._describe()
        by_hand = self._wiring.updated_by_hand
        # Master copies in the optimizer, or an update that is written out, move them too.
        for name, first in self._left_out.items() if 0 < self.run.age < _LAST_LOOK else ():
            if name not in by_hand and first not in (None, self._fingerprint(name)):
                by_hand.add(name)
                self.facts.touch(Wiring)

    def _fingerprint(self, name: str) -> str | None:
        parameter = self.fit.parameters[name]
        return None if is_lazy(parameter) else fingerprint(self.fit.backend.local(parameter))

    def before_update(self, update: Update) -> None:
        if self._wiring.stale and self.in_opening:
            # A loss function's own weights, or master copies, are outside the model and in use.
            self._fed.update(id(p) for p in self._outside() if p.grad is not None)
            self._count_stale()
        if self.run.age in _SCANNED_STEPS:
            known = known_parameters(self.fit) | self.fit.names.of_parameter.keys()
            earlier, self._hidden = self._hidden, {}
            for name, value in user_attributes(self.fit.modules):
                fed = (p for p in _learnable(value) if id(p) not in known and p.grad is not None)
                if (tensor := next(fed, None)) is not None:
                    self._hidden[name] = fingerprint(self.fit.backend.local(tensor))
            # What changes from step to step is trained by the user's own code, or is an input.
            self._wiring.unregistered = sorted(n for n, _ in self._hidden.items() & earlier.items())
            self.facts.touch(Wiring)

    def _outside(self) -> list[nn.Parameter]:
        inside = self.fit.names.of_parameter
        return [p for group in self.fit.optimized for p in group if id(p) not in inside]

    def _count_stale(self) -> None:
        self._wiring.stale = len(set(map(id, self._outside())) - self._fed)

    def _describe(self) -> None:
        fit, wiring = self.fit, self._wiring
        optimized = {id(p): index for index, group in enumerate(fit.optimized) for p in group}
        in_eval = {name: module for name, module in fit.modules.items() if not module.training}
        wiring.parameters = {}
        for name, parameter in fit.parameters.items():
            shape = fit.shape(parameter)
            wiring.parameters[name] = Parameter(
                size=prod(shape),
                is_matrix=is_matrix(shape),
                dtype=str(parameter.dtype).removeprefix("torch."),
                trainable=parameter.requires_grad,
                optimizer=optimized.get(id(parameter)),
                in_eval=owner(name) in in_eval,
                normalises=isinstance(fit.modules.get(owner(name)), _NORMS),
            )
        self._left_out = {
            name: self._left_out.get(name) or self._fingerprint(name)
            for name, parameter in wiring.parameters.items()
            if parameter.trainable and not parameter.in_optimizer
        }
        wiring.left_out = list(self._left_out)
        self._count_stale()
        wiring.eval_roots = [name for name in in_eval if not name or owner(name) not in in_eval]
        wiring.idle_layers = [name for name, m in in_eval.items() if acts_in_training_only(m)]
        self.facts.touch(Wiring)


def _rows_are_equal(matrix: Tensor) -> bool:
    if matrix.ndim < 2 or len(matrix) < 2 or not matrix.numel():
        return False
    first = computable(matrix[0])
    tolerance = 1e-4 * first.abs().max()
    # Two rows settle it for nearly every tensor, without a pass over the rest.
    blocks = matrix[-1], *matrix.split(max(1, _MOST_ELEMENTS // first.numel()))
    return all((computable(rows) - first).abs().max() <= tolerance for rows in blocks)


class InitialWeightsProbe(Probe):
    """Looks at the trainable matrices before the first step, and again a few steps later."""

    makes = (InitialWeights,)

    def _is(self, name: str, kinds: tuple[type, ...]) -> bool:
        return isinstance(self.fit.modules.get(owner(name)), kinds)

    def _rows_are_units(self, name: str) -> bool:
        """Not so for what a subclass adds, such as the variance of each weight."""
        return self._is(name, _HAS_UNITS) and bool(re.search(r"weight(_[ih]h\w*)?$", name))

    def _matrix(self, tensor: Tensor) -> Tensor | None:
        """None for a vector, and where rows do not lie side by side, as in a sparse weight."""
        weight = self.fit.backend.local(tensor)
        values = weight_values(weight) if is_dense(weight) and weight.ndim > 1 else None
        return (
            torch.view_as_complex(values) if values is not None and weight.is_complex() else values
        )

    def _units_are_equal(self, name: str, matrix: Tensor | None) -> bool:
        if matrix is None:
            return False
        if self._rows_are_units(name):
            return _rows_are_equal(matrix)
        if matrix.ndim != 2 or min(matrix.shape) < 2:
            return False
        views = [matrix.t()] if self._is(name, _TABLES) else [matrix.t(), matrix]
        return any(map(_rows_are_equal, views))

    def begin_sample(self, batch: Batch) -> None:
        run, initial = self.run, self.facts[InitialWeights]
        if run.age == 0:
            initial.uniform, alike = {}, defaultdict(list)
            for name, parameter in self.fit.parameters.items():
                is_trained = parameter.requires_grad and not is_lazy(parameter)
                matrix = self._matrix(parameter) if is_trained else None
                if matrix is None or not matrix.numel():
                    continue
                if self._units_are_equal(name, matrix):
                    value, is_set = matrix[0].flatten()[0].item().real, not is_zero(matrix[0])
                    initial.uniform[name] = Uniform(value, is_set, self._rows_are_units(name))
                else:
                    alike[matrix.shape, digest(thin(matrix, 256))].append(name)
            initial.copies = {name for names in alike.values() if len(names) > 1 for name in names}
            self.facts.touch(InitialWeights)
        elif run.age >= _RECHECK_STEP:
            track = run.tracks[0]
            for name, uniform in initial.uniform.items():
                settled = uniform.persists is not None or name not in self.fit.parameters
                if not settled and sum(step.rate != 0 for step in track.first) >= _RECHECK_STEP:
                    matrix = self._matrix(self.fit.parameters[name])
                    uniform.persists = self._units_are_equal(name, matrix)
                    self.facts.touch(InitialWeights)

    def before_update(self, update: Update) -> None:
        """Adam's first steps have one size, so rows may stay equal whatever their gradients."""
        for name, uniform in self.facts[InitialWeights].uniform.items():
            gradient = getattr(self.fit.parameters.get(name), "grad", None)
            matrix = (
                None if gradient is None or uniform.persists is not None else self._matrix(gradient)
            )
            if (
                matrix is not None
                and matrix.isfinite().all()
                and not self._units_are_equal(name, matrix)
            ):
                uniform.persists = False
