"""ActivationStats."""

from collections.abc import Iterable, Sequence
from fnmatch import fnmatchcase

from torch import nn

from lightning_nndebug.callbacks.base import DebugCallback
from lightning_nndebug.core.fit import Fit
from lightning_nndebug.core.probe import Probe
from lightning_nndebug.measure.activations import ActivationProbe
from lightning_nndebug.measure.graph import GraphProbe
from lightning_nndebug.measure.objective import ObjectiveProbe
from lightning_nndebug.measure.units import SaturationProbe
from lightning_nndebug.measure.wiring import WiringProbe
from lightning_nndebug.rules.activations import activation_scale, saturated_units
from lightning_nndebug.thresholds import Thresholds


class ActivationStats(DebugCallback):
    """Log the mean, std, min, max and share of zeros of the layers' outputs.

    The statistics of an output with over 4,096 elements come from a fixed sample of 2,048.
    Masked values of ``-inf`` are left out.

    Logs ``nndebug_activation_<statistic>/<layer>``, and histograms in TensorBoard. Reports
    ``activation-scale`` and ``saturated-units``.

    Args:
        layers: Glob patterns for module names or class names, and module types. By default up to
            32 layers, spread evenly through the model.

    Example:
        >>> trainer = Trainer(callbacks=[ActivationStats(layers=["encoder.*.mlp", nn.Conv2d])])
    """

    rules = (activation_scale, saturated_units)

    def __init__(
        self,
        thresholds: Thresholds | None = None,
        every_n_steps: int | None = None,
        ignore: Iterable[str] = (),
        layers: Sequence[str | type[nn.Module]] | None = None,
    ) -> None:
        super().__init__(thresholds, every_n_steps, ignore)
        chosen = layers if layers is None or isinstance(layers, list | tuple) else [layers]
        for entry in chosen or ():
            if not (
                isinstance(entry, str) or (isinstance(entry, type) and issubclass(entry, nn.Module))
            ):
                raise TypeError(f"layers must hold name patterns or module types, got {entry!r}.")
        if chosen is not None and not chosen:
            raise ValueError("layers must not be empty. Pass None for the default choice.")
        self.layers = chosen

    def _chooses(self, name: str, module: nn.Module) -> bool:
        return any(
            isinstance(module, entry)
            if isinstance(entry, type)
            else fnmatchcase(name, str(entry)) or type(module).__name__ == entry
            for entry in self.layers or ()
        )

    def probes(self, fit: Fit) -> list[Probe]:
        others = (WiringProbe, GraphProbe, ObjectiveProbe, SaturationProbe)
        chooses = None if self.layers is None else self._chooses
        return [ActivationProbe(fit, chooses), *(kind(fit) for kind in others)]
