"""Decides which sampled steps are logged and recorded."""

from lightning_nndebug.core.cadence import DEFAULT_SPACING, is_due
from lightning_nndebug.core.fit import Fit
from lightning_nndebug.core.probe import Probe, Sample
from lightning_nndebug.core.reporter import Reporter
from lightning_nndebug.core.sampler import Sampler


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
        history, shown = self._fit.history, self._sampler.shown
        if not self._reporter.sinks:
            return
        self._unlogged.update(shown)
        self._step, self._assembled = history.step, None
        if shown and self._is_time_to_record():
            sample = self._sampler.show(history.step, shown)
            self._reporter.emit("record", sample)
            if len(shown) == len(self._unlogged):
                self._assembled = sample
        if history.age == 0:  # How the model started is worth a point of its own.
            self.log()

    def _is_time_to_record(self) -> bool:
        """The default cadence, at twice the spacing each time the run doubles past 5,000 steps."""
        age, step = self._fit.history.age, self._fit.history.step
        if age < 100:
            return is_due(age, step, None)
        if step + 1 < self._next_record:
            return False
        spacing = DEFAULT_SPACING << (step // (100 * DEFAULT_SPACING)).bit_length()
        self._next_record = ((step + 1) // spacing + 1) * spacing
        return True

    def log(self) -> None:
        """Write the latest sample, at its own step, unless that has been done."""
        probes = [probe for probe in self._sampler.probes if probe in self._unlogged]
        self._unlogged.clear()
        if probes and self._fit.log_every_n_steps:
            self._reporter.emit("sample", self._assembled or self._sampler.show(self._step, probes))
        self._assembled = None
