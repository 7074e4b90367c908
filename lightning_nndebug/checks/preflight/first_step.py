"""Gets the recording of the first step: from the real fit, or from a copy on request."""

from typing import Any

from lightning_nndebug.backends.batch import map_tensors
from lightning_nndebug.backends.optimizers import groups_with_a_rate
from lightning_nndebug.core.check import Check
from lightning_nndebug.core.fit import Fit
from lightning_nndebug.core.probe import Interest, Probe
from lightning_nndebug.core.sampler import Sampler
from lightning_nndebug.errors import Unavailable, why_not
from lightning_nndebug.measure.schedule import base_rate
from lightning_nndebug.recording.tape import Recording
from lightning_nndebug.sandbox.run import Hooks, Sandbox, StopStep


class FirstStepProbe(Probe):
    """Holds the recording until the pre-flight takes it."""

    topics = ("overfit", "batch_mixing", "future_leak", "memory")
    has_cadence = False

    def __init__(self, fit: Fit) -> None:
        super().__init__(fit)
        self._recording: Recording | None = None

    def _obstacle(self) -> str | None:
        if self.history.resumed:
            return "a resumed fit skips the pre-flight"
        return self.fit.backend.cannot_copy or self.fit.cannot_replay()

    def begin_sample(self, batch: Any) -> None:
        if self.history.age == 0:  # A hand-written warm-up may set them to zero within the step.
            groups = groups_with_a_rate(self.fit.optimizers)
            self.fit.first_rates = {id(group): base_rate(group) for group in groups}

    def interest(self) -> Interest | None:
        return None if self.history.age or self._obstacle() else Interest(recording=True)

    def on_recording(self, recording: Recording) -> None:
        self._recording = recording

    def take(self) -> Recording:
        """One that has failed, if there is none."""
        recording, self._recording = self._recording, None
        reason = self._obstacle() or self.history.unmeasured.get("overfit")
        return recording or Recording([], failure=reason or "the first step was not recorded")

    def close(self) -> None:
        self._recording = None


class CopyFit(Fit):
    """The fit of a sandbox, as far as its first update."""

    def __init__(self, real: Fit, sandbox: Sandbox) -> None:
        super().__init__(sandbox.model, sandbox.optimizers)
        self.several_passes, self.history.plan = real.several_passes, real.history.plan
        self._real, self._sandbox = real, sandbox

    def schedulers(self) -> list[tuple[Any, str, int, str | None]]:
        return self._real.schedulers()

    def record(self, check: Check, batch: Any) -> Recording:
        """Run the user's step on the copy, once. ``check`` brings the probe."""
        errors: list[Exception] = []
        sandbox, batch = self._sandbox, map_tensors(batch)
        sampler = Sampler(self, [check], lambda probe, error: errors.append(error))
        probe = sampler.probe(FirstStepProbe)

        def note_loss(loss: Any) -> None:
            if sampler.forward is not None:
                sampler.note_loss(loss, loss)

        def stop(optimizer: Any) -> None:
            raise StopStep

        sampler.begin(batch)
        try:
            sandbox.run(batch, Hooks(before_backward=note_loss, at_step=stop), backward=True)
        except Exception as error:  # The user's step may raise anything.
            sampler.close()
            raise Unavailable(why_not(error)) from error
        sampler.end_forward()
        recording = probe.take()
        sampler.close()
        if errors:
            raise errors[0]
        return recording
