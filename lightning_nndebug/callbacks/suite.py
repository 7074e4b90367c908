"""The default suite, as a list and as one callback."""

from collections.abc import Iterable
from typing import Any

from lightning_nndebug.callbacks.base import Bundle, DebugCallback, validate_ignore
from lightning_nndebug.callbacks.diagnostics import (
    ActivationStats,
    DataCheck,
    DeadReLU,
    LossCheck,
    ModelCheck,
    OptimizerCheck,
    RankConsistency,
)
from lightning_nndebug.callbacks.grad_norm import GradNormAggregator
from lightning_nndebug.callbacks.non_finite_guard import NonFiniteGuard
from lightning_nndebug.callbacks.overfit_batch import OverfitBatchSanity
from lightning_nndebug.callbacks.subjects import CheckpointCheck, EvalCheck, TokenCheck
from lightning_nndebug.callbacks.weight_delta import WeightDeltaCheck
from lightning_nndebug.thresholds import Thresholds, thresholds_from

_WATCHING: tuple[type[DebugCallback], ...] = (
    GradNormAggregator,
    ActivationStats,
    DeadReLU,
    NonFiniteGuard,
    WeightDeltaCheck,
    DataCheck,
    ModelCheck,
    LossCheck,
    OptimizerCheck,
    EvalCheck,
    TokenCheck,
    CheckpointCheck,
    RankConsistency,
)


def default_callbacks(
    thresholds: Thresholds | None = None,
    every_n_steps: int | None = None,
    preflight: bool = True,
    ignore: Iterable[str] = (),
) -> list[DebugCallback]:
    """Every callback but ``GradSpikeGuard``. One of your own in the same list replaces the suite's.

    Args:
        thresholds: The limits that the rules judge by.
        every_n_steps: Optimizer steps between samples. None samples densely at first, then every
            50.
        preflight: Whether to run the pre-flight. Here it warns, and memorises only in doubt.
        ignore: Rule ids, and module or parameter names or glob patterns, not to report.
    """
    if not isinstance(preflight, bool):
        raise TypeError(f"preflight must be True or False, got {preflight!r}.")
    ignore = validate_ignore(ignore)
    suite = [kind(thresholds, every_n_steps, ignore) for kind in _WATCHING]
    if preflight:
        suite.append(OverfitBatchSanity(thresholds, ignore, on_failure="warn"))
    for callback in suite:
        callback.is_default = True
    return suite


class DebugSuite(Bundle):
    """``default_callbacks`` as one callback, for LightningCLI and others that take only classes.

    One of your own in the same list replaces the suite's.

    Args:
        thresholds: The limits that the rules judge by, also as a mapping.
        every_n_steps: Optimizer steps between samples. None samples densely at first, then every
            50.
        preflight: Whether to run the pre-flight. Here it warns and does not raise.
        ignore: Rule ids, and module or parameter names or glob patterns, not to report.

    Example:
        >>> trainer = Trainer(callbacks=[DebugSuite(), NonFiniteGuard(action="raise")])
    """

    def __init__(
        self,
        thresholds: Thresholds | dict[str, Any] | None = None,
        every_n_steps: int | None = None,
        preflight: bool = True,
        ignore: Iterable[str] = (),
    ) -> None:
        # LightningCLI hands on a mapping that does not fit, so that its misspelt key is named here.
        if isinstance(thresholds, dict):
            thresholds = thresholds_from(thresholds)
        super().__init__(default_callbacks(thresholds, every_n_steps, preflight, ignore))
