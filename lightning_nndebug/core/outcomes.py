"""Tells ``nndebug run`` how each fit ended, from whichever process it ran in."""

import os
from contextlib import suppress
from pathlib import Path

from lightning_nndebug.finding import Summary

VARIABLE = "NNDEBUG_OUTCOMES"
UNCHECKED = "unchecked"
_ENDED = "ended"


def tell(summary: Summary, is_checked: bool) -> None:
    """Append the severities of its findings to the file that the variable names, if it does."""
    if path := os.environ.get(VARIABLE):
        words = [each.severity for cause in summary.findings for each in (cause, *cause.symptoms)]
        line = " ".join([_ENDED if is_checked else UNCHECKED, *words]) + "\n"
        # Never created here: once the command is over, nobody would remove it.
        with suppress(OSError), open(os.open(path, os.O_WRONLY | os.O_APPEND), "w") as file:
            file.write(line)


def read(path: Path) -> set[str]:
    """Every severity that was found, and ``UNCHECKED`` if that holds. Empty if no fit has ended."""
    try:
        return set(path.read_text().split())
    except FileNotFoundError:  # The script has cleared the temporary folder.
        return {UNCHECKED}
