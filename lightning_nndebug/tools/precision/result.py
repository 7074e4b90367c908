"""Whether the lower of two precisions does harm, and where."""

from dataclasses import dataclass, field
from typing import Any, NamedTuple

from torch import Tensor

from lightning_nndebug.backends.values import MASK_MAGNITUDE
from lightning_nndebug.finding import Finding, Findings, Judged, Verdict
from lightning_nndebug.names import place, spread_evenly
from lightning_nndebug.output.table import Table, Tabulated
from lightning_nndebug.tools.precision.run import Descent

_MOST_ROWS = 12
_CLEAR_FALL = 0.05
_LARGE_ERROR = 0.25
_IN_FLOAT32 = "Compute that part in float32"


@dataclass(frozen=True, repr=False)
class PrecisionComparison(Tabulated, Judged):
    """The run's precision against float32, from the same weights and on the same batch.

    Attributes:
        verdict: ``"fail"`` if precision does harm that float32 does not.
        where: The module or parameter at which the harm begins, if it has a place.
        precision: The one that Lightning really used.
        losses: In that precision, before each step and after the last.
        full_losses: The same in float32.
        output_errors: Per module, the norm of the difference over that of the float32 output.
        gradient_errors: The same per parameter, for the first gradient.
        lost_update: The share of float32's first update that left the weights as they were.
    """

    where: str | None
    precision: str
    losses: list[float]
    full_losses: list[float]
    output_errors: dict[str, float] = field(default_factory=dict)
    gradient_errors: dict[str, float] = field(default_factory=dict)
    lost_update: float | None = None

    @property
    def headline(self) -> str:
        return f"Precision {self.precision}: {self.verdict}; {self.reason}."

    def _tables(self) -> list[Table]:
        losses = list(zip(range(len(self.losses)), self.full_losses, self.losses, strict=False))
        shown = spread_evenly(list(self.output_errors), _MOST_ROWS)
        worst = sorted(self.gradient_errors.items(), key=lambda pair: -pair[1])[:_MOST_ROWS]
        return [
            Table(
                "Loss on one batch",
                ("step", "float32", self.precision),
                losses[:1] + losses[1:][-1:],
            ),
            Table(
                "Outputs, through the model",
                ("module", "relative error"),
                [pair for pair in self.output_errors.items() if pair[0] in (*shown, self.where)],
            ),
            Table("Gradients, the worst first", ("parameter", "relative error"), worst),
        ]


class Outcome(NamedTuple):
    """``seen`` and ``fix`` end without a full stop."""

    verdict: Verdict
    seen: str
    where: str | None = None
    fix: str = ""

    def comparison(self, *measurements: Any) -> PrecisionComparison:
        verdict, seen, where, fix = self
        message = f"The lower precision does harm: {seen}."
        finding = Finding(severity="error", where=where, message=message, fix=fix and f"{fix}.")
        findings = Findings([finding] if verdict == "fail" else [])
        reason = f"{seen}. {fix}" if fix else seen
        return PrecisionComparison(verdict, reason, where, *measurements, findings=findings)


def _errors(low: dict[str, Tensor], full: dict[str, Tensor]) -> dict[str, float]:
    """Infinite where only the lower precision is not finite."""
    errors = {}
    for name, reference in full.items():
        if name in low and low[name].shape == reference.shape:
            counted = reference.abs() < MASK_MAGNITUDE
            gap, size = (low[name] - reference)[counted].norm(), reference[counted].norm()
            errors[name] = float(gap / size if size else gap) if gap.isfinite() else float("inf")
    return errors


def _gradient_errors(low: Descent, full: Descent) -> dict[str, float]:
    # A bias that a normalisation cancels has only rounding for a gradient, in any precision.
    sizes = {name: float(g.square().mean().sqrt()) for name, g in full.gradients.items()}
    floor = 1e-6 * max(sizes.values(), default=0.0)
    errors = _errors(low.gradients, full.gradients).items()
    return {name: error for name, error in errors if sizes[name] > floor or error == float("inf")}


def _lost_shares(low: Descent, full: Descent) -> tuple[float | None, list[str]]:
    """The share of the whole update that was lost, and the tensors that lost most of theirs."""
    parts = {
        name: (float(update[low.updates[name] == 0].abs().sum()), float(update.abs().sum()))
        for name, update in full.updates.items()
        if name in low.updates
    }
    total = sum(whole for _, whole in parts.values())
    share = sum(lost for lost, _ in parts.values()) / total if total > 0 else None
    return share, [name for name, (lost, whole) in parts.items() if lost > whole / 2]


def judge(low: Descent, full: Descent, precision: str) -> PrecisionComparison:
    outputs, gradients = _errors(low.outputs, full.outputs), _gradient_errors(low, full)
    lost, stuck = _lost_shares(low, full)
    outcome = _judge_range(low, full, outputs, gradients)
    outcome = outcome or _judge_rounding(low, full, outputs, lost, stuck)
    if outcome.verdict == "fail" and not full.is_repeatable:
        seen = "the two precisions differ, but so do two runs in float32 with the same seeds"
        outcome = Outcome("inconclusive", seen)
    return outcome.comparison(precision, low.losses, full.losses, outputs, gradients, lost)


def _first_over(errors: dict[str, float], limit: float) -> str | None:
    return next((name for name, error in errors.items() if error >= limit), None)


def _judge_range(
    low: Descent, full: Descent, outputs: dict[str, float], gradients: dict[str, float]
) -> Outcome | None:
    if not full.gradients:
        return Outcome("inconclusive", "the step gives no optimizer a gradient")
    if not (full.is_finite and full.has_finite_gradients):
        seen = "float32 does not stay finite either, so precision is not the cause"
        return Outcome("inconclusive", seen)
    if len(low.losses) == 1:
        where = _first_over(outputs, float("inf"))
        source = f"the output of {where}" if where else "the loss itself"
        seen = f"{source} is the first value that only float32 keeps finite"
        return Outcome("fail", seen, where, _IN_FLOAT32)
    if not low.has_finite_gradients:
        where = _first_over(dict(reversed(gradients.items())), float("inf"))
        seen = f"the gradient of {where} is finite only in float32"
        return Outcome("fail", seen, where, _IN_FLOAT32)
    if not low.is_finite:
        step = len(low.losses) - 1
        seen = f"the loss is not finite after step {step}, and stays finite in float32"
        fix = "Keep the weights and the optimizer in float32, as mixed precision does"
        return Outcome("fail", seen, None, fix)
    return None


def _judge_rounding(
    low: Descent, full: Descent, outputs: dict[str, float], lost: float | None, stuck: list[str]
) -> Outcome:
    course = (
        f"the loss goes from {low.losses[0]:.3g} to {min(low.losses):.3g}, and in float32 from "
        f"{full.losses[0]:.3g} to {min(full.losses):.3g}"
    )
    where = _first_over(outputs, _LARGE_ERROR)
    if lost is not None and lost > 0.5:
        seen = f"{lost:.0%} of the update does not reach the weights; {course}"
        fix = "Keep the weights in float32, as mixed precision does, and scale a float16 loss"
        return Outcome("fail", seen, place(stuck), fix)
    size = abs(full.losses[0])
    learns = full.fall > _CLEAR_FALL * size
    is_slower = learns and low.fall < full.fall / 2
    is_off = abs(low.losses[0] - full.losses[0]) > _LARGE_ERROR * size and where is not None
    # A deep network at initialisation magnifies any rounding, and trains all the same.
    if not (is_slower or is_off) and (learns or where is None):
        return Outcome("pass", f"precision is not the cause: {course}")
    cause = f"the output of {where} is off by {outputs[where]:.0%}; " if where else ""
    if full.is_noisy:
        seen = f"{cause}{course}, but the step draws noise, which differs between dtypes"
        return Outcome("inconclusive", seen)
    if is_slower or is_off:
        return Outcome("fail", cause + course, where, _IN_FLOAT32 if where else "")
    return Outcome("inconclusive", f"{cause}yet {course}", where)
