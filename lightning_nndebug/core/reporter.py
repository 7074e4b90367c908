"""Decides when the rules run and what is written when, and keeps our own errors out of the fit."""

from collections.abc import Sequence
from contextlib import suppress
from typing import Any

from lightning_nndebug.core.cadence import Thinning
from lightning_nndebug.core.diagnosis import Diagnosis, fold
from lightning_nndebug.core.probe import Probe
from lightning_nndebug.core.run import History
from lightning_nndebug.errors import describe, raise_if_asked
from lightning_nndebug.finding import Finding, Findings, Summary
from lightning_nndebug.output.sink import Sink
from lightning_nndebug.rules import RULES

INTERNAL_ERROR = "internal-error"


class Reporter:
    """The diagnosis and the sinks of one fit.

    Attributes:
        notes: Lines for the summary.
    """

    def __init__(self, history: History, sinks: Sequence[Sink]) -> None:
        self.diagnosis = Diagnosis(history)
        self.sinks = list(sinks)
        self.notes: list[str] = []
        self._history = history
        self._failures: dict[str, str] = {}
        self._first_failure = 0
        self._judging = Thinning(0.15, most=200)

    @property
    def findings(self) -> Findings:
        """Root cause first. A check that we have lost is one too, or the fit would seem to pass."""
        return Findings([*fold(self.diagnosis.found.values()), *self._own_failure()])

    def _own_failure(self) -> list[Finding]:
        if not self._failures:
            return []
        lost = "; ".join(f"{what} ({why})" for what, why in self._failures.items())
        finding = Finding(
            rule=INTERNAL_ERROR,
            step=self._first_failure,
            message=f"Turned off after an error of lightning_nndebug's own: {lost}. Training went "
            "on, without what that checks or guards.",
            fix="Do not count this fit as checked, and please report the error. "
            "NNDEBUG_RAISE_INTERNAL_ERRORS=1 raises it.",
            evidence={"failures": dict(self._failures)},
        )
        return [finding]

    def emit(self, method: str, *args: Any) -> None:
        for sink in self.sinks:
            try:
                if sink in self.sinks:  # It may have failed on hearing of another's failure.
                    getattr(sink, method)(*args)
            except Exception as error:
                name = type(sink).__name__
                self.sinks = [other for other in self.sinks if other is not sink]
                raise_if_asked(error)
                self.notes.append(f"{name} failed and was turned off ({describe(error)}).")
                self.emit("internal_error", name, error)
                with suppress(Exception):  # If it is the console, nobody else will say so.
                    sink.internal_error(name, error)

    def internal_error(self, what: str, error: Exception) -> str:
        """Say once that a part of ours is off. Returns the reason for the summary."""
        raise_if_asked(error)
        if what not in self._failures:
            self._first_failure = self._first_failure if self._failures else self._history.step
            self._failures[what] = describe(error)
            self.emit("internal_error", what, error)
        return f"turned off after an internal error ({describe(error)})"

    def turn_off(self, error: Exception) -> None:
        """Nothing is measured or guarded from here on, so no rule has passed."""
        reason = self.internal_error("The whole monitor", error)
        for rule_id in list(self.diagnosis.rules):
            self.diagnosis.switch_off(rule_id, reason)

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

    def conclude(self, error: BaseException | None) -> Summary:
        """Write the summary. ``error`` is what ended the fit, if anything did."""
        try:
            checked, not_checked = self.diagnosis.coverage()
            findings = self.findings
        except Exception as own:
            reason = self.internal_error("The summary", own)
            checked, not_checked = [], dict.fromkeys(self.diagnosis.rules, reason)
            findings = Findings([*self.diagnosis.found.values(), *self._own_failure()])
        history, notes = self._history, list(dict.fromkeys(self.notes))
        failure = None if error is None else describe(error)
        summary = Summary(history.age, history.step, findings, checked, not_checked, notes, failure)
        self.emit("finish", summary)
        return summary
