"""Watches the copy's first steps with the same probes and rules as a real fit."""

from typing import Any

from lightning_nndebug.backends.base import Backend
from lightning_nndebug.backends.sandbox import Sandbox
from lightning_nndebug.cadence import OPENING_STEPS
from lightning_nndebug.check import Check
from lightning_nndebug.finding import Finding
from lightning_nndebug.fit import Fit
from lightning_nndebug.measure.arrivals import ArrivalProbe
from lightning_nndebug.measure.gradients import GradientProbe
from lightning_nndebug.measure.graph import GraphProbe
from lightning_nndebug.measure.initial import InitialWeightsProbe
from lightning_nndebug.measure.objective import ObjectiveProbe
from lightning_nndebug.measure.probe import Probe
from lightning_nndebug.measure.wiring import WiringProbe
from lightning_nndebug.monitor import Monitor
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
    """Runs training steps of a sandbox, watched for as long as a parameter is in doubt.

    Attributes:
        findings: The exact faults, once ``is_watching`` has turned false.
    """

    def __init__(self, real: Fit, sandbox: Sandbox, thresholds: Thresholds) -> None:
        self.findings: list[Finding] = []
        self.is_watching = True
        self._sandbox = sandbox
        fit = Fit(sandbox.model, sandbox.optimizers, Backend())
        fit.several_passes, fit.history.rehearsal = real.several_passes, True
        self._monitor = monitor = Monitor(
            fit, [_ExactFaults(thresholds, ignore=real.history.ignore)]
        )
        self._unwatched = sandbox.before_backward, sandbox.before_update, sandbox.after_update
        sandbox.before_backward = monitor.before_backward
        sandbox.before_update = lambda o: monitor.before_update(fit.optimizers.index(o))
        sandbox.after_update = lambda o: monitor.after_update(fit.optimizers.index(o))

    def step(self, batch: Any) -> list[Any]:
        monitor = self._monitor
        history = monitor.history
        monitor.begin_batch(batch, history.age)
        try:
            losses = self._sandbox.run(batch, update=True)
        except BaseException:
            self.stop()
            raise
        monitor.end_batch(ends_step=True)
        in_doubt = any(not seen.is_none for seen in history.starved.values())
        if history.age >= (OPENING_STEPS if in_doubt else _LEAST_STEPS):
            self.stop()
        return losses

    def stop(self) -> None:
        self.is_watching = False
        self._monitor.sampler.close()
        sandbox = self._sandbox
        sandbox.before_backward, sandbox.before_update, sandbox.after_update = self._unwatched
        found = self._monitor.reporter.diagnosis.found.values()
        self.findings = [finding for finding in found if finding.is_alarm]
