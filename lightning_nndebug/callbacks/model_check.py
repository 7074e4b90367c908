"""ModelCheck."""

from lightning_nndebug.callbacks.base import DebugCallback
from lightning_nndebug.core.fit import Fit
from lightning_nndebug.core.probe import Probe
from lightning_nndebug.measure.arrivals import ArrivalProbe
from lightning_nndebug.measure.gradients import GradientProbe
from lightning_nndebug.measure.graph import GraphProbe
from lightning_nndebug.measure.initial import InitialWeightsProbe
from lightning_nndebug.measure.retention import RetentionProbe
from lightning_nndebug.measure.validation import ValidationModeProbe
from lightning_nndebug.measure.wiring import WiringProbe
from lightning_nndebug.rules import forward, resources


class ModelCheck(DebugCallback):
    """Check the model's mode, its initial weights and what its attributes hold on to.

    Reports ``eval-mode``, ``symmetric-init`` and ``graph-retained``.
    """

    rules = (forward.eval_mode, forward.symmetric_init, resources.graph_retained)

    def probes(self, fit: Fit) -> list[Probe]:
        kinds = (
            *(WiringProbe, GraphProbe, ArrivalProbe, GradientProbe),
            *(InitialWeightsProbe, ValidationModeProbe, RetentionProbe),
        )
        return [kind(fit) for kind in kinds]
