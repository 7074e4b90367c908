"""The checks of one fit, and what becomes of one that raises."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from lightning_nndebug.backends.base import Backend
from lightning_nndebug.backends.distributed import OutOfStep
from lightning_nndebug.core.check import Check
from lightning_nndebug.core.meter import Reading
from lightning_nndebug.core.reporter import Reporter
from lightning_nndebug.core.run import Step
from lightning_nndebug.errors import NNDebugError, RankLeft, describe

if TYPE_CHECKING:
    from lightning_nndebug.core.monitor import Monitor


class Roster:
    """Sorts the checks by what they override, so that a step calls no empty method.

    Attributes:
        checks: Those that are still on.
        failures: Why each of the others is off, by its name.
    """

    def __init__(self, checks: Sequence[Check], reporter: Reporter, backend: Backend) -> None:
        self.failures: dict[str, str] = {}
        self._reporter = reporter
        self._backend = backend
        self._positions = {id(check): position for position, check in enumerate(checks)}
        self._keep(list(checks))

    def _keep(self, checks: list[Check]) -> None:
        self.checks = checks
        self.guards = self._overriding("veto")
        self.recorders = self._overriding("record_step")
        self.reviewers = self._overriding("review")

    def _overriding(self, method: str) -> list[Check]:
        base = getattr(Check, method)
        return [check for check in self.checks if getattr(type(check), method) is not base]

    def each(self, method: str, *args: Any, among: Sequence[Check] | None = None) -> list[Any]:
        """Call every check. One that raises anything but a verdict is turned off."""
        results = []
        for check in self.checks if among is None else among:
            try:
                with self._backend.at_stage(self._positions[id(check)]):
                    results.append(getattr(check, method)(*args))
            except OutOfStep:  # The rank that left will say why, and then all turn the check off.
                continue
            except Exception as error:
                self.drop(check, error)
        return results

    def veto(self, monitor: "Monitor", reading: Reading) -> tuple[Check, str] | None:
        """The guard that wants this step skipped, and its reason."""
        veto = None
        for guard in self.guards:
            try:
                if reason := guard.veto(monitor, reading):
                    veto = guard, reason
            except Exception as error:
                self.drop(guard, error)
        return veto

    def record_step(self, index: int, step: Step) -> None:
        for check in self.recorders:
            try:
                check.record_step(index, step)
            except Exception as error:
                self.drop(check, error)

    def drop(self, check: Check, error: Exception) -> None:
        """Turn the check off, or raise the error again if it concerns more than the check."""
        # A guard that is off on one rank only would let the ranks' weights part.
        is_shared_guard = self._backend.world_size > 1 and check in self.guards
        if is_shared_guard or isinstance(error, NNDebugError | RankLeft):
            raise error
        name = type(check).__name__
        self._keep([other for other in self.checks if other is not check])
        self.failures[name] = describe(error)
        reason = self._reporter.internal_error(name, error)
        for rule in check.rules:
            self._reporter.diagnosis.switch_off(rule.id, reason)
