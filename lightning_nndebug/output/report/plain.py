"""The report as JSON and as short Markdown. Neither holds a row of the training data."""

from dataclasses import asdict
from math import isfinite
from typing import Any

from lightning_nndebug.finding import BEYOND_RULES, Finding, not_checked_lines
from lightning_nndebug.names import spread_evenly
from lightning_nndebug.output.record_reader import RecordedRun
from lightning_nndebug.output.report.layer_table import layer_tables
from lightning_nndebug.output.report.verdict import Rung, Verdict
from lightning_nndebug.output.table import Table
from lightning_nndebug.output.text import markdown_text
from lightning_nndebug.storage import json_text
from lightning_nndebug.thresholds import Thresholds

JSON_VERSION = 1
_MOST_ITEMS = 12
_COURSE_ROWS = 6


def brief(value: Any, nested: bool = False) -> str:
    """A value for people: four digits, and the first few items of a collection."""
    if isinstance(value, float):
        return f"{value:.4g}".replace("nan", "NaN")
    if not isinstance(value, dict | list):
        return str(value)
    if isinstance(value, dict):
        items = [f"{key}: {brief(item, nested=True)}" for key, item in value.items()]
    else:
        items = [brief(item, nested=True) for item in value]
    rest = [f"{len(items) - _MOST_ITEMS} more"] if len(items) > _MOST_ITEMS + 2 else []
    text = ", ".join((items[:_MOST_ITEMS] if rest else items) + rest)
    return f"({text})" if nested else text


def shown(values: dict[str, Any]) -> dict[str, str]:
    """The entries that have a value, each in brief."""
    return {name: brief(value) for name, value in values.items() if value not in (None, [])}


def notable_settings(run: RecordedRun) -> dict[str, Any]:
    """The settings, with only those thresholds that are not at their default."""
    settings, defaults = dict(run.settings), asdict(Thresholds())
    if isinstance(limits := settings.get("thresholds"), dict):
        changed = {name: value for name, value in limits.items() if value != defaults.get(name)}
        settings["thresholds"] = changed or "defaults"
    return settings


def rung_details(rung: Rung) -> list[str]:
    fired = [r if r == cause else f"{r} (a symptom of {cause})" for r, cause in rung.failed.items()]
    lines = [f"Failed: {', '.join(fired)}."] if fired else []
    if rung.passed:
        lines.append(f"Passed: {', '.join(rung.passed)}.")
    return lines + not_checked_lines(rung.not_checked)


def to_json(run: RecordedRun, verdict: Verdict) -> str:
    summary, result = verdict.summary, run.preflight
    report = {
        "version": JSON_VERSION,
        "status": verdict.status,
        "verdict": verdict.headline,
        "completed": verdict.completed,
        "record": run.path.name,
        "started": run.time,
        **asdict(summary),
        "ladder": verdict.ladder,
        "preflight": result and {"verdict": result.verdict, "reason": result.reason},
        "versions": run.versions,
        "settings": run.settings,
        "layers": {table.title: _by_name(table) for table in layer_tables(run)},
    }
    return json_text.printed(report)


def _by_name(table: Table) -> dict[object, dict[str, object]]:
    return {
        name: {key: value for key, value in zip(table.columns[1:], row, strict=True) if value != ""}
        for name, *row in table.rows
    }


def to_markdown(run: RecordedRun, verdict: Verdict) -> str:
    summary = verdict.summary
    blocks = [f"## nndebug: {markdown_text(verdict.headline)}", BEYOND_RULES]
    blocks += map(_finding, summary.findings)
    rungs = [
        (rung.name, rung.state, " ".join(d for d in rung_details(rung) if "Passed:" not in d))
        for rung in verdict.ladder
    ]
    blocks.append(_table(("Rung", "State", "Details"), rungs))
    for index, steps in run.steps.items():
        chosen = [steps[int(n)] for n in spread_evenly(list(map(str, steps)), _COURSE_ROWS)]
        heading = f"Step (optimizer {index})" if len(run.steps) > 1 else "Step"
        rows = [(step.step, step.loss, step.norm, step.rate) for step in chosen]
        blocks.append(_table((heading, "Loss", "Gradient norm", "Learning rate"), rows))
    if run.validation:
        blocks.append(_table(("Step", "Validation loss"), _validations(run.validation)))
    versions = ", ".join(f"{name} {version}" for name, version in run.versions.items())
    lines = [*summary.notes, f"Versions: {versions}", f"Settings: {_pairs(notable_settings(run))}"]
    return "\n\n".join([*blocks, _bullets(lines)])


def _validations(losses: dict[int, float]) -> list[tuple[int, float]]:
    """A few, and the best among them."""
    steps = set(map(int, spread_evenly(list(map(str, losses)), _COURSE_ROWS)))
    finite = [step for step, loss in losses.items() if isfinite(loss)]
    steps.update(sorted(finite, key=losses.__getitem__)[:1])
    return [(step, losses[step]) for step in sorted(steps)]


def _finding(finding: Finding) -> str:
    evidence = [f"Evidence: {_pairs(finding.evidence)}"] if finding.evidence else []
    return f"**{markdown_text(finding.heading)}**\n\n{_bullets([*finding.details, *evidence])}"


def _pairs(values: dict[str, Any]) -> str:
    return "; ".join(f"{name} = {text}" for name, text in shown(values).items())


def _bullets(lines: list[str]) -> str:
    return "\n".join(f"- {markdown_text(line)}" for line in lines)


def _table(headings: tuple[str, ...], rows: list[Any]) -> str:
    return Table("", headings, rows).as_markdown(lambda value: markdown_text(brief(value)))
