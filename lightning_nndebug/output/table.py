"""Tables for a terminal, a notebook or Markdown, and results that are shown as tables."""

import shutil
import textwrap
from abc import abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from html import escape
from itertools import starmap, zip_longest
from typing import Any

from rich.cells import cell_len

from lightning_nndebug.finding import Result, paragraphs_html
from lightning_nndebug.names import common_prefix, owner
from lightning_nndebug.output.text import printable, wrapped

_NARROWEST, _WIDEST = 80, 100
_NAME_WIDTH = 26
_GAP = "  "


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


def _folded(text: str, width: int) -> list[str]:
    """Never cut, since a cut name is useless."""
    lines = text.split("\n")
    if cell_len(text) <= width:
        return lines
    return [part for line in lines for part in textwrap.wrap(line, width, break_on_hyphens=False)]


@dataclass(frozen=True)
class Table:
    """A table of plain values.

    Attributes:
        lists_modules: Whether the first column walks through a model, so that a terminal may
            shorten its names.
    """

    title: str
    columns: Sequence[str]
    rows: Sequence[Sequence[object]]
    lists_modules: bool = False

    def as_text(self, width: int | None = None, numbers_right: bool = False) -> str:
        """Without its title. The widest columns are folded until it fits ``width``.

        Args:
            numbers_right: Align all columns but the first to the right.
        """
        rows = [list(map(cell, row)) for row in self.rows]
        if self.lists_modules:
            for row, above in zip(rows, ["", *(row[0] for row in rows)], strict=False):
                row[0] = _shortened(row[0], above)
        rows = [list(map(cell, self.columns)), *rows] if any(self.columns) else rows
        widths = [max(map(cell_len, "\n".join(c).split("\n"))) for c in zip(*rows, strict=True)]
        while width and max(widths) > 1 and sum(widths) + len(_GAP) * (len(widths) - 1) > width:
            widths[widths.index(max(widths))] -= 1

        def padded(column: int, text: str) -> str:
            space = " " * (widths[column] - cell_len(text))
            return space + text if numbers_right and column else text + space

        lines = (x for row in rows for x in zip_longest(*map(_folded, row, widths), fillvalue=""))
        return "\n".join(_GAP.join(starmap(padded, enumerate(line))).rstrip() for line in lines)

    def as_markdown(self, show: Callable[[Any], str]) -> str:
        """Without its title. ``show`` gives a value as Markdown, and so must escape it."""
        head, *body = (list(map(show, row)) for row in (self.columns, *self.rows))
        return "\n".join(f"| {' | '.join(row)} |" for row in (head, ["---"] * len(head), *body))

    def as_html(self) -> str:
        def line(tag: str, values: Sequence[object]) -> str:
            cells = "".join(f"<{tag}>{escape(cell(value))}</{tag}>" for value in values)
            return f"<tr>{cells}</tr>"

        body = line("th", self.columns) + "".join(line("td", row) for row in self.rows)
        return f"{paragraphs_html(cell(self.title))}<table>{body}</table>"


class Tabulated(Result):
    """A result that reads as its tables. Its headline and remarks then tell its findings."""

    @abstractmethod
    def _tables(self) -> list[Table]:
        """One without rows is not shown."""

    def _conclusion(self) -> list[str]:
        return list(map(cell, (self.headline, *self._remarks())))

    def __str__(self) -> str:
        width = min(max(shutil.get_terminal_size((_WIDEST, 0)).columns, _NARROWEST), _WIDEST)
        blocks = [
            f"{wrapped(cell(table.title), width)}\n"
            f"{textwrap.indent(table.as_text(width - len(_GAP)), _GAP)}\n"
            for table in self._tables()
            if table.rows
        ]
        conclusion = [part for line in self._conclusion() for part in _folded(line, width)]
        return "\n".join([*blocks, *conclusion])

    def _repr_html_(self) -> str:
        tables = "".join(table.as_html() for table in self._tables() if table.rows)
        return paragraphs_html(*self._conclusion()) + tables

    def __repr__(self) -> str:
        return cell(super().__repr__())
