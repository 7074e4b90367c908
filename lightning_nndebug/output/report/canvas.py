"""A matplotlib figure that comes out as SVG or PNG, and shares nothing with the user's.

It is drawn in the user's process, also in mid-fit. So there is no pyplot, and matplotlib is
imported only to draw. Nor is there an ``Axes``, whose ticks would double the time of a picture.
"""

import logging
import re
import threading
import warnings
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from html import escape
from io import BytesIO
from typing import Any

import numpy as np

from lightning_nndebug.output.text import printable

INK, GREY, RED = "#374151", "#c8c8c8", "#dc2626"
_SHADES = 64
_STYLE = {
    "figure.dpi": 72,  # A point is a pixel.
    "font.family": "DejaVu Sans",
    "font.size": 11,
    "text.color": INK,
    "text.hinting": "no_hinting",
    "text.parse_math": False,
    "lines.markeredgewidth": 0,
    "svg.fonttype": "none",
}
# Within a tag: groups, digits that no screen shows, and the font of each text.
_SURPLUS = re.compile(
    r'</?g\b.*|(?<=\.\d)\d+(?=[\s"])| transform="rotate\(-0 .*?"|font(-\w+)?: [^;"]*;? ?'
)
# Two fits that end at once in two threads would each put back the other's style.
_DRAWING = threading.Lock()
Ticks = tuple[list[float], list[str]]


def text_width(text: str) -> float:
    """In pixels, roughly: the browser chooses the font."""
    return 6.5 * (len(text) + sum(not letter.isascii() for letter in text))


class Canvas:
    """A figure with one area to plot in, whose coordinates run from 0 to 1."""

    def __init__(self, size: tuple[int, int], left: float, bottom: int, top: int) -> None:
        from matplotlib.figure import Figure
        from matplotlib.transforms import Bbox, BboxTransformTo

        self._width, self._height = size
        self._figure = Figure((self._width / 72, self._height / 72))
        self.area = Bbox.from_extents(round(left), bottom, self._width - 24, self._height - top)
        self._to_pixels = BboxTransformTo(self.area)

    def text(self, x: float, y: float, text: str, ha: str = "center", **style: Any) -> None:
        """At a place in pixels."""
        self._figure.text(x / self._width, y / self._height, printable(text), ha=ha, **style)

    def line(self, xs: Any, ys: Any, colour: str, **style: Any) -> None:
        from matplotlib.lines import Line2D

        self._figure.add_artist(Line2D(xs, ys, color=colour, transform=self._to_pixels, **style))

    def grid(self, xs: Sequence[float], ys: Sequence[float] = ()) -> None:
        ends = [[(x, 0), (x, 1)] for x in xs] + [[(0, y), (1, y)] for y in ys]
        points = np.array([(*pair, (np.nan, np.nan)) for pair in ends]).reshape(-1, 2)
        self.line(points[:, 0], points[:, 1], "#e5e7eb", linewidth=1, snap=True)

    def x_labels(self, ticks: Ticks, y: float) -> None:
        for at, label in zip(*ticks, strict=True):
            self.text(self.area.x0 + at * self.area.width, y, label)

    def y_labels(self, ticks: Ticks) -> None:
        for at, label in zip(*ticks, strict=True):
            self.text(self.area.x0 - 7, self.area.y0 + at * self.area.height - 4, label, "right")

    def image(self, shades: np.ndarray, bottom: float, top: float) -> None:
        """As wide as the area. A shade over 1 is grey, and NaN is red."""
        from matplotlib import colormaps

        colours = colormaps["viridis"].resampled(_SHADES).with_extremes(over=GREY, bad=RED)
        rows, columns = (
            ((np.arange(pixels) + 0.5) * cells / pixels).astype(int)
            for pixels, cells in zip((top - bottom, self.area.width), shades.shape, strict=True)
        )
        picture = colours(shades, bytes=True)[rows][:, columns]
        self._figure.figimage(picture, int(self.area.x0), int(bottom))

    def key(self, colours: dict[str, str]) -> None:
        starts = np.cumsum([0, *(text_width(label) + 28 for label in colours)])
        starts = starts + (self._width - starts[-1]) / 2 + 8
        for x, (label, colour) in zip(starts, colours.items(), strict=False):
            self.text(x, 6, "\N{BLACK SQUARE}", "left", color=colour)
            self.text(x + 14, 6, label, "left")

    def svg(self, title: str) -> str:
        """An element that styles nothing around it, and needs nothing from there."""
        from matplotlib.backends.backend_svg import FigureCanvasSVG

        FigureCanvasSVG(self._figure).print_svg(buffer := BytesIO())
        body = buffer.getvalue().decode().partition("</defs>")[2]  # After a style rule for "*".
        body = re.sub(r"\s*<[^>]*>", lambda tag: _SURPLUS.sub("", " ".join(tag[0].split())), body)
        return (
            '<svg xmlns="http://www.w3.org/2000/svg" xmlns:xlink="http://www.w3.org/1999/xlink" '
            f'role="img" width="{self._width}" viewBox="0 0 {self._width} {self._height}" '
            'style="max-width:100%;font:11px system-ui,sans-serif;stroke-linejoin:round;'
            f'image-rendering:pixelated"><title>{escape(printable(title))}</title>{body}'
        )

    def png(self, title: str) -> bytes:
        from matplotlib.backends.backend_agg import FigureCanvasAgg

        self.text(self._width / 2, self._height - 15, title)
        FigureCanvasAgg(self._figure).print_png(buffer := BytesIO(), metadata={"Software": None})
        return buffer.getvalue()


@contextmanager
def isolated(name: str = "") -> Iterator[None]:
    """Draws in our style whatever the user's is, quietly, and leaves theirs as it was.

    Args:
        name: Goes into the ids of an SVG, which must differ within a page.
    """
    with _DRAWING, ExitStack() as stack:
        for logger in map(logging.getLogger, ("matplotlib", "PIL")):
            stack.callback(logger.setLevel, logger.level)
            logger.setLevel(logging.ERROR)
        import matplotlib

        style: Any = {**matplotlib.rcParamsDefault, **_STYLE, "svg.hashsalt": name}
        del style["backend"]
        theirs = matplotlib.rcParams
        changes = {key: value for key, value in style.items() if theirs[key] != value}
        stack.enter_context(matplotlib.rc_context(changes))
        stack.enter_context(warnings.catch_warnings())
        # The browser has other fonts for them.
        warnings.filterwarnings("ignore", "Glyph .* missing|Matplotlib currently does not support")
        yield
