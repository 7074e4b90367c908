import dataclasses
import math

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn

import lightning_nndebug as nnd
from lightning_nndebug.checks.causes import RULES
from lightning_nndebug.checks.units.probes import RectifierProbe
from tests.support import Classifier, alarms, fit, mlp, rules, told, whole_summary

FIELDS = [field.name for field in dataclasses.fields(nnd.Thresholds)]


@settings(max_examples=100, derandomize=True, deadline=None)
@given(
    st.sampled_from(FIELDS),
    st.one_of(st.floats(max_value=0), st.sampled_from([math.nan, math.inf, None, True, "1e-7"])),
)
def test_a_bad_threshold_names_itself(name, value):
    with pytest.raises((TypeError, ValueError), match=name):
        nnd.Thresholds(**{name: value})


@pytest.mark.parametrize(
    ("build", "named"),
    [
        (lambda: nnd.Thresholds(max_dead_fraction=50), "max_dead_fraction"),
        (lambda: nnd.Thresholds(overfit_steps=2.5), "overfit_steps"),
        (lambda: nnd.Thresholds(min_gradient=1e3), "min_gradient"),
        (lambda: nnd.DeadReLU(every_n_steps=0), "every_n_steps"),
        (lambda: nnd.DeadReLU(thresholds={"max_dead_fraction": 0.9}), "thresholds"),
        (lambda: nnd.NonFiniteGuard(action="stop"), "action must be 'skip' or 'raise'"),
        (lambda: nnd.OverfitBatchSanity(on_failure="ignore"), "on_failure"),
        (lambda: nnd.ActivationStats(layers=[nn.ReLU()]), "layers"),
        (lambda: nnd.GradSpikeGuard(max_norm=-1), "max_norm"),
        (lambda: nnd.default_callbacks(preflight="no"), "preflight"),
        (lambda: nnd.default_callbacks(ignore=["dead-unit"]), "Did you mean 'dead-units'"),
    ],
)
def test_a_bad_argument_raises_at_construction(build, named):
    with pytest.raises((TypeError, ValueError), match=named):
        build()


class TwoLeftOut(Classifier):
    def configure_optimizers(self):
        return self.optimizer_class(self.net[1].parameters(), self.lr)


@pytest.mark.parametrize(
    ("ignore", "places"),
    [
        ((), ["net"]),
        (["not-in-optimizer"], []),
        (["net"], []),
        (["net.0"], ["net.4"]),
        ("*.4.*", ["net.0"]),
    ],
)
def test_ignore_silences_a_rule_or_a_place(ignore, places):
    trainer = fit(TwoLeftOut(), None, [nnd.WeightDeltaCheck(ignore=ignore)])

    assert [finding.where for finding in alarms(trainer)] == places


def test_the_users_own_callback_replaces_the_suites():
    def half_dead():
        net = mlp()
        net[1].bias.data[:22] = -100
        return Classifier(net)

    lenient = nnd.DeadReLU(nnd.Thresholds(max_dead_fraction=0.9))

    assert told(fit(half_dead(), None, nnd.default_callbacks()), "dead-units")
    assert not told(fit(half_dead(), None, [lenient, *nnd.default_callbacks()]), "dead-units")


def test_an_internal_error_turns_one_check_off_once_and_loudly(monkeypatch, capsys):
    def broken(*args):
        raise ZeroDivisionError("our own bug")

    monkeypatch.setattr(RectifierProbe, "measure", broken)
    with pytest.raises(ZeroDivisionError):
        fit(Classifier(), None, [nnd.DeadReLU()])
    monkeypatch.delenv("NNDEBUG_RAISE_INTERNAL_ERRORS")
    capsys.readouterr()

    trainer = fit(TwoLeftOut(), None, nnd.default_callbacks(preflight=False))

    printed = capsys.readouterr().out
    assert (trainer.global_step, rules(trainer)) == (32, ["not-in-optimizer", "internal-error"])
    assert printed.count("Traceback") == 1
    assert "Not checked: dead-units (turned off after an internal error" in whole_summary(trainer)


def test_the_suite_runs_every_rule_that_applies_to_a_trainer():
    from lightning_nndebug.checks.optimizer.scaler import LOOP_RULES

    covered = {rule.id for callback in nnd.default_callbacks() for rule in callback.rules}

    assert covered == RULES.keys() - {rule.id for rule in LOOP_RULES}
    assert all(set(rule.explains) <= RULES.keys() for rule in RULES.values())
