import subprocess
import sys

import pytest

from lightning_nndebug.checks.causes import RULES
from lightning_nndebug.cli import main
from lightning_nndebug.core.rule import Rule
from lightning_nndebug.tools.explain import rules_page, sections
from tests.support import ROOT


@pytest.mark.parametrize("rule_id", RULES)
def test_every_rule_documents_itself(rule_id):
    described = sections(RULES[rule_id])

    assert list(described) == ["Meaning", "Evidence", "Fix", "False alarms"]
    assert all(described.values())


def test_a_docstring_is_split_at_its_headings_only():
    def judge():
        """The ``loss`` is
        odd.

        Evidence:
            Two things:
            this and that.

        Fix:
            Mend it.
        """

    assert sections(Rule(judge, "odd-loss", "loss", "fact", ())) == {
        "Meaning": "The `loss` is odd.",
        "Evidence": "Two things: this and that.",
        "Fix": "Mend it.",
    }


def test_explain_prints_every_word_of_the_docstring(capsys):
    for rule in RULES.values():
        assert main(["explain", rule.id]) == 0

        printed = capsys.readouterr().out
        assert printed.split() == [
            rule.id,
            f"({rule.basis}):",
            *rule.doc.replace("``", "`").split(),
        ]


def test_without_a_rule_all_are_listed_within_80_columns(capsys):
    assert main(["explain"]) == 0

    lines = capsys.readouterr().out.splitlines()
    assert {line.split()[0] for line in lines if line} >= set(RULES)
    assert max(map(len, lines)) <= 80


@pytest.mark.parametrize(
    ("typed", "meant"),
    [("dead-unit", "dead-units"), ("LR_TOO_HIGH", "lr-too-high"), ("nan", "non-finite")],
)
def test_an_unknown_rule_gets_the_nearest(typed, meant, capsys):
    assert main(["explain", typed]) == 2

    (line,) = capsys.readouterr().err.splitlines()
    assert f"Did you mean {meant!r}?" in line


def test_explain_does_not_import_torch():
    code = (
        "import sys; from lightning_nndebug.cli import main;"
        "sys.exit(main(['explain', 'dead-units']) or 'torch' in sys.modules)"
    )

    subprocess.run([sys.executable, "-c", code], check=True, cwd=ROOT, capture_output=True)


def test_the_page_of_rules_is_current():
    stored = (ROOT / "docs" / "rules.md").read_text(encoding="utf-8")

    assert stored == rules_page(), "Run: python -m lightning_nndebug.tools.explain > docs/rules.md"
