"""What a record amounts to: the verdict, and each rung of the debugging ladder."""

from dataclasses import dataclass
from typing import Literal

from lightning_nndebug.checks.causes import RULES
from lightning_nndebug.checks.loading.rules import LOADING_RULES
from lightning_nndebug.checks.optimizer.scaler import LOOP_RULES
from lightning_nndebug.checks.preflight.rules import cannot_overfit
from lightning_nndebug.checks.ranks.rules import RANK_RULES
from lightning_nndebug.core.rule import RUNGS, Rule
from lightning_nndebug.finding import SEVERITIES, Severity, Summary
from lightning_nndebug.names import counted
from lightning_nndebug.output.record_reader import RecordedRun

State = Literal["passed", "failed", "not checked"]
NOT_ASKED = "not among this fit's checks"
# By rung, the callback that brings no rule to a fit without tokens, or without validation.
_IDLE_UNLESS_NEEDED = {"tokens": "TokenCheck", "evaluation": "EvalCheck"}


@dataclass(frozen=True)
class Rung:
    """One step of the ladder. It has passed if a rule of it was checked and none failed.

    Attributes:
        failed: The rules that fired, each with the rule that is its cause, which may be itself.
        not_checked: The rules that could not run, each with the reason.
    """

    name: str
    state: State
    passed: list[str]
    failed: dict[str, str]
    not_checked: dict[str, str]


@dataclass(frozen=True)
class Verdict:
    """How the fit went.

    Attributes:
        status: ``"incomplete"`` if it raised, was killed or checked nothing, and found no problem.
        completed: Whether the fit ran to its end.
    """

    status: Literal["passed", "failed", "incomplete"]
    headline: str
    completed: bool
    summary: Summary
    ladder: list[Rung]

    def fails(self, gate: Severity | None) -> bool:
        """On a finding this grave, and on a fit that is incomplete. None is no gate."""
        found = [f for cause in self.summary.findings for f in (cause, *cause.symptoms)]
        return gate is not None and (
            self.status == "incomplete"
            or not self.completed
            or any(SEVERITIES.index(f.severity) >= SEVERITIES.index(gate) for f in found)
        )


def judge(run: RecordedRun) -> Verdict:
    summary = run.summary
    headline = summary.verdict
    if run.end is None:
        found = counted(len(summary.alarms), "problem") if summary.alarms else "nothing"
        headline = (
            f"the fit was killed or is still running; {found} found "
            f"in the {counted(summary.steps, 'step')} on record"
        )
    completed = run.end is not None and summary.error is None
    rungs = (_rung(name, run, summary) for name in RUNGS)
    ladder = [rung for rung in rungs if rung.passed or rung.failed or rung.not_checked]
    if summary.alarms:
        return Verdict("failed", headline, completed, summary, ladder)
    passed = completed and summary.steps > 0 and any(rung.passed for rung in ladder)
    return Verdict("passed" if passed else "incomplete", headline, completed, summary, ladder)


def _applies(rule: Rule, run: RecordedRun, summary: Summary) -> bool:
    """False for a rule that no choice of callbacks would have brought to this fit."""
    if rule in RANK_RULES:
        return run.settings.get("world_size") != 1
    is_known = rule.id in summary.checked or rule.id in summary.not_checked
    if rule in LOOP_RULES:  # ``watch`` adds them itself, to a loop that has a loss scaler.
        return is_known and run.settings.get("strategy") == "watch"
    if rule in LOADING_RULES:  # Only ``nndebug run`` sees a load.
        return is_known
    return is_known or _IDLE_UNLESS_NEEDED.get(rule.rung) not in run.settings.get("checks", ())


def _rung(name: str, run: RecordedRun, summary: Summary) -> Rung:
    rules = [
        rule.id for rule in RULES.values() if rule.rung == name and _applies(rule, run, summary)
    ]
    causes = {
        finding.rule: cause.rule
        for cause in summary.alarms
        for finding in (cause, *cause.symptoms)
        if finding.is_alarm
    }
    failed = {rule: causes[rule] for rule in rules if rule in causes}
    reasons = {rule: NOT_ASKED for rule in rules if rule not in summary.checked}
    reasons.update(summary.not_checked)
    if run.preflight is not None and run.preflight.verdict != "pass":
        reasons[cannot_overfit.id] = run.preflight.reason
    unchecked = {rule: reasons[rule] for rule in rules if rule in reasons and rule not in failed}
    passed = [rule for rule in rules if rule not in failed and rule not in unchecked]
    state: State = "failed" if failed else "passed" if passed else "not checked"
    return Rung(name, state, passed, failed, unchecked)
