"""Has the rules run, tells the sinks what they found, and owns up to errors of ours."""

from collections.abc import Iterable, Sequence
from contextlib import suppress

from lightning_nndebug.core.diagnosis import Diagnosis, Order
from lightning_nndebug.core.facts import Facts
from lightning_nndebug.core.listeners import Listeners
from lightning_nndebug.core.probe import Probe
from lightning_nndebug.core.run import Run
from lightning_nndebug.core.sink import PROBLEMS, Sink
from lightning_nndebug.errors import describe, raise_if_asked
from lightning_nndebug.finding import Finding, Findings, Summary

INTERNAL_ERROR = "internal-error"


class Reporter(Listeners[Sink]):
    """The diagnosis and the sinks of one fit.

    Attributes:
        notes: Lines for the report. The console shows those that are a ``Notice``.
    """

    def __init__(self, facts: Facts, order: Order, sinks: Sequence[Sink]) -> None:
        super().__init__(sinks)
        for sink in sinks:
            sink.facts = facts
        self.diagnosis = Diagnosis(facts, order)
        self.notes: list[str] = []
        self._run = facts[Run]
        self._failures: dict[str, str] = {}
        self._first_failure = 0
        self._counted: tuple[int, int] | None = None
        self._standing: list[str] = []

    @property
    def findings(self) -> Findings:
        """Root cause first. A check that we have lost is one too, or the fit would seem to pass."""
        return Findings([*self.diagnosis.findings, *self._own_failure()])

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

    def status(self, text: str) -> None:
        self.each(Sink.status, text)

    def progress(self, text: str) -> None:
        self.each(Sink.progress, text)

    def log(self, values: dict[str, float]) -> None:
        """Write a logging window's scalars, and with them the count of problems."""
        self._log(values, sum(finding.is_alarm for finding in self.findings))

    def _log(self, values: dict[str, float], problems: int) -> None:
        if self._counted != (self._run.step, problems):
            self._counted = self._run.step, problems
            values = {**values, PROBLEMS: problems}
        if values:
            self.each(Sink.scalars, self._run.step, values)

    def drop(self, member: Sink, error: Exception) -> None:
        super().drop(member, error)
        raise_if_asked(error)
        name = type(member).__name__
        self.notes.append(f"{name} failed and was turned off ({describe(error)}).")
        self.each(Sink.internal_error, name, error)
        with suppress(Exception):  # If it is the console, nobody else will say so.
            member.internal_error(name, error)

    def internal_error(self, what: str, error: Exception) -> str:
        """Say once that a part of ours is off. Returns the reason for the summary."""
        raise_if_asked(error)
        if what not in self._failures:
            self._first_failure = self._first_failure if self._failures else self._run.step
            self._failures[what] = describe(error)
            self.each(Sink.internal_error, what, error)
        return f"turned off after an internal error ({describe(error)})"

    def turn_off(self, error: Exception) -> None:
        """Nothing is measured or guarded from here on, so no rule has passed."""
        reason = self.internal_error("The whole monitor", error)
        self.diagnosis.switch_off(self.diagnosis.in_force(), reason)

    def probe_failed(self, probe: Probe, error: Exception) -> None:
        blind = [r for r in self.diagnosis.in_force() if set(r.needs).intersection(probe.makes)]
        self.diagnosis.switch_off(blind, self.internal_error(type(probe).__name__, error))

    def adopt(self, findings: Iterable[Finding]) -> None:
        """Take over what was found elsewhere: in the pre-flight, or on another rank."""
        self._announce(list(filter(None, map(self.diagnosis.accept, findings))))

    def judge(self) -> None:
        diagnosis, news = self.diagnosis, []
        for rule in diagnosis.due():
            try:
                news += diagnosis.judge(rule)
            except Exception as error:
                diagnosis.switch_off([rule], self.internal_error(f"rule {rule.id}", error))
        self._announce(news)

    def _announce(self, news: Sequence[Finding]) -> None:
        order = self.diagnosis.order
        fresh = {order[finding.rule].key(finding) for finding in news}
        for cause in self.diagnosis.findings if fresh else ():
            for finding in (cause, *cause.symptoms):
                if order[finding.rule].key(finding) in fresh:
                    self.each(Sink.finding, finding, finding is cause)
        if fresh:
            self._tell_standing([finding for finding in self.findings if finding.is_alarm])

    def _tell_standing(self, alarms: list[Finding]) -> None:
        if (headings := [alarm.heading for alarm in alarms]) != self._standing:
            self._standing = headings
            self.each(Sink.standing, alarms)

    def conclude(self, error: BaseException | None) -> Summary:
        """Write the summary. ``error`` is what ended the fit, if anything did."""
        try:
            checked, not_checked = self.diagnosis.coverage()
            findings = self.findings
        except Exception as own:
            reason = self.internal_error("The summary", own)
            checked, not_checked = [], dict.fromkeys(self.diagnosis.rules, reason)
            findings = Findings([*self.diagnosis.found.values(), *self._own_failure()])
        run, notes = self._run, list(dict.fromkeys(self.notes))
        failure = None if error is None else describe(error)
        summary = Summary(run.age, run.step, findings, checked, not_checked, notes, failure)
        if self._counted is not None:  # Other ranks, or an error of ours, may have added to it.
            self._log({}, len(summary.alarms))
        self.each(Sink.finish, summary)
        return summary
