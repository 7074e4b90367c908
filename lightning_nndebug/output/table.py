"""Shows a result as a headline and tables, in a terminal or a notebook."""

import shutil
from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from html import escape
from io import StringIO

import rich.box
import rich.table
from rich.console import Console
from rich.text import Text

from lightning_nndebug.finding import Verdict
from lightning_nndebug.names import common_prefix, owner
from lightning_nndebug.output.text import printable

_NARROWEST, _WIDEST = 80, 100
_NAME_WIDTH = 26


def cell(value: object) -> str:
    if value is None:
        return "-"
    if isinstance(value, bool):
        return "yes" if value else "no"
    return f"{value:.3g}" if isinstance(value, float) else printable(str(value))


def _shortened(name: str, above: str) -> str:
    """A long dotted name without the start that it shares with the one above it."""
    shared = (common_prefix([owner(name), above]) or "").split(".")
    rest = name
    for part in filter(None, shared):
        if len(rest) > _NAME_WIDTH:
            rest = rest.removeprefix(f"{part}.")
    return name if rest == name else f"..{rest}"


@dataclass(frozen=True)
class Table:
    """A table of plain values. One without rows is not shown.

    Attributes:
        lists_modules: Whether the first column walks through a model, so that a terminal may
            shorten its names.
    """

    title: str
    columns: Sequence[str]
    rows: Sequence[Sequence[object]]
    lists_modules: bool = False

    def as_rich(self) -> rich.table.Table:
        table = rich.table.Table(box=rich.box.SIMPLE_HEAD, show_edge=False, padding=(0, 0, 0, 1))
        for column in self.columns:
            table.add_column(Text(cell(column)), overflow="fold")  # A cut name is useless.
        above = ""
        for row in self.rows:
            first, *others = map(cell, row)
            shown = _shortened(first, above) if self.lists_modules else first
            table.add_row(*map(Text, (shown, *others)))
            above = first
        return table

    def as_html(self) -> str:
        def line(tag: str, values: Sequence[object]) -> str:
            cells = "".join(f"<{tag}>{escape(cell(value))}</{tag}>" for value in values)
            return f"<tr>{cells}</tr>"

        body = line("th", self.columns) + "".join(line("td", row) for row in self.rows)
        return f"<p><b>{escape(cell(self.title))}</b></p><table>{body}</table>"


class Tabulated(ABC):
    """A result that reads as its tables, followed by what they come to."""

    @property
    @abstractmethod
    def headline(self) -> str: ...

    @abstractmethod
    def _tables(self) -> list[Table]: ...

    def _remarks(self) -> list[str]:
        return []

    def __str__(self) -> str:
        width = min(max(shutil.get_terminal_size((_WIDEST, 0)).columns, _NARROWEST), _WIDEST)
        page = StringIO()
        console = Console(file=page, width=width, color_system=None, force_jupyter=False)
        for table in self._tables():
            if table.rows:
                console.print(Text(cell(table.title)), table.as_rich(), "", sep="")
        for line in (self.headline, *self._remarks()):
            console.print(Text(cell(line)))
        return "\n".join(line.rstrip() for line in page.getvalue().splitlines())

    def _repr_html_(self) -> str:
        tables = "".join(table.as_html() for table in self._tables() if table.rows)
        remarks = "".join(f"<p>{escape(cell(line))}</p>" for line in self._remarks())
        return self._headline_html() + remarks + tables

    def _headline_html(self) -> str:
        return f"<p><b>{escape(cell(self.headline))}</b></p>"

    def __repr__(self) -> str:
        return f"<{cell(self.headline)}>"


@dataclass(frozen=True, repr=False)
class Judged(Tabulated):
    """A result that comes to a verdict, with its reason and, for a fault, its place."""

    verdict: Verdict
    reason: str
    where: str | None

    @property
    def passed(self) -> bool:
        return self.verdict == "pass"
