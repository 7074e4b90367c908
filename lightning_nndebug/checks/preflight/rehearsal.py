"""Watches the first steps on one batch with the same probes and rules as a real fit."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from lightning_nndebug.core.cadence import OPENING_STEPS
from lightning_nndebug.core.check import Check
from lightning_nndebug.core.fit import Fit
from lightning_nndebug.core.monitor import Monitor
from lightning_nndebug.core.probe import Probe
from lightning_nndebug.finding import Finding
from lightning_nndebug.measure.arrivals import ArrivalProbe
from lightning_nndebug.measure.gradients import GradientProbe
from lightning_nndebug.measure.graph import GraphProbe
from lightning_nndebug.measure.initial import InitialWeightsProbe
from lightning_nndebug.measure.objective import ObjectiveProbe
from lightning_nndebug.measure.wiring import WiringProbe
from lightning_nndebug.rules import forward, loss, reach, wiring
from lightning_nndebug.thresholds import Thresholds

_LEAST_STEPS = 3
# A model with one of these still memorises a batch, through its other layers.
UNTRAINED_PART = (reach.no_gradient, wiring.not_in_optimizer, wiring.unregistered_parameter)


class _ExactFaults(Check):
    rules = (*UNTRAINED_PART, loss.double_softmax, loss.loss_broadcast, forward.symmetric_init)

    def probes(self, fit: Fit) -> list[Probe]:
        kinds = WiringProbe, GraphProbe, ArrivalProbe, GradientProbe, ObjectiveProbe
        return [kind(fit) for kind in (*kinds, InitialWeightsProbe)]


class Rehearsal:
    """Watches training steps for as long as a parameter is in doubt.

    Attributes:
        findings: The exact faults, once ``is_watching`` has turned false.
    """

    def __init__(self, fit: Fit, thresholds: Thresholds, ignore: tuple[str, ...]) -> None:
        self.findings: list[Finding] = []
        self.is_watching = True
        fit.history.rehearsal = True
        self.monitor = Monitor(fit, [_ExactFaults(thresholds, ignore=ignore)])

    @contextmanager
    def watching(self, batch: Any) -> Iterator[None]:
        """Around one step, which gives the monitor its loss and its updates."""
        monitor = self.monitor
        history = monitor.history
        monitor.begin_batch(batch, history.age)
        try:
            yield
        except BaseException:
            self.stop()
            raise
        monitor.end_batch(ends_step=True)
        in_doubt = any(not seen.is_none for seen in history.starved.values())
        if history.age >= (OPENING_STEPS if in_doubt else _LEAST_STEPS):
            self.stop()

    def stop(self) -> None:
        self.is_watching = False
        self.monitor.sampler.close()
        found = self.monitor.reporter.diagnosis.found.values()
        self.findings = [finding for finding in found if finding.is_alarm]
