"""The whole pre-flight, and its result."""

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cache
from html import escape
from typing import Any, TypeVar

from lightning_nndebug.backends.sandbox import give_back_memory, isolated
from lightning_nndebug.diagnosis import fold
from lightning_nndebug.errors import why_not
from lightning_nndebug.facts.run import Overfit, Verdict
from lightning_nndebug.finding import Findings
from lightning_nndebug.fit import Fit
from lightning_nndebug.preflight.future import find_future_leak
from lightning_nndebug.preflight.memory import find_forgotten_start
from lightning_nndebug.preflight.mixing import find_batch_mixing
from lightning_nndebug.preflight.overfit import OverfitTest
from lightning_nndebug.preflight.perturb import Experiment
from lightning_nndebug.preflight.rehearsal import UNTRAINED_PART
from lightning_nndebug.reporter import Reporter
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


def run_preflight(fit: Fit, batch: Any, limits: Thresholds, reporter: Reporter) -> PreflightResult:
    """Run the experiments, put their facts into the history, and have the rules judge them."""
    history = fit.history

    def attempt(topic: str, work: Callable[[], T]) -> T | None:
        try:
            result = work()
        except Exception as error:  # The copy runs the user's code, which may raise anything.
            history.unmeasured[topic] = why_not(error)
            return None
        history.touch(topic)
        return result

    reporter.emit("status", "pre-flight: trying to memorise one batch on a copy of the model")
    test = OverfitTest(fit, batch, limits, lambda text: reporter.emit("status", text))
    with isolated(fit.device):
        experiment = cache(lambda: Experiment(fit, batch))
        history.future_leak = attempt("future_leak", lambda: find_future_leak(experiment()))
        history.forgotten_length = attempt("memory", lambda: find_forgotten_start(experiment()))
        history.batch_mixing = attempt("batch_mixing", lambda: find_batch_mixing(experiment()))
        experiment.cache_clear()
        overfit = history.overfit = attempt("overfit", test.run)
    give_back_memory(fit.device)
    untrained = [f for f in fold(test.findings) if f.rule in {rule.id for rule in UNTRAINED_PART}]
    if overfit is not None and untrained:
        overfit.verdict = "fail"
        overfit.reason = (
            f"{untrained[0].where or 'a part of the model'} does not train; {overfit.reason}"
        )
    reporter.adopt(test.findings)
    reporter.judge()
    if overfit is None:
        overfit = Overfit("inconclusive", f"not checked, because {history.unmeasured['overfit']}")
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
