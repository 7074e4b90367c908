"""The same steps in full precision and in the run's, to tell whether precision is the cause."""

from dataclasses import dataclass, field
from typing import Any, Literal

from torch import Tensor
from torch.nn.parameter import is_lazy

from lightning_nndebug.errors import Unavailable, describe
from lightning_nndebug.loops.arguments import listed
from lightning_nndebug.loops.first_batch import on_first_batch
from lightning_nndebug.loops.trainer_fit import TrainerFit
from lightning_nndebug.names import spread_evenly
from lightning_nndebug.preflight.precision_run import Descent, descend
from lightning_nndebug.preflight.tables import Table, Tabulated
from lightning_nndebug.preflight.trace import fewer_rows
from lightning_nndebug.rules.rule import place
from lightning_nndebug.thresholds import require_positive

Verdict = Literal["pass", "fail", "inconclusive"]
_FULL = ("32-true", "64-true")
_MASKED = 1e30
_CLEAR_FALL = 0.05
_LARGE_ERROR = 0.25
_MOST_ROWS = 12


@dataclass(frozen=True, repr=False)
class PrecisionComparison(Tabulated):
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

    verdict: Verdict
    reason: str
    where: str | None
    precision: str
    losses: list[float]
    full_losses: list[float]
    output_errors: dict[str, float] = field(default_factory=dict)
    gradient_errors: dict[str, float] = field(default_factory=dict)
    lost_update: float | None = None

    @property
    def passed(self) -> bool:
        return self.verdict == "pass"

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


def compare_precision(
    model: Any,
    loader: Any = None,
    datamodule: Any = None,
    *,
    steps: int = 10,
    samples: int = 32,
    **trainer_kwargs: Any,
) -> PrecisionComparison:
    """Train one copy on one batch in float32 and another in the run's precision, and compare.

    Args:
        steps: Optimizer steps in each precision.
        samples: The most samples of the batch to use.
        trainer_kwargs: Settings of the fit to come. They must include its ``precision``, or its
            precision plugin among ``plugins``.

    Example:
        >>> result = compare_precision(model, loader, precision="bf16-mixed")
        >>> result.passed, result.where
    """
    require_positive("steps", steps, whole=True)
    require_positive("samples", samples, whole=True)

    def in_both(fit: TrainerFit, batch: Any) -> PrecisionComparison:
        precision = str(fit.trainer.precision)
        if precision in _FULL:
            raise ValueError(
                f"There is nothing to compare in {precision}. Pass the run's own precision, "
                "such as precision='bf16-mixed'."
            )
        full, batch = on_first_batch(
            lambda full_fit, own_batch: _in_full(full_fit, own_batch, fit, steps, samples),
            model,
            loader,
            datamodule,
            **_full_settings(fit, trainer_kwargs),
        )
        try:
            low = descend(fit, fit.trainer.precision_plugin.convert_input(batch), steps)
        except Unavailable:
            raise
        except Exception as error:  # The user's code, which has just run in float32.
            reason = f"the step runs in float32, and here it raises {describe(error)}"
            return PrecisionComparison("fail", reason.rstrip("."), None, precision, [], full.losses)
        return _compare(low, full, precision)

    return on_first_batch(in_both, model, loader, datamodule, **trainer_kwargs)


def _full_settings(fit: TrainerFit, settings: dict[str, Any]) -> dict[str, Any]:
    plugins = listed(settings.get("plugins"))
    others = [plugin for plugin in plugins if plugin is not fit.trainer.precision_plugin]
    return {**settings, "precision": "32-true", "plugins": others}


def _in_full(
    fit: TrainerFit, batch: Any, other: TrainerFit, steps: int, samples: int
) -> tuple[Descent, Any]:
    """Also gives the other fit these weights, since ``setup`` may have drawn different ones."""
    fit.model.float()
    state = fit.model.state_dict()
    other.model.load_state_dict({k: v for k, v in state.items() if not is_lazy(v)}, strict=False)
    batch = fewer_rows(fit, fit.sandbox(), batch, samples)
    return descend(fit, batch, steps), batch


def _errors(low: dict[str, Tensor], full: dict[str, Tensor]) -> dict[str, float]:
    """Infinite where only the lower precision is not finite."""
    errors = {}
    for name, reference in full.items():
        if name in low and low[name].shape == reference.shape:
            counted = reference.abs() < _MASKED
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


def _compare(low: Descent, full: Descent, precision: str) -> PrecisionComparison:
    outputs, gradients = _errors(low.outputs, full.outputs), _gradient_errors(low, full)
    lost, stuck = _lost_shares(low, full)
    verdict, reason, where = _judge_range(low, full, outputs, gradients) or _judge_rounding(
        low, full, outputs, lost, stuck
    )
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
