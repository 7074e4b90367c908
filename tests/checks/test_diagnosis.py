"""The scorecard's cases as tests, but for the held-out group."""

import lightning as L
import pytest
import torch
from torch import nn

import lightning_nndebug as nnd
import scorecard
from lightning_nndebug.output.report_file import ReportSink
from scorecard.scoring import diagnose
from tests.counting import count_calls
from tests.support import (
    alarms,
    assert_identical,
    random_state,
    skip_unless_transformers_compiles,
    training_state,
)

CASES = [case for case in scorecard.CASES.values() if case.group != "held-out"]
MISSED = {
    name: pytest.mark.xfail(reason=reason, strict=True)
    for name, reason in [
        ("label_token_left_in_the_text", "tokens are not searched"),
        ("forecaster_trained_on_a_short_history", "the validation loss rises by only a tenth"),
    ]
}
EXACT = {
    *("no-gradient", "not-in-optimizer", "unregistered-parameter", "updates-rounded-away"),
    *("repeated-batch", "batch-mixing", "future-leak"),
    *("eval-mode", "symmetric-init", "double-softmax", "loss-broadcast", "gradients-not-zeroed"),
    *("weights-frozen", "lr-schedule"),
}
BEGIN_LATER = {
    "unfrozen_but_never_added",
    "plateau_scheduler_fed_every_batch",
    "own_warmup_counts_epochs_for_steps",
    "bf16_token_table_under_adagrad",
    "warmup_longer_than_the_run",
    "warmup_by_integer_division",
}
# These are information in the opening steps, and a warning once the run has shown the harm.
EARNED_LATER = {"input-scale", "constant-target"}
# Past the opening steps, and a sampled one after them.
FEW_STEPS = 15


def shows_at_once(case):
    return case.fault in EXACT and case.name not in BEGIN_LATER


def each(cases, is_quick=lambda case: True):
    slow = {case.name: [] if is_quick(case) else [pytest.mark.slow] for case in cases}
    return [pytest.param(case, id=case.name, marks=slow[case.name]) for case in cases]


FAULTY = [case for case in CASES if case.fault]
HEALTHY = [case for case in CASES if not case.fault]


class StopEarly(L.Callback):
    """Unlike ``max_steps``, it leaves the planned length of the run as it is."""

    def on_train_batch_end(self, trainer, *args):
        trainer.should_stop |= trainer.global_step >= FEW_STEPS


@pytest.fixture(autouse=True)
def without_report(monkeypatch):
    monkeypatch.setattr(ReportSink, "finish", lambda self, summary: None)


@pytest.mark.parametrize("case", each(FAULTY, lambda c: shows_at_once(c) or c.essential))
def test_the_cause_is_named_first(case, request):
    if case.name in MISSED:
        request.applymarker(MISSED[case.name])

    outcome = diagnose(case, 0, callbacks=[StopEarly()] * shows_at_once(case))

    assert outcome.fair_first, outcome.alarms
    assert outcome.named_first or not case.essential
    assert outcome.place_right or case.where is None or not outcome.named_first
    assert len(outcome.alarms) <= 3
    if shows_at_once(case):
        assert outcome.cause.step < 10


@pytest.mark.parametrize("case", each([case for case in FAULTY if case.fault in EARNED_LATER]))
def test_what_is_seen_in_the_data_is_told_at_once(case):
    outcome = diagnose(case, 0, callbacks=[StopEarly()])

    assert case.fault in [f.rule for cause in outcome.findings for f in (cause, *cause.symptoms)]


@pytest.mark.slow
@pytest.mark.parametrize("case", each(FAULTY))
def test_the_cause_is_not_named_once_mended(case):
    mended = diagnose(case, 0, mended=True)

    assert mended.verdict == "ok", mended.alarms


def bare_and_watched(
    case, prepare=lambda model: model, stops_early=False, strategy=lambda: "auto", **options
):
    """The two fits' states and counts of calls, and every alarm that the watched fit had."""
    outcomes = []
    for callbacks in ([], nnd.default_callbacks()):
        run = case.build(seed=1)
        counts = count_calls(run.model)
        run.model = prepare(run.model)
        trainer = scorecard.fit(
            run, callbacks + [StopEarly()] * stops_early, strategy=strategy(), **options
        )
        outcomes.append([training_state(trainer), random_state(), counts()])
    assert counts()["training_step"] > 0
    return outcomes, [f for f in nnd.findings(trainer) if f.is_alarm or "Withdrawn" in f.message]


@pytest.mark.parametrize("case", each(HEALTHY, lambda case: case.essential))
def test_a_healthy_run_is_silent_and_unchanged_and_its_code_runs_as_often(case):
    outcomes, found = bare_and_watched(case)

    assert found == []
    assert_identical(*outcomes)


@pytest.mark.parametrize("case", each([case for case in HEALTHY if not case.essential]))
def test_the_opening_of_a_healthy_run_is_silent(case):
    trainer = scorecard.fit(case.build(seed=1), [*nnd.default_callbacks(), StopEarly()])

    assert alarms(trainer) == []


def compiled(model):
    """Each network of the module. Dynamo takes a minute to trace through ``self.log``."""
    if any(type(each).__module__.startswith("transformers.") for each in model.modules()):
        skip_unless_transformers_compiles()
    for child in model.children():
        if isinstance(child, nn.ModuleList | nn.ModuleDict):
            compiled(child)
        elif any(True for _ in child.parameters()):
            child.compile(backend="eager")
    return model


@pytest.mark.slow
@pytest.mark.parametrize("case", each(HEALTHY))
def test_a_compiled_healthy_run_is_silent_and_unchanged_and_its_code_runs_as_often(case):
    torch.compiler.reset()
    outcomes, found = bare_and_watched(case, compiled, stops_early=True, limit_val_batches=1)

    assert found == []
    assert_identical(*outcomes)
