"""Watches the first steps on one batch with the same probes and rules as a real fit."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from lightning_nndebug.checks.gradients.flow import no_gradient, not_in_optimizer
from lightning_nndebug.checks.gradients.rules import Gradients
from lightning_nndebug.checks.loss.rules import double_softmax, loss_broadcast
from lightning_nndebug.checks.parameters.rules import unregistered_parameter
from lightning_nndebug.checks.units.rules import dead_units, symmetric_init
from lightning_nndebug.core.cadence import OPENING_STEPS
from lightning_nndebug.core.check import Check
from lightning_nndebug.core.events import Batch
from lightning_nndebug.core.fit import Fit
from lightning_nndebug.core.monitor import Monitor
from lightning_nndebug.finding import Finding
from lightning_nndebug.thresholds import Thresholds

_LEAST_STEPS = 3
# A model with one of these still memorises a batch, through its other layers.
UNTRAINED_PART = no_gradient, not_in_optimizer, unregistered_parameter


class _ExactFaults(Check):
    rules = (*UNTRAINED_PART, double_softmax, loss_broadcast, symmetric_init, dead_units)


class Rehearsal:
    """Watches training steps for as long as a parameter is in doubt.

    Attributes:
        findings: The exact faults, once ``is_watching`` has turned false.
    """

    def __init__(self, fit: Fit, thresholds: Thresholds, ignore: tuple[str, ...]) -> None:
        self.findings: list[Finding] = []
        self.is_watching = True
        fit.run.is_rehearsal = True
        self.monitor = Monitor(fit, [_ExactFaults(thresholds, ignore=ignore)], {})

    @contextmanager
    def watching(self, batch: Any) -> Iterator[Monitor]:
        """Around one step, which gives the monitor its loss and its updates."""
        monitor, run = self.monitor, self.monitor.run
        monitor.begin_batch(Batch(batch), run.age)
        try:
            yield monitor
        except BaseException:
            self.stop()
            raise
        monitor.end_batch(ends_step=True)
        in_doubt = any(not seen.is_none for seen in monitor.facts[Gradients].absent.values())
        if run.age >= (OPENING_STEPS if in_doubt else _LEAST_STEPS):
            self.stop()

    def stop(self) -> None:
        self.is_watching = False
        self.monitor.sampler.close()
        found = self.monitor.diagnosis.found.values()
        self.findings = [finding for finding in found if finding.is_alarm]
