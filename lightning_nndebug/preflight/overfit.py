"""Trains a copy on one batch until it is clear whether it can memorise it."""

from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass, field
from itertools import pairwise
from math import inf, isfinite
from time import monotonic
from typing import Any

import torch
from torch import nn
from torchmetrics.functional.classification import multiclass_accuracy

from lightning_nndebug.backends import private
from lightning_nndebug.backends.optimizers import parameters_of
from lightning_nndebug.backends.sandbox import Sandbox, reseed
from lightning_nndebug.errors import Unavailable
from lightning_nndebug.facts.run import Overfit
from lightning_nndebug.finding import Finding
from lightning_nndebug.fit import Fit
from lightning_nndebug.measure.batch import map_tensors
from lightning_nndebug.measure.criteria import guessing_loss
from lightning_nndebug.measure.objective import main_criterion
from lightning_nndebug.measure.schedule import base_rate
from lightning_nndebug.preflight.rehearsal import Rehearsal
from lightning_nndebug.preflight.trace import fewer_rows, trace
from lightning_nndebug.thresholds import Thresholds

_STRIDE = 4  # Steps between two looks at the pace.
_STUCK_AFTER = 16
_ENOUGH_STEPS = 48
_LOWER_RATE = 0.03
_SECONDS_BETWEEN_STATUS = 5.0


def plain_training(sandbox: Sandbox, factor: float = 1.0) -> None:
    """Take dropout, weight decay and the schedule out of the way."""
    for module in sandbox.model.modules():
        if isinstance(module, private.Dropout):
            module.p = 0.0
        elif isinstance(module, nn.MultiheadAttention | nn.RNNBase):
            module.dropout = 0.0
    for optimizer in sandbox.optimizers:
        for group in optimizer.param_groups:
            group["lr"] = group.get("lr") if group.get("lr") is None else base_rate(group) * factor
            if "weight_decay" in group:
                group["weight_decay"] = 0.0


@dataclass
class _Attempt:
    """One descent from the initial weights."""

    losses: list[float] = field(default_factory=list)
    own_steps: int | None = None  # Steps before the rate was first changed.
    accuracy: float | None = None

    @property
    def best(self) -> float:
        return min(filter(isfinite, self.losses), default=inf)

    @property
    def fall(self) -> float:
        return (self.losses[0] - self.best) / abs(self.losses[0]) if self.losses[0] else 0.0


class OverfitTest:
    """The run's own optimizer first. If that gets nowhere, a lower rate, and then Adam.

    A rate meant for fine-tuning would take thousands of steps, so the rate is raised for as long
    as the loss falls smoothly.

    Attributes:
        findings: The exact faults that showed in the copy's first steps.
    """

    def __init__(
        self, fit: Fit, batch: Any, limits: Thresholds, status: Callable[[str], None]
    ) -> None:
        self.findings: list[Finding] = []
        self._fit = fit
        self._batch = batch
        self._limits = limits
        self._status = status
        self._said_at = monotonic()
        self._copies = ExitStack()
        self._curve: list[float] = []
        self._baseline: float | None = None
        self._majority: float | None = None
        self._reaches_zero = self._ignores_input = False

    def run(self) -> Overfit:
        with self._copies:
            return self._run()

    def _run(self) -> Overfit:
        sandbox = self._sandbox()
        self._batch = fewer_rows(self._fit, sandbox, self._batch, self._limits.overfit_samples)
        self._read_objective(sandbox)
        rehearsal = Rehearsal(self._fit, sandbox, self._limits)
        rates = [
            group["lr"] for optimizer in sandbox.optimizers for group in optimizer.param_groups
        ]
        own = self._descend(sandbox, inf, rehearsal)
        self.findings = rehearsal.findings
        if not own.losses:
            return Overfit("inconclusive", "the step has no single loss that should fall")
        if not isfinite(own.losses[0]):
            return Overfit("inconclusive", "the loss of the first batch is not finite")
        if all(rate == 0 for rate in rates) and not self._fit.schedulers():
            return Overfit("fail", "the learning rate is 0", self._curve)
        best = own
        if not self._is_learning(own) and not self.findings:
            lower = self._descend(self._sandbox(_LOWER_RATE), 0.3 / _LOWER_RATE)
            best = min(own, lower, key=lambda attempt: attempt.best)
            if not self._is_learning(best) and not self._fit.several_passes:
                best = min(
                    best,
                    self._descend(self._sandbox(with_adam=True), inf),
                    key=lambda attempt: attempt.best,
                )
        # A rate that had to be raised before it went wrong was not too high to begin with.
        unraised = own.losses[: own.own_steps]
        too_high = not all(loss <= own.losses[0] + 0.1 * abs(own.losses[0]) for loss in unraised)
        result = self._judge(
            best, too_high and best is not own and self._is_learning(best) and best.fall > 0.5
        )
        result.rate = max(rate or 0.0 for rate in rates)
        at_own_rate = own.losses[: (own.own_steps or len(own.losses)) + 1][: 2 * _STRIDE]
        if own.losses[0] and len(at_own_rate) > 1:
            fall = own.losses[0] - min(filter(isfinite, at_own_rate))
            result.own_fall = fall / abs(own.losses[0]) / (len(at_own_rate) - 1)
        return result

    def _sandbox(self, factor: float = 1.0, with_adam: bool = False) -> Sandbox:
        if not self._fit.optimizers:
            raise Unavailable("there is no optimizer")
        self._copies.close()  # One at a time.
        sandbox = self._fit.sandbox()
        self._copies.callback(sandbox.release)
        sandbox.clip_norm = self._fit.history.plan.clip_norm
        if with_adam or isinstance(sandbox.optimizers[0], torch.optim.LBFGS):
            held = parameters_of(sandbox.optimizers[0])
            sandbox.optimizers[0] = torch.optim.Adam(held, 3e-4)
            sandbox.before_update = lambda _: _densify(held)
        plain_training(sandbox, factor)
        return sandbox

    def _read_objective(self, sandbox: Sandbox) -> None:
        criterion = main_criterion(trace(self._fit, sandbox, self._batch)[0])
        if criterion is None or criterion.prediction.numel() < criterion.target.numel():
            return
        mean = guessing_loss(criterion, criterion.target_rows())
        self._baseline = mean and mean * criterion.terms
        outputs = torch.atleast_1d(criterion.prediction)
        # A head that starts at zero also answers alike, but then the loss goes on to fall.
        self._ignores_input = bool((outputs == outputs[0]).all())
        labels = criterion.predicted_labels()
        self._reaches_zero = criterion.is_plain and (labels is not None or not criterion.classes)
        if labels is not None and len(labels[1]):
            self._majority = _accuracy(labels[1].mode().values.expand_as(labels[1]), labels[1])

    def _descend(
        self, sandbox: Sandbox, ceiling: float, rehearsal: Rehearsal | None = None
    ) -> _Attempt:
        attempt, factor = _Attempt(), 1.0
        losses = attempt.losses
        while len(self._curve) < self._limits.overfit_steps or len(losses) < 2:
            reseed(self._fit.device)
            batch = map_tensors(self._batch)
            watched = rehearsal is not None and rehearsal.is_watching
            found = (
                rehearsal.step(batch) if rehearsal and watched else sandbox.run(batch, update=True)
            )
            if len(found) != 1 or found[0].numel() != 1:
                if rehearsal is not None and rehearsal.is_watching:
                    continue
                return _Attempt()
            losses.append(found[0].item())
            self._curve.append(losses[-1])
            self._show_progress()
            if len(losses) % _ENOUGH_STEPS == 0:
                self._score(sandbox, attempt)
            if not watched and self._knows(attempt):
                break
            if len(losses) > 1 and len(losses) % _STRIDE == 1:
                change = _pace(losses[-_STRIDE - 1 :], factor, ceiling)
                if change != 1:
                    attempt.own_steps = attempt.own_steps or len(losses)
                    factor *= change
                    ceiling = factor if change < 1 else ceiling
                    _scale_rates(sandbox, change)
        if rehearsal is not None:
            rehearsal.stop()
        self._score(sandbox, attempt)
        return attempt

    def _score(self, sandbox: Sandbox, attempt: _Attempt) -> None:
        if self._majority is not None and isfinite(attempt.losses[-1]):
            criterion = main_criterion(trace(self._fit, sandbox, self._batch)[0])
            labels = criterion and criterion.predicted_labels()
            attempt.accuracy = _accuracy(*labels) if labels else None

    def _is_memorised(self, attempt: _Attempt) -> bool:
        target = self._limits.overfit_loss
        # A loss that starts near the target says nothing by being under it.
        if self._reaches_zero and 5 * target < attempt.losses[0] < 100 * target:
            return attempt.best < target
        return attempt.fall >= 0.9 and attempt.losses[0] > 0

    def _is_learning(self, attempt: _Attempt) -> bool:
        # Under a frozen head the logits are bounded, and only the accuracy shows the progress.
        if (attempt.accuracy or 0.0) > (self._majority or 0.0) + 0.25:
            return True
        if self._baseline:
            return attempt.best < 0.8 * self._baseline
        return attempt.fall > 0.1

    def _knows(self, attempt: _Attempt) -> bool:
        losses = attempt.losses
        if not isfinite(losses[-1]) or self._is_memorised(attempt):
            return True
        if len(losses) >= _ENOUGH_STEPS and self._is_learning(attempt):
            return True
        earlier = min(losses[:-_STUCK_AFTER], default=inf)
        return attempt.best >= earlier - 1e-3 * abs(earlier) and len(losses) > 1.5 * _STUCK_AFTER

    def _judge(self, attempt: _Attempt, needed_lower_rate: bool) -> Overfit:
        reason = f"on one batch the loss went from {attempt.losses[0]:.3g} to {attempt.best:.3g}"
        reason += f" in {len(attempt.losses)} steps"
        if attempt.accuracy is not None and self._majority is not None:
            reason += f", with {attempt.accuracy:.0%} right"
            reason += f" where the majority class gives {self._majority:.0%}"
        result = Overfit("inconclusive", reason, self._curve, attempt.accuracy, self._majority)
        # Deep models rest at the loss of guessing for a while. Reaching that level and no more
        # is a failure only if the output cannot tell the samples apart.
        level = attempt.best / self._baseline if self._baseline else 0.0
        at_guessing = level > 0.97 and (self._ignores_input or attempt.fall < 0.2 or level > 2)
        at_guessing = at_guessing and not self._is_learning(attempt)
        if needed_lower_rate:
            result.needed_lower_rate = True
            result.reason += ", but only at a lower rate than the run's"
        elif self._is_memorised(attempt) or (
            self._is_learning(attempt)
            and (attempt.fall > 0.5 or attempt.accuracy == 1)
            and attempt.losses[0] > 0
        ):
            result.verdict = "pass"
        elif (at_guessing or (attempt.fall == 0 and attempt.best != 0)) and len(
            self._curve
        ) > 2 * _STUCK_AFTER:
            result.verdict = "fail"
            result.reason += ", no better than guessing" if at_guessing else ""
        return result

    def _show_progress(self) -> None:
        if monotonic() - self._said_at > _SECONDS_BETWEEN_STATUS:
            self._said_at = monotonic()
            most = self._limits.overfit_steps
            self._status(
                f"pre-flight step {len(self._curve)} of at most {most}, loss {self._curve[-1]:.3g}"
            )


def _pace(losses: list[float], factor: float, ceiling: float) -> float:
    """By how much to change the rate after these steps."""
    if factor > 1 and losses[-1] > losses[0]:
        return 1 / 3
    is_smooth = all(after <= before for before, after in pairwise(losses))
    fall = (losses[0] - losses[-1]) / abs(losses[0] or 1.0)
    wanted = 10.0 if fall < 0.002 else 3.0 if fall < 0.05 else 1.5 if fall < 0.25 else 1.0
    return min(wanted, ceiling / factor) if is_smooth else 1.0


def _scale_rates(sandbox: Sandbox, change: float) -> None:
    for optimizer in sandbox.optimizers:
        for group in optimizer.param_groups:
            group["lr"] = group["lr"] and group["lr"] * change


def _densify(parameters: list[nn.Parameter]) -> None:
    for parameter in parameters:
        if parameter.grad is not None and parameter.grad.is_sparse:
            parameter.grad = parameter.grad.to_dense()


def _accuracy(predicted: torch.Tensor, labels: torch.Tensor) -> float:
    classes = max(int(predicted.max()), int(labels.max()), 1) + 1
    return multiclass_accuracy(
        predicted, labels, classes, average="micro", validate_args=False
    ).item()
