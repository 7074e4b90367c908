"""``nndebug report`` on a folder of runs: a row for each."""

import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field
from math import isfinite, nan
from statistics import fmean
from typing import Any

from lightning_nndebug.errors import InputError
from lightning_nndebug.finding import Severity, problems
from lightning_nndebug.output.record_reader import RecordedRun, read_run
from lightning_nndebug.output.report.plain import brief
from lightning_nndebug.output.report.verdict import judge
from lightning_nndebug.output.table import Table
from lightning_nndebug.output.text import markdown_text
from lightning_nndebug.storage import json_text
from lightning_nndebug.storage.folders import FOLDER
from lightning_nndebug.storage.location import Location

JSON_VERSION = 1
_FINAL_STEPS = 20  # One batch's loss is too noisy to rank runs by.
_HEADINGS = "Run", "Verdict", "First rule", "Steps", "Loss", "Validation loss"


@dataclass(frozen=True)
class Row:
    """One fit.

    Attributes:
        status: As in the report of that fit, or ``"unreadable"``.
        verdict: Its headline, or why it cannot be read.
        fails: Whether the gate does.
    """

    run: str
    record: str
    status: str
    verdict: str
    fails: bool
    completed: bool = False
    problems: int | None = None
    first_rule: str | None = None
    steps: int | None = None
    loss: float | None = None
    validation_loss: float | None = None
    settings: dict[str, Any] = field(default_factory=dict)

    @property
    def cells(self) -> tuple[object, ...]:
        return self.run, self._outcome, self.first_rule, self.steps, self.loss, self.validation_loss

    @property
    def _outcome(self) -> str:
        if self.status == "failed" and self.problems:
            return problems(self.problems) + ("" if self.completed else ", incomplete")
        return problems(0) if self.status == "passed" else self.status


def tabulate_runs(
    records: Sequence[Location], format: str, fail_on: Severity | None
) -> tuple[str, bool]:
    """The text to print, and whether the gate fails for any of them."""
    names = _names(records)
    rows = [_row(name, record, fail_on) for name, record in zip(names, records, strict=True)]
    differing, failed = _differing(rows), any(row.fails for row in rows)
    if format == "json":
        listing = {"version": JSON_VERSION, "runs": rows, "differing": differing}
        return json_text.printed(listing), failed
    cells = [[*row.cells, *map(row.settings.get, differing)] for row in rows]
    shown = [["-" if value is None else brief(value) for value in row] for row in cells]
    table = Table("", (*_HEADINGS, *differing), shown)
    return table.as_markdown(markdown_text) if format == "markdown" else table.as_text(), failed


def _names(records: Sequence[Location]) -> list[str]:
    """Each path from where they part, with the file's name only where a folder has several fits."""
    fits = Counter(record.parent for record in records)
    paths = [re.split(r"[/\\]", str(r if fits[r.parent] > 1 else r.parent)) for r in records]
    paths = [[part for part in path if part != FOLDER] or ["."] for path in paths]
    while all(len(path) > 1 and path[0] == paths[0][0] for path in paths):
        paths = [path[1:] for path in paths]
    return list(map("/".join, paths))


def _row(name: str, record: Location, fail_on: Severity | None) -> Row:
    try:
        run = read_run(record, for_report=True)
    except InputError as error:  # One job that died as it began must not hide the others.
        return Row(name, str(record), "unreadable", str(error), fail_on is not None)
    verdict = judge(run)
    alarms = verdict.summary.alarms
    return Row(
        run=name,
        record=str(record),
        status=verdict.status,
        verdict=verdict.headline,
        fails=verdict.fails(fail_on),
        completed=verdict.completed,
        problems=len(alarms),
        first_rule=alarms[0].rule if alarms else None,
        steps=verdict.summary.steps,
        loss=_final_loss(run),
        validation_loss=run.validation[max(run.validation)] if run.validation else None,
        settings=_settings(run),
    )


def _final_loss(run: RecordedRun) -> float | None:
    """Of the first optimizer. A batch that a guard has skipped does not spoil the mean."""
    losses = [step.loss for step in next(iter(run.steps.values()), {}).values()][-_FINAL_STEPS:]
    return fmean(list(filter(isfinite, losses)) or [nan]) if losses else None


def _settings(run: RecordedRun) -> dict[str, Any]:
    rates = [step.rate for steps in run.steps.values() for step in steps.values()]
    measured = {
        "learning_rate": max(filter(isfinite, rates), default=None),
        "parameters": sum(size for size, _, _ in run.parameters.values()) or None,
        "trainable": sum(size for size, trains, _ in run.parameters.values() if trains) or None,
    }
    return measured | run.training_settings


def _differing(rows: Sequence[Row]) -> list[str]:
    known = [row.settings for row in rows if row.settings]
    names = dict.fromkeys(name for settings in known for name in settings)
    if all(settings["trainable"] == settings["parameters"] for settings in known):
        names.pop("trainable", None)
    return [name for name in names if any(s.get(name) != known[0].get(name) for s in known)]
