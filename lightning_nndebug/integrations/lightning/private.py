"""The private names of Lightning and of torchmetrics, in one place."""

from operator import attrgetter
from typing import Any

from torch import Tensor

_LOGGED_VALUES = attrgetter(
    "fit_loop.epoch_loop._results",
    "_evaluation_loop._results",
    "_logger_connector._callback_metrics",
)


def toggled_off(module: Any) -> dict[Tensor, bool]:
    """The parameters that ``toggle_optimizer`` has frozen for now, each with its true flag."""
    return module._param_requires_grad_state


def logged_metrics(trainer: Any) -> dict[str, Any]:
    """``callback_metrics`` as they stand. That property may compute and reduce them."""
    return trainer._logger_connector._callback_metrics


def attach(module: Any, trainer: Any) -> None:
    """Give this one module a trainer, which need not be a real one."""
    vars(module)["_trainer"] = trainer


def forget_compilation(module: Any) -> None:
    """Make Lightning treat a copy of a compiled module as the plain one that it is."""
    vars(module)["_compiler_ctx"] = None


def logger_step(trainer: Any) -> int:
    """The x axis of ``self.log``. ``global_step`` runs ahead of it with several optimizers."""
    return trainer.fit_loop.epoch_loop._batches_that_stepped


def ends_window(trainer: Any) -> bool:
    """Whether Lightning asked for a step in this batch. The module may not have taken it."""
    is_engines = trainer.strategy.handles_gradient_accumulation
    return not (is_engines or trainer.fit_loop._should_accumulate())


def _evaluation_results(trainer: Any) -> dict[str, Any]:
    results = trainer._evaluation_loop._results

    def name(meta: Any) -> str:
        is_suffixed = meta.add_dataloader_idx and meta.dataloader_idx is not None
        return meta.name + results.DATALOADER_SUFFIX.format(meta.dataloader_idx) * is_suffixed

    return {name(result.meta): result for result in results.result_metrics}


def evaluation_totals(trainer: Any) -> dict[str, Tensor]:
    """The tensors in which ``self.log`` is adding up the running evaluation's values."""
    found = _evaluation_results(trainer).items()
    return {name: result.value for name, result in found if result.is_tensor}


def training_totals(trainer: Any) -> dict[str, Tensor]:
    """The same for the training step, but for what is summed and so may be a part of a score."""
    results = training_results(trainer).values()
    own = (each for each in results if each.is_tensor and each.meta.fx == "training_step")
    return {result.meta.name: result.value for result in own if result.meta.is_mean_reduction}


def evaluation_metrics(trainer: Any) -> dict[str, float]:
    """The scalars that were logged during the validation or test that has just ended."""
    names, values = _evaluation_results(trainer), trainer.callback_metrics
    tensors = {name: value for name in names if isinstance(value := values.get(name), Tensor)}
    return {name: float(value) for name, value in tensors.items() if value.numel() == 1}


def shows_logged_values(trainer: Any) -> bool:
    """Asked once, at set-up. Without these names, a fit is watched without what the user logs."""
    try:
        return bool(_LOGGED_VALUES(trainer))
    except AttributeError:
        return False


def training_results(trainer: Any) -> dict[str, Any]:
    """What ``self.log`` has accumulated, by its key."""
    return trainer.fit_loop.epoch_loop._results


def empty_total(result: Any) -> Tensor:
    return result._defaults["value"].clone()


def set_update_count(metric: Any, count: int) -> None:
    metric._update_count, metric._computed = count, None


def hyperparameter_options(module: Any) -> tuple[bool, str | None]:
    """Whether they are logged, and the one argument, such as a configuration, that held them."""
    name = getattr(module, "_hparams_name", None)
    return getattr(module, "_log_hyperparams", False), None if name == "kwargs" else name
