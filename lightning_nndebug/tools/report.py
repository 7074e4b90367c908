"""``nndebug report``: rebuild a run's report from its record."""

import os

from lightning_nndebug.errors import InputError, describe
from lightning_nndebug.finding import SEVERITIES, Severity
from lightning_nndebug.output.record_reader import read_run
from lightning_nndebug.output.report.page import write_html
from lightning_nndebug.output.report.plain import to_json, to_markdown
from lightning_nndebug.output.report.verdict import judge
from lightning_nndebug.output.text import printable


def report(
    run: str | os.PathLike[str], format: str = "html", fail_on: Severity | None = None
) -> tuple[str, bool]:
    """The text to print, and whether the gate fails.

    Args:
        run: A log folder, its ``nndebug`` folder or a record file. A folder means its latest fit.
        format: ``"json"``, ``"markdown"``, or ``"html"``, which writes a file next to the record.
        fail_on: Fail on a finding this grave, and on a fit that is incomplete.
    """
    recorded = read_run(run)
    verdict = judge(recorded)
    found = [f for cause in verdict.summary.findings for f in (cause, *cause.symptoms)]
    failed = fail_on is not None and (
        verdict.status == "incomplete"
        or not verdict.completed
        or any(SEVERITIES.index(f.severity) >= SEVERITIES.index(fail_on) for f in found)
    )
    if format != "html":
        return {"json": to_json, "markdown": to_markdown}[format](recorded, verdict), failed
    try:
        path = write_html(recorded)
    except OSError as error:
        cause = error.strerror or describe(error)
        raise InputError(f"cannot write to {recorded.path.parent}: {cause}") from None
    lines = [f"nndebug: {verdict.headline}"]
    lines += [f"  {finding.heading}" for finding in verdict.summary.alarms]
    return printable("\n".join([*lines, f"  Report of {recorded.path.name}: {path}"])), failed
