"""Measures gradients when backward ends, in a loop that may clip them by hand before its step."""

from collections.abc import Callable
from weakref import ref

import torch
from torch import Tensor, nn

from lightning_nndebug.backends import private
from lightning_nndebug.core.meter import Reading
from lightning_nndebug.core.monitor import Monitor
from lightning_nndebug.core.undo.rollback import Marks, Rollback


def _reference(gradient: Tensor) -> Callable[[], Tensor | None]:
    """Weak, so that ``zero_grad`` frees it. But torch cannot move a subclass that has one."""
    return ref(gradient) if type(gradient) is Tensor else lambda: gradient


class _Stamp:
    """A reading, which tensors its gradients are, and how often each has been written to."""

    def __init__(self, reading: Reading, parameters: list[nn.Parameter]) -> None:
        self.reading = reading
        self._parameters = parameters
        gradients = self._gradients()
        self._references = list(map(_reference, gradients))
        self._versions = private.versions(gradients)

    def _gradients(self) -> list[Tensor]:
        return [g for parameter in self._parameters if (g := parameter.grad) is not None]

    def compare(self) -> tuple[bool, bool]:
        """Whether some are gone or other tensors by now, and whether any has changed at all."""
        gradients = self._gradients()
        pairs = zip(gradients, self._references, strict=True)
        if len(gradients) != len(self._references) or any(g is not held() for g, held in pairs):
            return True, True
        return False, private.versions(gradients) != self._versions


class BackwardReadings:
    """Nobody says which backward is a window's last, so each one is measured and the latest kept.

    SAM moves the weights along the first of two gradients. If that one is not finite, the weights
    are copied before it can.
    """

    def __init__(self, monitor: Monitor) -> None:
        self._monitor = monitor
        self._fit = monitor.fit
        self._latest: dict[int, _Stamp] = {}
        self._marks: dict[int, Marks] = {}
        self._rescues: dict[int, Rollback] = {}
        self._perturbs = False

    def measure(self, index: int, losses: list[Tensor]) -> None:
        """After a backward. ``losses`` are those of the window so far."""
        monitor, backend = self._monitor, self._fit.backend
        with torch.no_grad(), private.unobserved():
            latest = self._latest.get(index)
            may_be_anothers = len(self._fit.optimizers) > 1 and not backend.has_peers
            if may_be_anothers and latest is not None and not latest.compare()[1]:
                return  # This backward was for another optimizer.
            self._latest.pop(index, None)
            if backend.is_averaged():
                reading = monitor.meter.measure(index, index not in monitor.sampler.pending, losses)
                if monitor.meter.is_on_host:
                    monitor.meter.settle(reading)
                self._latest[index] = _Stamp(reading, self._fit.optimized[index])
                if monitor.roster.guards and not backend.cannot_copy:
                    self._prepare_rescue(index, reading)

    def _prepare_rescue(self, index: int, reading: Reading) -> None:
        monitor, fit = self._monitor, self._fit
        is_sampled = monitor.sampler.is_sampling
        if is_sampled and not self._perturbs:
            self._perturbs = index in self._marks and self._marks[index].have_moved()
            self._marks[index] = Marks(fit.optimized[index], fit.backend)
        # Looking waits for the device. And where bad gradients are routine, so would the copy be.
        is_routine = fit.backend.scaler is not None or monitor.updates.repaired
        looks = self._perturbs or (not is_routine and (is_sampled or monitor.meter.is_on_host))
        if looks and index not in self._rescues and not reading.has_finite_gradients():
            self._rescues[index] = Rollback(fit.optimizers[index], fit.optimized[index], True)

    def latest(self, index: int) -> tuple[Reading | None, bool]:
        """The gradients as backward left them, and whether they may have been edited since.

        There is no reading if the loop has cleared the gradients, or put others in their place.
        """
        latest, backend = self._latest.get(index), self._fit.backend
        if latest is None:
            return None, False
        if backend.reduces_norms:  # Measuring is a collective, so no rank may go by its own shards.
            return latest.reading, True
        replaced, edited = latest.compare()
        # An all-reduce does not count as a write.
        return None if replaced else latest.reading, edited or backend.has_peers

    def overlook_write(self, index: int) -> None:
        """After the loss scaler has unscaled gradients that nobody had edited."""
        if index in self._latest:
            self._latest[index] = _Stamp(self._latest[index].reading, self._fit.optimized[index])

    def rescue(self, index: int) -> None:
        """On a skip: put back the weights that were moved along a gradient that is not finite."""
        if index in self._rescues:
            self._rescues[index].restore(only_ruined=True)

    def clear(self) -> None:
        self._latest, self._marks, self._rescues = {}, {}, {}

    def end_window(self, index: int) -> None:
        for table in (self._latest, self._marks, self._rescues):
            table.pop(index, None)
