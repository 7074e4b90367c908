"""``nndebug report``: rebuild a run's report from its record."""

import os

from lightning_nndebug.errors import InputError, describe
from lightning_nndebug.finding import Severity
from lightning_nndebug.output.record_reader import read_run
from lightning_nndebug.output.report.page import write_html
from lightning_nndebug.output.report.plain import to_json, to_markdown
from lightning_nndebug.output.report.verdict import judge
from lightning_nndebug.output.text import printable
from lightning_nndebug.storage.folders import own_records, records_below
from lightning_nndebug.storage.location import locate
from lightning_nndebug.tools.runs import tabulate_runs


def report(
    run: str | os.PathLike[str],
    format: str = "html",
    fail_on: Severity | None = None,
    every_fit: bool = False,
) -> tuple[str, bool]:
    """The text to print, and whether the gate fails.

    Args:
        run: A log folder or its ``nndebug`` folder, which mean their latest fit, a record file, or
            a folder of runs, which gives a table.
        format: ``"json"``, ``"markdown"``, or ``"html"``, which writes a file next to the record.
        fail_on: Fail on a finding this grave, and on a fit that is incomplete.
        every_fit: Give a table with every fit under the folder, also the earlier ones of a run.
    """
    place = locate(run)
    try:
        is_folder = place.is_dir()
        own = own_records(place) if is_folder and not every_fit else []
        below = records_below(place, every_fit) if is_folder and not own else []
    except OSError as error:
        raise InputError(f"cannot read {run}: {error.strerror or describe(error)}") from None
    if below:
        return tabulate_runs(below, format, fail_on)
    recorded = read_run(run)
    verdict = judge(recorded)
    failed = verdict.fails(fail_on)
    if format != "html":
        return {"json": to_json, "markdown": to_markdown}[format](recorded, verdict), failed
    try:
        path = write_html(recorded)
    except OSError as error:
        cause = error.strerror or describe(error)
        raise InputError(f"cannot write to {recorded.path.parent}: {cause}") from None
    lines = [f"nndebug: {verdict.headline}"]
    lines += [f"  {finding.in_one_line}" for finding in verdict.summary.alarms]
    lines.append(f"  Report of {recorded.path.name}: {path}")
    if len(own) > 1:  # A tracker has one folder for all runs, and gives that as the latest's.
        lines += ["", tabulate_runs(own, format, None)[0]]
    return printable("\n".join(lines)), failed
