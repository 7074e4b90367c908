"""The default suite."""

from collections.abc import Iterable

from lightning_nndebug.callbacks.activation_stats import ActivationStats
from lightning_nndebug.callbacks.base import DebugCallback
from lightning_nndebug.callbacks.data_check import DataCheck
from lightning_nndebug.callbacks.dead_relu import DeadReLU
from lightning_nndebug.callbacks.grad_norm import GradNormAggregator
from lightning_nndebug.callbacks.loss_check import LossCheck
from lightning_nndebug.callbacks.model_check import ModelCheck
from lightning_nndebug.callbacks.non_finite_guard import NonFiniteGuard
from lightning_nndebug.callbacks.optimizer_check import OptimizerCheck
from lightning_nndebug.callbacks.overfit_batch import OverfitBatchSanity
from lightning_nndebug.callbacks.rank_consistency import RankConsistency
from lightning_nndebug.callbacks.weight_delta import WeightDeltaCheck
from lightning_nndebug.core.check import validate_ignore
from lightning_nndebug.thresholds import Thresholds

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
    RankConsistency,
)


def default_callbacks(
    thresholds: Thresholds | None = None,
    every_n_steps: int | None = None,
    preflight: bool = True,
    ignore: Iterable[str] = (),
) -> list[DebugCallback]:
    """Every callback but ``GradSpikeGuard``. One of your own in the same list replaces its twin.

    Args:
        thresholds: The limits that the rules judge by.
        every_n_steps: Optimizer steps between samples. None samples densely at first, then every
            50.
        preflight: Whether to run the pre-flight. Here it warns and does not raise.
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
