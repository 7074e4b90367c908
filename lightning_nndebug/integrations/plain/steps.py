"""Stands between a hand-written loop and its optimizers and scaler, to see and skip their steps."""

from collections.abc import Callable
from weakref import WeakSet

from torch.optim import Optimizer

from lightning_nndebug.checks.optimizer.scaler import ScalerUse
from lightning_nndebug.core.boundary import Boundary
from lightning_nndebug.core.meter import Reading
from lightning_nndebug.core.monitor import Monitor
from lightning_nndebug.integrations.gate import Gate
from lightning_nndebug.integrations.plain.accumulation import Accumulation
from lightning_nndebug.integrations.plain.audit import LoopCheck

_watched: WeakSet[Optimizer] = WeakSet()


def is_watched(optimizer: Optimizer) -> bool:
    return optimizer in _watched


class Steps(Gate):
    """Adds the loop's own accumulation to the gate, and looks for its slips.

    Args:
        begin: Called with the optimizer's index before its step is measured.
        end: Called with that index after the step, and with whether a guard skipped it.
    """

    def __init__(
        self,
        boundary: Boundary,
        monitor: Monitor,
        audit: LoopCheck,
        begin: Callable[[int], None],
        end: Callable[[int, bool], None],
    ) -> None:
        super().__init__(boundary, monitor)
        self.accumulation = Accumulation(boundary, monitor, self.readings)
        self._audit = audit
        self._on_begin, self._on_end = begin, end
        boundary.undo.callback(self.close)
        self.open()
        _watched.update(monitor.fit.optimizers)
        boundary.undo.callback(_watched.difference_update, monitor.fit.optimizers)

    def begin_step(self, index: int) -> None:
        self._on_begin(index)

    def earlier_reading(self, index: int) -> tuple[Reading | None, bool]:
        reading, edited = self.readings.latest(index)
        losses = self.accumulation.take(index)
        if losses:
            self._audit.before_step(self._monitor, index, reading)
        else:  # What was measured has been cleared since.
            reading = None
            self._audit.note_late_step(index)
        self._monitor.meter.losses = losses
        return reading, edited

    def end_step(self, index: int, skipped: bool) -> None:
        self.accumulation.take(index)  # LBFGS has run backward again since it was measured.
        if self._scaler is not None:
            self._monitor.facts.touch(ScalerUse)
        self._on_end(index, skipped)

    def before_unscaling(self, index: int) -> None:
        facts = self._monitor.facts
        if index in self._skipped and facts[ScalerUse].stuck_at is None:
            facts.put(ScalerUse(self._scaler.get_scale()))
            self._monitor.reporter.judge()  # Now, because the scaler is about to raise.
        if self._fit.backend.gradients_are_scaled(self._fit.optimizers[index]):
            self._audit.before_unscaling(self._monitor, index, self.readings.latest(index)[0])
