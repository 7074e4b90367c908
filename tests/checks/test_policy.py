"""What every rule must keep to, read from its source."""

import ast
import inspect
from pathlib import Path

import pytest

from lightning_nndebug import Finding, Thresholds
from lightning_nndebug.checks.causes import RULES
from lightning_nndebug.core.diagnosis import fold
from lightning_nndebug.core.facts import Facts
from lightning_nndebug.core.rule import rule
from tests.support import ROOT

CHECKS = ROOT / "lightning_nndebug" / "checks"


def constants(node):
    return [each.value for each in ast.walk(node) if isinstance(each, ast.Constant)]


def definitions(path):
    body = ast.parse(Path(path).read_text()).body
    return {n.name: n for n in body if isinstance(n, ast.FunctionDef | ast.ClassDef)}


def can_be_an_error(function):
    """Whether it, or a function of its module that it calls, names that severity."""
    defined = definitions(inspect.getsourcefile(function))
    reached = [function.__name__]
    for name in reached:
        used = {n.id for n in ast.walk(defined[name]) if isinstance(n, ast.Name)}
        reached += used.intersection(defined).difference(reached)
    return any("error" in constants(defined[name]) for name in reached)


AT_ERROR = [name for name, each in RULES.items() if can_be_an_error(each.function)]


def test_the_search_for_errors_follows_calls():
    assert {"double-softmax", "no-gradient"} <= set(AT_ERROR)
    assert "dead-units" not in AT_ERROR


@pytest.mark.parametrize("name", AT_ERROR)
def test_an_error_is_no_heuristic_and_has_no_known_false_alarm(name):
    false_alarms = RULES[name].doc.partition("False alarms:")[2].strip()

    assert RULES[name].basis != "heuristic"
    assert false_alarms.startswith("None known")


def test_a_heuristic_is_a_warning_at_most():
    @rule("guess", "loss", "heuristic", needs=())
    def guess() -> Finding:
        return Finding(severity="error", message="", fix="")

    assert [f.severity for f in guess.judge(Facts(), Thresholds())] == ["warning"]


def test_few_numbers_in_the_rules_lack_a_name():
    files = {inspect.getsourcefile(each.function) for each in RULES.values()}
    files |= {CHECKS / name for name in ("loss/learning.py", "optimizer/rates.py")}

    values = [v for file in files for node in definitions(file).values() for v in constants(node)]

    assert 0 < sum(type(v) in (int, float) and v not in (0, 1) for v in values) <= 40


def found(rule_id, severity, derived=False):
    return Finding(rule=rule_id, severity=severity, derived=derived, message="", fix="")


@pytest.mark.parametrize(
    ("error", "order"),
    [
        (found("no-gradient", "error"), ["no-gradient", "input-scale"]),
        (found("non-finite", "error", derived=True), ["input-scale", "non-finite"]),
    ],
)
def test_an_error_never_folds_under_a_warning_and_follows_it_only_as_its_effect(error, order):
    assert [f.rule for f in fold([found("input-scale", "warning"), error], RULES)] == order
