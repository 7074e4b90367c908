"""The cases from public reports keep what they have been found to get."""

import pytest

from scorecard.reports.labels import FAIR
from scorecard.reports.registry import REPORTS
from scorecard.reports.scoring import ROUNDS, diagnose, load

pytestmark = pytest.mark.slow


@pytest.mark.parametrize("name", FAIR)
def test_the_mistake_is_named_first_and_the_mended_run_is_silent(name):
    for number in ROUNDS:
        load(number)

    assert diagnose(REPORTS[name], mended=False).verdict == "named"
    assert diagnose(REPORTS[name], mended=True).alarms == []


def test_a_difference_of_energies_that_rises_is_not_blamed_on_the_rate():
    load(1)

    assert diagnose(REPORTS["rbm_recommends_from_the_held_out_items"], mended=True).alarms == []


@pytest.mark.parametrize(
    "name",
    ["curriculum_advances_on_the_latest_reward", "rollouts_joined_by_worker_and_unrolled_by_time"],
)
def test_a_policy_that_gathers_new_rollouts_in_each_epoch_is_silent(name):
    load(7)

    assert diagnose(REPORTS[name], mended=True).alarms == []
