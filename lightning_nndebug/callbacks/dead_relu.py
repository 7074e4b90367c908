"""DeadReLU."""

from lightning_nndebug.callbacks.base import DebugCallback
from lightning_nndebug.core.fit import Fit
from lightning_nndebug.core.probe import Probe
from lightning_nndebug.measure.objective import ObjectiveProbe
from lightning_nndebug.measure.units import RectifierProbe
from lightning_nndebug.rules.activations import dead_units


class DeadReLU(DebugCallback):
    """Report ReLU units that have stopped firing.

    A unit is a feature or a channel. It is dead once it has been zero for 256 sampled inputs in a
    row. Calls such as ``F.relu`` are seen too; frozen layers are not judged.

    Logs ``nndebug/dead_units_max`` and ``nndebug_dead/<layer>``. Reports ``dead-units``.

    Example:
        >>> trainer = Trainer(callbacks=[DeadReLU(every_n_steps=20)])
    """

    rules = (dead_units,)

    def probes(self, fit: Fit) -> list[Probe]:
        return [RectifierProbe(fit), ObjectiveProbe(fit)]
