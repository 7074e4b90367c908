"""Whether the run is learning, which decides if an odd measurement is a fault.

A gain is the share of the loss of guessing that the model saves. It is bounded in two ways: from
the loss curve, and from replays in which the outputs change places.
"""

from bisect import bisect_left, bisect_right
from collections.abc import Iterable
from dataclasses import dataclass
from functools import cached_property
from math import inf, isfinite, isnan
from statistics import correlation, fmean, median
from typing import NamedTuple

from lightning_nndebug.checks.loss.rules import Baseline, Exchanges, Objective
from lightning_nndebug.checks.loss.sequential import BLOCKS, Bounds, bounds
from lightning_nndebug.core.run import FIRST_STEPS, Run, Step, Track, last
from lightning_nndebug.finding import Severity

# A run that gains less has learned nothing of use. A noisy task that gains a tenth has.
LEAST_GAIN = 0.05
# So much needs no test: to believe it wrongly only keeps us silent.
PLAIN_GAIN = 0.2
# Times the loss of outputs at zero: the very first step, and the next few. A trained model that is
# sure and wrong on new data stays under the first.
_BAD_START, _BAD_OPENING = 10.0, 1.5
# One outlier must not widen the bounds. Raising a gain to this can only hide harm.
_LOWEST_GAIN = -2.0
# An opening plateau is an excuse for a share of the planned run, within these steps. A run that
# leaves it after the larger share learns little. One that is stopped after the smaller has had
# its chance.
_PATIENCE = 30, 1000
_SHARE_WHILE_RUNNING, _SHARE_ONCE_OVER = 0.8, 0.5
_EPOCHS_OF_AN_OPEN_RUN = 10
_OPENING_OF_A_LONG_RUN = 0.1
_FAR_AHEAD = 0.5
_STILL_FALLING = LEAST_GAIN / 2  # In a quarter of the run.
# So many replays in a row that gain so much. Chance seldom does that.
_EVIDENT = (1, PLAIN_GAIN), (4, LEAST_GAIN), (6, 0.0)
RISE = 2.0  # The factor by which a loss that has clearly gone up is over its start.
# The steps whose median is the start, and the most whose mean is the present level.
_STARTING_STEPS, _LATEST_STEPS = 5, 25


def planned_steps(run: Run) -> int:
    """The most that the run will take, or a guess where it has no end."""
    plan = run.plan
    # A loader without a length shows it when its first epoch ends.
    epoch = plan.steps_per_epoch or (run.age // run.epochs if run.epochs else _PATIENCE[1])
    return plan.most_steps or plan.steps or (plan.epochs or _EPOCHS_OF_AN_OPEN_RUN) * epoch


def patience(run: Run, is_over: bool) -> int:
    """The steps before which a run that has not learned proves nothing."""
    least, most = _PATIENCE
    share = _SHARE_ONCE_OVER if is_over else _SHARE_WHILE_RUNNING
    return min(max(least, int(share * planned_steps(run))), most)


def has_run_its_course(run: Run) -> bool:
    """Whether the fit is over, and was not stopped so early that a later phase may be missing."""
    return run.finished and run.age >= _SHARE_ONCE_OVER * planned_steps(run)


def is_past_doubt(run: Run, track: Track) -> bool:
    """For a verdict that rests on the curve alone, which the run may disprove up to its end."""
    if run.finished:
        return track.count >= patience(run, is_over=True)
    return track.count >= max(_PATIENCE[1], _OPENING_OF_A_LONG_RUN * planned_steps(run))


@dataclass(frozen=True)
class Progress:
    """The training loss, then and now.

    Attributes:
        start: Its level before training had any effect.
        now: Its level over the latest steps.
        baseline: The loss of the best constant prediction, if known.
        at_zero: That of outputs at zero, which is where a sound model starts.
    """

    run: Run
    track: Track
    start: float
    now: float
    baseline: float | None
    exchanges: Exchanges
    has_fixed_targets: bool
    at_zero: float = 0.0

    @property
    def fall(self) -> float:
        """How far the loss has come down, as a share of where it began."""
        return (self.start - self.now) / abs(self.start) if self.start else 0.0

    @property
    def should_fall(self) -> bool:
        return self.has_fixed_targets and not self.exchanges.is_policy_gradient

    @property
    def began_trained(self) -> bool:
        """Whether the model beat guessing from the start."""
        return bool(self.baseline and self.start < (1 - PLAIN_GAIN) * self.baseline)

    def _gains(self, steps: Iterable[Step], level: float | None = None) -> list[float]:
        """By default over guessing or, where that is not known, over the untrained model."""
        level = level or self.baseline or (0.0 if self.run.resumed else self.start)
        if not (level and self.has_fixed_targets):
            return []
        losses = (step.loss for step in steps if step.is_typical and isfinite(step.loss))
        return [max((level - loss) / abs(level), _LOWEST_GAIN) for loss in losses]

    @cached_property
    def _latter_half(self) -> list[float]:
        return self._gains(last(self.track.recent, self.track.count // 2))

    @cached_property
    def by_curve(self) -> Bounds:
        return bounds(self._latter_half)

    @cached_property
    def by_replay(self) -> Bounds:
        return bounds([exchange.gain for exchange in self.exchanges.latest])

    @property
    def uses_its_input(self) -> bool:
        """Whether each output fits its own sample better than another, by however little."""
        latest = self.exchanges.latest
        if not latest or self.now > latest[-1].guess:  # What was seen then has been lost.
            return self.by_replay.low > 0
        gains = [exchange.gain for exchange in latest]
        return any(len(gains) >= count and min(gains[-count:]) > gain for count, gain in _EVIDENT)

    @property
    def is_learning(self) -> bool:
        """Whether the model is known to beat guessing. It may be neither that nor stuck."""
        if self.is_stuck:
            return False
        if self.baseline:
            return self.by_curve.low > 0 or self.by_curve.mean > PLAIN_GAIN
        return self.uses_its_input if self.exchanges.latest else self.by_curve.low > 0

    @property
    def had_its_chance(self) -> bool:
        return self.track.count >= patience(self.run, self.run.finished)

    def will_gain_under(self, gain: float) -> bool:
        """Whether the run has had its chance, gains less, and will at its pace end with less."""
        if not (self.had_its_chance and self.should_fall):
            return False
        # Neighbours in an unshuffled series are alike, and the model may be good at all of them.
        is_far_ahead = self.baseline and self.by_curve.mean > _FAR_AHEAD
        proof = self.by_replay
        if proof.high >= gain or self.uses_its_input or is_far_ahead:
            # A loss that stays where it began may have begun at its best.
            if not self.baseline and self.exchanges.latest and proof.high >= gain:
                return False
            proof = self.by_curve
        elif not self.baseline and self._seems_to_fall:
            return False  # It is still learning the average, which comes before the rest.
        return proof.high < gain and proof.mean + self._yet_to_gain() < gain

    @cached_property
    def _pace(self) -> Bounds:
        """The gain from the third quarter of the run so far to the fourth."""
        gains, half = self._latter_half, len(self._latter_half) // 2
        return bounds([b - a for a, b in zip(gains[:half], gains[half:], strict=False)])

    @property
    def _seems_to_fall(self) -> bool:
        """Half of the usual margin will do, since to believe it wrongly only keeps us silent."""
        return self._pace.mean > _STILL_FALLING and self._pace.mean + self._pace.low > 0

    def _yet_to_gain(self) -> float:
        """At the least pace that the run has shown of late."""
        steps_left = max(planned_steps(self.run) - self.track.count, 0)
        return max(self._pace.low, 0.0) * steps_left / max(len(self._latter_half) // 2, 1)

    @property
    def is_stuck(self) -> bool:
        """The harm that turns a heuristic into a warning."""
        return self.will_gain_under(LEAST_GAIN)

    @property
    def began_badly(self) -> bool:
        """Whether the first steps, from the very first, were far worse than a neutral output."""
        if not self.baseline:
            return False
        neutral, opening = max(self.baseline, self.at_zero), self.track.first[:BLOCKS]
        is_lasting = bounds(self._gains(opening, _BAD_OPENING * neutral)).high < 0
        return is_lasting and opening[0].loss > _BAD_START * neutral

    def risen(self, factor: float) -> float:
        """The level that many times as high as the start, or as guessing if that is worse."""
        level = max(self.start, self.baseline or self.start)
        return level + (factor - 1) * abs(level)

    def stays_over(self, level: float, steps: int) -> bool:
        """Whether the latest steps prove the loss to be over this level."""
        return bounds(self._gains(last(self.track.recent, steps), level)).high < 0

    @property
    def guess(self) -> float | None:
        replayed = [exchange.guess for exchange in self.exchanges.latest]
        return self.baseline or (fmean(replayed) if replayed else None)

    def __str__(self) -> str:
        guess = f" (guessing gives {self.guess:.3g})" if self.guess else ""
        return f"the loss went from {self.start:.3g} to {self.now:.3g}{guess}"

    @property
    def evidence(self) -> dict[str, float | None]:
        return {"first_loss": self.start, "loss": self.now, "baseline": self.guess}


class Learning(NamedTuple):
    """What it takes to tell whether the run is learning."""

    run: Run
    objective: Objective
    baseline: Baseline
    exchanges: Exchanges

    @property
    def progress(self) -> Progress | None:
        """None without a loss, or where it is not meant to fall: a reward, or a GAN's."""
        tracks = [t for t in self.run.tracks if t.first and isfinite(t.first[0].loss)]
        if len(tracks) != 1 or tracks[0].maximizes:
            return None
        (track,) = tracks
        first = track.first[0].loss
        opening = median(step.loss for step in track.first[:_STARTING_STEPS])
        # A learning rate that is too high lifts the loss from the second step on.
        start = first if opening > first + abs(first) else opening
        objective, baseline = self.objective, self.baseline.loss
        # MoCo's loss is low until its queue of negatives has filled.
        if objective.ranks_candidates and baseline:
            start = max(start, baseline)
        count = min(max(len(track.typical) * _LATEST_STEPS // FIRST_STEPS, 1), _LATEST_STEPS)
        now = fmean(step.loss for step in last(track.typical, count))
        if not isfinite(now):
            return None
        is_fixed = not (objective.has_moving_targets or self.exchanges.has_moving_targets)
        at_zero = self.baseline.at_zero
        return Progress(self.run, track, start, now, baseline, self.exchanges, is_fixed, at_zero)

    @property
    def stuck(self) -> Progress | None:
        """The progress so far, if it is proved to be too little."""
        found = self.progress
        return found if found is not None and found.is_stuck else None

    def earned(self, message: str) -> tuple[Severity, str]:
        """For a heuristic on how a model starts: a warning that names the harm, or information."""
        loss = self.progress
        # What blew up after a sound start is not the start's doing.
        if loss and (loss.began_badly or loss.is_stuck) and loss.now < loss.risen(RISE):
            return "warning", f"{message} Meanwhile {loss}."
        return "info", message


def trend(values: list[float]) -> float:
    """Rank correlation with position: 1 for steady growth, -1 for steady decay, 0 if flat."""
    values = [inf if isnan(value) else value for value in values]
    ordered = sorted(values)
    if len(set(ordered)) < 2:
        return 0.0
    # Ties share the mean of their ranks.
    ranks = [bisect_left(ordered, value) + bisect_right(ordered, value) for value in values]
    return correlation(ranks, range(len(values)))
