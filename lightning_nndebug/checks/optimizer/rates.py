"""What can be wrong with the course of a learning rate, whether it is foreseen or was used."""

from dataclasses import dataclass
from itertools import pairwise
from math import inf, isclose
from typing import NamedTuple

from lightning_nndebug.core.run import Plan

PER_STEP = 'Return the scheduler as {"scheduler": ..., "interval": "step"}.'
PER_EPOCH = 'Step it with "interval": "epoch", or count its milestones in steps.'
# Long recipes warm up for 40 epochs. A longer warm-up was counted in steps.
LONGEST_WARM_UP_EPOCHS = 50
# A shorter run may be a trial of a schedule that was written for the real one.
_TRIAL_STEPS = 1000
# Just under a hundredth, which is where two ordinary tenfold decays end.
NEGLIGIBLE_SHARE = 0.0099
# A rate that is gone within these epochs, or this share of the steps, had its units confused.
_FEW_EPOCHS, _EARLY_SHARE = 3, 0.1
# That takes staying away for far longer than it was there, which no cycle does.
_ABSENCE = 4
_STEPS_FOR_A_COURSE = 20
# No factor that is meant as one stays so low, and few learning rates are higher.
_HIGHEST_RATE_AS_FACTOR = 0.02
# People give the optimizer a rate of about 1 so that their function can return the rate itself.
_PLACEHOLDER_RATE = 0.5
_HALF = 0.5
_SAME_INCREMENT = 0.01


class Fault(NamedTuple):
    """One thing that is wrong with one scheduler.

    Attributes:
        aspect: Faults with the same one are cause and effect, so that only the first is told.
        is_certain: False if sound runs have it too, so that a warning takes harm.
    """

    aspect: str
    what: str
    fix: str
    is_certain: bool = True


@dataclass
class Course:
    """The learning rates of a run's first ``length`` steps.

    Attributes:
        rates: By the step from which each holds, in order. There may be gaps.
        given: The rate that the optimizer was given.
        beyond: What the scheduler would set in a longer run, if that is known.
    """

    plan: Plan
    rates: dict[int, float]
    length: int
    given: float
    is_per_epoch: bool
    is_foreseen: bool = False
    beyond: tuple[float, ...] = ()

    def __post_init__(self) -> None:
        self.peak = max(self.rates.values())
        self.seen = min(self.length / (self.plan.most_steps or inf), 1.0)

    def faults(self) -> list[Fault]:
        return list(filter(None, (self._warm_up() or self._too_low(), self._decay())))

    def _warm_up(self) -> Fault | None:
        ahead = [*self.rates.values(), *self.beyond]
        levels = list(dict.fromkeys(self.rates.values()))
        rises = all(a <= b for a, b in pairwise(self.rates.values())) and max(ahead) > ahead[0]
        if not rises or self.peak >= _HALF * self.given:
            return None
        what = (
            f"never finishes its warm-up: the learning rate reaches {self.peak:.3g} of "
            f"{self.given:.3g}"
        )
        if self.is_per_epoch and self._counts_steps(ahead, levels):
            fix = PER_STEP if self.is_foreseen else f"Advance the warm-up at every step. {PER_STEP}"
            return Fault("pace", f"moves once per epoch and {what}", fix)
        has_ended = len(ahead) > len(levels) and ahead[int(len(ahead) * _HALF)] == ahead[-1]
        if has_ended or self.seen <= _HALF or self.peak >= _HALF * self.given * self.seen:
            return None
        is_long = not self.is_per_epoch and (self.plan.most_steps or 0) >= _TRIAL_STEPS
        still_rises = ahead[-1] > ahead[-2]
        fix = "Unless this is a trial, shorten the warm-up to a tenth of the run."
        return Fault("pace", what, fix, is_long and still_rises)

    def _counts_steps(self, ahead: list[float], levels: list[float]) -> bool:
        """Whether a warm-up that moves once per epoch is too long to have been meant so."""
        if self.is_foreseen:
            return ahead.index(max(ahead)) >= LONGEST_WARM_UP_EPOCHS
        # Only a straight line can be drawn further.
        rises = [b - a for a, b in pairwise(levels)]
        if not rises[1:] or not isclose(min(rises), max(rises), rel_tol=_SAME_INCREMENT):
            return False
        epochs = (self.given - levels[0]) / rises[0]
        planned = (len(levels) / self.seen) if self.seen else LONGEST_WARM_UP_EPOCHS
        return epochs > max(LONGEST_WARM_UP_EPOCHS, planned / _HALF)

    def _too_low(self) -> Fault | None:
        rates = [*self.rates.values(), *self.beyond]
        peak = max(rates)
        is_past_its_peak = self.seen == 1 or (self.is_foreseen and rates[-1] < peak)
        is_low = 0 < peak < _HIGHEST_RATE_AS_FACTOR * self.given and self.given < _PLACEHOLDER_RATE
        if not (is_past_its_peak and is_low):
            return None
        return Fault(
            "pace",
            f"never lets the learning rate over {peak:.3g}, although the optimizer was given "
            f"{self.given:.3g}",
            "Return a factor of about 1, which is multiplied by the optimizer's learning rate.",
            self.is_foreseen and rates[-1] < peak,
        )

    def _decay(self) -> Fault | None:
        plan, least = self.plan, NEGLIGIBLE_SHARE * self.peak
        last_alive = max(step for step, rate in self.rates.items() if rate >= least)
        gone = next((step for step in self.rates if step > last_alive), None)
        if gone is None or self.length < _STEPS_FOR_A_COURSE:
            return None
        early = _FEW_EPOCHS * (plan.steps_per_epoch or 0)
        if not self.is_per_epoch:
            # With no end in sight, what the track holds at its start is early enough.
            early = max(early, int(_EARLY_SHARE * (plan.steps or 0))) or _TRIAL_STEPS
        is_certain = gone <= early and self.length >= _ABSENCE * gone
        if not is_certain and self.length - gone <= _HALF * (plan.steps or inf):
            return None
        return Fault(
            "decay",
            f"holds the learning rate under 1% of its peak ({self.peak:.3g}) from step {gone} on",
            "Decay more slowly or less often." if self.is_per_epoch else PER_EPOCH,
            is_certain,
        )
