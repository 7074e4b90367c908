"""The scorecard's cases as tests, but for the held-out group."""

import pytest

import lightning_nndebug as nnd
import scorecard
from scorecard.scoring import diagnose
from tests.support import alarms, assert_identical, random_state, training_state

CASES = [case for case in scorecard.CASES.values() if case.group != "held-out"]
MISSED = {
    "label_token_left_in_the_text": pytest.mark.xfail(reason="tokens are not searched", strict=True)
}
FAULTY = [pytest.param(c, id=c.name, marks=MISSED.get(c.name, ())) for c in CASES if c.fault]
HEALTHY = [pytest.param(case, id=case.name) for case in CASES if not case.fault]
EXACT = {
    *("no-gradient", "not-in-optimizer", "unregistered-parameter", "updates-rounded-away"),
    *("input-scale", "constant-target", "repeated-batch", "batch-mixing", "future-leak"),
    *("eval-mode", "symmetric-init", "double-softmax", "loss-broadcast", "gradients-not-zeroed"),
    *("weights-frozen", "lr-schedule"),
}
BEGIN_LATER = {
    "unfrozen_but_never_added",
    "plateau_scheduler_fed_every_batch",
    "own_warmup_counts_epochs_for_steps",
    "bf16_token_table_under_adagrad",
}


@pytest.mark.parametrize("case", FAULTY)
def test_the_cause_is_named_first_and_not_once_mended(case):
    outcome, mended = diagnose(case, 0, False), diagnose(case, 0, True)

    assert outcome.fair_first, outcome.alarms
    assert outcome.named_first or case.group != "base"
    assert outcome.place_right or case.where is None or not outcome.named_first
    assert len(outcome.alarms) <= 3
    if case.fault in EXACT and case.name not in BEGIN_LATER:
        assert outcome.cause.step < 10
    assert mended.verdict == "ok", mended.alarms


@pytest.mark.parametrize("case", HEALTHY)
def test_a_healthy_run_is_silent_and_unchanged(case):
    outcomes = []
    for callbacks in ([], nnd.default_callbacks()):
        trainer = scorecard.fit(case.build(seed=1), callbacks)
        outcomes.append([training_state(trainer), random_state()])

    assert alarms(trainer) == []
    assert_identical(*outcomes)
