"""The lines that a sweep prints."""

import math
import textwrap
from collections.abc import Iterator, Sequence
from importlib.util import find_spec
from pathlib import Path
from statistics import NormalDist, fmean

from wild.observe import Alarm, Outcome
from wild.runs import Run

# These need the most of a model's step, so they are the first to go unchecked in foreign code.
TRACKED = ("labels-unrelated", "batch-mixing")
_Z = NormalDist().inv_cdf(0.975)


def wilson(hits: int, count: int) -> tuple[float, float]:
    """The 95% score interval of a share."""
    centre = hits + _Z**2 / 2
    spread = _Z * math.sqrt(hits * (count - hits) / count + _Z**2 / 4)
    return max(0.0, (centre - spread) / (count + _Z**2)), (centre + spread) / (count + _Z**2)


def heading(bare: bool) -> str:
    if bare:
        return "Unwatched. Each loss is the first batch's, then the mean of the last tenth."
    return f"Watched by {Path(find_spec('lightning_nndebug').origin).parent}"


def _losses(outcome: Outcome) -> str:
    """One pair for each backward pass of a batch, as a GAN has two."""
    pairs = []
    for index in range(max(map(len, outcome.losses), default=0)):
        curve = [batch[index] for batch in outcome.losses if len(batch) > index]
        pairs.append(f"{curve[0]:.4g} -> {fmean(curve[-math.ceil(len(curve) / 10) :]):.4g}")
    return f"loss {', '.join(pairs)}" if pairs else ""


def _alarm(alarm: Alarm) -> str:
    place = f" in {alarm.where}" if alarm.where else ""
    folded = f", under {alarm.under}" if alarm.under else ""
    withdrawn = ", withdrawn" if alarm.withdrawn else ""
    return f"{alarm.severity} [{alarm.rule}]{place}, step {alarm.step}{folded}{withdrawn}"


def _status(run: Run, bare: bool) -> str:
    if run.kind == "planted" and not bare:
        return "named" if run.is_right else "MISSED"
    if run.outcome.crash:
        return "CRASH"
    if run.outcome.alarms:
        return "ALARM"
    return "MOVED" if run.same_weights is False else "ok"


def describe(run: Run, bare: bool, verbose: bool) -> Iterator[str]:
    outcome, notes = run.outcome, []
    unchecked = [] if bare or run.kind == "source" else sorted({*TRACKED} - outcome.checked)
    if bare:
        notes.append(_losses(outcome))
    elif run.kind == "planted":
        wanted = "" if run.is_right else f", not {' or '.join(run.expected)}"
        notes.append(f"first: {outcome.first or 'nothing'}{wanted}")
    if unchecked:
        notes.append(f"not checked: {', '.join(unchecked)}")
    if run.same_weights is not None:
        notes.append("same weights" if run.same_weights else "other weights than a bare run")
    size = f"{len(outcome.losses):5} batches {outcome.seconds:5.1f} s"
    yield f"{_status(run, bare):6} {run.kind:7} {run.name:42} {size}  {'; '.join(notes)}".rstrip()
    for alarm in outcome.alarms:
        yield f"    {_alarm(alarm)}"
        if verbose:
            yield textwrap.indent(f"{alarm.message}\nFix: {alarm.fix}", " " * 8)
    if verbose and bare and outcome.logged:
        yield "    " + ", ".join(f"{name} {value:.4g}" for name, value in outcome.logged.items())
    if verbose:
        reasons = outcome.not_checked
        yield from (f"    {rule}: {reasons[rule]}" for rule in unchecked if rule in reasons)
    if outcome.crash:
        yield f"    raised: {outcome.crash}"
        if verbose and outcome.traceback:
            yield textwrap.indent(outcome.traceback.rstrip(), " " * 8)


def _share(what: str, hits: Sequence[object]) -> Iterator[str]:
    if hits:
        count = sum(map(bool, hits))
        low, high = wilson(count, len(hits))
        share = f"{count / len(hits):.0%}, 95% interval {low:.0%} to {high:.0%}"
        yield f"{what}: {count} of {len(hits)} ({share})"


def totals(runs: Sequence[Run]) -> Iterator[str]:
    healthy = [run.outcome for run in runs if run.kind == "healthy"]
    errors = [any(alarm.severity == "error" for alarm in each.alarms) for each in healthy]
    yield from _share("Healthy runs with a warning or error", [each.alarms for each in healthy])
    yield from _share("Healthy runs with an error", errors)
    yield from _share("Healthy runs that crashed", [each.crash for each in healthy])
    for rule in TRACKED:
        checked = [rule in each.checked for each in healthy]
        yield from _share(f"Healthy runs with {rule} checked", checked)
    compared = [run.same_weights for run in runs if run.same_weights is not None]
    yield from _share("Healthy runs with a bare run's weights", compared)
    named = [run.is_right for run in runs if run.kind == "planted"]
    yield from _share("Planted faults named first", named)
    if unloaded := [run.name for run in runs if run.kind == "source"]:
        yield f"Sources that did not run to their end: {', '.join(unloaded)}"
    yield f"CPU time: {sum(run.outcome.seconds for run in runs):.0f} s"
