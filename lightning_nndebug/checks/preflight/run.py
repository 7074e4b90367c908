"""The whole pre-flight, and its result."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import partial
from typing import TypeVar

import torch

from lightning_nndebug.checks.gradients.rules import ForgottenStart
from lightning_nndebug.checks.preflight.future import find_future_leak
from lightning_nndebug.checks.preflight.mixing import find_batch_mixing
from lightning_nndebug.checks.preflight.overfit import OverfitTest
from lightning_nndebug.checks.preflight.perturb import Experiment, find_forgotten_start
from lightning_nndebug.checks.preflight.pooling import find_deaf_rows
from lightning_nndebug.checks.preflight.probes import FirstStepProbe
from lightning_nndebug.checks.preflight.rehearsal import UNTRAINED_PART
from lightning_nndebug.checks.preflight.rules import EXPERIMENTS, BatchMixing, FutureLeak, Overfit
from lightning_nndebug.checks.tokens.rules import Pooling
from lightning_nndebug.core.diagnosis import fold
from lightning_nndebug.core.facts import Fact, Facts
from lightning_nndebug.core.fit import Fit
from lightning_nndebug.core.reporter import Reporter
from lightning_nndebug.core.sink import Sink
from lightning_nndebug.errors import Unavailable, describe
from lightning_nndebug.finding import Findings, Judged
from lightning_nndebug.recording.replay import Replay, replaying
from lightning_nndebug.recording.tape import Recording
from lightning_nndebug.sandbox.run import give_back_memory
from lightning_nndebug.thresholds import Thresholds

T = TypeVar("T")
_OF_LEAKS = FutureLeak, ForgottenStart, BatchMixing
_RULE_IDS = [rule.id for rule in EXPERIMENTS]


@dataclass(frozen=True, repr=False)
class PreflightResult(Judged):
    """The outcome of the pre-flight.

    Attributes:
        curve: The loss on the one batch at every step. A restart at another rate follows on.
        accuracy: On that batch at the end, for a loss that classifies.
        majority_accuracy: What always answering with its most common class gives.
        not_checked: The experiments that could not run, each with the reason.
    """

    title = "Pre-flight"
    curve: list[float]
    accuracy: float | None
    majority_accuracy: float | None
    not_checked: dict[str, str]

    @classmethod
    def unchecked(cls, reason: str) -> "PreflightResult":
        skipped = dict.fromkeys(_RULE_IDS, reason)
        return cls("inconclusive", f"not checked, because {reason}", [], None, None, skipped)


def _attempt(facts: Facts, kinds: Sequence[type[Fact]], work: Callable[[], T]) -> T | None:
    """Any other error is one of ours, and must not read as the model's."""
    try:
        return work()
    except Unavailable as error:
        reason = str(error)
    except (torch.OutOfMemoryError, MemoryError) as error:
        reason = f"the memory ran out ({describe(error)})"
    facts.unmeasured.update(dict.fromkeys(kinds, reason))
    return None


def _measure(facts: Facts, kind: type[Fact], work: Callable[[], Fact]) -> None:
    _attempt(facts, [kind], lambda: facts.put(work()))


def _look_for_leaks(fit: Fit, replay: Replay) -> None:
    facts, trial = fit.facts, Experiment(fit, replay)
    _measure(facts, FutureLeak, lambda: FutureLeak(find_future_leak(trial)))
    _measure(facts, ForgottenStart, lambda: ForgottenStart(find_forgotten_start(trial)))
    _measure(facts, Pooling, lambda: find_deaf_rows(trial))
    _measure(facts, BatchMixing, lambda: BatchMixing(find_batch_mixing(trial)))


@contextmanager
def _replay_of(
    fit: Fit, recording: Recording, kinds: Sequence[type[Fact]]
) -> Iterator[Replay | None]:
    with ExitStack() as stack:
        replay = _attempt(fit.facts, kinds, lambda: stack.enter_context(replaying(recording)))
        if replay is not None:
            stack.callback(give_back_memory, fit.device)
        yield replay


def find_leaks(fit: Fit, recording: Recording) -> bool:
    """After the recorded step's backward. False if it cannot be replayed."""
    with _replay_of(fit, recording, FirstStepProbe.makes) as replay:
        if replay is not None:
            _attempt(fit.facts, _OF_LEAKS, partial(_look_for_leaks, fit, replay))
        return replay is not None


def try_to_overfit(
    fit: Fit, recording: Recording, limits: Thresholds, reporter: Reporter
) -> PreflightResult:
    """After a backward. Has the rules judge all experiments so far."""
    facts, exact = fit.facts, []
    with _replay_of(fit, recording, [Overfit]) as replay:
        if replay is not None:
            reporter.progress("pre-flight: trying to memorise one batch on a copy of the weights")
            test = OverfitTest(fit, replay, limits, reporter.progress)
            _measure(facts, Overfit, test.run)
            exact = test.findings

    tried = facts.get(Overfit)
    overfit = tried or Overfit("inconclusive", f"not checked, because {facts.lack(Overfit)}")
    ids = {rule.id for rule in UNTRAINED_PART}
    if untrained := [f for f in fold(exact, reporter.diagnosis.order) if f.rule in ids]:
        rest = f"; {overfit.reason}" if tried else ""
        overfit.reason = f"{untrained[0].where or 'a part of the model'} does not train{rest}"
        overfit.verdict = "fail"
        facts.put(overfit)
    reporter.adopt(exact)
    result = _judged(overfit, reporter)
    reporter.each(Sink.result, overfit)
    reporter.progress(result.headline)
    return result


def put_off(reporter: Reporter) -> PreflightResult:
    """The outcome of the tests for leaks alone."""
    return _judged(Overfit("inconclusive", "there has been no doubt that the run learns"), reporter)


def _judged(overfit: Overfit, reporter: Reporter) -> PreflightResult:
    reporter.judge()
    unchecked = reporter.diagnosis.coverage()[1]
    return PreflightResult(
        overfit.verdict,
        overfit.reason,
        overfit.curve,
        overfit.accuracy,
        overfit.majority_accuracy,
        {r: unchecked[r] for r in _RULE_IDS if r in unchecked},
        findings=Findings(f for c in reporter.diagnosis.findings for f in (c, *c.symptoms)),
    )
