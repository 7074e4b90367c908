"""Decides from the same steps in two precisions whether the lower one does harm, and where."""

from torch import Tensor

from lightning_nndebug.backends.values import MASK_MAGNITUDE
from lightning_nndebug.facts.run import Verdict
from lightning_nndebug.rules.rule import place
from lightning_nndebug.tools.precision.result import PrecisionComparison
from lightning_nndebug.tools.precision.run import Descent

_CLEAR_FALL = 0.05
_LARGE_ERROR = 0.25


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
    verdict, reason, where = _judge_range(low, full, outputs, gradients) or _judge_rounding(
        low, full, outputs, lost, stuck
    )
    if verdict == "fail" and not full.is_repeatable:
        verdict, where = "inconclusive", None
        reason = "the two precisions differ, but so do two runs in float32 with the same seeds"
    return PrecisionComparison(
        verdict, reason, where, precision, low.losses, full.losses, outputs, gradients, lost
    )


def _first_over(errors: dict[str, float], limit: float) -> str | None:
    return next((name for name, error in errors.items() if error >= limit), None)


def _judge_range(
    low: Descent, full: Descent, outputs: dict[str, float], gradients: dict[str, float]
) -> tuple[Verdict, str, str | None] | None:
    if not full.gradients:
        return "inconclusive", "the step gives no optimizer a gradient", None
    if not (full.is_finite and full.has_finite_gradients):
        reason = "float32 does not stay finite either, so precision is not the cause"
        return "inconclusive", reason, None
    fix = "Compute that part in float32"
    if len(low.losses) == 1:
        where = _first_over(outputs, float("inf"))
        source = f"the output of {where}" if where else "the loss itself"
        return "fail", f"{source} is the first value that only float32 keeps finite. {fix}", where
    if not low.has_finite_gradients:
        where = _first_over(dict(reversed(gradients.items())), float("inf"))
        return "fail", f"the gradient of {where} is finite only in float32. {fix}", where
    if not low.is_finite:
        reason = (
            f"the loss is not finite after step {len(low.losses) - 1}, and stays finite in "
            "float32. Keep the weights and the optimizer in float32, as mixed precision does"
        )
        return "fail", reason, None
    return None


def _judge_rounding(
    low: Descent, full: Descent, outputs: dict[str, float], lost: float | None, stuck: list[str]
) -> tuple[Verdict, str, str | None]:
    course = (
        f"the loss goes from {low.losses[0]:.3g} to {min(low.losses):.3g}, and in float32 from "
        f"{full.losses[0]:.3g} to {min(full.losses):.3g}"
    )
    where = _first_over(outputs, _LARGE_ERROR)
    if lost is not None and lost > 0.5:
        reason = (
            f"{lost:.0%} of the update does not reach the weights; {course}. Keep the weights in "
            "float32, as mixed precision does, and scale a float16 loss"
        )
        return "fail", reason, place(stuck)
    size = abs(full.losses[0])
    learns = full.fall > _CLEAR_FALL * size
    is_slower = learns and low.fall < full.fall / 2
    is_off = abs(low.losses[0] - full.losses[0]) > _LARGE_ERROR * size and where is not None
    # A deep network at initialisation magnifies any rounding, and trains all the same.
    if not (is_slower or is_off) and (learns or where is None):
        return "pass", f"precision is not the cause: {course}", None
    cause = f"the output of {where} is off by {outputs[where]:.0%}; " if where else ""
    if full.is_noisy:
        reason = f"{cause}{course}, but the step draws noise, which differs between dtypes"
        return "inconclusive", reason, None
    if is_slower or is_off:
        return "fail", cause + course + (". Compute that part in float32" if where else ""), where
    return "inconclusive", f"{cause}yet {course}", where
