"""Decides which sampled steps are logged and recorded."""

from lightning_nndebug.core.cadence import DENSE_STEPS, is_due, next_due, next_recorded
from lightning_nndebug.core.fit import Fit
from lightning_nndebug.core.probe import Probe
from lightning_nndebug.core.reporter import Reporter
from lightning_nndebug.core.sampler import Sampler
from lightning_nndebug.core.sink import Sample, Sink


class Publisher:
    """Between two writes only the latest sample counts, so most are never even assembled."""

    def __init__(self, fit: Fit, sampler: Sampler, reporter: Reporter) -> None:
        self._fit = fit
        self._sampler = sampler
        self._reporter = reporter
        self._unlogged: set[Probe] = set()
        self._step = 0
        self._assembled: Sample | None = None
        self._next_record = 0

    def note_sample(self) -> None:
        """After a sampled step."""
        run, shown = self._fit.run, self._sampler.shown
        if not self._reporter.members:
            return
        self._unlogged.update(shown)
        self._step, self._assembled = run.step, None
        if shown and self._is_time_to_record():
            sample = self._sampler.show(run.step, shown)
            self._reporter.each(Sink.record, sample)
            if len(shown) == len(self._unlogged):
                self._assembled = sample
        # How the model started is worth a point of its own.
        if run.age == 0 or self._is_last_of_window():
            self.log()

    def _is_last_of_window(self) -> bool:
        """If so it is written now. Later, its step would lie behind what has been logged since."""
        run, spacing = self._fit.run, self._fit.log_every_n_steps
        steps_left = -(run.step + 1) % spacing if spacing else 0
        return 0 < steps_left <= next_due(run.age + 1, run.step + 1, self._sampler.spacings)

    def _is_time_to_record(self) -> bool:
        age, step = self._fit.run.age, self._fit.run.step
        if age < DENSE_STEPS:
            return is_due(age, step, None)
        if step < self._next_record:
            return False
        self._next_record = next_recorded(step)
        return True

    def log(self) -> None:
        """Write the latest sample, at its own step, unless that has been done."""
        probes = [probe for probe in self._sampler.members if probe in self._unlogged]
        self._unlogged.clear()
        if probes and self._fit.log_every_n_steps:
            sample = self._assembled or self._sampler.show(self._step, probes)
            self._reporter.each(Sink.sample, sample)
        self._assembled = None
