"""``nndebug explain`` and the page of rules, both made from the rules' docstrings.

``python -m lightning_nndebug.tools.explain > docs/rules.md`` rewrites the page.
"""

import re
from difflib import get_close_matches

from lightning_nndebug.checks.causes import RULES
from lightning_nndebug.core.rule import RUNGS, Rule
from lightning_nndebug.errors import InputError
from lightning_nndebug.output.table import Table
from lightning_nndebug.output.text import wrapped

_TERMINAL_WIDTH, _PAGE_WIDTH = 80, 100
_PAGE_HEAD = """\
# Rules

<!-- Made from the docstrings: python -m lightning_nndebug.tools.explain > docs/rules.md -->

Every finding names its rule. `nndebug explain RULE` prints the same text in a terminal, and
`ignore=["RULE"]` silences the rule. The rules are grouped by their rung on the debugging ladder.
A rule's basis is a fact read off the run, an experiment on a replay, or a heuristic, whose limits
were chosen.
"""


def sections(rule: Rule) -> dict[str, str]:
    """A rule's docstring by heading, unwrapped. What precedes the first heading is "Meaning"."""
    parts = ["Meaning", *re.split(r"^(\S[^\n.]*):\n(?= )", rule.doc, flags=re.MULTILINE)]
    return {
        heading: " ".join(text.split()).replace("``", "`")
        for heading, text in zip(parts[::2], parts[1::2], strict=True)
    }


def explain(rule_id: str | None = None) -> str:
    """What a rule means and how to fix it, or without an id a list of all rules.

    Raises:
        InputError: If there is no such rule. It names the nearest.
    """
    if rule_id is None:
        return _overview()
    if rule_id not in RULES:
        raise InputError(
            f"there is no rule {rule_id!r}. Did you mean {_nearest(rule_id.lower())!r}? "
            "'nndebug explain' lists all."
        )
    described = sections(RULES[rule_id])
    paragraphs = [
        wrapped(
            described.pop("Meaning"), _TERMINAL_WIDTH, f"{rule_id} ({RULES[rule_id].basis}): ", "  "
        )
    ]
    for heading, text in described.items():
        paragraphs.append(f"{heading}:\n{wrapped(text, _TERMINAL_WIDTH, '  ', '  ')}")
    return "\n\n".join(paragraphs)


def rules_page() -> str:
    """The text of docs/rules.md."""
    rows, entries = [], []
    for rung, rules in _by_rung().items():
        entries.append(f"## {rung.capitalize()}")
        for rule in rules:
            described = sections(rule)
            meaning = described.pop("Meaning")
            rows.append((rung, f"[`{rule.id}`](#{rule.id})", rule.basis, meaning))
            points = [
                wrapped(f"**{h}:** {text}", _PAGE_WIDTH, "- ", "  ")
                for h, text in described.items()
            ]
            entries += [f"### {rule.id}", wrapped(meaning, _PAGE_WIDTH), "\n".join(points)]
    table = Table("", ("Rung", "Rule", "Basis", "Meaning"), rows).as_markdown(
        lambda t: t.replace("|", r"\|")
    )
    return "\n\n".join([_PAGE_HEAD.rstrip(), table, *entries]) + "\n"


def _nearest(typed: str) -> str:
    """By spelling, unless a word such as "nan" or "dead" occurs in a rule's id or meaning."""
    word = re.compile(rf"\b{re.escape(typed)}\b", re.IGNORECASE)
    by_id = [rule_id for rule_id in RULES if word.search(rule_id)]
    by_meaning = [rule.id for rule in RULES.values() if word.search(sections(rule)["Meaning"])]
    return get_close_matches(typed, by_id or by_meaning or RULES, n=1, cutoff=0.0)[0]


def _overview() -> str:
    rows = []
    for rung, rules in _by_rung().items():
        listed = [(f"  {rule.id}", sections(rule)["Meaning"]) for rule in rules]
        rows += [(rung.capitalize(), ""), *listed, ("", "")]
    table = Table("", ("", ""), rows).as_text(_TERMINAL_WIDTH)
    return f"{table}\n'nndebug explain RULE' gives the evidence, the fix and false alarms."


def _by_rung() -> dict[str, list[Rule]]:
    grouped: dict[str, list[Rule]] = {}
    for rule in sorted(RULES.values(), key=lambda rule: (RUNGS.index(rule.rung), rule.id)):
        grouped.setdefault(rule.rung, []).append(rule)
    return grouped


if __name__ == "__main__":
    print(rules_page(), end="")
