"""Keeps the ranks at the same collectives when a failure or a finding is only one rank's."""

from collections.abc import Callable, Hashable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import Concatenate, ParamSpec, TypeVar

from lightning_nndebug.backends.base import Backend
from lightning_nndebug.backends.distributed import OutOfStep
from lightning_nndebug.core.check import Roster
from lightning_nndebug.core.fit import Fit
from lightning_nndebug.core.probe import Probe
from lightning_nndebug.core.reporter import Reporter
from lightning_nndebug.core.sampler import Sampler, Spacings
from lightning_nndebug.errors import NNDebugError, OnAnotherRank, RankLeft, describe
from lightning_nndebug.finding import SEVERITIES, Finding

R = TypeVar("R")
P = ParamSpec("P")
# The hooks in which a probe may use a collective.
_COLLECTIVE: set[object] = {
    Probe.begin_sample,
    Probe.before_update,
    Probe.after_update,
    Probe.end_evaluation,
    Probe.finish,
}


class SyncedSampler(Sampler):
    """A probe that fails on one rank is turned off on all, and none is left waiting for it."""

    def __init__(
        self, fit: Fit, probes: Spacings, on_error: Callable[[Probe, Exception], None]
    ) -> None:
        super().__init__(fit, probes, on_error)
        self._backend = fit.backend
        self._in_order = list(probes)
        self._failures: dict[int, str] = {}
        self._stranded: dict[int, str] = {}

    def among(
        self,
        members: Iterable[Probe],
        hook: Callable[Concatenate[Probe, P], R],
        /,
        *args: P.args,
        **kwargs: P.kwargs,
    ) -> list[R]:
        if hook not in _COLLECTIVE:
            return super().among(members, hook, *args, **kwargs)
        results = []
        for probe in members:
            with self._backend.at_stage(self._in_order.index(probe)):
                results += super().among([probe], hook, *args, **kwargs)
        self._share_failures()
        return results

    def drop(self, member: Probe, error: Exception) -> None:
        if isinstance(error, RankLeft):
            raise error
        position = self._in_order.index(member)
        if isinstance(error, OutOfStep):  # The rank that left will say why.
            self._stranded[position] = str(error)
        else:
            self._failures[position] = f"on rank {self._backend.rank}, {describe(error)}"
            super().drop(member, error)

    def _share_failures(self) -> None:
        reports = self._backend.all_gather((self._stranded, self._failures))
        stranded, failures = zip(*reports, strict=True)
        self._stranded, self._failures = {}, {}
        reasons = {k: why for part in (*stranded, *failures) for k, why in part.items()}
        for position, reason in reasons.items():
            if self._in_order[position] in self.members:
                super().drop(self._in_order[position], OutOfStep(reason))


class RankSync:
    """Where all ranks arrive, they share their alarms, and stop together if one has to."""

    def __init__(self, backend: Backend, reporter: Reporter, roster: Roster) -> None:
        self._roster = roster
        self._backend = backend
        self._reporter = reporter
        self._shared: set[tuple[Hashable, str]] = set()

    @contextmanager
    def together(self, is_last: bool = False) -> Iterator[None]:
        """Around work that may find or raise something on one rank only. A collective.

        A verdict is raised on all ranks, and a check that has failed on one is off on all.
        """
        stop = None
        try:
            yield
        except NNDebugError as error:
            stop = error
        reports = []
        if self._backend.world_size > 1:
            raised = stop and (type(stop), str(stop))
            own = self._unshared_alarms(is_last), self._roster.failures, raised
            reports = list(enumerate(self._backend.all_gather(own)))
        for rank, (alarms, _, _) in reports:
            self._adopt(rank, alarms)
        if stop is not None:
            raise stop
        for rank, (_, _, raised) in reports:
            if raised:
                kind, text = raised
                raise kind(f"On rank {rank}: {text}")
        for rank, (_, failures, _) in reports:
            for check in self._roster.members:
                if why := failures.get(type(check).__name__):
                    self._roster.drop(check, OnAnotherRank(f"on rank {rank}, {why}"))

    def _unshared_alarms(self, is_last: bool) -> dict[tuple[str, str | None], Finding]:
        diagnosis = self._reporter.diagnosis
        return {
            key: finding
            for key, finding in diagnosis.found.items()
            if finding.is_alarm and (key, finding.severity) not in self._shared
            for rule in [diagnosis.order[finding.rule]]
            # Provisional findings are shared only at the end: other ranks would retract them.
            if is_last or not rule.provisional or rule.disproved
        }

    def _adopt(self, rank: int, alarms: dict[tuple[str, str | None], Finding]) -> None:
        known, gravity = self._reporter.diagnosis.found, SEVERITIES.index
        self._shared.update((key, finding.severity) for key, finding in alarms.items())
        self._reporter.adopt(
            replace(
                finding,
                message=f"On rank {rank}: {finding.message}",
                evidence={**finding.evidence, "seen_on_rank": rank},
            )
            for key, finding in alarms.items()
            if key not in known or gravity(known[key].severity) < gravity(finding.severity)
        )

    def attempt(self, what: str, work: Callable[[], object]) -> bool:
        """Do work that a guard can do without. False if it failed on any rank. A collective."""
        backend, reporter, failure = self._backend, self._reporter, None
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
