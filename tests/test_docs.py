"""The examples and tables of the pages that no other test runs."""

import dataclasses
import re
import subprocess
import sys

import lightning as L
import pytest

import lightning_nndebug as nnd
from lightning_nndebug.checks.causes import RULES
from tests.support import ROOT, Classifier, loader

PAGES = [ROOT / "README.md", *sorted(ROOT.glob("[sw]*/README.md")), *sorted(ROOT.glob("docs/*.md"))]


def blocks(page, language="python"):
    return re.findall(rf"```{language}\n(.*?)```", (ROOT / page).read_text(), re.DOTALL)


@pytest.mark.parametrize("page", ["callbacks", "thresholds"])
def test_the_examples_run(page):
    examples = blocks(f"docs/{page}.md")

    assert examples
    for example in examples:
        exec(example, {"L": L, "nnd": nnd, "model": Classifier(), "loader": loader()})


def test_the_readmes_example_prints_the_finding_that_it_shows(tmp_path):
    (tmp_path / "train.py").write_text(blocks("README.md")[0])

    printed = subprocess.run(
        [sys.executable, "train.py"], capture_output=True, text=True, check=True
    ).stdout

    assert " ".join(blocks("README.md", "text")[1].split()) in " ".join(printed.split())


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    targets = re.findall(r"\]\((?!https?:)([^)#]+)", page.read_text())

    assert [target for target in targets if not (page.parent / target).exists()] == []


def test_the_table_of_thresholds_is_current():
    rows = re.findall(
        r"^\| `(\w+)` \| (\S+) \|", (ROOT / "docs/thresholds.md").read_text(), re.MULTILINE
    )

    assert dict(rows) == {
        name: repr(value) for name, value in dataclasses.asdict(nnd.Thresholds()).items()
    }


def test_the_tables_name_real_rules_under_the_right_callbacks():
    page = (ROOT / "docs/callbacks.md").read_text()
    for callback in nnd.default_callbacks():
        row = re.search(rf"^\| `{type(callback).__name__}` \|.*\|(.*)\|$", page, re.MULTILINE)[1]
        named, real = set(re.findall("`(.+?)`", row)), {rule.id for rule in callback.rules}
        assert named == real or ("and others" in row and named < real)
    symptoms = (ROOT / "docs/symptoms.md").read_text()
    assert set(re.findall(r"`([a-z]+(?:-[a-z]+)+)`", symptoms)) <= RULES.keys()


def test_the_rules_that_may_be_withdrawn_are_listed():
    page = (ROOT / "docs/callbacks.md").read_text()
    listed = re.search(r"for each attribute\.(.*?) are withdrawn", page, re.DOTALL)[1]

    assert set(re.findall("`(.+?)`", listed)) == {r.id for r in RULES.values() if r.provisional}
