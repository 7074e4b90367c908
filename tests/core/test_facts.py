"""A rule reads what it declares, and that is measured whichever callbacks there are."""

from dataclasses import replace
from importlib import import_module

import pytest
from torch.utils.data import DataLoader

import lightning_nndebug as nnd
import scorecard
from lightning_nndebug.callbacks.base import DebugCallback
from lightning_nndebug.checks.causes import RULES
from lightning_nndebug.core.facts import Fact
from lightning_nndebug.core.probe import maker_of
from tests.support import Classifier, blobs, fit
from tests.test_docs import blocks


@pytest.mark.parametrize("rule", RULES.values(), ids=RULES)
def test_every_fact_that_a_rule_reads_has_a_maker_and_every_symptom_exists(rule):
    assert all(issubclass(kind, Fact) for kind in rule.reads)
    assert all(kind.is_given or kind in maker_of(kind).makes for kind in rule.reads)
    assert set(rule.searches) <= set(rule.reads)
    assert set(rule.explains) <= RULES.keys()


def test_every_rule_belongs_to_a_callback_or_to_the_plain_loop():
    brought = {rule.id for callback in nnd.default_callbacks() for rule in callback.rules}

    assert RULES.keys() - brought == {"scaler-not-updated", "clipped-before-unscaling"}


def test_the_check_of_the_architecture_page_takes_two_files_and_a_line(tmp_path, monkeypatch):
    subject = tmp_path / "labels_check"
    subject.mkdir()
    for name, text in zip(["rules", "probes"], blocks("docs/architecture.md"), strict=False):
        (subject / f"{name}.py").write_text(
            text.replace("lightning_nndebug.checks.labels", "labels_check")
        )
    monkeypatch.syspath_prepend(tmp_path)

    class Labels(DebugCallback):
        rules = (import_module("labels_check.rules").no_labels,)

    class Named(Classifier):
        def training_step(self, batch, batch_idx):
            return super().training_step((batch["x"], batch["labels"]), batch_idx)

    def found(labels):
        rows = [{"x": x, "labels": labels(y)} for x, y in zip(*blobs(32), strict=True)]
        batches = DataLoader(rows, 16)
        return [(f.rule, f.where) for f in nnd.findings(fit(Named(), batches, [Labels()]))]

    assert found(lambda y: y * 0 - 100) == [("no-labels", "batch['labels']")]
    assert found(lambda y: y) == []


def verdicts(case, callbacks, rules):
    trainer = scorecard.fit(scorecard.CASES[case].build(0), callbacks)
    return {
        finding.rule: replace(finding, symptoms=())
        for cause in nnd.findings(trainer)
        for finding in (cause, *cause.symptoms)
        if finding.rule in rules
    }


def each_case_with_its_callback():
    owners = {r.id: type(c) for c in nnd.default_callbacks(preflight=False) for r in c.rules}
    return [
        pytest.param(case.name, owners[case.fault], id=case.name, marks=pytest.mark.slow)
        for case in scorecard.CASES.values()
        if case.fault in owners and case.group != "held-out"
        if case.essential or case.fault == "lr-too-high"
    ]


@pytest.mark.parametrize(("case", "kind"), each_case_with_its_callback())
def test_a_callback_finds_by_itself_what_it_finds_in_the_suite(case, kind):
    rules = {rule.id for rule in kind.rules}
    # The guard changes the run itself, so both fits have it.
    alone = [kind()] if kind is nnd.NonFiniteGuard else [kind(), nnd.NonFiniteGuard()]

    found = verdicts(case, alone, rules)

    assert found
    assert repr(found) == repr(verdicts(case, nnd.default_callbacks(preflight=False), rules))
