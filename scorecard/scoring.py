"""Runs cases under the default callbacks and compares the findings with the labels."""

import io
import statistics
import traceback
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager, redirect_stderr, redirect_stdout
from dataclasses import dataclass
from tempfile import TemporaryDirectory
from unittest.mock import patch

import lightning_nndebug as nnd
from lightning_nndebug.finding import Finding
from lightning_nndebug.output.report_file import ReportSink
from scorecard.fitting import fit
from scorecard.registry import Case

MAX_WARNINGS = 3
EARLY_STEPS = 10


@dataclass(frozen=True)
class Outcome:
    """What one fit has found, root cause first."""

    case: Case
    seed: int
    mended: bool
    findings: Sequence[Finding]
    crash: str | None = None

    @property
    def alarms(self) -> list[Finding]:
        return [finding for finding in self.findings if finding.is_alarm]

    @property
    def ever_alarmed(self) -> bool:
        """A warning that was withdrawn has cried wolf all the same."""
        return any(f.is_alarm or f.message.startswith("Withdrawn") for f in self.findings)

    @property
    def cause(self) -> Finding | None:
        """The first finding of the expected rule."""
        return next((alarm for alarm in self.alarms if alarm.rule == self.case.fault), None)

    @property
    def named_first(self) -> bool:
        return bool(self.alarms) and self.alarms[0].rule == self.case.fault

    @property
    def fair_first(self) -> bool:
        return bool(self.alarms) and self.alarms[0].rule in (self.case.fault, *self.case.also_fair)

    @property
    def place_right(self) -> bool:
        """The expected rule names the place at fault, or something inside it."""
        found = self.cause and self.cause.where
        return bool(found) and f"{found}.".startswith(f"{self.case.where}.")

    @property
    def verdict(self) -> str:
        if self.crash:
            return "CRASH"
        if self.case.fault is None:
            return "ALARM" if self.ever_alarmed else "ok"
        if self.mended:
            return "STILL" if self.cause else "ok"
        if self.named_first:
            return "PLACE" if self.case.where and not self.place_right else "ok"
        if self.fair_first:
            return "fair"
        return "WRONG" if self.alarms else "MISS"


@contextmanager
def unheard() -> Iterator[None]:
    """No console, and no report, whose drawing takes longer than most of these fits."""
    console = io.StringIO()
    with redirect_stdout(console), redirect_stderr(console), patch.object(ReportSink, "finish"):
        yield


def diagnose(
    case: Case,
    seed: int,
    mended: bool = False,
    accelerator: str = "cpu",
    callbacks: Sequence[object] = (),
) -> Outcome:
    callbacks = [*nnd.default_callbacks(), *callbacks]
    with TemporaryDirectory() as root, unheard():
        try:
            run = case.build(seed, mended)
            findings = nnd.findings(fit(run, callbacks, root, accelerator=accelerator))
        except Exception:
            # Every case fits without the callbacks, so a crash is a result, and the rest go on.
            return Outcome(case, seed, mended, [], traceback.format_exc())
    return Outcome(case, seed, mended, findings)


def describe(outcome: Outcome, verbose: bool) -> str:
    case = outcome.case
    expected = f"{case.fault}@{case.where}" if case.where else case.fault or "healthy"
    found = ", ".join(
        f"{alarm.rule}{f'@{alarm.where}' if alarm.where else ''} (step {alarm.step})"
        for alarm in outcome.alarms
    )
    line = f"{outcome.verdict:6}{case.name:46} seed {outcome.seed}  {expected} -> {found or '-'}"
    messages = [f"        [{a.rule}] {a.message}" for a in outcome.alarms] if verbose else []
    if outcome.crash:
        trace = outcome.crash.splitlines()
        messages = [f"        {text}" for text in (trace if verbose else trace[-1:])]
    return "\n".join([line, *messages])


def share(outcomes: Sequence[Outcome], holds: Callable[[Outcome], object]) -> str:
    return f"{sum(bool(holds(outcome)) for outcome in outcomes)} of {len(outcomes)}"


def totals(outcomes: Sequence[Outcome]) -> dict[str, str]:
    healthy = [o for o in outcomes if o.case.fault is None]
    mended = [o for o in outcomes if o.case.fault and o.mended]
    faulty = [o for o in outcomes if o.case.fault and not o.mended]
    rows = {}
    if faulty:
        placed = [o for o in faulty if o.case.where]
        rows["faults flagged"] = share(faulty, lambda o: o.alarms)
        rows["cause named first"] = share(faulty, lambda o: o.named_first)
        rows["cause or a fair second named first"] = share(faulty, lambda o: o.fair_first)
        rows["place right"] = share(placed, lambda o: o.place_right)
        if steps := [o.cause.step for o in faulty if o.cause]:
            early = sum(step < EARLY_STEPS for step in steps)
            rows["step of detection"] = (
                f"median {statistics.median(steps):g}, latest {max(steps)}, "
                f"{early} of {len(steps)} in the first {EARLY_STEPS} steps"
            )
        noisy = share(faulty, lambda o: len(o.alarms) > MAX_WARNINGS)
        rows[f"runs with over {MAX_WARNINGS} warnings"] = noisy
    if healthy:
        rows["healthy runs alarmed"] = share(healthy, lambda o: o.ever_alarmed)
    if mended:
        rows["mended runs where the rule still fires"] = share(mended, lambda o: o.cause)
    rows["runs that crashed"] = share(outcomes, lambda o: o.crash)
    return rows


def report_score(
    cases: Iterable[Case], seeds: Sequence[int], mended: bool, verbose: bool, accelerator: str
) -> None:
    """Print a line per run, then the totals."""
    outcomes = []
    for case in cases:
        for seed in seeds:
            outcomes.append(diagnose(case, seed, mended, accelerator))
            print(describe(outcomes[-1], verbose), flush=True)
    print()
    for label, value in totals(outcomes).items():
        print(f"{label:40}{value}")
