"""The same steps in full precision and in the run's, to tell whether precision is the cause."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.parameter import is_lazy

from lightning_nndebug.backends.batch import digest
from lightning_nndebug.backends.values import is_ordinary
from lightning_nndebug.errors import Unavailable, describe
from lightning_nndebug.integrations.lightning.first_batch import on_first_batch
from lightning_nndebug.integrations.lightning.fit import TrainerFit
from lightning_nndebug.thresholds import listed, require_positive
from lightning_nndebug.tools.blame import owning_up, raise_unless_theirs
from lightning_nndebug.tools.precision.result import Outcome, PrecisionComparison, judge
from lightning_nndebug.tools.precision.run import Descent, descend, descend_twice
from lightning_nndebug.tools.trial import Trial, convert_weights, is_quantized_layer

_TOOL = "compare_precision"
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
        return _in_low(fit, batch, full, steps)

    return on_first_batch(in_both, model, loader, datamodule, **trainer_kwargs)


@owning_up(_TOOL)
def _in_low(fit: TrainerFit, batch: Any, full: Descent, steps: int) -> PrecisionComparison:
    precision = str(fit.trainer.precision)
    try:
        low = descend(fit, fit.trainer.precision_plugin.convert_input(batch), steps)
    except Exception as error:  # The user's code, which has just run in float32.
        raise_unless_theirs(error, _TOOL)
        reason = f"the step runs in float32, and here it raises {describe(error)}"
        return Outcome("fail", reason.rstrip(".")).comparison(precision, [], full.losses)
    return judge(low, full, precision)


def _full_settings(fit: TrainerFit, settings: dict[str, Any]) -> dict[str, Any]:
    plugins = listed(settings.get("plugins"))
    others = [plugin for plugin in plugins if plugin is not fit.trainer.precision_plugin]
    return {**settings, "precision": "32-true", "plugins": others}


@owning_up(_TOOL)
def _in_full(
    fit: TrainerFit, batch: Any, other: TrainerFit, steps: int, samples: int
) -> tuple[Descent, Any]:
    """Also gives the other fit these weights, since ``setup`` may have drawn different ones."""
    convert_weights(fit.model, torch.float32)
    _give_weights(fit.model, other.model)
    batch = Trial(fit, plain=False).fewer_rows(batch, samples)
    return descend_twice(fit, batch, steps), batch


def _give_weights(source: nn.Module, target: nn.Module) -> None:
    state, own = source.state_dict(keep_vars=True), target.state_dict(keep_vars=True)
    for name, value in state.items():
        if not isinstance(value, Tensor) or is_lazy(value) or is_ordinary(value) or name not in own:
            continue
        # Few of these kinds can be loaded. One that the lower precision has rounded must differ.
        if own[name].dtype == value.dtype and digest(own[name]) != digest(value):
            raise Unavailable(f"each setup gives {name} other values, which cannot be loaded")
    if any(map(is_quantized_layer, target.modules())):  # These insist on a whole state dict.
        theirs = dict((*target.named_parameters(), *target.named_buffers()))
        for name, value in (*source.named_parameters(), *source.named_buffers()):
            if name in theirs and not is_lazy(value) and is_ordinary(value):
                theirs[name].detach().copy_(value.detach())
        return
    loadable = {
        name: value
        for name, value in state.items()
        if not isinstance(value, Tensor) or (not is_lazy(value) and is_ordinary(value))
    }
    target.load_state_dict(loadable, strict=False)
