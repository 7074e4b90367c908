"""Lightning's private names, in one place."""

from typing import Any

from torch import Tensor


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
