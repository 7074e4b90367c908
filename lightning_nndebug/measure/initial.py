"""Patterns in the initial weights: units that are all alike, and copies of other layers."""

import re
from collections import defaultdict
from typing import Any

from torch import Tensor, nn
from torch.nn.parameter import is_lazy

from lightning_nndebug.facts.model import Uniform
from lightning_nndebug.measure.batch import digest, thin
from lightning_nndebug.measure.probe import Probe
from lightning_nndebug.names import owner

_RECHECK_STEP = 5
# The rows of these layers are units. In a hand-written layer, either axis may be.
_HAS_UNITS = (nn.Linear, nn.Conv1d, nn.Conv2d, nn.Conv3d, nn.RNNBase, nn.MultiheadAttention)
_TABLES = (nn.Embedding, nn.EmbeddingBag)  # Their units are the columns.


def _rows_are_equal(matrix: Tensor) -> bool:
    if matrix.ndim < 2 or len(matrix) < 2 or not matrix.numel():
        return False
    tolerance = 1e-4 * matrix[0].abs().max()
    # Two rows settle it for nearly every tensor, without a pass over the rest.
    return all((rows - matrix[0]).abs().max() <= tolerance for rows in (matrix[-1], matrix))


class InitialWeightsProbe(Probe):
    """Looks at the trainable matrices before the first step, and again a few steps later."""

    topics = ("initial_weights",)

    def _is(self, name: str, kinds: tuple[type, ...]) -> bool:
        return isinstance(self.fit.modules.get(owner(name)), kinds)

    def _rows_are_units(self, name: str) -> bool:
        """Not so for what a subclass adds, such as the variance of each weight."""
        return self._is(name, _HAS_UNITS) and bool(re.search(r"weight(_[ih]h\w*)?$", name))

    def _units_are_equal(self, name: str) -> bool:
        matrix = self.fit.backend.local(self.fit.parameters[name])
        if self._rows_are_units(name):
            return _rows_are_equal(matrix)
        if matrix.ndim != 2 or min(matrix.shape) < 2:
            return False
        return _rows_are_equal(matrix.t()) or (
            not self._is(name, _TABLES) and _rows_are_equal(matrix)
        )

    def begin_sample(self, batch: Any) -> None:
        history, backend = self.history, self.fit.backend
        if history.age == 0:
            trainable = {
                name: backend.local(parameter)
                for name, parameter in self.fit.parameters.items()
                if parameter.requires_grad and not is_lazy(parameter)
            }
            matrices = {name: value for name, value in trainable.items() if value.ndim > 1}
            history.uniform = {
                name: Uniform(
                    matrix.flatten()[0].item(), bool(matrix[0].any()), self._rows_are_units(name)
                )
                for name, matrix in matrices.items()
                if self._units_are_equal(name)
            }
            alike = defaultdict(list)
            for name, matrix in matrices.items():
                if name not in history.uniform and matrix.numel():
                    alike[matrix.shape, digest(thin(matrix, 256))].append(name)
            history.twins = {name for names in alike.values() if len(names) > 1 for name in names}
            history.touch("initial_weights")
        elif history.age >= _RECHECK_STEP:
            track = history.tracks[0]
            for name, uniform in history.uniform.items():
                settled = uniform.persists is not None or name not in self.fit.parameters
                if not settled and sum(step.rate != 0 for step in track.first) >= _RECHECK_STEP:
                    uniform.persists = self._units_are_equal(name)
                    history.touch("initial_weights")
