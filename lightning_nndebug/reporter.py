"""Decides when the rules run and what is written when, and keeps our own errors out of the fit."""

import os
from collections.abc import Sequence
from typing import Any

from lightning_nndebug.cadence import Thinning
from lightning_nndebug.diagnosis import Diagnosis, fold
from lightning_nndebug.errors import describe
from lightning_nndebug.finding import Finding, Summary
from lightning_nndebug.measure.probe import Probe
from lightning_nndebug.output.sink import Sink
from lightning_nndebug.record import History
from lightning_nndebug.rules import RULES


class Reporter:
    """The diagnosis and the sinks of one fit."""

    def __init__(self, history: History, sinks: Sequence[Sink]) -> None:
        self.diagnosis = Diagnosis(history)
        self.sinks = list(sinks)
        self._history = history
        self._judging = Thinning(0.15, most=200)

    def emit(self, method: str, *args: Any) -> None:
        for sink in self.sinks:
            try:
                getattr(sink, method)(*args)
            except Exception as error:
                self.sinks = [other for other in self.sinks if other is not sink]
                self.internal_error(type(sink).__name__, error)

    def internal_error(self, what: str, error: Exception) -> str:
        """Say once that a part of ours is off. Returns the reason for the summary."""
        # A full disk is the world's fault, and must not end a fit even in the tests.
        if os.environ.get("NNDEBUG_RAISE_INTERNAL_ERRORS") and not isinstance(error, OSError):
            raise error
        self.emit("internal_error", what, error)
        return f"turned off after an internal error ({describe(error)})"

    def probe_failed(self, probe: Probe, error: Exception) -> None:
        reason = self.internal_error(type(probe).__name__, error)
        for rule, _ in list(self.diagnosis.rules.values()):
            if not set(rule.needs).isdisjoint(probe.topics):
                self.diagnosis.switch_off(rule.id, reason)

    def is_time_to_judge(self) -> bool:
        age = self._history.age
        return age <= 10 or self._judging.admits(age)

    def adopt(self, findings: Sequence[Finding]) -> None:
        """Take over what the pre-flight found on its copy of the model."""
        self._announce([self.diagnosis.accept(RULES[f.rule], f) for f in findings])

    def judge(self) -> None:
        diagnosis, news = self.diagnosis, []
        for rule in diagnosis.due():
            try:
                news.append(diagnosis.judge(rule))
            except Exception as error:
                diagnosis.switch_off(rule.id, self.internal_error(f"rule {rule.id}", error))
        self._announce(news)

    def _announce(self, news: Sequence[Finding | None]) -> None:
        fresh = {finding.rule for finding in news if finding is not None}
        for cause in fold(self.diagnosis.found.values()) if fresh else ():
            for finding in (cause, *cause.symptoms):
                if finding.rule in fresh:
                    self.emit("finding", finding, finding is cause)

    def summarise(self, notes: list[str], error: BaseException | None) -> Summary:
        checked, not_checked = self.diagnosis.coverage()
        findings = fold(self.diagnosis.found.values())
        failure = None if error is None else describe(error)
        return Summary(
            self._history.age, self._history.step, findings, checked, not_checked, notes, failure
        )
