"""Watches the first steps of a copy that runs the user's code."""

from typing import Any

from lightning_nndebug.checks.preflight import rehearsal
from lightning_nndebug.core.events import Loss
from lightning_nndebug.core.fit import Fit
from lightning_nndebug.sandbox.run import Sandbox
from lightning_nndebug.thresholds import Thresholds


class Rehearsal(rehearsal.Rehearsal):
    def __init__(self, real: Fit, sandbox: Sandbox, thresholds: Thresholds) -> None:
        fit = Fit(sandbox.model, sandbox.optimizers)
        fit.several_passes = real.several_passes
        super().__init__(fit, thresholds, real.run.ignore)
        self._sandbox, monitor = sandbox, self.monitor
        sandbox.before_backward = lambda loss: monitor.before_backward(Loss(loss))
        sandbox.before_update = lambda o: monitor.before_update(fit.optimizers.index(o))
        sandbox.after_update = lambda o: monitor.after_update(fit.optimizers.index(o))

    def step(self, batch: Any) -> None:
        with self.watching(batch):
            self._sandbox.run(batch, update=True)
