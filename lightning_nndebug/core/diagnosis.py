"""Runs the rules, and folds symptoms under their cause."""

from collections.abc import Iterable, Mapping
from dataclasses import replace

from lightning_nndebug.backends.capability import Capability
from lightning_nndebug.core.facts import Facts
from lightning_nndebug.core.rule import RUNGS, Rule
from lightning_nndebug.core.run import Run
from lightning_nndebug.finding import SEVERITIES, Finding, Findings
from lightning_nndebug.thresholds import Thresholds

Order = Mapping[str, Rule]
"""Rules by their ids, causes before their effects."""


def _explains(cause: Finding, other: Finding, order: Order) -> bool:
    rule, other_rule = order[cause.rule], order[other.rule]
    if not cause.is_alarm or (other_rule.stands_alone and other_rule.stands_alone(other)):
        return False
    if SEVERITIES.index(cause.severity) < SEVERITIES.index(other.severity):
        return False
    if other.rule in rule.explains:
        return True
    # A guess does not take a proof with it just because both are there: it must lie upstream.
    is_weaker = rule.basis == "heuristic" and other_rule.basis != "heuristic"
    is_upstream = RUNGS.index(rule.rung) < RUNGS.index(other_rule.rung)
    return other.derived and rule.harms and (is_upstream or not is_weaker)


def fold(found: Iterable[Finding], order: Order) -> Findings:
    """One finding per cause: errors, warnings, information, and in each the root cause first.

    Nothing folds under a milder finding. An error that is only how another fault ended, as an
    overflow is after a divergence, ranks among the warnings and so after its cause.
    """
    ids = [*order]

    def rank(finding: Finding) -> tuple[int, bool, int]:
        severity = "warning" if finding.is_alarm and finding.derived else finding.severity
        return -SEVERITIES.index(severity), finding.derived, ids.index(finding.rule)

    causes: list[Finding] = []
    for finding in sorted(found, key=rank):
        position = next((i for i, c in enumerate(causes) if _explains(c, finding, order)), None)
        if position is None:
            causes.append(finding)
        else:
            cause = causes[position]
            causes[position] = replace(cause, symptoms=(*cause.symptoms, finding))
    return Findings(causes)


class Diagnosis:
    """The latest findings of each rule.

    Attributes:
        rules: The rules in force, each with the thresholds of the check that brought it.
        switched_off: Why a rule is no longer in force.
        found: By ``Rule.key``.
    """

    def __init__(self, facts: Facts, order: Order) -> None:
        self.order = dict(order)
        self.rules: dict[str, tuple[Rule, Thresholds]] = {}
        self.switched_off: dict[str, str] = {}
        self.found: dict[tuple[str, str | None], Finding] = {}
        self._facts, self._run = facts, facts[Run]
        self._waiting: set[str] = set()

    @property
    def findings(self) -> Findings:
        return fold(self.found.values(), self.order)

    def add(self, rules: Iterable[Rule], thresholds: Thresholds) -> None:
        """One that the order lacks comes last."""
        for rule in rules:
            self.order.setdefault(rule.id, rule)
            if self._run.ignores(rule.id):
                self.switched_off[rule.id] = "silenced by ignore="
            else:
                self.rules.setdefault(rule.id, (rule, thresholds))

    def in_force(self) -> list[Rule]:
        return [rule for rule, _ in self.rules.values()]

    def switch_off(self, rules: Iterable[Rule], reason: str) -> None:
        for rule in rules:
            if self.rules.pop(rule.id, None) is not None:
                self.switched_off[rule.id] = reason

    def do_without(self, capability: Capability, reason: str) -> None:
        self.switch_off([rule for rule in self.in_force() if rule.requires & capability], reason)

    def due(self) -> list[Rule]:
        """The rules that have news of their facts and could still change their verdict."""
        changed, self._facts.changed = self._facts.changed, set()
        due = []
        for rule in self.in_force():
            if not changed.isdisjoint(rule.wakes_on):
                self._waiting.add(rule.id)
            known = self.found.get((rule.id, None))
            is_open = rule.provisional or rule.escalates or rule.is_per_place
            is_settled = known is not None and known.is_alarm and not is_open
            if rule.id in self._waiting and not is_settled and self._lack(rule) is None:
                self._waiting.discard(rule.id)
                due.append(rule)
        return due

    def judge(self, rule: Rule) -> list[Finding]:
        """Run one rule. Returns the findings that are new, graver than before, or withdrawn."""
        found = rule.judge(self._facts, self.rules[rule.id][1])
        holding = {rule.key(f): f for f in found if not self._run.ignores(f.where)}
        gone = [f for key, f in self.found.items() if f.rule == rule.id and key not in holding]
        news = [*map(self.accept, holding.values()), *map(self._withdraw, gone)]
        return list(filter(None, news))

    def accept(self, finding: Finding) -> Finding | None:
        """Returns it if it is new, or graver than before."""
        run, key = self._run, self.order[finding.rule].key(finding)
        known, gravity = self.found.get(key), SEVERITIES.index
        if run.ignores(finding.where) or run.ignores(finding.rule):
            return None
        if known is not None and gravity(finding.severity) < gravity(known.severity):
            return None
        is_news = known is None or finding.severity != known.severity
        step = known.step if known is not None and (known.is_alarm or not is_news) else run.step
        self.found[key] = replace(finding, step=step)
        return self.found[key] if is_news else None

    def _withdraw(self, known: Finding) -> Finding | None:
        rule = self.order[known.rule]
        if not (known.is_alarm and rule.may_withdraw(self._facts, known)):
            return None
        message = f"Withdrawn at step {self._run.step}, since it no longer holds: {known.message}"
        withdrawn = replace(known, severity="info", message=message, fix="None needed.")
        self.found[rule.key(known)] = withdrawn
        return withdrawn

    def _lack(self, rule: Rule) -> str | None:
        too_short = "the fit was too short" if self._run.age < rule.min_steps else None
        return next(filter(None, map(self._facts.lack, rule.needs)), too_short)

    def _gap(self, rule: Rule) -> str | None:
        gaps = map(self._facts.incomplete.get, rule.needs + rule.searches)
        return next(filter(None, gaps), None)

    def coverage(self) -> tuple[list[str], dict[str, str]]:
        """The rules that were checked, and the others with the reason."""
        reasons = {rule.id: self._gap(rule) or self._lack(rule) for rule in self.in_force()}
        reasons.update(self.switched_off)
        ordered = [rule_id for rule_id in self.order if rule_id in reasons]
        fired = {rule_id for rule_id, _ in self.found}
        unchecked = {r: why for r in ordered if (why := reasons[r]) and r not in fired}
        return [rule_id for rule_id in ordered if rule_id not in unchecked], unchecked
