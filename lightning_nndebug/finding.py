"""What a rule reports, and what a fit concludes."""

from abc import ABC, abstractmethod
from dataclasses import dataclass, field
from html import escape
from typing import Any, ClassVar, Literal

Severity = Literal["info", "warning", "error"]
Verdict = Literal["pass", "fail", "inconclusive"]
SEVERITIES: tuple[Severity, ...] = ("info", "warning", "error")
MOST_LISTED = 20  # Of the names and numbers in one finding's evidence.
BEYOND_RULES = "No rule can know if a formula, sign, constant or label is the one you meant."
_COLOURS = {"info": "#1f6feb", "warning": "#d97706", "error": "#dc2626"}


@dataclass(frozen=True, kw_only=True)
class Finding:
    """One cause, with its place, evidence and fix.

    Attributes:
        rule: The rule's id, as ``nndebug explain`` takes it. Empty for a tool's own finding.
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
        """The inverse of ``dataclasses.asdict``. Raises on a missing or unusable field."""
        return cls(
            rule=str(stored["rule"]),
            severity=SEVERITIES[SEVERITIES.index(stored["severity"])],
            step=int(stored["step"]),
            where=stored["where"] and str(stored["where"]),
            message=str(stored["message"]),
            fix=str(stored["fix"]),
            evidence=dict(stored["evidence"]),
            derived=bool(stored["derived"]),
            symptoms=tuple(map(cls.from_dict, stored["symptoms"])),
        )

    @property
    def is_alarm(self) -> bool:
        return self.severity != "info"

    @property
    def heading(self) -> str:
        place = f" in {self.where}" if self.where else ""
        rule = f" [{self.rule}]" if self.rule else ""
        return f"{self.severity}{rule}{place}, step {self.step}"

    @property
    def in_one_line(self) -> str:
        """What was seen, and then the fix."""
        return f"{self.heading}: {self.message}" + (f" Fix: {self.fix}" if self.fix else "")

    @property
    def details(self) -> list[str]:
        lines = [self.message, f"Fix: {self.fix}"] if self.fix else [self.message]
        if self.symptoms:
            lines.append("Also explains: " + ", ".join(symptom.rule for symptom in self.symptoms))
        return lines

    def __str__(self) -> str:
        return "\n  ".join([self.heading, *self.details])

    def _repr_html_(self) -> str:
        body = "<br>".join(map(escape, self.details))
        # No text colour, so that it reads on a light and on a dark theme.
        style = f"border-left:4px solid {_COLOURS[self.severity]};padding:2px 10px;margin:8px 0"
        return f'<div style="{style}"><b>{escape(self.heading)}</b><br>{body}</div>'


class Findings(list[Finding]):
    """A list of findings, root cause first, that displays well in a notebook."""

    def _repr_html_(self) -> str:
        return "".join(finding._repr_html_() for finding in self) or "<p>No findings.</p>"


@dataclass(frozen=True, repr=False)
class Result(ABC):
    """What an experiment found. It reads as its headline, its remarks and its findings.

    Attributes:
        findings: Root cause first.
    """

    findings: Findings = field(default_factory=Findings, kw_only=True)

    @property
    @abstractmethod
    def headline(self) -> str: ...

    def _remarks(self) -> list[str]:
        return []

    def __str__(self) -> str:
        return "\n".join(["\n  ".join([self.headline, *self._remarks()]), *map(str, self.findings)])

    def __repr__(self) -> str:
        return f"<{self.headline}>"

    def _repr_html_(self) -> str:
        cards = "".join(finding._repr_html_() for finding in self.findings)
        return paragraphs_html(self.headline, *self._remarks()) + cards


@dataclass(frozen=True, repr=False)
class Judged(Result):
    """A result that comes to a verdict, for a reason."""

    title: ClassVar[str]
    verdict: Verdict
    reason: str

    @property
    def passed(self) -> bool:
        return self.verdict == "pass"

    @property
    def headline(self) -> str:
        return f"{self.title}: {self.verdict}; {self.reason}."


def paragraphs_html(heading: str, *lines: str) -> str:
    return f"<p><b>{escape(heading)}</b></p>" + "".join(f"<p>{escape(line)}</p>" for line in lines)


def not_checked_lines(reasons: dict[str, str]) -> list[str]:
    """One line per reason, with the rules that it holds for."""
    by_reason: dict[str, list[str]] = {}
    for rule, reason in reasons.items():
        by_reason.setdefault(reason, []).append(rule)
    return [f"Not checked: {', '.join(rules)} ({why})." for why, rules in by_reason.items()]


def problems(count: int) -> str:
    return {0: "no problem", 1: "1 problem"}.get(count, f"{count} problems")


class Notice(str):
    """A note on something that no healthy fit has, such as a skipped step. It is always printed."""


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

    @classmethod
    def from_dict(cls, stored: dict[str, Any]) -> "Summary":
        """The inverse of ``dataclasses.asdict``. Raises on a missing or unusable field."""
        return cls(
            steps=int(stored["steps"]),
            last_step=int(stored["last_step"]),
            findings=list(map(Finding.from_dict, stored["findings"])),
            checked=list(map(str, stored["checked"])),
            not_checked={rule: str(why) for rule, why in stored["not_checked"].items()},
            notes=list(map(str, stored["notes"])),
            error=stored["error"] and str(stored["error"]),
        )

    @property
    def alarms(self) -> list[Finding]:
        return [finding for finding in self.findings if finding.is_alarm]

    @property
    def verdict(self) -> str:
        found = problems(len(self.alarms))
        ended = f", until the fit raised {self.error}" if self.error else ""
        return f"{found} found in {self.steps} step{'s' * (self.steps != 1)}{ended}"
