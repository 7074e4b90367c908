"""Gets the recording of the first step: from the real fit, or from a copy on request."""

from typing import Any

from lightning_nndebug.backends.batch import map_tensors
from lightning_nndebug.backends.optimizers import base_rate, groups_with_a_rate
from lightning_nndebug.checks.gradients.rules import ForgottenStart
from lightning_nndebug.checks.preflight.rules import BatchMixing, FutureLeak, Overfit
from lightning_nndebug.core.events import Batch, Loss
from lightning_nndebug.core.fit import Fit
from lightning_nndebug.core.probe import Interest, Probe
from lightning_nndebug.core.sampler import Sampler
from lightning_nndebug.errors import Unavailable, why_not
from lightning_nndebug.recording.tape import Recording
from lightning_nndebug.sandbox.run import Hooks, Sandbox, StopStep


class FirstStepProbe(Probe):
    """Holds the recording until the pre-flight takes it."""

    makes = Overfit, BatchMixing, FutureLeak, ForgottenStart
    has_cadence = False

    def __init__(self, fit: Fit) -> None:
        super().__init__(fit)
        self._recording: Recording | None = None

    def _obstacle(self) -> str | None:
        if self.run.resumed:
            return "a resumed fit skips the pre-flight"
        return self.fit.backend.cannot_copy or self.fit.cannot_replay()

    def begin_sample(self, batch: Batch) -> None:
        if self.run.age == 0:  # A hand-written warm-up may set them to zero within the step.
            groups = groups_with_a_rate(self.fit.optimizers)
            self.fit.first_rates = {id(group): base_rate(group) for group in groups}

    def interest(self) -> Interest | None:
        return None if self.run.age or self._obstacle() else Interest(recording=True)

    def on_recording(self, recording: Recording) -> None:
        self._recording = recording

    def take(self) -> Recording:
        """One that has failed, if there is none."""
        recording, self._recording = self._recording, None
        reason = self._obstacle() or self.facts.unmeasured.get(Overfit)
        return recording or Recording([], failure=reason or "the first step was not recorded")

    def close(self) -> None:
        self._recording = None


class CopyFit(Fit):
    """The fit of a sandbox, as far as its first update."""

    def __init__(self, real: Fit, sandbox: Sandbox) -> None:
        super().__init__(sandbox.model, sandbox.optimizers)
        self.several_passes, self.run.plan = real.several_passes, real.run.plan
        self._real, self._sandbox = real, sandbox

    def schedulers(self) -> list[tuple[Any, str, int, str | None]]:
        return self._real.schedulers()

    def record(self, batch: Any) -> Recording:
        """Run the user's step on the copy, once."""
        errors: list[Exception] = []
        sandbox, batch = self._sandbox, map_tensors(batch)
        probe = FirstStepProbe(self)
        sampler = Sampler(self, {probe: set()}, lambda probe, error: errors.append(error))

        def note_loss(loss: Any) -> None:
            if sampler.forward is not None:
                sampler.on_loss(Loss(loss, loss))

        def stop(optimizer: Any) -> None:
            raise StopStep

        sampler.begin(Batch(batch))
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
