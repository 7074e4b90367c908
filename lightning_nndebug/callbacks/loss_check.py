"""LossCheck."""

from lightning_nndebug.callbacks.base import DebugCallback
from lightning_nndebug.core.fit import Fit
from lightning_nndebug.core.probe import Probe
from lightning_nndebug.measure.gradients import GradientProbe
from lightning_nndebug.measure.objective import ObjectiveProbe
from lightning_nndebug.measure.pairing import PairingProbe
from lightning_nndebug.measure.validation import ValidationLossProbe
from lightning_nndebug.rules import course, data, loss


class LossCheck(DebugCallback):
    """Check what the loss is given, and follow it against the loss of guessing.

    Reports ``double-softmax``, ``loss-broadcast``, ``labels-unrelated``, ``overfitting``,
    ``validation-not-finite``, ``loss-diverges`` and ``loss-oscillates``.
    """

    rules = (
        loss.double_softmax,
        loss.loss_broadcast,
        data.labels_unrelated,
        course.validation_not_finite,
        course.overfitting,
        course.loss_diverges,
        course.loss_oscillates,
    )

    def probes(self, fit: Fit) -> list[Probe]:
        return [
            ObjectiveProbe(fit),
            GradientProbe(fit),
            PairingProbe(fit),
            ValidationLossProbe(fit),
        ]
