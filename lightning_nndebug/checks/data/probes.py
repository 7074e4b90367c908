"""The scale of the data that the first layers and the loss receive in the opening steps."""

from collections import defaultdict

import torch
from torch import Tensor

from lightning_nndebug.backends.batch import leading_rows, thin
from lightning_nndebug.checks.data.leaks import LeakProbe as LeakProbe
from lightning_nndebug.checks.data.repeats import RepeatProbe as RepeatProbe
from lightning_nndebug.checks.data.scale import Input, Inputs, TargetSizes
from lightning_nndebug.core.forward import ForwardPass
from lightning_nndebug.core.origin import Comparison, Entry
from lightning_nndebug.core.probe import Interest, Probe
from lightning_nndebug.recording.layers import SQUASHING_CELLS, WEIGHING

_MOST_ELEMENTS = 2**21
_MOST_LAYERS = 8
_MOST_CALLS = 256
_TARGETS_READ = 4096
# Of mean squares. A normalisation after the layer cannot bring back columns that one has drowned.
_COLUMNS_ALIKE = 25
_USUAL = 5  # Within this factor of unit scale, further batches could change no verdict.


def _pooled(calls: list[Entry]) -> Tensor:
    """The samples of all calls, on the host: a device is fullest after the forward pass."""
    calls = calls[:: -(-len(calls) // _MOST_CALLS)]
    parts = [leading_rows(entry.values, _MOST_ELEMENTS // len(calls)) for entry in calls]
    return torch.cat([part.cpu().float() for part in parts])


def _root_mean_square(tensors: list[Tensor]) -> float:
    values = torch.cat([thin(tensor, _TARGETS_READ).cpu().double() for tensor in tensors])
    return values.square().nanmean().sqrt().nan_to_num(0.0, 0.0).item()


class ScaleProbe(Probe):
    makes = Inputs, TargetSizes

    def interest(self) -> Interest | None:
        layers, sizes = self.facts[Inputs].layers.values(), self.facts[TargetSizes].targets
        is_odd = any(seen.is_faint or seen.exceeds(_USUAL) for seen in layers)
        is_odd |= any(not 1 / _USUAL < size < _USUAL for size in sizes)
        return Interest(lineage=True) if self.traces(is_odd) else None

    def end_forward(self, forward: ForwardPass) -> None:
        if forward.lineage.uses_batch:
            self.facts.touch(Inputs)
        layers: dict[str, dict[torch.Size, list[Entry]]] = defaultdict(lambda: defaultdict(list))
        for entry in forward.lineage.entries:
            if entry.layer in WEIGHING:
                layers[entry.where][torch.atleast_2d(entry.values).shape[1:]].append(entry)
        for where, by_shape in list(layers.items())[:_MOST_LAYERS]:
            self._measure_inputs(where, list(by_shape.values())[:_MOST_LAYERS])
        if compared := [each for each in forward.lineage.ends.comparisons if each.trains]:
            self._measure_targets(compared[:_MOST_CALLS])

    def _measure_inputs(self, where: str, parts: list[list[Entry]]) -> None:
        """Each part holds the calls that gave the layer data of one shape."""
        first, pooled = parts[0][0], [_pooled(calls) for calls in parts]
        if not all(values.isfinite().all() for values in pooled):
            return
        columns = (values.movedim(1, -1) if first.channels_first else values for values in pooled)
        squares = torch.cat([part.reshape(-1, part.shape[-1]).square().mean(0) for part in columns])
        has_new_norm = self._is_new(first.normalised_by)
        is_renormalised = has_new_norm and bool(squares.max() < _COLUMNS_ALIKE * squares.median())
        layers = self.facts[Inputs].layers
        seen = layers.setdefault(where, Input(where, is_renormalised=is_renormalised))
        seen.size = pooled[0][0].numel()
        seen.has_gates = first.layer in SQUASHING_CELLS
        # The smallest, so that one outlier is not taken for the scale of the data.
        seen.rms = min(seen.rms, squares.mean().sqrt().item())
        seen.largest_column = min(seen.largest_column, squares.max().sqrt().item())
        for values in pooled:
            centred = values - (values.mean(0) if len(values) > 1 else values.mean())
            low, high = map(float, values.aminmax())
            seen.low, seen.high = min(seen.low, low), max(seen.high, high)
            seen.spread = max(seen.spread, centred.abs().max().item())
            seen.sample_norm = max(seen.sample_norm, values.flatten(1).norm(dim=1).mean().item())

    def _is_new(self, name: str | None) -> bool:
        """Pretrained statistics belong to the scale on which they were taken."""
        module = self.fit.modules.get(name) if name else None
        if module is None or not module.training:
            return False
        seen = getattr(module, "num_batches_tracked", None)
        return seen is None or int(seen) <= self.run.step + 1 + (self.fit.accumulation or 1)

    def _measure_targets(self, compared: list[Comparison]) -> None:
        sizes = self.facts[TargetSizes]
        self.facts.touch(TargetSizes)
        if predictions := [each.predictions for each in compared if each.predictions is not None]:
            targets = [each.target for each in compared if each.predictions is not None]
            sizes.targets.append(_root_mean_square(targets))
            if sizes.first_outputs is None:
                sizes.first_outputs = _root_mean_square(predictions)
