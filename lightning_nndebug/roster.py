"""The checks of one fit, and what becomes of one that raises."""

from collections.abc import Sequence
from typing import Any

from lightning_nndebug.check import Check
from lightning_nndebug.errors import NNDebugError
from lightning_nndebug.reporter import Reporter


class Roster:
    """Sorts the checks by what they override, so that a step calls no empty method.

    Attributes:
        checks: Those that are still on.
    """

    def __init__(self, checks: Sequence[Check], reporter: Reporter) -> None:
        self.checks = list(checks)
        self.guards = self._overriding("veto")
        self.recorders = self._overriding("record_step")
        self.reviewers = self._overriding("review")
        self._reporter = reporter

    def _overriding(self, method: str) -> list[Check]:
        base = getattr(Check, method)
        return [check for check in self.checks if getattr(type(check), method) is not base]

    def each(self, method: str, *args: Any) -> list[Any]:
        """Call every check. One that raises is turned off, unless it is a guard."""
        results = []
        for check in self.checks:
            try:
                results.append(getattr(check, method)(*args))
            except NNDebugError:
                raise
            except Exception as error:
                if check in self.guards:
                    raise
                self.checks = [other for other in self.checks if other is not check]
                reason = self._reporter.internal_error(type(check).__name__, error)
                for rule in check.rules:
                    self._reporter.diagnosis.switch_off(rule.id, reason)
        return results
