"""Patterns in the initial weights: units that are all alike, and copies of other layers."""

import re
from collections import defaultdict
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.parameter import is_lazy

from lightning_nndebug.backends.batch import digest, thin
from lightning_nndebug.backends.values import computable, is_dense, is_zero, weight_values
from lightning_nndebug.core.probe import Probe
from lightning_nndebug.facts.model import Uniform
from lightning_nndebug.names import owner

_RECHECK_STEP = 5
_MOST_ELEMENTS = 2**22
# The rows of these layers are units. In a hand-written layer, either axis may be.
_HAS_UNITS = (nn.Linear, nn.Conv1d, nn.Conv2d, nn.Conv3d, nn.RNNBase, nn.MultiheadAttention)
_TABLES = (nn.Embedding, nn.EmbeddingBag)  # Their units are the columns.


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

    topics = ("initial_weights",)

    def _is(self, name: str, kinds: tuple[type, ...]) -> bool:
        return isinstance(self.fit.modules.get(owner(name)), kinds)

    def _rows_are_units(self, name: str) -> bool:
        """Not so for what a subclass adds, such as the variance of each weight."""
        return self._is(name, _HAS_UNITS) and bool(re.search(r"weight(_[ih]h\w*)?$", name))

    def _matrix(self, name: str) -> Tensor | None:
        """None for a vector, and where rows do not lie side by side, as in a sparse weight."""
        weight = self.fit.backend.local(self.fit.parameters[name])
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
        return _rows_are_equal(matrix.t()) or (
            not self._is(name, _TABLES) and _rows_are_equal(matrix)
        )

    def begin_sample(self, batch: Any) -> None:
        history = self.history
        if history.age == 0:
            history.uniform, alike = {}, defaultdict(list)
            for name, parameter in self.fit.parameters.items():
                is_trained = parameter.requires_grad and not is_lazy(parameter)
                matrix = self._matrix(name) if is_trained else None
                if matrix is None or not matrix.numel():
                    continue
                if self._units_are_equal(name, matrix):
                    value, is_set = matrix[0].flatten()[0].item().real, not is_zero(matrix[0])
                    history.uniform[name] = Uniform(value, is_set, self._rows_are_units(name))
                else:
                    alike[matrix.shape, digest(thin(matrix, 256))].append(name)
            history.twins = {name for names in alike.values() if len(names) > 1 for name in names}
            history.touch("initial_weights")
        elif history.age >= _RECHECK_STEP:
            track = history.tracks[0]
            for name, uniform in history.uniform.items():
                settled = uniform.persists is not None or name not in self.fit.parameters
                if not settled and sum(step.rate != 0 for step in track.first) >= _RECHECK_STEP:
                    uniform.persists = self._units_are_equal(name, self._matrix(name))
                    history.touch("initial_weights")
