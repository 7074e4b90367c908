"""Runs a report's program under the default callbacks, and compares the findings with its label."""

from dataclasses import dataclass
from importlib import import_module
from pathlib import Path

import lightning_nndebug as nnd
from lightning_nndebug.finding import Finding
from scorecard.reports.labels import FAIR
from scorecard.reports.registry import Report
from scorecard.scoring import unheard

ROUNDS = sorted(int(path.name.split("_")[1]) for path in Path(__file__).parent.glob("round_*"))


def load(number: int) -> None:
    import_module(f"scorecard.reports.round_{number}")


@dataclass(frozen=True)
class Outcome:
    """What the Trainers of one program have found, in their order."""

    report: Report
    mended: bool
    findings: list[Finding]
    harm: dict[str, float]

    @property
    def alarms(self) -> list[Finding]:
        return [f for f in self.findings if f.is_alarm or f.message.startswith("Withdrawn")]

    @property
    def verdict(self) -> str:
        if not self.alarms:
            return "missed"
        return "named" if self.alarms[0].rule in FAIR.get(self.report.name, ()) else "misled"

    def __str__(self) -> str:
        return ", ".join(f"{alarm.rule} (step {alarm.step})" for alarm in self.alarms) or "-"

    def details(self) -> list[str]:
        lines = [f"        {f.severity} [{f.rule}] {f.message}" for f in self.findings]
        return [f"    {'mended' if self.mended else self.report.note} {self.harm}", *lines]


def diagnose(report: Report, mended: bool) -> Outcome:
    with unheard():
        harm, trainers = report.run(mended, nnd.default_callbacks)
    return Outcome(report, mended, [f for each in trainers for f in nnd.findings(each)], harm)
