"""A few steps on one batch at each of many learning rates."""

from collections.abc import Iterable
from dataclasses import dataclass
from functools import partial
from math import inf, isfinite
from os import PathLike
from pathlib import Path
from statistics import fmean
from typing import Any

from lightning_nndebug.backends.optimizers import base_rate, groups_with_a_rate
from lightning_nndebug.core.fit import Fit
from lightning_nndebug.finding import paragraphs_html
from lightning_nndebug.integrations.lightning.first_batch import on_first_batch
from lightning_nndebug.output.report.plots import curve_svg
from lightning_nndebug.output.table import Table, Tabulated
from lightning_nndebug.thresholds import require_positive
from lightning_nndebug.tools.blame import owning_up, raise_unless_theirs
from lightning_nndebug.tools.trial import Trial

DEFAULT_RATES = tuple(float(f"{digit}e{power}") for power in range(-7, 2) for digit in (1, 3))[:-1]
_HARMLESS_RATE = 1e-6  # An exception at such a rate is the step's own fault.
_LEAST_FALL = 0.01
_REPEATS = 8  # Their range spans about three standard deviations of any noise.
_BAR_WIDTH = 40


@dataclass(frozen=True, repr=False)
class RateSweep(Tabulated):
    """The loss on one batch after the same number of steps at each learning rate.

    Attributes:
        rates: Those tried, rising. The sweep ends once two in a row have diverged.
        losses: The loss after the last step at each. Infinite if it left the finite numbers.
        start_loss: The loss before any step.
        own_rate: The model's own learning rate, before any scheduler. The largest of several.
        suggestion: The learning rate to start from, or None.
        reason: Why that one, or why there is none.
    """

    rates: list[float]
    losses: list[float]
    start_loss: float
    steps: int
    own_rate: float
    suggestion: float | None
    reason: str

    @property
    def headline(self) -> str:
        advice = "no suggestion" if self.suggestion is None else f"try {self.suggestion:.3g}"
        return f"Learning rate: {advice} (now {self.own_rate:.3g}); {self.reason}."

    def svg(self) -> str:
        """The plot. Losses far above the start are drawn at a ceiling, so that the dip shows."""
        shown = [min(loss, self._ceiling) for loss in self.losses]
        is_cut = shown != self.losses
        label = f"loss, cut at {self._ceiling:.3g}" if is_cut else f"loss after {self.steps} steps"
        return curve_svg(self.rates, shown, "learning rate", label, log_x=True)

    def save_plot(self, path: str | PathLike[str]) -> None:
        """Write the plot to an ``.svg`` file."""
        if Path(path).suffix.lower() != ".svg":
            raise ValueError(f"The plot is an SVG, so path must end in .svg, got {str(path)!r}.")
        Path(path).write_text(self.svg(), encoding="utf-8")

    @property
    def _ceiling(self) -> float:
        return self.start_loss + (abs(self.start_loss) or 1.0) / 2

    def _tables(self) -> list[Table]:
        floor, rows = min(0.0, self.start_loss, *self.losses), []
        for rate, loss in zip(self.rates, self.losses, strict=True):
            height = (min(loss, self._ceiling) - floor) / (self._ceiling - floor)
            note = "diverged" if _has_diverged(self.start_loss, loss) else ""
            note = "suggested" if rate == self.suggestion else note
            rows.append((rate, loss, "#" * round(_BAR_WIDTH * height), note))
        title = f"Loss after {self.steps} steps on one batch, from {self.start_loss:.3g}"
        return [Table(title, ("learning rate", "loss", "", ""), rows)]

    def _repr_html_(self) -> str:
        """The plot takes the place of the bars."""
        (table,) = self._tables()
        rows = [(rate, loss, note) for rate, loss, _, note in table.rows]
        numbers = Table(table.title, ("learning rate", "loss", ""), rows).as_html()
        return paragraphs_html(self.headline) + (self.svg() + numbers if rows else "")


def sweep_learning_rate(
    model: Any,
    loader: Any = None,
    datamodule: Any = None,
    *,
    rates: Iterable[float] = DEFAULT_RATES,
    steps: int = 10,
    samples: int = 32,
    **trainer_kwargs: Any,
) -> RateSweep:
    """Train a fresh copy on one batch at each learning rate, and suggest one.

    Each copy starts from the same weights with the model's own optimizer and clipping, and
    without dropout, weight decay or schedule. Parameter groups keep their ratios.

    Args:
        rates: By default two per decade, from 1e-7 to 10.
        steps: Optimizer steps at each rate.
        samples: The most samples of the batch to use.
        trainer_kwargs: Settings of the fit to come, such as ``precision`` or ``accelerator``.

    Example:
        >>> sweep = sweep_learning_rate(model, loader)
        >>> sweep.suggestion, sweep.save_plot("sweep.svg")
    """
    rates = list(rates)
    if not rates:
        raise ValueError("rates is empty.")
    for rate in rates:
        require_positive("Each rate", rate)
    require_positive("steps", steps, whole=True)
    require_positive("samples", samples, whole=True)
    work = partial(_sweep, sorted(set(map(float, rates))), steps, samples)
    return on_first_batch(work, model, loader, datamodule, **trainer_kwargs)


def _has_diverged(start: float, loss: float) -> bool:
    return loss > start + 2 * abs(start)


@owning_up("sweep_learning_rate")
def _sweep(rates: list[float], steps: int, samples: int, fit: Fit, batch: Any) -> RateSweep:
    own_rate = max(map(base_rate, groups_with_a_rate(fit.optimizers)), default=0.0)
    trial = Trial(fit)
    batch = trial.fewer_rows(batch, samples)
    first = trial.losses(batch)
    # No seed of ours reaches a generator that the step keeps outside the model.
    starts = [sum(first, 0.0), *(sum(trial.losses(batch)) for _ in range(_REPEATS - 1))]
    trial.sandbox.release()
    start, obstacle = starts[0], None
    if not groups_with_a_rate(fit.optimizers):
        obstacle = "no optimizer has a learning rate to set"
    elif not first or (len(first) > 1 and len(fit.optimizers) > 1):
        obstacle = "the step has no single loss that should fall"
    elif not isfinite(start):
        obstacle = "the loss of the first batch is not finite"
    if obstacle:
        return RateSweep([], [], start, steps, own_rate, None, obstacle)
    losses: list[float] = []
    for rate in rates:
        trial = Trial(fit)
        for group in groups_with_a_rate(trial.optimizers):
            group["lr"] = rate * group["lr"] / own_rate if own_rate else rate
        losses.append(_loss_after(trial, batch, steps, rate > _HARMLESS_RATE))
        if len(losses) > 1 and _has_diverged(max(starts), min(losses[-2:])):
            break
    rates = rates[: len(losses)]
    return RateSweep(rates, losses, start, steps, own_rate, *_suggest(rates, losses, starts))


def _loss_after(trial: Trial, batch: Any, steps: int, may_diverge: bool) -> float:
    trial.step(batch)
    try:
        stays_finite = all(isfinite(trial.step(batch)) for _ in range(steps - 1))
        loss = sum(trial.losses(batch)) if stays_finite else inf
    except Exception as error:
        raise_unless_theirs(error, "sweep_learning_rate")
        if not may_diverge:
            raise
        loss = inf  # Many losses and distributions refuse the NaN that a high rate leads to.
    trial.sandbox.release()
    return loss if isfinite(loss) else inf


def _suggest(
    rates: list[float], losses: list[float], starts: list[float]
) -> tuple[float | None, str]:
    best, start, noise = min(losses), fmean(starts), max(starts) - min(starts)
    if noise > _LEAST_FALL * abs(start) and start - best < 2 * noise:
        return None, (
            f"the loss varies by {noise:.2g} with the same weights and seeds, which hides what "
            "a learning rate does"
        )
    if start - best <= _LEAST_FALL * abs(start):
        return None, "no learning rate lowers the loss, so look for the fault elsewhere"
    # One batch bears rates that a stream of batches does not, so stay well below the best.
    pairs = zip(rates, losses, strict=True)
    rate = next(rate for rate, loss in pairs if start - loss >= (start - best) / 2)
    reason = "it is the lowest learning rate that gives half of the best fall"
    if rate == rates[0]:
        reason += ", and lower ones were not tried"
    elif best == losses[-1]:
        reason += ", and the loss still falls at the highest one tried"
    return rate, reason
