"""What a rule reports, and what a fit concludes."""

from dataclasses import dataclass, field
from html import escape
from typing import Any, Literal

Severity = Literal["info", "warning", "error"]
SEVERITIES: tuple[Severity, ...] = ("info", "warning", "error")


@dataclass(frozen=True, kw_only=True)
class Finding:
    """One cause, with its place, evidence and fix.

    Attributes:
        rule: The rule's id, as ``nndebug explain`` takes it.
        severity: ``"info"`` needs no action.
        step: When it was found, on the loggers' x axis.
        where: The user's own module or parameter name, if the fault has a place.
        evidence: The plain numbers behind the message.
        derived: Whether it may be the consequence of another fault.
        symptoms: The findings that this one explains.
    """

    rule: str = ""
    severity: Severity = "warning"
    step: int = 0
    where: str | None = None
    message: str
    fix: str
    evidence: dict[str, Any] = field(default_factory=dict)
    derived: bool = False
    symptoms: tuple["Finding", ...] = ()

    @classmethod
    def from_dict(cls, stored: dict[str, Any]) -> "Finding":
        """The inverse of ``dataclasses.asdict``."""
        return cls(**{**stored, "symptoms": tuple(map(cls.from_dict, stored["symptoms"]))})

    @property
    def is_alarm(self) -> bool:
        return self.severity != "info"

    @property
    def heading(self) -> str:
        place = f" in {self.where}" if self.where else ""
        return f"{self.severity} [{self.rule}]{place}, step {self.step}"

    @property
    def details(self) -> list[str]:
        lines = [self.message, f"Fix: {self.fix}"]
        if self.symptoms:
            lines.append("Also explains: " + ", ".join(symptom.rule for symptom in self.symptoms))
        return lines

    def __str__(self) -> str:
        return "\n  ".join([self.heading, *self.details])

    def _repr_html_(self) -> str:
        body = "<br>".join(map(escape, self.details))
        return f"<p><b>{escape(self.heading)}</b><br>{body}</p>"


class Findings(list[Finding]):
    """A list of findings, root cause first, that displays well in a notebook."""

    def _repr_html_(self) -> str:
        return "".join(finding._repr_html_() for finding in self) or "<p>No findings.</p>"


@dataclass(frozen=True)
class Summary:
    """How a fit ended.

    Attributes:
        steps: How many this fit took.
        last_step: The last one, on the loggers' x axis.
        checked: The rules that had what they need.
        not_checked: The other rules, each with the reason.
        notes: One-line results, such as how many tensors changed.
        error: The exception that ended the fit, if one did.
    """

    steps: int
    last_step: int
    findings: list[Finding]
    checked: list[str]
    not_checked: dict[str, str]
    notes: list[str]
    error: str | None = None

    @property
    def alarms(self) -> list[Finding]:
        return [finding for finding in self.findings if finding.is_alarm]

    @property
    def verdict(self) -> str:
        count = len(self.alarms)
        found = {0: "no problem", 1: "1 problem"}.get(count, f"{count} problems")
        ended = f", until the fit raised {self.error}" if self.error else ""
        return f"{found} found in {self.steps} step{'s' * (self.steps != 1)}{ended}"
