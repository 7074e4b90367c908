"""DataCheck."""

from lightning_nndebug.callbacks.base import DebugCallback
from lightning_nndebug.core.fit import Fit
from lightning_nndebug.core.probe import Probe
from lightning_nndebug.measure.graph import GraphProbe
from lightning_nndebug.measure.inputs import InputProbe
from lightning_nndebug.measure.objective import ObjectiveProbe
from lightning_nndebug.measure.repeats import FingerprintProbe, RepeatProbe
from lightning_nndebug.rules import data, resources


class DataCheck(DebugCallback):
    """Check the inputs and targets as the first layer and the loss really receive them.

    Reports ``input-scale``, ``constant-target``, ``target-leak``, ``repeated-batch`` and
    ``data-wait``.
    """

    rules = (
        data.input_scale,
        data.constant_target,
        data.target_leak,
        data.repeated_batch,
        resources.data_wait,
    )

    def probes(self, fit: Fit) -> list[Probe]:
        kinds = GraphProbe, InputProbe, ObjectiveProbe, RepeatProbe, FingerprintProbe
        return [kind(fit) for kind in kinds]
