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
