"""Trains on the recorded batch until it is clear whether the model can memorise it."""

from collections.abc import Callable
from contextlib import nullcontext, suppress
from dataclasses import dataclass, field
from itertools import pairwise
from math import inf, isfinite
from time import monotonic

import torch

from lightning_nndebug.backends.optimizers import parameters_of
from lightning_nndebug.checks.loss.probes import main_criterion
from lightning_nndebug.checks.preflight.outputs import ReplayedPass, Rows, fewer_rows, trace
from lightning_nndebug.checks.preflight.rehearsal import Rehearsal
from lightning_nndebug.checks.preflight.rules import Overfit
from lightning_nndebug.checks.preflight.training import (
    NeedsAllRows,
    ReplayFit,
    Training,
    own_rates,
    uses_own_optimizers,
)
from lightning_nndebug.core.criteria import guessing_loss
from lightning_nndebug.core.fit import Fit
from lightning_nndebug.core.forward import ForwardPass
from lightning_nndebug.errors import Unavailable
from lightning_nndebug.finding import Finding
from lightning_nndebug.recording.edits import without_dropout
from lightning_nndebug.recording.replay import Replay, require_current
from lightning_nndebug.thresholds import Thresholds

_STRIDE = 4  # Steps between two looks at the pace.
_STUCK_AFTER = 16
_ENOUGH_STEPS = 48
_LOWER_RATE = 0.03
_SECONDS_BETWEEN_STATUS = 5.0
_NO_LEARNING_RATE = "the learning rate is 0"


@dataclass
class _Attempt:
    """One descent from the initial weights.

    Attributes:
        scored_loss: The loss of the weights that gave ``accuracy``.
        ignores_input: Whether those weights give every sample the very same prediction.
    """

    losses: list[float] = field(default_factory=list)
    own_steps: int | None = None  # Steps before the rate was first changed.
    accuracy: float | None = None
    scored_loss: float = inf
    has_gradients: bool = False
    ignores_input: bool = False

    @property
    def best(self) -> float:
        return min(filter(isfinite, self.losses), default=inf)

    @property
    def fall(self) -> float:
        return (self.losses[0] - self.best) / abs(self.losses[0]) if self.losses[0] else 0.0


class OverfitTest:
    """The run's own optimizer first. If that gets nowhere, a lower learning rate, and then Adam.

    A rate meant for fine-tuning would take thousands of steps, so the rate is raised for as long
    as the loss falls smoothly.

    Attributes:
        findings: The exact faults that showed in the first steps.
    """

    def __init__(
        self, fit: Fit, replay: Replay, limits: Thresholds, status: Callable[[str], None]
    ) -> None:
        self.findings: list[Finding] = []
        self._fit, self._replay = fit, replay
        self._limits, self._status = limits, status
        self._said_at = monotonic()
        self._rows = Rows([])
        self._curve: list[float] = []
        self._baseline: float | None = None
        self._majority: float | None = None
        self._reaches_zero = self._rewrites_weights = False

    def run(self) -> Overfit:
        fit, replay = self._fit, self._replay
        if not fit.optimizers:
            raise Unavailable("there is no optimizer")
        if not any(value.any() for _, value in replay.recording.losses):
            raise Unavailable("the loss of the first batch is zero already")
        if (rows := fewer_rows(fit, replay, self._limits.overfit_samples)) is not None:
            with suppress(NeedsAllRows):
                return self._run(rows)
        return self._run(Rows(replay.recording.inputs()))

    def _run(self, rows: Rows) -> Overfit:
        fit = self._fit
        self._rows = rows.edited(without_dropout)
        if not self._read_objective():
            return Overfit("inconclusive", "the step has no single loss that should fall")

        is_own = uses_own_optimizers(fit)
        own = self._descend(inf, with_adam=not is_own, rehearses=True)
        if not isfinite(own.losses[0]):
            return Overfit("inconclusive", "the loss of the first batch is not finite")
        rates = own_rates(fit)
        if rates and not any(rates) and not fit.schedulers():
            return Overfit("fail", _NO_LEARNING_RATE, self._curve, proof=_NO_LEARNING_RATE)

        best = own
        if not self._is_learning(own) and not self.findings:
            lower = self._descend(0.3 / _LOWER_RATE, _LOWER_RATE, with_adam=not is_own)
            best = min(own, lower, key=lambda attempt: attempt.best)
            if not self._is_learning(best) and is_own:
                with_adam = self._descend(inf, with_adam=True)
                best = min(best, with_adam, key=lambda attempt: attempt.best)
        # A rate that had to be raised before it went wrong was not too high to begin with.
        unraised = own.losses[: own.own_steps]
        too_high = not all(loss <= own.losses[0] + 0.1 * abs(own.losses[0]) for loss in unraised)
        # Under manual optimization the step may clip its gradients, which is not replayed.
        too_high &= is_own and not fit.several_passes
        lower_worked = best is not own and self._is_learning(best) and best.fall > 0.5
        overflows = is_own and not all(map(isfinite, unraised))
        lower_worked |= overflows and best is not own and all(map(isfinite, best.losses))
        result = self._judge(best, needed_lower_rate=too_high and lower_worked)
        if overflows:
            result.verdict, result.proof = "inconclusive", None
            result.reason += "; at the run's own learning rate it overflows"
        result.rate = max(rates, default=0.0) if is_own else 0.0
        at_own_rate = own.losses[: (own.own_steps or len(own.losses)) + 1][: 2 * _STRIDE]
        if own.losses[0] and len(at_own_rate) > 1:
            fall = own.losses[0] - min(filter(isfinite, at_own_rate))
            result.own_fall = fall / abs(own.losses[0]) / (len(at_own_rate) - 1)
        return result

    def _trace(self, training: Training | None = None) -> ForwardPass:
        given = {} if training is None else training.stand_ins
        return trace(self._fit, self._replay, self._rows, given=given, must_be_current=False)[0]

    def _read_objective(self) -> bool:
        """False unless one loss drives all optimizers. The recording ends at the first update."""
        losses, optimizers = self._replay.recording.losses, self._fit.optimizers
        if len(losses) != 1 or losses[0][1].numel() != 1:
            return False
        criterion = main_criterion(self._trace())
        if len(optimizers) > 1:
            are_driven = all(any(p.grad is not None for p in parameters_of(o)) for o in optimizers)
            if not (are_driven and criterion is not None and criterion.target_leaves):
                return False
        if criterion is None or criterion.prediction.numel() < criterion.target.numel():
            return True
        mean = guessing_loss(criterion, criterion.target_rows())
        self._baseline = mean and mean * criterion.terms

        labels = criterion.predicted_labels()
        self._reaches_zero = criterion.is_plain and (labels is not None or not criterion.classes)
        if labels is not None and len(labels[1]):
            truth = labels[1].cpu()  # Apple's MPS has no mode.
            self._majority = _accuracy(truth.mode().values.expand_as(truth), truth)
        return True

    def _descend(
        self, ceiling: float, start: float = 1.0, with_adam: bool = False, rehearses: bool = False
    ) -> _Attempt:
        fit, attempt, factor = self._fit, _Attempt(), 1.0
        training = Training(fit, self._replay, self._rows, start, with_adam)
        self._rewrites_weights = training.rewrites_weights
        rehearsal = None
        if rehearses:
            rehearsal = Rehearsal(ReplayFit(fit, training), self._limits, fit.run.ignore)
            rehearsal.monitor.sampler.forward_kind = ReplayedPass
        losses = attempt.losses
        while len(self._curve) < self._limits.overfit_steps or len(losses) < 2:
            batch = self._replay.recording.inputs(self._rows.tensors)
            watcher = rehearsal if rehearsal is not None and rehearsal.is_watching else None
            with watcher.watching(batch) if watcher else nullcontext() as monitor:
                loss = training.step(batch, monitor)
            losses.append(loss.item())
            self._curve.append(losses[-1])
            self._show_progress()
            if len(losses) % _ENOUGH_STEPS == 0:
                self._score(training, attempt)
            if not watcher and (training.stale or self._knows(attempt)):
                break
            if len(losses) > 1 and len(losses) % _STRIDE == 1:
                change = _pace(losses[-_STRIDE - 1 :], factor, ceiling)
                if change != 1:
                    attempt.own_steps = attempt.own_steps or len(losses)
                    factor *= change
                    ceiling = factor if change < 1 else ceiling
                    for group in training.groups:
                        group["lr"] *= change
        if rehearsal is not None:
            rehearsal.stop()
            self.findings = rehearsal.findings
        require_current(training.stale)
        attempt.has_gradients = training.has_gradients
        self._score(training, attempt)
        return attempt

    def _score(self, training: Training, attempt: _Attempt) -> None:
        if not isfinite(attempt.losses[-1]):
            return
        forward = self._trace(training)
        if (criterion := main_criterion(forward)) is not None and not criterion.prediction.is_meta:
            outputs = torch.atleast_1d(criterion.prediction)
            attempt.ignores_input = len(outputs) > 1 and bool((outputs == outputs[0]).all())
            labels = criterion.predicted_labels() if self._majority is not None else None
            attempt.accuracy = _accuracy(*labels) if labels else None
            attempt.scored_loss = forward.losses[0].item()

    def _is_memorised(self, attempt: _Attempt) -> bool:
        target = self._limits.overfit_loss
        if self._baseline and attempt.best > self._baseline:  # However far it has fallen.
            return False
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
        quoted = attempt.best if attempt.accuracy is None else attempt.scored_loss
        reason = f"on one batch the loss went from {attempt.losses[0]:.3g} to {quoted:.3g}"
        reason += f" in {len(attempt.losses)} steps"
        if attempt.accuracy is not None and self._majority is not None:
            reason += f", with {attempt.accuracy:.0%} right"
            reason += f" where the majority class gives {self._majority:.0%}"
        result = Overfit("inconclusive", reason, self._curve, attempt.accuracy, self._majority)
        is_learning = self._is_learning(attempt)
        got_far = (attempt.fall > 0.5 or attempt.accuracy == 1) and attempt.losses[0] > 0
        if needed_lower_rate:
            result.needed_lower_rate = True
            result.reason += ", but only at a lower learning rate than the run's"
        elif self._is_memorised(attempt) or (is_learning and got_far):
            result.verdict = "pass"
        elif not is_learning and attempt.best != 0 and (proof := self._proof(attempt)):
            result.verdict, result.proof = "fail", proof
            result.reason += f", and {proof}"
        return result

    def _proof(self, attempt: _Attempt) -> str | None:
        """Why no number of steps would help. A loss that stays high may only be slow to start."""
        # Such a step, as one that initialises from the first batch, is another the next time.
        if self._rewrites_weights or self._replay.recording.uses_statistics:
            return None
        if not attempt.has_gradients and attempt.fall == 0:
            return "every gradient is zero"
        return "every sample gets the very same prediction" if attempt.ignores_input else None

    def _show_progress(self) -> None:
        if monotonic() - self._said_at > _SECONDS_BETWEEN_STATUS:
            self._said_at = monotonic()
            step, most = len(self._curve), self._limits.overfit_steps
            self._status(f"pre-flight step {step} of at most {most}, loss {self._curve[-1]:.3g}")


def _pace(losses: list[float], factor: float, ceiling: float) -> float:
    """By how much to change the learning rate after these steps."""
    if factor > 1 and losses[-1] > losses[0]:
        return 1 / 3
    is_smooth = all(after <= before for before, after in pairwise(losses))
    fall = (losses[0] - losses[-1]) / abs(losses[0] or 1.0)
    wanted = 10.0 if fall < 0.002 else 3.0 if fall < 0.05 else 1.5 if fall < 0.25 else 1.0
    return min(wanted, ceiling / factor) if is_smooth else 1.0


def _accuracy(predicted: torch.Tensor, labels: torch.Tensor) -> float:
    return (predicted.cpu() == labels.cpu()).float().mean().item()
