"""Keeps the ranks at the same collectives when a failure or a finding is only one rank's."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from typing import Any, Protocol

from lightning_nndebug.backends.base import Backend
from lightning_nndebug.backends.distributed import Distributed, OutOfStep
from lightning_nndebug.core.check import Check
from lightning_nndebug.core.fit import Fit
from lightning_nndebug.core.probe import Probe
from lightning_nndebug.core.reporter import Reporter
from lightning_nndebug.core.roster import Roster
from lightning_nndebug.core.sampler import Sampler
from lightning_nndebug.errors import NNDebugError, OnAnotherRank, RankLeft, describe
from lightning_nndebug.finding import SEVERITIES, Finding
from lightning_nndebug.rules import RULES

# The methods in which a probe may use a collective.
_COLLECTIVE = frozenset({"begin_sample", "before_update", "after_update", "finish"})


class LockstepSampler(Sampler):
    """A probe that fails on one rank is turned off on all, and none is left waiting for it."""

    def __init__(
        self,
        fit: Fit,
        checks: Sequence[Check],
        on_error: Callable[[Probe, Exception], None],
        backend: Distributed,
    ) -> None:
        super().__init__(fit, checks, on_error)
        self._backend = backend
        self._in_order = list(self.probes)
        self._failures: dict[int, str] = {}
        self._stranded: dict[int, str] = {}

    def call(self, probes: Iterable[Probe], method: str, *args: Any) -> None:
        # A plain loop may show one probe the step again, and not as often on every rank.
        is_repeat = method == "begin_sample" and probes is not self.due
        if method not in _COLLECTIVE or is_repeat:
            super().call(probes, method, *args)
            return
        wanted = list(probes)
        for stage, probe in enumerate(self._in_order):
            if probe in wanted:
                with self._backend.at_stage(stage):
                    super().call([probe], method, *args)
        self._settle()

    def _drop(self, probe: Probe, error: Exception) -> None:
        if isinstance(error, RankLeft):
            raise error
        position = self._in_order.index(probe)
        if isinstance(error, OutOfStep):  # The rank that left will say why.
            self._stranded[position] = str(error)
        else:
            self._failures[position] = f"on rank {self._backend.rank}, {describe(error)}"
            super()._drop(probe, error)

    def _settle(self) -> None:
        stranded, failures = zip(
            *self._backend.all_gather((self._stranded, self._failures)), strict=True
        )
        self._stranded, self._failures = {}, {}
        reasons = {k: why for part in (*stranded, *failures) for k, why in part.items()}
        for position, reason in reasons.items():
            if self._in_order[position] in self.probes:
                super()._drop(self._in_order[position], OutOfStep(reason))


def attempt(what: str, work: Callable[[], None], backend: Backend, reporter: Reporter) -> bool:
    """Do work that a guard can do without. False if it failed on any rank. A collective."""
    failure = None
    try:
        with backend.at_stage(0):
            work()
    except RankLeft:
        raise
    except OnAnotherRank:  # That one will say why.
        pass
    except Exception as error:
        failure = describe(error)
        reporter.internal_error(what, error)
    failures = backend.all_gather(failure)
    for rank, why in enumerate(failures):
        if why is not None:
            reporter.internal_error(what, OnAnotherRank(f"on rank {rank}, {why}"))
    return not any(failures)


class Together(Protocol):
    """Does work that may find or raise something on one rank only, where all ranks arrive."""

    def __call__(self, work: Callable[[], None], is_last: bool = False) -> None: ...


def alone(work: Callable[[], None], is_last: bool = False) -> None:
    work()


class Conference:
    """Where all ranks arrive, they share their alarms, and stop together if one has to."""

    def __init__(self, backend: Distributed, reporter: Reporter, roster: Roster) -> None:
        self._roster = roster
        self._backend = backend
        self._reporter = reporter
        self._shared: set[tuple[str, str]] = set()

    def hold(self, work: Callable[[], None], is_last: bool = False) -> None:
        """Do the work, then raise on all ranks if one did. A check that one has lost, all lose."""
        stop = None
        try:
            work()
        except NNDebugError as error:
            stop = error
        alarms = [
            finding
            for finding in self._reporter.diagnosis.found.values()
            if finding.is_alarm and (finding.rule, finding.severity) not in self._shared
            # A verdict that may yet be withdrawn would be, by each rank that lacks its evidence.
            if is_last or not RULES[finding.rule].provisional or RULES[finding.rule].disproved
        ]
        failures = self._roster.failures
        reports = self._backend.all_gather((alarms, failures, stop and (type(stop), str(stop))))
        for rank, (found, _, _) in enumerate(reports):
            self._adopt(rank, found)
        if stop is not None:
            raise stop
        for rank, (_, _, raised) in enumerate(reports):
            if raised:
                kind, text = raised
                raise kind(f"On rank {rank}: {text}")
        for rank, (_, theirs, _) in enumerate(reports):
            for check in self._roster.checks:
                if why := theirs.get(type(check).__name__):
                    self._roster.drop(check, OnAnotherRank(f"on rank {rank}, {why}"))

    def _adopt(self, rank: int, alarms: list[Finding]) -> None:
        known, gravity = self._reporter.diagnosis.found, SEVERITIES.index
        self._shared.update((finding.rule, finding.severity) for finding in alarms)
        self._reporter.adopt(
            [
                replace(
                    finding,
                    message=f"On rank {rank}: {finding.message}",
                    evidence={**finding.evidence, "seen_on_rank": rank},
                )
                for finding in alarms
                if finding.rule not in known
                or gravity(known[finding.rule].severity) < gravity(finding.severity)
            ]
        )
