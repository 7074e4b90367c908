"""What a callback contributes to a fit, apart from any training loop, and the checks of one fit."""

from collections.abc import Callable, Iterable, Sequence
from contextlib import AbstractContextManager
from typing import TYPE_CHECKING, ClassVar, Concatenate, ParamSpec, TypeVar

from lightning_nndebug.backends.base import Backend
from lightning_nndebug.backends.distributed import OutOfStep
from lightning_nndebug.core.fit import Fit
from lightning_nndebug.core.listeners import Listeners, Stateful
from lightning_nndebug.core.meter import Reading
from lightning_nndebug.core.probe import Probe
from lightning_nndebug.core.reporter import Reporter
from lightning_nndebug.core.rule import Rule
from lightning_nndebug.core.run import Step
from lightning_nndebug.errors import NNDebugError, RankLeft, describe
from lightning_nndebug.thresholds import Thresholds

if TYPE_CHECKING:
    from lightning_nndebug.core.monitor import Monitor

R = TypeVar("R")
P = ParamSpec("P")


class Check(Stateful):
    """Names its rules, and may log or act. The monitor calls what is overridden."""

    rules: ClassVar[tuple[Rule, ...]] = ()

    def __init__(
        self,
        thresholds: Thresholds | None = None,
        every_n_steps: int | None = None,
        ignore: Iterable[str] = (),
    ) -> None:
        self.thresholds = thresholds or Thresholds()
        self.every_n_steps = every_n_steps
        self.ignore = tuple(ignore)

    @property
    def may_veto_finite_steps(self) -> bool:
        """For a guard: while false, ``veto`` need not see an ordinary step that is finite."""
        return True

    def rules_in(self, fit: Fit) -> Sequence[Rule]:
        """Those that are either checked or missed in this loop."""
        return [rule for rule in self.rules if fit.trains or rule.works == "without training"]

    def probes(self, fit: Fit) -> list[Probe]:
        """Those that it configures, or that only log. What its rules read is built anyway."""
        return []

    def reset(self, fit: Fit) -> None:
        """Forget any earlier fit. Stored state is restored after this."""

    def begin(self, monitor: "Monitor") -> None:
        """Before the first batch."""

    def after_first_backward(self, monitor: "Monitor") -> None:
        """Once, after the first batch's backward and before any update. Every rank arrives."""

    def veto(self, monitor: "Monitor", reading: Reading) -> str | None:
        """For a guard: the reason to skip this step. All measuring is done by now."""
        return None

    def explain(self, monitor: "Monitor", reading: Reading) -> None:
        """For a guard: once the step that it vetoed has been skipped. Every rank arrives."""

    def record_step(self, index: int, step: Step) -> None:
        """After every step of optimizer ``index`` has been measured and decided."""

    def react(self, monitor: "Monitor") -> None:
        """For a guard: after a sampled or an unusual step, once the rules have run. May raise."""

    def review(self, monitor: "Monitor") -> None:
        """Where every rank arrives and the rules have run, so it may use a collective and raise."""

    def window_scalars(self, fit: Fit) -> dict[str, float]:
        """What to log for the steps since the last write."""
        return {}

    def epoch_scalars(self, fit: Fit) -> dict[str, float]:
        """What to log for the epoch that has ended."""
        return {}

    def finish(self, monitor: "Monitor") -> None:
        """At the end of the fit, before the rules run for the last time."""

    def conclude(self, monitor: "Monitor") -> list[str]:
        """At the end of the fit: its lines for the summary."""
        return []


class Roster(Listeners[Check]):
    """The checks of one fit. One that raises anything but a verdict is turned off.

    Attributes:
        guards: Those that may skip a step.
        failures: Why each that is off was turned off, by its name.
    """

    def __init__(self, checks: Sequence[Check], reporter: Reporter, backend: Backend) -> None:
        super().__init__(checks)
        self.guards = list(self.listening(Check.veto).values())
        self.failures: dict[str, str] = {}
        self._reporter = reporter
        self._backend = backend
        self._stages = {id(check): position for position, check in enumerate(checks)}

    def in_turn(
        self, hook: Callable[Concatenate[Check, P], R], /, *args: P.args, **kwargs: P.kwargs
    ) -> list[R]:
        """Like ``each``, for a hook that may use collectives, and fail on one rank in between."""
        results = []
        for check in list(self.listening(hook).values()):
            with self.stage_of(check):
                results += self.among([check], hook, *args, **kwargs)
        return results

    def stage_of(self, check: Check) -> AbstractContextManager[None]:
        return self._backend.at_stage(self._stages[id(check)])

    def veto(self, monitor: "Monitor", reading: Reading) -> tuple[Check, str] | None:
        """The last guard that wants this step skipped, and its reason."""
        veto = None
        for guard in self.guards:
            for reason in filter(None, self.among([guard], Check.veto, monitor, reading)):
                veto = guard, reason
        return veto

    def drop(self, member: Check, error: Exception) -> None:
        """Turn the check off, or raise the error again if it concerns more than the check."""
        if isinstance(error, OutOfStep):  # The rank that left will say why, and then all drop it.
            return
        # A guard that is off on one rank only would let the ranks' weights part.
        is_shared_guard = self._backend.world_size > 1 and member in self.guards
        if is_shared_guard or isinstance(error, NNDebugError | RankLeft):
            raise error
        super().drop(member, error)
        self.guards = list(self.listening(Check.veto).values())
        name = type(member).__name__
        self.failures[name] = describe(error)
        reason = self._reporter.internal_error(name, error)
        self._reporter.diagnosis.switch_off(member.rules, reason)
