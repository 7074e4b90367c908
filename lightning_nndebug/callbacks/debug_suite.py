"""DebugSuite."""

from collections.abc import Iterable
from typing import Any

from lightning_nndebug.callbacks.base import Bundle
from lightning_nndebug.callbacks.suite import default_callbacks
from lightning_nndebug.config_keys import thresholds_from
from lightning_nndebug.thresholds import Thresholds


class DebugSuite(Bundle):
    """``default_callbacks`` as one callback, for LightningCLI and others that take only classes.

    One of your own in the same list replaces its twin in the suite.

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
