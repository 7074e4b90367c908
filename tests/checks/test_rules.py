"""Rules on plain numbers, where a real fit would take too long or depend on the clock."""

import random

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy.stats import spearmanr

from lightning_nndebug import Finding, Thresholds
from lightning_nndebug.checks.causes import RULES
from lightning_nndebug.checks.loss.learning import trend
from lightning_nndebug.checks.loss.rules import Baseline
from lightning_nndebug.checks.optimizer.schedule import Schedule, Schedules
from lightning_nndebug.core.diagnosis import fold
from lightning_nndebug.core.facts import Facts
from lightning_nndebug.core.run import CURVE_POINTS, Plan, Run, Step, Track
from lightning_nndebug.finding import SEVERITIES


def facts_of(losses, norm=1.0, baseline=None, adaptive=True, **fields):
    fields.setdefault("plan", Plan(steps=len(losses)))
    run = Run(tracks=[Track("SGD", adaptive)], age=len(losses), **fields)
    for step, loss in enumerate(losses):
        run.tracks[0].add(Step(step, loss, norm, 0.1))
    return Facts(run, Baseline(baseline))


def judge(rule_id, facts):
    return next(iter(RULES[rule_id].judge(facts, Thresholds())), None)


def noisy(levels, spread=0.1):
    noise = random.Random(0)
    return [level * noise.lognormvariate(0, spread) for level in levels]


@pytest.mark.parametrize(
    ("rule_id", "losses", "fires"),
    [
        ("loss-diverges", noisy([2.0 * 1.02**i for i in range(120)]), True),
        ("loss-diverges", noisy([2.0] * 20 + [0.3] * 100 + [2.3] * 60), True),
        ("loss-diverges", noisy([2.0] * 20 + [0.3] * 100 + [9.0] * 8 + [0.3] * 40), False),
        ("loss-diverges", noisy([2.0 * 0.99**i for i in range(200)], 0.8), False),
        ("loss-oscillates", noisy([2.0, 3.0] * 50, 0.02), True),
        ("loss-oscillates", noisy([2.3] * 100, 0.5), False),
        ("loss-oscillates", noisy([2.3] * 10 + [0.1, 0.5] * 50), False),
    ],
)
def test_the_course_of_the_loss(rule_id, losses, fires):
    assert (judge(rule_id, facts_of(losses, baseline=2.3)) is not None) == fires


@pytest.mark.parametrize(
    ("norm", "adaptive", "final_loss", "severity"),
    [
        (50.0, False, 2.3, "warning"),
        (50.0, True, 2.3, None),
        (1e6, True, 2.3, "warning"),
        (3.0, False, 0.5, None),
        (50.0, False, 0.5, "info"),
        (0.5, False, 2.3, None),
    ],
)
def test_clipping_is_an_alarm_only_where_it_starves_the_run(norm, adaptive, final_loss, severity):
    facts = facts_of(
        [2.3] * 10 + [final_loss] * 90, norm, 2.3, adaptive, plan=Plan(100, clip_norm=1.0)
    )

    assert getattr(judge("constant-clipping", facts), "severity", None) == severity


@pytest.mark.parametrize(
    ("timings", "fires"),
    [
        pytest.param([(0.2, 0.1)] * 100, True, id="slow-loader"),
        pytest.param([(1.0, 0.1), *[(0.0, 0.1)] * 3] * 25, True, id="four-slow-workers"),
        pytest.param([(60.0, 0.1), *[(0.001, 0.1)] * 49] * 2, False, id="checkpoints"),
        pytest.param([(0.002, 0.0005)] * 100, False, id="tiny-model"),
    ],
)
def test_waiting_for_data(timings, fires):
    facts = Facts()
    facts[Run].timings.extend(timings)

    assert (judge("data-wait", facts) is not None) == fires


@pytest.mark.parametrize(("planned", "fires"), [(300, True), (100_000, False)])
def test_a_long_run_may_start_slowly(planned, fires):
    facts = facts_of(noisy([2.3] * 200, 0.02), baseline=2.3, plan=Plan(planned), finished=True)

    assert (judge("labels-unrelated", facts) is not None) == fires


def test_the_curve_of_a_long_run_is_bounded_and_spans_it():
    track = facts_of([1 / (step + 1) for step in range(50_000)])[Run].tracks[0]

    assert CURVE_POINTS / 2 <= len(track.curve) < CURVE_POINTS
    assert (track.curve[0].step < 1000, track.curve[-1].step > 49_000) == (True, True)


@pytest.mark.parametrize("values", [[1, 2, 3, 4], [3, 1, 2, 0], [1, 1, 1, 1, 2], [2, 2, 1, 1, 1]])
def test_the_trend_is_spearmans_correlation_also_with_ties(values):
    assert trend(values) == pytest.approx(spearmanr(values, range(len(values))).statistic)


@pytest.mark.parametrize(
    ("monitored", "fires"), [([0.5] * 8, False), ([0.5] * 7 + [0.6], False), (range(8), True)]
)
def test_only_a_metric_that_rises_calls_for_another_plateau_mode(monitored, fires):
    schedule = Schedule("ReduceLROnPlateau", "epoch", 0.1, 0)
    schedule.mode, schedule.monitor, schedule.monitored = "min", "score", list(monitored)
    facts = facts_of([2.0 * 0.97**i for i in range(100)])
    facts.put(Schedules([schedule]))

    assert (judge("lr-schedule", facts) is not None) == fires


findings = st.lists(
    st.builds(
        Finding,
        rule=st.sampled_from(list(RULES)),
        severity=st.sampled_from(["info", "warning", "error"]),
        derived=st.booleans(),
        message=st.just(""),
        fix=st.just(""),
    ),
    max_size=8,
    unique_by=lambda finding: finding.rule,
)


@settings(max_examples=200, derandomize=True, deadline=None)
@given(findings, st.randoms(use_true_random=False))
def test_folding_loses_nothing_and_ignores_the_order_of_discovery(found, order):
    causes = fold(found, RULES)

    kept = [finding.rule for cause in causes for finding in (cause, *cause.symptoms)]
    assert sorted(kept) == sorted(finding.rule for finding in found)
    assert all(cause.is_alarm for cause in causes if cause.symptoms)
    gravity = SEVERITIES.index
    assert all(gravity(c.severity) >= gravity(s.severity) for c in causes for s in c.symptoms)
    assert fold(order.sample(found, len(found)), RULES) == causes
