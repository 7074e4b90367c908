"""Curves and heat maps by matplotlib: SVG for the report, PNG for TensorBoard.

They are drawn in the user's process, also in mid-fit. So there is no pyplot, and matplotlib is
imported only to draw.
"""

import logging
import re
import threading
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from html import escape
from io import BytesIO, StringIO
from itertools import pairwise
from math import ceil
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from lightning_nndebug.output.report.labels import distinct_labels
from lightning_nndebug.output.report.timeline import IDLE, Grid
from lightning_nndebug.output.text import printable
from lightning_nndebug.recording.patches import muted_warnings

PNG_SIZE = 350, 330  # TensorBoard's cards are this wide, and scale without smoothing.
_SVG_SIZE = 520, 290
_INK, _GREY, _RED = "#374151", "#c8c8c8", "#dc2626"
_STYLE = {
    "figure.dpi": 72,  # A point is a pixel.
    "font.size": 11,
    "text.parse_math": False,  # A layer's name may hold a dollar sign.
    "text.hinting": "no_hinting",
    "svg.fonttype": "none",
    "xtick.major.size": 0,
    "ytick.major.size": 0,
    "axes.titley": 1.0,  # Or matplotlib would measure every label to place a title.
    "axes.edgecolor": _GREY,
    "axes.formatter.useoffset": False,
    "grid.color": "#e5e7eb",
    "legend.frameon": False,
}
_MOST_POINTS, _MOST_DOTS, _MOST_ROWS = 400, 30, 220
_MOST_LABELS, _SPARSE_LABELS = 16, 8
_LARGEST = 1e100  # Far beyond it, matplotlib's scales overflow.
# Two fits that end at once in two threads would each put back the other's style.
_DRAWING = threading.Lock()


@dataclass(frozen=True)
class Line:
    """One curve. A value that is not finite leaves a gap. Without ``ys``, dots on the floor."""

    label: str
    xs: ArrayLike
    ys: ArrayLike | None


@contextmanager
def _axes(size: tuple[int, int], left: float, bottom: int, name: str = "") -> Iterator[Any]:
    """Draws in our style whatever the user's is, quietly, and leaves theirs as it was.

    Args:
        left, bottom: Margins in pixels. A layout engine would double the time.
        name: Goes into the ids of an SVG, which must differ within a page.
    """
    with _DRAWING, muted_warnings(), ExitStack() as stack:
        for logger in map(logging.getLogger, ("matplotlib", "PIL")):
            stack.callback(logger.setLevel, logger.level)
            logger.setLevel(logging.ERROR)
        import matplotlib
        from matplotlib.figure import Figure

        style: Any = {**matplotlib.rcParamsDefault, **_STYLE, "svg.hashsalt": name}
        del style["backend"]
        theirs = matplotlib.rcParams
        stack.enter_context(
            matplotlib.rc_context({k: v for k, v in style.items() if theirs[k] != v})
        )
        (width, height), top = size, 24 if size == PNG_SIZE else 16
        area = left / width, bottom / height, 1 - (left + 24) / width, 1 - (bottom + top) / height
        axes = Figure((width / 72, height / 72)).add_axes(area)
        axes.xaxis.set_label_coords(0.5, -0.1)
        axes.yaxis.set_label_coords(-0.135, 0.5)
        yield axes


def _svg(axes: Any, title: str) -> str:
    """An element that styles nothing around it, and needs nothing from there."""
    axes.figure.savefig(text := StringIO(), format="svg")
    body = text.getvalue().partition("</defs>")[2]  # After a style rule for "*".
    body = re.sub(r'<g id="[\w.]+"', "<g", re.sub(r"\n\s*", "", body))  # These repeat in each plot.
    return (
        '<svg xmlns="http://www.w3.org/2000/svg" xmlns:xlink="http://www.w3.org/1999/xlink" '
        'role="img" width="{0}" viewBox="0 0 {0} {1}" style="max-width:100%">'.format(*_SVG_SIZE)
        + f"<title>{escape(printable(title))}</title>{body}"
    )


def _png(axes: Any, title: str) -> bytes:
    axes.figure.suptitle(title, fontsize=11)
    axes.figure.savefig(image := BytesIO(), format="png", metadata={"Software": None})
    return image.getvalue()


def _drawable(values: ArrayLike) -> np.ndarray:
    numbers = np.asarray(values, float)
    numbers = np.where(np.abs(numbers) < 1 / _LARGEST, 0.0, numbers)
    return np.where(np.isfinite(numbers), numbers.clip(-_LARGEST, _LARGEST), np.nan)


def _is_wide(values: np.ndarray) -> bool:
    """Whether they call for a logarithmic scale: none is negative, and they span a decade."""
    positive = values[values > 0]
    return positive.size > 0 and not (values < 0).any() and positive.max() > 10 * positive.min()


def _set_ticks(axis: Any, is_log: bool, most: int, whole: bool = False) -> None:
    """Few, and in plain text: ticks and formulas take most of a picture's time."""
    from matplotlib import ticker

    if is_log:
        axis.set_major_formatter("{x:.3g}")
    axis.set_minor_locator(ticker.NullLocator())
    low, high = sorted(axis.get_view_interval())
    # One tick gives no scale, and under two decades there may be only one power of ten.
    between = (1, 3) if high < 100 * low else (1,)
    axis.set_major_locator(
        ticker.LogLocator(subs=between, numticks=most + 1)
        if is_log
        else ticker.MaxNLocator(most, steps=[1, 2, 5, 10], integer=whole, min_n_ticks=2 - whole)
    )


def _key(axes: Any) -> None:
    axes.figure.legend(
        loc="lower center", ncols=3, borderaxespad=0, columnspacing=1, handlelength=1
    )


def curve_svg(xs: ArrayLike, ys: ArrayLike, x_label: str, y_label: str, log_x: bool = False) -> str:
    """One curve as an ``<svg>`` element that needs no script, font or style sheet."""
    return lines_svg([Line(y_label, xs, ys)], x_label, y_label, log_x=log_x)


def lines_svg(
    lines: Sequence[Line],
    x_label: str,
    y_label: str,
    log_x: bool = False,
    mark: float | None = None,
    name: str = "",
) -> str:
    """Several curves. The y axis turns logarithmic when the values are far apart.

    Args:
        mark: The x value of an upright line.
        name: Tells this plot's ids from those of the others in a page.
    """
    log_x = log_x and _is_wide(_drawable(lines[0].xs))
    log_y = _is_wide(_drawable(np.hstack([line.ys for line in lines if line.ys is not None])))
    with _axes(_SVG_SIZE, 76, 60, name) as axes:
        if log_x:
            axes.set_xscale("log")
        if log_y:
            axes.set_yscale("log", nonpositive="mask")
        for line in lines:
            if line.ys is None:
                floor = axes.get_xaxis_transform()
                xs, ys = _thinned(np.asarray(line.xs), np.zeros(np.size(line.xs)))
                axes.plot(xs, ys + 0.02, "o", color=_RED, label=line.label, transform=floor)
            else:
                xs, ys = _thinned(_drawable(line.xs), _drawable(line.ys))
                axes.plot(xs, ys, ".-" if len(xs) <= _MOST_DOTS else "-", label=line.label)
        if mark is not None:
            axes.axvline(mark, color=_INK)
        _set_ticks(axes.xaxis, log_x, 5, whole=all(np.all(np.mod(s.xs, 1) == 0) for s in lines))
        _set_ticks(axes.yaxis, log_y, 4)
        axes.set(xlabel=printable(x_label), ylabel=printable(y_label))
        axes.grid()
        if len(lines) > 1:
            _key(axes)
        return _svg(axes, f"{y_label} by {x_label}")


def _thinned(xs: np.ndarray, ys: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """A long curve keeps the lowest and the highest point of each stretch, so spikes survive."""
    if len(xs) <= _MOST_POINTS:
        return xs, ys
    low, high = np.nan_to_num(ys, nan=np.inf), np.nan_to_num(ys, nan=-np.inf)
    parts = np.array_split(np.arange(len(xs)), _MOST_POINTS // 2)
    # Among values with a NaN, argmax finds the NaN, so a gap survives too.
    kept = np.unique([p[[low[p].argmin(), high[p].argmax(), ys[p].argmax()]] for p in parts])
    return xs[kept], ys[kept]


def depth_png(grid: Grid, measure: str) -> bytes:
    """Each layer at the first and at the latest sample, the first layer on top."""
    profiles = {label: _drawable(values) for label, values in grid.profiles().items()}
    rows, is_log = np.arange(len(grid.names)), _is_wide(np.hstack(list(profiles.values())))
    with _by_layer(PNG_SIZE, grid.names, 44) as axes:
        if is_log:
            axes.set_xscale("log", nonpositive="mask")
        for label, values in profiles.items():
            axes.plot(values, rows, "o" if len(rows) <= 60 else ".", label=label)
        if (idle := rows[grid.idle]).size:
            edge = axes.get_yaxis_transform()
            axes.plot(0 * idle + 0.02, idle, "s", color=_RED, label=IDLE, transform=edge)
        _set_ticks(axes.xaxis, is_log, 2)
        axes.grid(axis="x")
        _key(axes)
        return _png(axes, f"{measure} by depth")


def heat_map_png(grid: Grid, measure: str) -> bytes:
    with _by_layer(PNG_SIZE, grid.names, 80) as axes:
        return _png(_heat_map(axes, grid), f"{measure} by layer and step")


def heat_map_svg(grid: Grid, measure: str) -> str:
    with _by_layer(_SVG_SIZE, grid.names, 80, measure) as axes:
        return _svg(_heat_map(axes, grid), f"{measure} by layer and step")


def _heat_map(axes: Any, grid: Grid) -> Any:
    from matplotlib import colormaps

    values, count = _drawable(grid.values), len(grid.steps)
    positive = values[values > 0]
    low, high = (positive.min(), positive.max()) if positive.size else (1.0, 1.0)
    is_log, high = _is_wide(positive), max(high, 1.001 * low)
    image = axes.imshow(
        _oddest(np.where(values <= 0, low / 1e30, values), low),
        colormaps["viridis"].with_extremes(under=_GREY, bad=_RED),
        "log" if is_log else "linear",
        vmin=low,
        vmax=high,
        aspect="auto",
        interpolation="none",
        extent=(-0.5, count - 0.5, len(values) - 0.5, -0.5),
    )
    columns = _spread(count, 3)
    axes.set_xticks(columns, [f"step {grid.steps[column]}" for column in columns])
    scale = axes.figure.add_axes((0.2, 0.135, 0.65, 0.025))
    _set_ticks(axes.figure.colorbar(image, scale, orientation="horizontal").ax.xaxis, is_log, 3)
    axes.figure.text(0.5, 0.015, "grey: zero or none; red: NaN or inf", ha="center")
    return axes


def _oddest(values: np.ndarray, low: float) -> np.ndarray:
    """Layers that must share a row show their oddest, so one dead layer in a thousand is seen."""
    sizes = np.log(values)
    usual = np.median(np.nan_to_num(sizes, nan=np.log(low)), axis=0)
    oddness = np.where(values < low, np.inf, np.abs(sizes - usual))  # argmax finds a NaN first.
    edges = np.linspace(0, len(values), min(len(values), _MOST_ROWS) + 1).astype(int)
    rows = [a + oddness[a:b].argmax(axis=0) for a, b in pairwise(edges)]
    return np.take_along_axis(values, np.array(rows), axis=0)


@contextmanager
def _by_layer(
    size: tuple[int, int], names: list[str], bottom: int, name: str = ""
) -> Iterator[Any]:
    """With the layers' names down the left side, the first on top."""
    rows = _spread(len(names), _MOST_LABELS if len(names) <= _MOST_LABELS else _SPARSE_LABELS)
    if size == PNG_SIZE:  # Its font would show one and the same box for every Chinese character.
        names = [name.encode("unicode_escape").decode() for name in names]
    labels = distinct_labels(list(map(printable, names)))[rows.start :: rows.step]
    longest = max(len(label) + sum(not letter.isascii() for letter in label) for label in labels)
    with _axes(size, 16 + 6.5 * max(longest, 4), bottom, name) as axes:
        axes.set(yticks=[], ylim=(len(names) - 0.5, -0.5))
        for row, label in zip(rows, labels, strict=True):  # A tick takes four times as long.
            axes.text(
                -0.02, row, label, ha="right", va="center", transform=axes.get_yaxis_transform()
            )
        yield axes


def _spread(count: int, most: int) -> range:
    """Positions at a fixed stride, so that no labels crowd."""
    stride = ceil(count / most)
    return range((count - 1) % stride // 2, count, stride)
