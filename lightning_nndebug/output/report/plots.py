"""Curves and heat maps: SVG for the report, PNG for TensorBoard."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import cycle, dropwhile, pairwise
from math import ceil, floor

import numpy as np
from numpy.typing import ArrayLike

from lightning_nndebug.output.report.canvas import (
    GREY,
    INK,
    RED,
    Canvas,
    Ticks,
    isolated,
    text_width,
)
from lightning_nndebug.output.report.timeline import IDLE, Grid
from lightning_nndebug.output.text import printable

PNG_SIZE = 350, 330  # TensorBoard's cards are this wide, and scale without smoothing.
_SVG_SIZE = 520, 290
_COLOURS = ("#1f6feb", "#d97706", "#15803d", "#7c3aed")
_MOST_POINTS, _MOST_DOTS, _MOST_ROWS = 400, 30, 220
_MOST_LABELS, _SPARSE_LABELS, _LONGEST_LABEL = 16, 8, 22


@dataclass(frozen=True)
class Line:
    """One curve. A value that is not finite leaves a gap. Without ``ys``, dots on the floor."""

    label: str
    xs: ArrayLike
    ys: ArrayLike | None


class Scale:
    """Spans the finite values. It takes logarithms itself: matplotlib's overflow near 1e300.

    Args:
        log: Take a logarithmic scale if the positive values are over ten times apart.
        whole: The values are counts, so no tick falls between two of them.
    """

    def __init__(self, values: ArrayLike, log: bool = False, whole: bool = False) -> None:
        numbers = np.asarray(values, float)
        numbers = numbers[np.abs(numbers) < 1e300]
        low, high = (numbers.min(), numbers.max()) if numbers.size else (0.0, 1.0)
        least = numbers[numbers > 0].min(initial=1e300)
        self._is_log = log and low >= 0 and high > 10 * least
        self._whole = whole or self._is_log
        if self._is_log:
            low, high = floor(np.log10(least)), ceil(np.log10(high))
        elif high - low <= (0 if whole else max(abs(high) * 1e-3, 1e-280)):
            margin = 1.0 if abs(high) < (1e9 if whole else 1e-270) else abs(high) / 10
            low, high = low - margin * (low != 0), high + margin
        self._low, self._high = low, high

    def positions(self, values: ArrayLike) -> np.ndarray:
        """From 0 to 1 along the axis. NaN for a value that has no place on it."""
        with np.errstate(all="ignore"):
            scaled = np.log10(values) if self._is_log else np.asarray(values, float)
            return np.where(np.abs(scaled) < 1e300, self._share(scaled), np.nan)

    def _share(self, scaled: np.ndarray) -> np.ndarray:
        return (scaled - self._low) / (self._high - self._low)

    def ticks(self, room: float = 400) -> Ticks:
        """The positions of round values, and labels that fit in so many pixels."""
        from matplotlib.ticker import MaxNLocator

        span = self._high - self._low
        # The locator takes a span under 1e-14 for none.
        unit = 1.0 if self._whole else 10.0 ** floor(np.log10(span))
        gap = 36 if self._is_log else text_width(f"{span / 3:.2g}") + 20
        most = int(np.clip(room // gap, 2, 6))
        locator = MaxNLocator(most, steps=[1, 2, 5, 10], integer=self._whole)
        values = np.round(locator.tick_values(self._low / unit, self._high / unit), 6) * unit + 0.0
        values = values[np.abs(self._share(values) - 0.5) < 0.500001]
        return self._share(values).tolist(), list(map(self._label, values))

    def _label(self, value: float) -> str:
        if self._is_log:
            return f"{10**value:g}" if abs(value) < 4 else f"1e{value:.0f}"
        return f"{value:,.0f}" if self._whole else f"{value:.5g}"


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
    xs = np.hstack([*(line.xs for line in lines), [] if mark is None else mark])
    x = Scale(xs, log_x, whole=not log_x and bool(np.all(xs == np.floor(xs))))
    y = Scale(np.hstack([line.ys for line in lines if line.ys is not None]), log=True)
    with isolated(name):
        x_ticks, y_ticks = x.ticks(), y.ticks()
        plot = Canvas(_SVG_SIZE, 24 + _width_of(y_ticks), 60, 10)
        plot.grid(x_ticks[0], y_ticks[0])
        plot.x_labels(x_ticks, 43)
        plot.y_labels(y_ticks)
        plot.x_labels(([0.5], [x_label]), 26)
        plot.text(14, plot.area.intervaly.mean(), y_label, rotation=90, rotation_mode="anchor")
        key = {}
        for line, colour in zip(lines, cycle(_COLOURS)):
            across = x.positions(line.xs)
            if line.ys is None:
                across = np.unique(across.round(2))  # More dots would only cover each other.
                plot.line(across, 0 * across, RED, marker="o", linestyle="")
            else:
                across, up = _thinned(across, y.positions(line.ys))
                marker = "." if np.isfinite(up).sum() <= _MOST_DOTS else ""
                plot.line(across, up, colour, marker=marker, markersize=9, alpha=0.8)
            key[line.label] = RED if line.ys is None else colour
        if mark is not None:
            plot.line(x.positions([mark, mark]), [0, 1], INK)
        plot.key(key if len(lines) > 1 else {})
        return plot.svg(f"{y_label} by {x_label}")


def _width_of(ticks: Ticks) -> float:
    return 14 + max(32, *map(text_width, ticks[1]))


def _thinned(xs: np.ndarray, ys: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """A long curve keeps the lowest and the highest point of each stretch, so spikes survive."""
    kept = np.flatnonzero(np.isfinite(xs))
    if len(kept) > _MOST_POINTS:
        known = np.nan_to_num(ys, nan=0.5)
        parts = np.array_split(kept, _MOST_POINTS // 2)
        # Among values with a NaN, argmax finds the NaN, so a gap survives too.
        kept = np.unique([p[[known[p].argmin(), known[p].argmax(), ys[p].argmax()]] for p in parts])
    return xs[kept], ys[kept]


def depth_png(grid: Grid, measure: str) -> bytes:
    """Each layer at the first and at the latest sample, the first layer on top."""
    profiles = grid.profiles()
    scale = Scale(list(profiles.values()), log=True)
    rows = 1 - (np.arange(len(grid.names)) + 0.5) / len(grid.names)
    key = dict(zip(profiles, _COLOURS, strict=False))
    with isolated():
        plot = _by_layer(PNG_SIZE, grid.names, 44)
        ticks = scale.ticks(plot.area.width)
        plot.grid(ticks[0])
        plot.x_labels(ticks, 29)
        dots = {"linestyle": "", "marker": "o", "markersize": 6 if len(rows) <= 60 else 3}
        for label, values in profiles.items():
            plot.line(scale.positions(values), rows, key[label], **dots)
        plot.line(0 * rows[grid.idle], rows[grid.idle], RED, linestyle="", marker="s")
        plot.key({**key, IDLE: RED} if grid.idle.any() else key)
        return plot.png(f"{measure} by depth")


def heat_map_png(grid: Grid, measure: str) -> bytes:
    with isolated():
        return _heat_map(grid, PNG_SIZE).png(f"{measure} by layer and step")


def heat_map_svg(grid: Grid, measure: str) -> str:
    with isolated(measure):
        return _heat_map(grid, _SVG_SIZE).svg(f"{measure} by layer and step")


def _heat_map(grid: Grid, size: tuple[int, int]) -> Canvas:
    scale = Scale(grid.values[grid.values > 0], log=True)
    plot = _by_layer(size, grid.names, 66)
    plot.image(_shades(grid.values, scale), plot.area.y0, plot.area.y1)
    plot.text(plot.area.x0 - 14, 53, "step", "right")
    steps = list(map(str, grid.steps))
    plot.x_labels(_spread(steps, plot.area.width // (text_width(steps[-1]) + 30)), 53)
    plot.image(np.linspace(0, 1, 100)[None], 37, 45)
    plot.x_labels(scale.ticks(plot.area.width), 24)
    plot.key({"zero or none": GREY, "NaN or inf": RED})
    return plot


def _shades(values: np.ndarray, scale: Scale) -> np.ndarray:
    """Layers that must share a row show their oddest, so one dead layer in a thousand is seen."""
    shades = np.nan_to_num(scale.positions(values)).clip(0, 1)
    shades[values <= 0] = 3
    oddness = np.where(values <= 0, shades, np.abs(shades - np.median(shades, axis=0)))
    shades[~np.isfinite(values)] = oddness[~np.isfinite(values)] = np.nan  # argmax finds a NaN.
    edges = np.linspace(0, len(values), min(len(values), _MOST_ROWS) + 1).astype(int)
    rows = [a + oddness[a:b].argmax(axis=0) for a, b in pairwise(edges)]
    return np.take_along_axis(shades, np.array(rows), axis=0)


def _by_layer(size: tuple[int, int], names: list[str], bottom: int) -> Canvas:
    """With the layers' names down the left side, the first on top."""
    rows, labels = _spread(names, _MOST_LABELS if len(names) <= _MOST_LABELS else _SPARSE_LABELS)
    if size == PNG_SIZE:  # Its font would show one and the same box for every Chinese character.
        labels = [label.encode("unicode_escape").decode() for label in labels]
    ticks = [1 - row for row in rows], [_shortened(printable(label)) for label in labels]
    plot = Canvas(size, _width_of(ticks), bottom, 24 if size == PNG_SIZE else 4)
    plot.y_labels(ticks)
    return plot


def _shortened(name: str) -> str:
    """Keeps what tells layers apart: the number of the block, and the end."""
    if len(name) > _LONGEST_LABEL:
        name = name.removesuffix(".weight")
    if len(name) > _LONGEST_LABEL:
        name = ".".join(dropwhile(lambda part: not part.isdigit(), name.split("."))) or name
    return name if len(name) <= _LONGEST_LABEL else f"{name[:10]}..{name[12 - _LONGEST_LABEL :]}"


def _spread(labels: list[str], most: float) -> Ticks:
    """Positions from 0 to 1 with their labels, at a fixed stride so that none crowd."""
    stride = ceil(len(labels) / most)
    chosen = range((len(labels) - 1) % stride // 2, len(labels), stride)
    return [(index + 0.5) / len(labels) for index in chosen], [labels[index] for index in chosen]
