"""How far the optimizer moves each tensor, with no second copy of the model."""

from itertools import chain
from math import inf
from typing import Any

import numpy as np
import torch.nn.functional as F
from torch import Tensor
from torch.nn.parameter import is_lazy

from lightning_nndebug.backends.batch import digest, thin, to_host
from lightning_nndebug.backends.norms import finite_norm, norms_of
from lightning_nndebug.backends.values import computable, is_dense, is_packed, weight_values
from lightning_nndebug.checks.parameters.rules import UpdateRatios, Weights
from lightning_nndebug.core.events import Update
from lightning_nndebug.core.fit import Fit
from lightning_nndebug.core.model import is_matrix
from lightning_nndebug.core.probe import Probe
from lightning_nndebug.core.run import APPLIED
from lightning_nndebug.core.sink import Sample
from lightning_nndebug.thresholds import Thresholds

_SAMPLED_IN_ALL = 2**15
_SAMPLED_PER_TENSOR = 128, 1024


def sampled_per_tensor(tensors: int) -> int:
    return int(np.clip(_SAMPLED_IN_ALL // tensors, *_SAMPLED_PER_TENSOR))


class _Group:
    """Tensors that joined one optimizer together, with a fixed sample of the elements of each.

    A sample that differs proves a change. One that does not proves nothing, so those tensors,
    and only those, are hashed in full.
    """

    def __init__(self, fit: Fit, names: list[str], tolerance: float) -> None:
        self.names = names
        self.parameters = [fit.parameters[name] for name in names]
        self._backend = fit.backend
        self._tolerance = tolerance
        self._most = sampled_per_tensor(len(names))
        self._addresses: list[int] = []
        self._wholes: list[Tensor] = []
        self._views: list[Tensor] = []
        self._sizes: list[int] = []
        # An address tells nothing of a tensor that keeps its numbers in other tensors.
        local = map(fit.backend.local, self.parameters)
        self._has_addresses = all(type(w) is Tensor and is_dense(w) for w in local)
        self.first = self.before = self._previous = self.read()
        self._counts = np.array([len(view) for view in self._views])
        self._starts = self._counts.cumsum() - self._counts
        shapes = [fit.shape(parameter) for parameter in self.parameters]
        self.size = np.array([np.prod(shape) for shape in shapes], float)
        self.is_matrix = np.array([is_matrix(shape) for shape in shapes])
        is_sparse = [not is_dense(whole) for whole in self._wholes]
        self._partly_seen = np.flatnonzero((self._counts != self._sizes) | is_sparse).tolist()
        self.first_scale = self.scale = self._scale(self.first)
        self.first_digests = [digest(whole) for whole in self._wholes]
        self._digests = dict(enumerate(self.first_digests))
        self.changed, self.stopped, self.driven = np.zeros((3, len(names)), bool)
        self.rate_is_zero = np.zeros(len(names), bool)
        self.updates_seen, self.undone = np.zeros((2, len(names)), int)
        self.update = self.travel = self.moved_share = np.zeros(len(names))
        self.mobile_share = self.update_share = np.ones(len(names))
        self._is_narrow = any(view.element_size() < 4 for view in self._views)
        self.largest_change = 0.0

    def read(self) -> np.ndarray:
        addresses = self._backend.addresses(self.parameters) if self._has_addresses else []
        if not addresses or addresses != self._addresses:
            self._addresses = addresses
            self._wholes = [self._backend.local(parameter) for parameter in self.parameters]
            self._sizes = []
            self._views = [self._sample(position) for position in range(len(self._wholes))]
        sample = to_host(self._views)
        # A mask stays where it is, and would turn every difference into NaN.
        sample[np.isinf(sample)] = 0
        return sample

    def _sample(self, position: int) -> Tensor:
        whole = self._wholes[position]
        values = weight_values(whole)
        assert values is not None
        self._sizes.append(values.numel())
        # A shard may be empty; a placeholder keeps every tensor's segment in place.
        view = thin(values, self._most) if values.numel() else values.new_zeros(1)
        if self._has_addresses and (view.data_ptr() == whole.data_ptr() or not whole.numel()):
            return view
        self._addresses = []
        # An update may add entries to a sparse weight. The copy lets go of a decoded one.
        length = len(self._views[position] if self._views else view)
        return F.pad(computable(view), (0, length - len(view)))

    def _per_tensor(self, values: np.ndarray, reduce: np.ufunc = np.add) -> np.ndarray:
        return reduce.reduceat(values, self._starts)

    def _rms(self, values: np.ndarray) -> np.ndarray:
        return np.sqrt(self._per_tensor(values * values) / self._counts)

    def _scale(self, sample: np.ndarray) -> np.ndarray:
        """Exact. Most tensors are biases and gains, which the sample holds whole."""
        with np.errstate(all="ignore"):
            squares = self._per_tensor(sample * sample).astype(float)
        wholes = [self._wholes[position] for position in self._partly_seen]
        pairs = zip(wholes, norms_of(wholes), strict=True)
        norms = [finite_norm(whole) if norm == inf else norm for whole, norm in pairs]
        squares[self._partly_seen] = np.square(norms)
        squares = self._backend.sum_over_shards(self.parameters, squares)
        return np.sqrt(squares / np.maximum(self.size, 1))

    def begin_update(self) -> None:
        now = self.read()
        # The last update moved these tensors, and yet they are back where they were before it.
        is_back = ~self._per_tensor(now != self.before, np.logical_or) & (self.update > 0)
        self.undone = (self.undone + 1) * is_back
        self.before = now

    def measure_update(self) -> None:
        now = self.read()
        with np.errstate(all="ignore"):
            change, travelled = np.abs(now - self.before), np.abs(now - self.first)
            moved = self._per_tensor((travelled > self._tolerance).astype(np.float32))
            differs = self._per_tensor(now != self._previous, np.logical_or)
            self.update, self.travel = self._rms(change), self._rms(travelled)
        self.moved_share = moved / self._counts
        if self._is_narrow:
            self._measure_rounding(change, travelled)
        self.largest_change = max(self.largest_change, float(change.max()))
        self.scale = self._scale(now)
        self._previous = now
        self.updates_seen = self.updates_seen + self.driven
        self.changed = self.changed | (moved > 0)
        self.stopped = np.zeros(len(moved), bool)
        earlier, self._digests = self._digests, {}
        for position in np.flatnonzero(~differs & self.driven).tolist():
            self._digests[position] = hashed = digest(self._wholes[position])
            self.stopped[position] = hashed == earlier.get(position)
            self.changed[position] |= hashed != self.first_digests[position]

    def _measure_rounding(self, change: np.ndarray, travelled: np.ndarray) -> None:
        """Rounding holds back the large elements. A row that no batch uses holds back all."""
        self.update_share = self._per_tensor(np.sign(change)) / self._counts
        small = np.abs(self.first) <= np.repeat(self.first_scale / 8, self._counts)
        moved, count = (self._per_tensor(mask * 1.0) for mask in (small & (travelled > 0), small))
        self.mobile_share = np.where(moved >= 4, self.moved_share * count / np.maximum(moved, 1), 1)

    def settle(self) -> None:
        """Make ``changed`` exact for the weights as they are now."""
        with np.errstate(all="ignore"):
            now = self.read()
            has_moved = np.abs(now - self.first) > self._tolerance
        self.changed = self._per_tensor(has_moved, np.logical_or)
        differs = self._per_tensor(now != self.first, np.logical_or)
        for position in np.flatnonzero(~self.changed & ~differs).tolist():
            self.changed[position] = digest(self._wholes[position]) != self.first_digests[position]


class WeightProbe(Probe):
    """Compares the optimized tensors before and after each sampled update."""

    makes = Weights, UpdateRatios

    def __init__(self, fit: Fit, tolerance: float = Thresholds.min_weight_change) -> None:
        super().__init__(fit)
        self._tolerance = tolerance
        self._groups: dict[int, list[_Group]] = {}
        self._known: dict[int, set[int]] = {}

    def before_update(self, update: Update) -> None:
        index, step, norms = update.optimizer, update.step, update.norms
        parameters, known = self.fit.parameters, self._known.setdefault(index, set())
        groups = self._groups.setdefault(index, [])
        for group in groups:
            group.begin_update()
        new = [n for n in norms if id(parameters[n]) not in known and not is_lazy(parameters[n])]
        known.update(id(parameters[name]) for name in new)
        if new := [name for name in new if self._is_readable(name)]:
            groups.append(_Group(self.fit, new, self._tolerance))
        applies = step.outcome == APPLIED and step.rate != 0
        at_zero, waiting = self._at_zero(index)
        if waiting:
            norms = {name: norm for name, norm in norms.items() if name not in waiting}
        for group in groups:
            group.driven = np.array([applies and bool(norms.get(name)) for name in group.names])
            if at_zero or group.rate_is_zero.any():
                group.rate_is_zero = np.array([name in at_zero for name in group.names])

    def _is_readable(self, name: str) -> bool:
        weight = self.fit.parameters[name]
        if not is_packed(weight) and weight_values(self.fit.backend.local(weight)) is not None:
            return True
        self.facts.unmeasured[Weights] = "the weights' class does not show their values"
        return False

    def _at_zero(self, index: int) -> tuple[set[str | None], set[str | None]]:
        """The tensors with a learning rate of zero, and those that a scheduler has yet to raise."""
        groups, names = self.fit.optimizers[index].param_groups, self.fit.names.of_parameter
        idle = [group for group in groups if group.get("lr") is not None and not group["lr"]]
        return (
            {names.get(id(p)) for group in idle for p in group["params"]},
            {names.get(id(p)) for g in idle if g.get("initial_lr") for p in g["params"]},
        )

    def after_update(self, update: Update) -> None:
        for group in self._groups[update.optimizer]:
            group.measure_update()
        weights = self._publish()
        if weights is not None:
            comparable = weights.is_matrix & (weights.first_scale > 0) & (weights.update > 0)
            ratios = np.sort(weights.update[comparable] / weights.first_scale[comparable])
            if len(ratios):
                typical = float(ratios[len(ratios) // 2])
                self.facts[UpdateRatios].by_step.append((weights.step, typical))

    def finish(self) -> None:
        for group in chain(*self._groups.values()):
            group.settle()
        self._publish()

    def _publish(self) -> Weights | None:
        groups = list(chain(*self._groups.values()))
        if not groups:
            return None
        columns: dict[str, Any] = {}
        for field in _COLUMNS:
            arrays = [getattr(group, field) for group in groups]
            columns[field] = np.concatenate(arrays) if len(arrays) > 1 else arrays[0]
        names = [name for group in groups for name in group.names]
        largest = max(group.largest_change for group in groups)
        weights = Weights(self.run.step, names, largest_change=largest, **columns)
        self.facts.put(self.fit.backend.combine(weights, merge_shards))
        return self.facts.get(Weights)

    def show(self, sample: Sample) -> None:
        weights = self.facts.get(Weights)
        if weights is None:
            return
        with np.errstate(all="ignore"):
            ratios = np.where(weights.update == 0, 0.0, weights.update / weights.scale)
        sample.layers["update_ratio"] = weights.names, ratios
        sample.layers["weight_scale"] = weights.names, weights.scale
        typical = np.sort(ratios[weights.is_matrix] if weights.is_matrix.any() else ratios)
        sample.scalars["nndebug/update_ratio"] = float(typical[len(typical) // 2])
        sample.scalars["nndebug/tensors_changed"] = float(weights.changed.sum())
        sample.scalars["nndebug_weights/largest_sampled_change"] = weights.largest_change

    def close(self) -> None:
        self._groups = {}


_MOVEMENT = ("update", "travel", "moved_share", "mobile_share", "update_share", "changed", "undone")
_COLUMNS = (
    "is_matrix", "size", "scale", "first_scale", "stopped", "updates_seen", "rate_is_zero",
    *_MOVEMENT,
)  # fmt: skip


def merge_shards(shards: list[Weights]) -> Weights:
    """A tensor has moved as far as its most active shard, and stopped only if all have."""
    merged = shards[0]
    for shard in shards[1:]:
        for field in _MOVEMENT:
            setattr(merged, field, np.maximum(getattr(merged, field), getattr(shard, field)))
        merged.stopped = merged.stopped & shard.stopped
        merged.largest_change = max(merged.largest_change, shard.largest_change)
    return merged
