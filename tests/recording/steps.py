"""Gets the recording of a real Trainer's first step, and hands it over before the first update."""

import lightning_nndebug as nnd
from lightning_nndebug.checks.preflight.probes import FirstStepProbe
from tests.support import fit


class WithRecording(nnd.OverfitBatchSanity):
    def __init__(self, work):
        super().__init__()
        self.work = work

    def after_first_backward(self, monitor):
        self.outcome = self.work(monitor.fit, monitor.sampler.probe(FirstStepProbe).take())


def on_recording(work, model, data=None, **options):
    """What ``work(fit, recording)`` returns."""
    callback = WithRecording(work)
    fit(model, data, [callback], max_steps=1, **options)
    return callback.outcome


def preflight_of(model, data=None, **options):
    callback = nnd.OverfitBatchSanity(on_failure="warn")
    fit(model, data, [callback], max_steps=1, **options)
    return callback.result
