"""WeightDeltaCheck."""

from collections.abc import Iterable
from functools import partial
from itertools import count

from torch import Tensor
from torch.nn.parameter import is_lazy

from lightning_nndebug.callbacks.base import DebugCallback
from lightning_nndebug.checks.gradients.flow import not_in_optimizer
from lightning_nndebug.checks.optimizer.updates import updates_rounded_away, weights_frozen
from lightning_nndebug.checks.parameters.rules import (
    Weights,
    Wiring,
    unregistered_parameter,
    weight_scale,
)
from lightning_nndebug.checks.parameters.weights import WeightProbe
from lightning_nndebug.core.fit import Fit
from lightning_nndebug.core.monitor import Monitor
from lightning_nndebug.core.probe import Probe
from lightning_nndebug.forensics.tensor_files import write_tensors
from lightning_nndebug.storage.drafts import write_whole
from lightning_nndebug.storage.folders import new_folder, numbered
from lightning_nndebug.storage.location import Location
from lightning_nndebug.thresholds import Thresholds


class WeightDeltaCheck(DebugCallback):
    """Prove that the optimizer moves the model.

    Whether a tensor has changed is exact, by hashes. The size of a change comes from a fixed
    sample of up to 1,024 elements per tensor, so there is no second copy of the model.

    Logs ``nndebug/tensors_changed``, ``nndebug/update_ratio``, ``nndebug_update_ratio/<tensor>``
    and ``nndebug_weight_scale/<tensor>``. Reports ``not-in-optimizer``,
    ``unregistered-parameter``, ``weights-frozen``, ``updates-rounded-away`` and ``weight-scale``.

    Args:
        save_weights: Save the trainable tensors at the start and the end, for ``nndebug diff``.

    Example:
        >>> trainer = Trainer(callbacks=[WeightDeltaCheck(save_weights=True)])
    """

    rules = (
        not_in_optimizer, unregistered_parameter, weights_frozen, updates_rounded_away,
        weight_scale,
    )  # fmt: skip

    def __init__(
        self,
        thresholds: Thresholds | None = None,
        every_n_steps: int | None = None,
        ignore: Iterable[str] = (),
        save_weights: bool = False,
    ) -> None:
        super().__init__(thresholds, every_n_steps, ignore)
        if not isinstance(save_weights, bool):
            raise TypeError(f"save_weights must be True or False, got {save_weights!r}.")
        self.save_weights = save_weights
        self._saved: Location | None = None

    def probes(self, fit: Fit) -> list[Probe]:
        return [WeightProbe(fit, self.thresholds.min_weight_change)]

    def begin(self, monitor: Monitor) -> None:
        self._saved = None
        folder = monitor.fit.folder
        if self.save_weights and folder is not None:
            tensors = _trainable(monitor.fit)
            self._saved = folder  # On the other ranks, which only help to gather the tensors.
            if monitor.fit.backend.rank == 0:
                self._saved = _next_folder(folder)
                _save(tensors, self._saved / "start.safetensors")

    def conclude(self, monitor: Monitor) -> list[str]:
        lines = []
        if (weights := monitor.facts.get(Weights)) is not None:
            trainable = {n for n, p in monitor.facts[Wiring].parameters.items() if p.trainable}
            total = len(trainable.union(weights.names))
            lines.append(
                f"{weights.changed.sum()} of {total} tensors changed; the "
                f"largest sampled change in one step was {weights.largest_change:.2g}."
            )
        if self._saved is not None and monitor.run.finished:
            start, end = (self._saved / f"{name}.safetensors" for name in ("start", "end"))
            tensors = _trainable(monitor.fit)
            if monitor.fit.backend.rank == 0:
                _save(tensors, end)
                lines.append(f"Compare: nndebug diff {start} {end}")
        return lines


def _trainable(fit: Fit) -> dict[str, Tensor]:
    """A collective, if they are sharded."""
    return {
        name: fit.backend.whole(parameter).to("cpu", copy=True)
        for name, parameter in fit.parameters.items()
        if parameter.requires_grad and not is_lazy(parameter)
    }


def _next_folder(folder: Location) -> Location:
    first = max(numbered(folder, "weights-"), default=0) + 1
    return new_folder(folder, (f"weights-{number:04}" for number in count(first)))


def _save(tensors: dict[str, Tensor], file: Location) -> None:
    write_whole(file, partial(write_tensors, tensors), drafts=file.parent.parent)
