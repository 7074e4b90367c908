"""Findings and the summary on the terminal."""

import os
import sys
import traceback
from contextlib import suppress
from typing import IO

from rich import get_console
from rich.console import Console
from rich.text import Text
from tqdm.auto import tqdm

from lightning_nndebug.core.sink import Sink
from lightning_nndebug.finding import BEYOND_RULES, Finding, Notice, Summary, not_checked_lines
from lightning_nndebug.names import counted, some
from lightning_nndebug.output.redaction import redacted_text
from lightning_nndebug.output.report_file import ReportSink
from lightning_nndebug.output.text import NOTEBOOK_WIDTH, printable, wrapped
from lightning_nndebug.storage.location import Location

_STYLES = {"info": "cyan", "warning": "bold yellow", "error": "bold red"}
_MOST_NAMED = 2


def say(heading: str, details: list[str] | None = None, style: str = "") -> None:
    """Print above any progress bar. Rich's own bar lives on this console; tqdm's steps aside."""
    console = get_console()
    if console.is_jupyter:  # Rich would show HTML there, which cuts long lines off.
        console = Console(
            force_jupyter=False, force_terminal=True, color_system="standard", width=NOTEBOOK_WIDTH
        )
    # A log file or a pipe gets whole lines, so that they can be searched.
    width = console.width if console.is_terminal else sys.maxsize
    text = Text.assemble((_indented(f"nndebug: {heading}", "", width), style))
    for line in details or ():
        text.append("\n" + _indented(line, "  ", width))
    try:
        with tqdm.external_write_mode():
            if console.is_terminal:
                console.print(text, soft_wrap=True)
            else:  # On a broken pipe, rich would point stdout at the null device and exit.
                print(text.plain, file=console.file, flush=True)
    except (OSError, ValueError, SystemExit):  # Broken, full, closed, or of a narrow encoding.
        _discard_unwritten(console.file)
        try:
            print(text.plain, file=sys.stderr, flush=True)
        except (OSError, ValueError):
            _discard_unwritten(sys.stderr)


def _discard_unwritten(stream: IO[str]) -> None:
    """Or Python would try again at exit, fail, and turn the exit status into 120."""
    with suppress(OSError, ValueError), open(os.devnull, "w") as nowhere:
        with suppress(OSError):
            stream.flush()
            return
        descriptor = stream.fileno()
        kept = os.dup(descriptor)
        try:
            os.dup2(nowhere.fileno(), descriptor)
            stream.flush()
        finally:
            os.dup2(kept, descriptor)
            os.close(kept)


def _indented(text: str, indent: str, width: int) -> str:
    lines = printable(text).split("\n")
    return "\n".join(wrapped(line, width, indent, indent + "  ") for line in lines)


def summary_lines(summary: Summary) -> list[str]:
    """All that there is to say."""
    lines = _numbered(summary)
    lines += [f"Note [{f.rule}]: {f.message}" for f in summary.findings if not f.is_alarm]
    lines += summary.notes
    if summary.checked:
        lines.append(f"Checked: {counted(len(summary.checked), 'rule')}.")
    return [*lines, *not_checked_lines(summary.not_checked), BEYOND_RULES]


def _numbered(summary: Summary) -> list[str]:
    return [f"{position}. {f.in_one_line}" for position, f in enumerate(summary.alarms, 1)]


def _short_lines(summary: Summary, report: Location) -> list[str]:
    """One line for a healthy fit. The report has the rest."""
    last = []
    if noted := list(dict.fromkeys(f.rule for f in summary.findings if not f.is_alarm)):
        last.append(f"Notes: {some(noted, _MOST_NAMED)}.")
    if summary.not_checked:
        last.append(_not_checked(summary.not_checked))
    notices = [note for note in summary.notes if isinstance(note, Notice)]
    return [*_numbered(summary), *notices, " ".join([*last, f"Report: {report}"])]


def _not_checked(reasons: dict[str, str]) -> str:
    """With a reason that holds for all, or that quotes an exception, which the report may not."""
    distinct = list(dict.fromkeys(reasons.values()))
    shown = distinct if len(distinct) == 1 else [r for r in distinct if redacted_text(r) != r]
    rules = sorted(reasons, key=lambda rule: reasons[rule] not in shown)
    why = f" ({'; '.join(shown)})" if shown else ""
    return f"Not checked: {some(rules, _MOST_NAMED)}{why}."


class ConsoleSink(Sink):
    """Shows each cause once, when it is found. Information waits for the summary.

    Args:
        report: With one, routine results and the reasons for what was not checked are left to it.
    """

    def __init__(self, report: ReportSink | None = None, summarises: bool = True) -> None:
        self._summarises = summarises
        self._report = report
        self._shown: set[str] = set()

    def finding(self, finding: Finding, is_cause: bool) -> None:
        if (finding.is_alarm and is_cause) or finding.rule in self._shown:
            self._shown.add(finding.rule)
            say(finding.heading, finding.details, _STYLES[finding.severity])

    def status(self, text: str) -> None:
        say(text, style="dim")

    def progress(self, text: str) -> None:
        if self._report is None:
            self.status(text)

    def internal_error(self, what: str, error: Exception) -> None:
        details = [str(error)] if isinstance(error, OSError) else traceback.format_exception(error)
        heading = f"{what} failed and is now off. Training goes on."
        say(heading, "".join(details).splitlines(), _STYLES["error"])

    def finish(self, summary: Summary) -> None:
        if self._report is not None and self._report.path is not None:
            limit = "" if summary.alarms or summary.error else f". {BEYOND_RULES}"
            say(summary.verdict + limit, _short_lines(summary, self._report.path), "bold")
        elif self._summarises:
            say(summary.verdict, summary_lines(summary), "bold")
