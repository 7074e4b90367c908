"""The one place where an error of ours stops, on its way out to the user's loop."""

from collections.abc import Callable, Sequence
from contextlib import ExitStack, suppress
from functools import wraps
from typing import Any, TypeVar

from lightning_nndebug.backends.base import Backend
from lightning_nndebug.backends.roll_call import agree_to_begin, is_shared
from lightning_nndebug.core import outcomes
from lightning_nndebug.core.check import Check
from lightning_nndebug.core.diagnosis import Order
from lightning_nndebug.core.facts import Facts
from lightning_nndebug.core.fit import Fit
from lightning_nndebug.core.monitor import Monitor
from lightning_nndebug.core.reporter import INTERNAL_ERROR, Reporter
from lightning_nndebug.core.run import Run
from lightning_nndebug.core.sink import Sink
from lightning_nndebug.errors import InputError, NNDebugError, describe, raise_if_asked
from lightning_nndebug.finding import Findings, Summary

F = TypeVar("F", bound=Callable[..., Any])
_Fit = TypeVar("_Fit", bound=Fit)


def contained(method: F) -> F:
    """Put a method behind its object's ``boundary``. It returns None once that is off.

    Such a method must not call the user's training code, whose exceptions are not ours to catch.
    """

    @wraps(method)
    def guarded(self: Any, *args: Any, **kwargs: Any) -> Any:
        return self.boundary.run(method, self, *args, **kwargs)

    return guarded  # type: ignore[return-value]


class Boundary:
    """Stands around the monitor of one fit. After an error, the fit goes on as if unwatched.

    Args:
        order: Of all rules.
        console: Makes the sinks that tell of a failure which comes before the monitor exists.

    Attributes:
        backend: Tells the other ranks when this one gives up, so that they do not wait for it.
        monitor: None until it has been built, and if that failed.
        undo: Removes what the loop's adapter has installed.
        summary: Set when the fit is over.
    """

    def __init__(
        self,
        checks: Sequence[Check],
        order: Order,
        console: Callable[[], Sequence[Sink]],
        is_on: bool = True,
    ) -> None:
        self.is_on = self.has_begun = is_on
        self.backend = Backend()
        self.monitor: Monitor | None = None
        self.undo = ExitStack()
        self.summary: Summary | None = None
        self._checks, self._order, self._console = checks, order, console
        self._stand_in: Reporter | None = None

    @property
    def findings(self) -> Findings:
        if self.summary is not None:
            return Findings(self.summary.findings)
        return self._reporter().findings

    def run(self, work: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        """Do our own work. Only a verdict or a wrong argument gets out of it."""
        if not self.is_on:
            return None
        try:
            return work(*args, **kwargs)
        except (NNDebugError, InputError):
            raise
        except Exception as error:
            self.fail(error)
            return None

    def fail(self, error: Exception) -> None:
        """Turn everything off, and say so."""
        raise_if_asked(error)
        if not self.is_on:
            return
        self._stop(describe(error))
        with suppress(Exception):
            self._reporter().turn_off(error)

    def _stop(self, reason: str) -> None:
        self.is_on = False
        # What is broken may well fail again, and must not keep the rest from being removed.
        with suppress(Exception):
            self.backend.leave(reason)
        with suppress(Exception):
            self.undo.close()
        with suppress(Exception):
            if self.monitor is not None:
                self.monitor.close()

    def _reporter(self) -> Reporter:
        if self.monitor is not None:
            return self.monitor.reporter
        if self._stand_in is None:
            self._stand_in = Reporter(Facts(Run()), self._order, self._console())
            for check in self._checks:
                self._stand_in.diagnosis.add(check.rules, check.thresholds)
        return self._stand_in

    def begin_together(self, build: Callable[[], _Fit], world_size: int) -> _Fit:
        """Build the fit, so that all ranks begin to watch or none does."""
        try:
            fit = build()
        except Exception as error:
            if is_shared(world_size):
                agree_to_begin(describe(error))
            raise
        if is_shared(world_size):
            fit.backend.begin_roll_call(agree_to_begin(None))
        self.backend = fit.backend
        return fit

    def _is_checked(self, summary: Summary) -> bool:
        """An evaluation by itself may have nothing to check. A fit that runs to its end has."""
        is_idle = self.monitor is not None and self.monitor.fit.trains and not summary.checked
        has_failed = any(finding.rule == INTERNAL_ERROR for finding in summary.findings)
        return not (has_failed or (is_idle and summary.error is None))

    def finish(self, error: BaseException | None = None) -> Summary:
        """End the fit, remove every hook and write the summary. May be called twice."""
        if self.summary is not None:
            return self.summary
        monitor = self.monitor
        try:
            self.run(self.undo.close)
            if error is not None:
                with suppress(Exception):  # The process that holds the store may be gone.
                    self.backend.leave(describe(error))
            elif monitor is not None:
                self.run(monitor.updates.pause)
            if monitor is not None:
                self.run(monitor.finish, error)
        finally:
            self.summary = self._reporter().conclude(error)
            if monitor is not None:
                monitor.summary = self.summary
            outcomes.tell(self.summary, self._is_checked(self.summary))
        try:
            if error is None and monitor is not None:
                self.run(monitor.review)
        finally:
            self.is_on = False
        return self.summary
