"""Line plots as inline SVG.

pygal draws them because every fit pays for its report: it imports in a few hundredths of a
second, and keeps no figure or font state that the user's own plots would share.
"""

import sys
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import cycle
from typing import Any

import numpy as np
import pygal
from numpy.typing import ArrayLike

from lightning_nndebug.output.report.axis import Axis
from lightning_nndebug.output.text import printable

# pygal's finder for map plugins is of a retired kind, and warns on each of the user's imports
# that fails.
sys.meta_path[:] = [f for f in sys.meta_path if not isinstance(f, pygal.PluginImportFixer)]

_COLOURS = ("#1f6feb", "#d97706", "#15803d", "#7c3aed")
_MARK, _FLOOR = "#111827", "#dc2626"
_MOST_POINTS = 400
_MOST_DOTS = 30
_CSS = (
    ".nndebug-plot{max-width:100%;height:auto;background:#fff;font:12px system-ui,sans-serif}"
    ".nndebug-plot .background{fill:#fff}"
    ".nndebug-plot text{fill:#374151}"
    ".nndebug-plot .title,.nndebug-plot .x text,.nndebug-plot .no_data{text-anchor:middle}"
    ".nndebug-plot .y text{text-anchor:end}"
    ".nndebug-plot path{fill:none}"
    ".nndebug-plot .axis path{stroke:#e5e7eb}"
    ".nndebug-plot .series path{stroke-width:1.5;stroke-opacity:.8;stroke-linejoin:round}"
)
_STYLE = pygal.style.Style(label_font_size=12, title_font_size=12, legend_font_size=11)


@dataclass(frozen=True)
class Line:
    """One curve. A value that is not finite leaves a gap. Without ``ys``, dots on the floor."""

    label: str
    xs: ArrayLike
    ys: ArrayLike | None


def curve_svg(xs: ArrayLike, ys: ArrayLike, x_label: str, y_label: str, log_x: bool = False) -> str:
    """One curve as an ``<svg>`` element that needs no script, font or style sheet."""
    return lines_svg([Line(y_label, xs, ys)], x_label, y_label, log_x=log_x)


def lines_svg(
    lines: Sequence[Line],
    x_label: str,
    y_label: str,
    log_x: bool = False,
    mark: float | None = None,
) -> str:
    """Several curves. The y axis turns logarithmic when the values are far apart.

    Args:
        mark: The x value of an upright line.
    """
    xs = np.concatenate(
        [*(np.asarray(line.xs, float) for line in lines), [] if mark is None else [mark]]
    )
    x = Axis(xs, log_x, whole=not log_x and bool(np.all(xs == np.floor(xs))))
    ys = [np.asarray(line.ys, float) for line in lines if line.ys is not None]
    y = Axis(np.concatenate(ys), log=True)
    chart = pygal.XY(
        width=520,
        height=290,
        margin=8,
        margin_right=28,
        margin_bottom=14,
        explicit_size=True,
        style=_STYLE,
        css=[],
        js=[],
        classes=["nndebug-plot"],
        no_prefix=True,
        x_title=printable(x_label),
        y_title=printable(y_label),
        x_labels=[{"value": at, "label": label} for at, label in x.ticks()],
        y_labels=[{"value": at, "label": label} for at, label in y.ticks()],
        xrange=(0, 1),
        range=(0, 1),
        max_scale=4,
        truncate_label=-1,
        truncate_legend=-1,
        show_x_guides=True,
        show_legend=len(lines) > 1,
        legend_at_bottom=True,
        legend_at_bottom_columns=len(lines) + (mark is not None),
        allow_interruptions=True,
        dots_size=2,
    )
    colours = []
    for line, colour in zip(lines, cycle(_COLOURS)):
        across, label = x.positions(line.xs), printable(line.label)
        if line.ys is None:
            chart.add(label, _points(across, 0 * across), stroke=False, dots_size=3)
        else:
            points = _points(across, y.positions(line.ys))
            chart.add(
                label, points, show_dots=sum(up is not None for _, up in points) <= _MOST_DOTS
            )
        colours.append(_FLOOR if line.ys is None else colour)
    if mark is not None:
        at = float(x.positions(mark))
        chart.add(None, [(at, 0), (at, 1)], show_dots=False)
        colours.append(_MARK)
    chart.add_xml_filter(lambda root: _restyle(root, colours, f"{y_label} by {x_label}"))
    return chart.render(is_unicode=True, disable_xml_declaration=True)


def _points(xs: np.ndarray, ys: np.ndarray) -> list[tuple[float, float | None]]:
    """A long curve keeps the lowest and the highest point of each stretch, so spikes survive."""
    placed = np.flatnonzero(np.isfinite(xs))
    if len(placed) > _MOST_POINTS:
        stretches = np.array_split(placed, _MOST_POINTS // 2)
        known = np.nan_to_num(ys, nan=0.5)
        # Among values with a NaN, argmax finds the NaN, so a gap survives too.
        placed = np.unique(
            [
                part[[known[part].argmin(), known[part].argmax(), ys[part].argmax()]]
                for part in stretches
            ]
        )
    pairs = zip(xs[placed].tolist(), ys[placed].tolist(), strict=True)
    return [(x, y if y == y else None) for x, y in pairs]


def _restyle(root: Any, colours: Sequence[str], title: str) -> Any:
    """Drop what only pygal's tooltips need, and style the plot without touching the page."""
    # Comments are nodes too. Where lxml is installed, pygal uses it, and they have no attributes.
    for parent in [node for node in root.iter() if isinstance(node.tag, str)]:
        unwanted = ("script", "desc") if parent is root else ("script", "desc", "title")
        for child in list(parent):
            is_comment = not isinstance(child.tag, str)
            if is_comment or child.tag in unwanted or child.get("class") == "tooltip":
                parent.remove(child)
        parent.attrib.pop("id", None)
        for name in parent.get("class", "").split():
            if name.startswith("color-"):
                colour = colours[int(name.removeprefix("color-"))]
                parent.attrib.update({"stroke": colour, "fill": colour})
    root.find("defs/style").text = _CSS
    root.find("title").text = printable(title)
    root.set("role", "img")
    return root
