"""Whether the run is learning, which decides if an odd measurement is a fault."""

from dataclasses import dataclass
from math import ceil, inf, isfinite
from statistics import fmean, median
from typing import NamedTuple

import numpy as np

from lightning_nndebug.checks.loss.rules import Baseline, Objective
from lightning_nndebug.core.run import Run, Track, last

_PATIENCE = 30
# The loss of fewer samples is so noisy that several steps count as one.
_STEADY_BATCH = 8


@dataclass(frozen=True)
class Progress:
    """The training loss, then and now.

    Attributes:
        start: Its level before training had any effect.
        now: Its level over the latest steps.
        baseline: The loss of the best constant prediction, if known.
        patience: The updates before which a loss that has not fallen says nothing.
    """

    track: Track
    start: float
    now: float
    baseline: float | None
    patience: int

    @property
    def fall(self) -> float:
        """How far the loss has come down, as a share of where it began."""
        return (self.start - self.now) / abs(self.start) if self.start else 0.0

    @property
    def is_stalled(self) -> bool:
        """Whether the model is hardly better than guessing or, failing that, than it began."""
        if self.track.count < self.patience:
            return False
        return self.now > 0.8 * self.baseline if self.baseline else self.fall < 0.1

    @property
    def beats_guessing(self) -> bool:
        """Whether the latest losses are under the baseline by more than their own noise allows."""
        typical = self.track.typical
        losses = [step.loss for step in last(typical, (len(typical) + 1) // 2)]
        margin = 3 * np.std(losses) / len(losses) ** 0.5
        return bool(fmean(losses) + margin < 0.97 * (self.baseline or -inf))

    @property
    def began_trained(self) -> bool:
        """Whether the model beat guessing from the start."""
        return bool(self.baseline and self.start < 0.8 * self.baseline)

    def __str__(self) -> str:
        guess = f" (guessing gives {self.baseline:.3g})" if self.baseline else ""
        return f"the loss went from {self.start:.3g} to {self.now:.3g}{guess}"

    @property
    def evidence(self) -> dict[str, float | None]:
        return {"first_loss": self.start, "loss": self.now, "baseline": self.baseline}


class Learning(NamedTuple):
    """What it takes to tell whether the loss is falling."""

    run: Run
    objective: Objective
    baseline: Baseline

    @property
    def progress(self) -> Progress | None:
        """None without a loss, or where it is not meant to fall: a reward, or a GAN's."""
        tracks = [t for t in self.run.tracks if t.first and isfinite(t.first[0].loss)]
        if len(tracks) != 1 or tracks[0].maximizes:
            return None
        (track,) = tracks
        first = track.first[0].loss
        opening = median(step.loss for step in track.first[:5])
        # A learning rate that is too high lifts the loss from the second step on.
        start = first if opening > first + abs(first) else opening
        objective, baseline = self.objective, self.baseline.loss
        size = self.run.plan.batch_size or _STEADY_BATCH
        pooled = 1 if objective.is_dense else ceil(_STEADY_BATCH / size)
        if pooled > 1:
            start = fmean(step.loss for step in track.first[: 2 * pooled])
        # MoCo's loss is low until its queue of negatives has filled.
        if objective.ranks_candidates and baseline:
            start = max(start, baseline)
        count = min(max(len(track.typical) // 4, 1), 25 * pooled)
        now = fmean(step.loss for step in last(track.typical, count))
        return Progress(track, start, now, baseline, _PATIENCE * pooled) if isfinite(now) else None

    @property
    def stalled(self) -> Progress | None:
        """The progress so far, if it is too little."""
        found = self.progress
        return found if found is not None and found.is_stalled else None


def trend(values: list[float]) -> float:
    """Rank correlation with position: 1 for steady growth, -1 for steady decay, 0 if flat."""
    _, which, counts = np.unique(values, return_inverse=True, return_counts=True)
    if len(counts) < 2:
        return 0.0
    ranks = (counts.cumsum() - (counts - 1) / 2)[which]  # Ties share the mean of their ranks.
    return float(np.corrcoef(ranks, np.arange(len(values)))[0, 1])


def verdict_step(run: Run, least: int, share: float, most: int) -> int:
    """When a slow start stops being an excuse: later in a longer run, sooner at its end."""
    if run.finished:
        return least // 2
    planned = run.plan.steps or 10 * (run.plan.steps_per_epoch or most)
    return min(max(least, round(share * planned)), most)
