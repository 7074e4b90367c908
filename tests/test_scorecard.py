import lightning as L
import pytest
import torch

from lightning_nndebug.errors import NNDebugError
from lightning_nndebug.finding import Finding
from scorecard import CASES, GROUPS, fit
from scorecard.__main__ import main, select
from scorecard.scoring import Outcome, totals
from tests.support import ROOT

FAULT = "rnn_with_large_recurrent_gain"  # exploding-gradient in net.rnn; saturated-units is fair
HEALTHY = "sparse_embedding_table"


def outcome(name, *alarms, mended=False):
    findings = [Finding(rule=r, where=w, step=s, message="", fix="") for r, w, s in alarms]
    return Outcome(CASES[name], 0, mended, findings)


def test_each_outcome_gets_its_verdict_and_counts_in_the_totals():
    outcomes = [
        outcome(FAULT, ("exploding-gradient", "net.rnn.weight_hh_l0", 2)),
        outcome(FAULT, ("exploding-gradient", "net.rnn2", 30)),
        outcome(FAULT, ("saturated-units", None, 0), ("exploding-gradient", "net.rnn", 12)),
        outcome(FAULT, *[("lr-too-high", None, 5)] * 4),
        outcome(FAULT),
        outcome(FAULT, ("exploding-gradient", None, 0), mended=True),
        outcome(FAULT, ("overfitting", None, 0), mended=True),
        outcome(HEALTHY),
        outcome(HEALTHY, ("dead-units", None, 9)),
    ]

    verdicts = " ".join(o.verdict for o in outcomes)

    assert verdicts == "ok PLACE fair WRONG MISS STILL ok ok ALARM"
    assert totals(outcomes) == {
        "faults flagged": "4 of 5",
        "cause named first": "2 of 5",
        "cause or a fair second named first": "3 of 5",
        "place right": "2 of 5",
        "step of detection": "median 12, latest 30, 1 of 3 in the first 10 steps",
        "runs with over 3 warnings": "1 of 5",
        "healthy runs alarmed": "1 of 2",
        "mended runs where the rule still fires": "1 of 2",
        "runs that crashed": "0 of 9",
    }


def test_the_seed_alone_decides_a_run():
    def weights(seed):
        run = CASES[HEALTHY].build(seed)
        fit(run, max_steps=3)
        return run.model.net[1].weight

    assert torch.equal(weights(1), weights(1))
    assert not torch.equal(weights(0), weights(1))


def test_only_our_own_errors_end_a_fit_quietly():
    class Raise(L.Callback):
        def __init__(self, error):
            self.error = error

        def on_train_batch_end(self, *args):
            raise self.error

    assert fit(CASES[HEALTHY].build(), [Raise(NNDebugError())]).global_step == 1
    with pytest.raises(KeyError):
        fit(CASES[HEALTHY].build(), [Raise(KeyError())])


def test_harm_mode_confirms_a_fault_a_leak_and_a_healthy_run(capsys):
    names = ["pixels_divided_twice", "target_column_among_features", HEALTHY]

    assert main(["--harm", "--only", *names]) == 0
    assert "labels that hold: 3 of 3" in capsys.readouterr().out


def test_an_unknown_case_is_named(capsys):
    assert main(["--only", "no_such_case"]) == 2
    assert "no case or rule no_such_case" in capsys.readouterr().err


def test_the_default_groups_leave_out_only_the_held_out_cases(capsys):
    one_per_group = {case.group: case.name for case in CASES.values()}

    assert main(["--only", *one_per_group.values()]) == 2
    assert f"rule {one_per_group['held-out']} in activations, data, " in capsys.readouterr().err


@pytest.mark.parametrize(
    ("group", "rules"),
    [
        pytest.param("non-finite", {"non-finite"}, id="file"),
        pytest.param("preflight", {"batch-mixing", "future-leak"}, id="folder"),
    ],
)
def test_a_subject_holds_its_faults_and_healthy_runs(group, rules):
    assert {case.fault for case in select([group], [])} == {*rules, None}


def test_every_builder_in_the_folder_is_registered():
    sources = [path.read_text() for path in (ROOT / "scorecard").rglob("*.py")]

    assert sum(source.count("\n@case(") for source in sources) == len(CASES)


def test_the_essential_cases_can_be_chosen():
    names = {case.name for case in select(GROUPS, ["essential"])}

    assert {FAULT, HEALTHY} <= names
    assert "pixels_divided_twice" not in names
