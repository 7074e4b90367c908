"""What a callback contributes to a fit, apart from any training loop."""

import re
from collections.abc import Iterable
from difflib import get_close_matches
from typing import TYPE_CHECKING, Any, ClassVar

from lightning_nndebug.core.fit import Fit
from lightning_nndebug.core.meter import Reading
from lightning_nndebug.core.probe import Probe
from lightning_nndebug.core.run import Step
from lightning_nndebug.rules import RULES
from lightning_nndebug.rules.rule import Rule
from lightning_nndebug.thresholds import Thresholds, require_positive

if TYPE_CHECKING:
    from lightning_nndebug.core.monitor import Monitor


class Check:
    """Names its probes and rules, and may log or act. The monitor calls what is overridden.

    Args:
        thresholds: The limits that its rules judge by.
        every_n_steps: Optimizer steps between samples. None samples densely at first, then every
            50. The first ten steps of a fit are always measured.
        ignore: Rule ids, and module or parameter names or glob patterns, not to report. They
            apply to the whole fit.
    """

    rules: ClassVar[tuple[Rule, ...]] = ()

    def __init__(
        self,
        thresholds: Thresholds | None = None,
        every_n_steps: int | None = None,
        ignore: Iterable[str] = (),
    ) -> None:
        if not isinstance(thresholds, Thresholds | None):
            raise TypeError(f"thresholds must be a Thresholds, got {thresholds!r}.")
        if every_n_steps is not None:
            require_positive("every_n_steps", every_n_steps, whole=True)
        self.thresholds = thresholds or Thresholds()
        self.every_n_steps = every_n_steps
        self.ignore = validate_ignore(ignore)

    @property
    def may_veto_finite_steps(self) -> bool:
        """For a guard: while false, ``veto`` need not see an ordinary step that is finite."""
        return True

    def probes(self, fit: Fit) -> list[Probe]:
        """The measurements that its rules need."""
        return []

    def reset(self, fit: Fit) -> None:
        """Forget any earlier fit. Stored state is restored after this."""

    def begin(self, monitor: "Monitor", batch: Any) -> None:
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

    def state(self) -> dict[str, Any]:
        """Plain containers that ``restore`` needs to go on after a resume."""
        return {}

    def restore(self, state: dict[str, Any]) -> None:
        """Take back what ``state`` returned."""


def validate_ignore(ignore: Iterable[str]) -> tuple[str, ...]:
    entries = (ignore,) if isinstance(ignore, str) else ignore
    if not isinstance(entries, Iterable):
        raise TypeError(f"ignore must be a list of rule ids and names, got {ignore!r}.")
    entries = tuple(entries)
    for entry in entries:
        if not isinstance(entry, str) or not entry:
            raise TypeError(f"ignore must hold rule ids and names, got {entry!r}.")
        # Rule ids have hyphens, which attribute names cannot.
        if re.fullmatch(r"[a-z]+(-[a-z]+)+", entry) and entry not in RULES:
            nearest = get_close_matches(entry, RULES, n=1, cutoff=0.0)[0]
            raise ValueError(f"ignore names the unknown rule {entry!r}. Did you mean {nearest!r}?")
    return entries
