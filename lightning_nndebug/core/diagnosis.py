"""Runs the rules, and folds symptoms under their cause."""

from collections.abc import Iterable
from dataclasses import replace

from lightning_nndebug.core.run import History
from lightning_nndebug.finding import SEVERITIES, Finding, Findings
from lightning_nndebug.rules import RULES
from lightning_nndebug.rules.rule import Rule
from lightning_nndebug.thresholds import Thresholds

_PRECEDENCE = {rule_id: position for position, rule_id in enumerate(RULES)}
_NOT_MEASURED = {
    "steps": "no optimizer step was taken",
    "gradients": "no step had usable gradients",
    "validation_mode": "no validation batch ran",
}


def _explains(cause: Finding, other: Finding) -> bool:
    rule = RULES[cause.rule]
    if other.rule == "no-gradient" and other.evidence.get("gradient") == "none":
        return False  # Small or dead activations give zeros. Only a cut graph gives None.
    return cause.is_alarm and (other.rule in rule.explains or (other.derived and rule.harms))


def fold(found: Iterable[Finding]) -> Findings:
    """One finding per cause, root cause first."""
    causes: list[Finding] = []
    for finding in sorted(found, key=lambda f: (not f.is_alarm, f.derived, _PRECEDENCE[f.rule])):
        position = next((i for i, cause in enumerate(causes) if _explains(cause, finding)), None)
        if position is None:
            causes.append(finding)
        else:
            cause = causes[position]
            causes[position] = replace(cause, symptoms=(*cause.symptoms, finding))
    return Findings(causes)


class Diagnosis:
    """The latest finding of each rule.

    Attributes:
        rules: The rules in force, each with the thresholds of the check that brought it.
        switched_off: Why a rule is no longer in force.
    """

    def __init__(self, history: History) -> None:
        self.rules: dict[str, tuple[Rule, Thresholds]] = {}
        self.switched_off: dict[str, str] = {}
        self.found: dict[str, Finding] = {}
        self._history = history
        self._waiting: set[str] = set()

    def add(self, rules: Iterable[Rule], thresholds: Thresholds) -> None:
        for rule in rules:
            if self._history.ignores(rule.id):
                self.switched_off[rule.id] = "silenced by ignore="
            else:
                self.rules.setdefault(rule.id, (rule, thresholds))

    def switch_off(self, rule_id: str, reason: str) -> None:
        if self.rules.pop(rule_id, None) is not None:
            self.switched_off[rule_id] = reason

    def due(self) -> list[Rule]:
        """The rules that have news on their topics and could still change their verdict."""
        history = self._history
        changed, history.changed = history.changed, set()
        due = []
        for rule, _ in self.rules.values():
            if not (changed.isdisjoint(rule.needs) and changed.isdisjoint(rule.reads)):
                self._waiting.add(rule.id)
            known = self.found.get(rule.id)
            settled = (
                known is not None and known.is_alarm and not (rule.provisional or rule.escalates)
            )
            if rule.id in self._waiting and not settled and self._lack(rule) is None:
                self._waiting.discard(rule.id)
                due.append(rule)
        return due

    def judge(self, rule: Rule) -> Finding | None:
        """Run one rule. Returns its finding if that is new, graver than before, or withdrawn."""
        return self.accept(rule, rule.judge(self._history, self.rules[rule.id][1]))

    def accept(self, rule: Rule, finding: Finding | None) -> Finding | None:
        history, known = self._history, self.found.get(rule.id)
        if finding is None or history.ignores(finding.where) or history.ignores(rule.id):
            if known is None or not (known.is_alarm and rule.may_withdraw(history, known)):
                return None
            message = f"Withdrawn at step {history.step}, since it no longer holds: {known.message}"
            self.found[rule.id] = replace(
                known, severity="info", message=message, fix="None needed."
            )
            return self.found[rule.id]
        gravity = SEVERITIES.index
        if known is not None and gravity(finding.severity) < gravity(known.severity):
            return None
        is_news = known is None or finding.severity != known.severity
        step = known.step if known is not None and (known.is_alarm or not is_news) else history.step
        self.found[rule.id] = replace(finding, rule=rule.id, step=step)
        return self.found[rule.id] if is_news else None

    def _lack(self, rule: Rule) -> str | None:
        history = self._history
        for topic in rule.needs:
            if topic not in history.measured:
                default = _NOT_MEASURED.get(topic, f"nothing was measured for '{topic}'")
                return history.unmeasured.get(topic, default)
        if history.age < rule.min_steps:
            return "the fit was too short"
        return None

    def _gap(self, rule: Rule) -> str | None:
        return next(filter(None, map(self._history.incomplete.get, rule.needs + rule.reads)), None)

    def coverage(self) -> tuple[list[str], dict[str, str]]:
        """The rules that were checked, and the others with the reason."""
        reasons = {rule.id: self._gap(rule) or self._lack(rule) for rule, _ in self.rules.values()}
        reasons.update(self.switched_off)
        ordered = [rule_id for rule_id in RULES if rule_id in reasons]
        unchecked = {r: why for r in ordered if (why := reasons[r]) and r not in self.found}
        return [rule_id for rule_id in ordered if rule_id not in unchecked], unchecked
