"""The report as one HTML file that loads nothing."""

from functools import cache
from math import isfinite
from typing import Any

from jinja2 import Environment, PackageLoader, StrictUndefined, Template
from markupsafe import Markup

from lightning_nndebug.finding import BEYOND_RULES
from lightning_nndebug.output.record_reader import RecordedRun
from lightning_nndebug.output.report.figures import Figures
from lightning_nndebug.output.report.layer_table import layer_tables
from lightning_nndebug.output.report.plain import brief, notable_settings, rung_details, shown
from lightning_nndebug.output.report.verdict import NOT_ASKED, judge
from lightning_nndebug.output.text import printable
from lightning_nndebug.storage.drafts import write_whole
from lightning_nndebug.storage.folders import report_of
from lightning_nndebug.storage.location import Location


def _visible(value: Any) -> Any:
    """Escaping leaves control characters in, and one of them can reverse a whole line."""
    return printable(value) if isinstance(value, str) and not isinstance(value, Markup) else value


@cache
def _template() -> Template:
    environment = Environment(
        loader=PackageLoader(__package__, "templates"),
        autoescape=True,
        undefined=StrictUndefined,
        finalize=_visible,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters.update(brief=brief, details=rung_details, shown=shown)
    environment.filters["sentence"] = lambda text: text[:1].upper() + text[1:]
    environment.tests["not_finite"] = lambda value: isinstance(value, float) and not isfinite(value)
    return environment.get_template("report.html")


def to_html(run: RecordedRun) -> str:
    return _template().render(
        run=run,
        not_asked=NOT_ASKED,
        beyond_rules=BEYOND_RULES,
        verdict=judge(run),
        figures=Figures(run),
        tables=layer_tables(run),
        settings=notable_settings(run),
    )


def write_html(run: RecordedRun) -> Location:
    """Next to the record."""
    page = to_html(run).encode()
    # Only now, since another fit may have begun in this folder while the page was drawn.
    file = report_of(run.path)
    write_whole(file, lambda draft: draft.write_bytes(page), file.parent)
    return file
