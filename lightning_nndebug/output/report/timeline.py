"""One measure of every layer over time, in bounded memory."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import chain

import numpy as np

from lightning_nndebug.core.cadence import Spaced
from lightning_nndebug.names import layer_of, owner

PICTURED = {
    "grad_norm": "gradient norm",
    "activation_std": "activation std",
    "update_ratio": "update / weight",
}
ABSENT = -1.0
IDLE = "0, none, NaN, inf"
_MOST_ROWS_WITH_BIASES = 16


def by_depth(names: Sequence[str], order: Sequence[str]) -> list[str]:
    """Tensors or call sites in the order of execution. One never called follows its neighbour."""
    positions = {module: position for position, module in enumerate(order) if module}
    depths, depth = {}, -1
    for name in names:
        if layer_of(name) not in positions:  # Call sites come in order already.
            depth = positions.get(owner(name), depth)
        depths[name] = depth
    return sorted(names, key=depths.__getitem__)


@dataclass(frozen=True)
class Grid:
    """A row per layer and a column per step. ``ABSENT`` is no gradient, or not measured."""

    names: list[str]
    steps: list[int]
    values: np.ndarray

    @property
    def idle(self) -> np.ndarray:
        """Per layer, whether its latest value is one that a logarithmic axis cannot show."""
        return ~((self.values[:, -1] > 0) & np.isfinite(self.values[:, -1]))

    def profiles(self) -> dict[str, np.ndarray]:
        """The first and the latest column, by their label. What is absent becomes NaN."""
        values = np.where(self.values == ABSENT, np.nan, self.values)
        return {f"step {self.steps[column]}": values[:, column] for column in (0, -1)}


class Timeline(Spaced[tuple[int, list[str], np.ndarray]]):
    def add(self, step: int, names: list[str], values: np.ndarray) -> None:
        if names:
            self.keep((step, names, values.copy()))

    def grid(self, order: Sequence[str], expected: Sequence[str] = ()) -> Grid | None:
        """Biases are left out of a deep model, where they would turn every picture into a comb.

        Args:
            expected: Layers that get a row even if they were never measured.
        """
        if not (columns := self.items):
            return None
        names = list(dict.fromkeys(chain(expected, *(names for _, names, _ in columns))))
        if len(names) > _MOST_ROWS_WITH_BIASES:
            names = [name for name in names if not name.endswith("bias")] or names
        names = by_depth(names, order)
        rows, known = [], None
        for _, measured, values in columns:
            if measured != known:
                known, index = measured, {name: at for at, name in enumerate(measured)}
                places = np.array([index.get(name, -1) for name in names])
            rows.append(np.append(values, ABSENT)[places])
        return Grid(names, [step for step, _, _ in columns], np.array(rows).T)
