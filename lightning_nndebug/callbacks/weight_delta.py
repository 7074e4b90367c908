"""WeightDeltaCheck."""

from collections.abc import Iterable
from pathlib import Path
from typing import TYPE_CHECKING, Any

from safetensors.torch import save_file
from torch.nn.parameter import is_lazy

from lightning_nndebug.callbacks.base import DebugCallback
from lightning_nndebug.fit import Fit
from lightning_nndebug.measure.arrivals import ArrivalProbe
from lightning_nndebug.measure.gradients import GradientProbe
from lightning_nndebug.measure.graph import GraphProbe
from lightning_nndebug.measure.objective import ObjectiveProbe
from lightning_nndebug.measure.probe import Probe
from lightning_nndebug.measure.schedule import ScheduleProbe
from lightning_nndebug.measure.weights import WeightProbe
from lightning_nndebug.measure.wiring import WiringProbe
from lightning_nndebug.rules import course, updates, wiring
from lightning_nndebug.thresholds import Thresholds

if TYPE_CHECKING:
    from lightning_nndebug.monitor import Monitor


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
        wiring.not_in_optimizer,
        wiring.unregistered_parameter,
        updates.weights_frozen,
        updates.updates_rounded_away,
        course.weight_scale,
    )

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
        self._saved: Path | None = None

    def probes(self, fit: Fit) -> list[Probe]:
        others = WiringProbe, GraphProbe, ArrivalProbe, GradientProbe, ObjectiveProbe, ScheduleProbe
        return [
            WeightProbe(fit, self.thresholds.min_weight_change),
            *(kind(fit) for kind in others),
        ]

    def begin(self, monitor: "Monitor", batch: Any) -> None:
        self._saved = None
        folder = monitor.fit.folder
        if self.save_weights and folder is not None:
            self._saved = folder / f"weights-{len(list(folder.glob('weights-*'))) + 1:04}"
            _save(monitor.fit, self._saved / "start.safetensors")

    def conclude(self, monitor: "Monitor") -> list[str]:
        history, lines = monitor.history, []
        if history.weights is not None and history.wiring is not None:
            weights = history.weights
            trainable = {n for n, p in history.wiring.parameters.items() if p.trainable}
            total = len(trainable.union(weights.names))
            lines.append(
                f"{weights.changed.sum()} of {total} tensors changed; the "
                f"largest sampled change in one step was {weights.largest_change:.2g}."
            )
        if self._saved is not None and history.finished:
            start, end = (self._saved / f"{name}.safetensors" for name in ("start", "end"))
            _save(monitor.fit, end)
            lines.append(f"Compare: nndebug diff {start} {end}")
        return lines


def _save(fit: Fit, path: Path) -> None:
    tensors = {
        name: fit.backend.whole(parameter).to("cpu", copy=True).contiguous()
        for name, parameter in fit.parameters.items()
        if parameter.requires_grad and not is_lazy(parameter)
    }
    if fit.backend.rank == 0:
        path.parent.mkdir(parents=True, exist_ok=True)
        save_file(tensors, path)
