"""OptimizerCheck."""

from lightning_nndebug.callbacks.base import DebugCallback
from lightning_nndebug.core.fit import Fit
from lightning_nndebug.core.probe import Probe
from lightning_nndebug.measure.arrivals import ArrivalProbe
from lightning_nndebug.measure.objective import ObjectiveProbe
from lightning_nndebug.measure.schedule import ScheduleProbe
from lightning_nndebug.measure.weights import WeightProbe
from lightning_nndebug.rules import rate, schedule, wiring


class OptimizerCheck(DebugCallback):
    """Check the learning rate, its schedule, clipping and ``zero_grad``.

    Reports ``gradients-not-zeroed``, ``lr-schedule``, ``lr-too-high``, ``lr-too-low`` and
    ``constant-clipping``.
    """

    rules = (
        wiring.gradients_not_zeroed,
        schedule.lr_schedule,
        rate.lr_too_high,
        rate.lr_too_low,
        rate.constant_clipping,
    )

    def probes(self, fit: Fit) -> list[Probe]:
        weights = WeightProbe(fit, self.thresholds.min_weight_change)
        weights.is_fallback = True  # That limit is WeightDeltaCheck's.
        return [weights, ArrivalProbe(fit), ObjectiveProbe(fit), ScheduleProbe(fit)]
