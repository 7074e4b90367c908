"""The same steps in full precision and in the run's, to tell whether precision is the cause."""

from typing import Any

from torch.nn.parameter import is_lazy

from lightning_nndebug.errors import Unavailable, describe
from lightning_nndebug.loops.arguments import listed
from lightning_nndebug.loops.first_batch import on_first_batch
from lightning_nndebug.loops.trainer_fit import TrainerFit
from lightning_nndebug.preflight.precision_result import PrecisionComparison
from lightning_nndebug.preflight.precision_run import Descent, descend
from lightning_nndebug.preflight.precision_verdict import judge
from lightning_nndebug.preflight.trace import fewer_rows
from lightning_nndebug.thresholds import require_positive

_FULL = ("32-true", "64-true")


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
        return judge(low, full, precision)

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
