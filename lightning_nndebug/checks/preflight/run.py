"""The whole pre-flight, and its result."""

from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass, field
from functools import partial
from html import escape
from typing import TypeVar

import torch

from lightning_nndebug.checks.preflight.first_step import FirstStepProbe
from lightning_nndebug.checks.preflight.future import find_future_leak
from lightning_nndebug.checks.preflight.memory import find_forgotten_start
from lightning_nndebug.checks.preflight.mixing import find_batch_mixing
from lightning_nndebug.checks.preflight.overfit import OverfitTest
from lightning_nndebug.checks.preflight.perturb import Experiment
from lightning_nndebug.checks.preflight.rehearsal import UNTRAINED_PART
from lightning_nndebug.core.diagnosis import fold
from lightning_nndebug.core.fit import Fit
from lightning_nndebug.core.reporter import Reporter
from lightning_nndebug.core.run import History
from lightning_nndebug.errors import Unavailable, describe
from lightning_nndebug.facts.run import Overfit, Verdict
from lightning_nndebug.finding import Finding, Findings
from lightning_nndebug.recording.replay import Replay, replaying
from lightning_nndebug.recording.tape import Recording
from lightning_nndebug.sandbox.run import give_back_memory
from lightning_nndebug.thresholds import Thresholds

T = TypeVar("T")
_RULE_IDS = ("cannot-overfit", "batch-mixing", "future-leak")


@dataclass(frozen=True)
class PreflightResult:
    """The outcome of the pre-flight.

    Attributes:
        curve: The loss on the one batch at every step. A restart at another rate follows on.
        accuracy: On that batch at the end, for a loss that classifies.
        majority_accuracy: What always answering with its most common class gives.
        findings: Root cause first.
        not_checked: The experiments that could not run, each with the reason.
    """

    verdict: Verdict
    reason: str
    curve: list[float] = field(repr=False)
    accuracy: float | None
    majority_accuracy: float | None
    findings: Findings
    not_checked: dict[str, str]

    @classmethod
    def unchecked(cls, reason: str) -> "PreflightResult":
        skipped = dict.fromkeys(_RULE_IDS, reason)
        return cls(
            "inconclusive", f"not checked, because {reason}", [], None, None, Findings(), skipped
        )

    @property
    def passed(self) -> bool:
        return self.verdict == "pass"

    @property
    def headline(self) -> str:
        return f"Pre-flight: {self.verdict}; {self.reason}."

    def __str__(self) -> str:
        return "\n".join([self.headline, *map(str, self.findings)])

    def _repr_html_(self) -> str:
        return f"<p><b>{escape(self.headline)}</b></p>{self.findings._repr_html_()}"


def _attempt(history: History, topics: tuple[str, ...], work: Callable[[], T]) -> T | None:
    """Any other error is one of ours, and must not read as the model's."""
    try:
        return work()
    except Unavailable as error:
        reason = str(error)
    except (torch.OutOfMemoryError, MemoryError) as error:
        reason = f"the memory ran out ({describe(error)})"
    history.unmeasured.update(dict.fromkeys(topics, reason))
    return None


def _experiment(
    fit: Fit, replay: Replay, limits: Thresholds, status: Callable[[str], None]
) -> list[Finding]:
    """Put the facts into the history. Returns the exact faults that showed on the way."""
    history = fit.history

    def measure(topic: str, work: Callable[[], T]) -> T | None:
        def work_and_note() -> T:
            result = work()
            history.touch(topic)
            return result

        return _attempt(history, (topic,), work_and_note)

    status("pre-flight: trying to memorise the first batch on a copy of the weights")
    leaks = "future_leak", "memory", "batch_mixing"
    experiment = _attempt(history, leaks, lambda: Experiment(fit, replay))
    if experiment is not None:
        history.future_leak = measure("future_leak", partial(find_future_leak, experiment))
        history.forgotten_length = measure("memory", partial(find_forgotten_start, experiment))
        history.batch_mixing = measure("batch_mixing", partial(find_batch_mixing, experiment))
        del experiment
    test = OverfitTest(fit, replay, limits, status)
    history.overfit = measure("overfit", test.run)
    return test.findings


def run_preflight(
    fit: Fit, recording: Recording, limits: Thresholds, reporter: Reporter
) -> PreflightResult:
    """Run the experiments, after the recorded step's backward, and have the rules judge them."""
    history, exact = fit.history, []
    with ExitStack() as stack:
        topics = FirstStepProbe.topics
        replay = _attempt(history, topics, lambda: stack.enter_context(replaying(recording)))
        if replay is not None:
            exact = _experiment(fit, replay, limits, partial(reporter.emit, "status"))
            stack.callback(give_back_memory, fit.device)

    overfit = history.overfit
    if overfit is None:
        overfit = Overfit("inconclusive", f"not checked, because {history.unmeasured['overfit']}")
    untrained = [f for f in fold(exact) if f.rule in {rule.id for rule in UNTRAINED_PART}]
    if untrained:
        rest = f"; {overfit.reason}" if history.overfit else ""
        overfit.reason = f"{untrained[0].where or 'a part of the model'} does not train{rest}"
        overfit.verdict, history.overfit = "fail", overfit
        history.touch("overfit")
    reporter.adopt(exact)
    reporter.judge()
    reporter.emit("preflight", overfit)
    unchecked = reporter.diagnosis.coverage()[1]
    result = PreflightResult(
        overfit.verdict,
        overfit.reason,
        overfit.curve,
        overfit.accuracy,
        overfit.majority_accuracy,
        Findings(
            f for cause in fold(reporter.diagnosis.found.values()) for f in (cause, *cause.symptoms)
        ),
        {r: unchecked[r] for r in _RULE_IDS if r in unchecked},
    )
    reporter.emit("status", result.headline)
    return result
