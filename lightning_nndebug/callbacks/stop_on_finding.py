"""StopOnFinding."""

from typing import Literal

from lightning_nndebug.callbacks.base import DebugCallback
from lightning_nndebug.core.monitor import Monitor
from lightning_nndebug.core.reporter import INTERNAL_ERROR
from lightning_nndebug.errors import NNDebugError
from lightning_nndebug.finding import SEVERITIES, Finding
from lightning_nndebug.thresholds import require_choice


class StopOnFinding(DebugCallback):
    """Stop the fit, on every rank together, once another callback has found something grave.

    It looks before the first step, after each sampled step, after validation and at the end.

    Args:
        severity: ``"error"`` stops at an error; ``"warning"`` at a warning too.

    Raises:
        NNDebugError: With the root cause.

    Example:
        >>> trainer = Trainer(callbacks=[*default_callbacks(), StopOnFinding("warning")])
    """

    def __init__(self, severity: Literal["warning", "error"] = "error") -> None:
        super().__init__()
        require_choice("severity", severity, ("warning", "error"))
        self.severity = severity

    def begin(self, monitor: Monitor) -> None:
        roster = monitor.roster
        if not (roster.failures or any(check.rules_in(monitor.fit) for check in roster.members)):
            raise NNDebugError(
                "StopOnFinding checks nothing by itself. Add default_callbacks() or DebugSuite."
            )

    def review(self, monitor: Monitor) -> None:
        cause = next((str(found) for found in monitor.findings if self._is_grave(found)), None)
        # Activations and losses are local, so only one rank may know. Alone it would hang the rest.
        cause = next(filter(None, monitor.fit.backend.all_gather(cause)), None)
        if cause is not None:
            raise NNDebugError(f"{cause}\nStopped by StopOnFinding(severity={self.severity!r}).")

    def _is_grave(self, finding: Finding) -> bool:
        """A warning that explains an error counts as that error."""
        if finding.rule == INTERNAL_ERROR:  # An error of ours never ends a fit.
            return False
        stopping = SEVERITIES[SEVERITIES.index(self.severity) :]
        return any(each.severity in stopping for each in (finding, *finding.symptoms))
