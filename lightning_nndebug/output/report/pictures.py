"""Labelled PNG pictures, for TensorBoard, which shows no SVG."""

from functools import cache
from typing import Any

import numpy as np
from PIL import Image, ImageColor, ImageDraw, ImageFont

from lightning_nndebug.output.report.axis import Axis
from lightning_nndebug.output.report.heat_map import (
    NOT_FINITE,
    NOTHING,
    PALETTE,
    SHADES,
    heat_map,
    layer_labels,
    png,
)
from lightning_nndebug.output.report.timeline import IDLE, Grid

WIDTH, HEIGHT = 350, 330  # TensorBoard's cards are this wide, and scale without smoothing.
_TOP, _BOTTOM, _RIGHT = 24, 264, WIDTH - 18
# One palette holds every colour. Such a PNG is a third of the size, and TensorBoard's writer
# checksums each byte in Python.
_GREYS = [(level,) * 3 for level in range(255, -1, -17)]
_COLOURS = [*PALETTE, *_GREYS, *map(ImageColor.getrgb, ("#1f6feb", "#d97706"))]
_WHITE = len(PALETTE)
_FIRST_LINE = _WHITE + len(_GREYS)


@cache
def _glyph(character: str) -> tuple[np.ndarray, int]:
    """Its ink and its advance. Setting whole strings takes most of a picture's time."""
    image = Image.new("L", (16, 16))
    ImageDraw.Draw(image).text((1, 0), character, 255, _font())
    return np.asarray(image) // 17, round(_font().getlength(character))


@cache
def _font() -> Any:
    return ImageFont.load_default(12)


def _width(text: str) -> int:
    return sum(_glyph(character)[1] for character in text)


class _Canvas:
    """A title, layer names down the left side, and a plot area to their right."""

    def __init__(self, title: str, layers: list[tuple[float, str]]) -> None:
        self.image = Image.new("L", (WIDTH, HEIGHT), _WHITE)
        self.draw = ImageDraw.Draw(self.image)
        self._ink = np.zeros((HEIGHT + 16, WIDTH + 16), np.uint8)
        # The font has little more than ASCII.
        labels = [(at, name.encode("unicode_escape").decode()) for at, name in layers]
        self.left = min(160, max(50, max(_width(name) for _, name in labels) + 12))
        self.text(WIDTH / 2, 11, title)
        for at, name in labels:
            self.text(self.left - 6, self.y(at), name, align=1)

    def x(self, share: Any) -> Any:
        return self.left + share * (_RIGHT - self.left)

    def y(self, share: Any) -> Any:
        return _TOP + share * (_BOTTOM - _TOP)

    def text(self, x: float, y: float, text: str, align: float = 0.5) -> None:
        left, top = round(x - align * _width(text)) - 1, round(y) - 8
        for ink, advance in map(_glyph, text):
            if 0 <= left <= WIDTH:
                area = self._ink[top : top + 16, left : left + 16]
                np.maximum(area, ink, out=area)
            left += advance

    def labels(self, y: float, labels: list[tuple[float, str]]) -> None:
        """Along the x axis, without those that would run into the one before."""
        free = 0.0
        for at, label in labels:
            if self.x(at) - _width(label) / 2 >= free:
                self.text(self.x(at), y, label)
                free = self.x(at) + _width(label) / 2 + 6

    def key(self, entries: dict[str, int]) -> None:
        x = (WIDTH - sum(_width(label) + 28 for label in entries)) // 2 + 7
        for label, colour in entries.items():
            self.draw.rectangle((x, HEIGHT - 15, x + 9, HEIGHT - 6), colour)
            self.text(x + 14, HEIGHT - 10, label, align=0)
            x += _width(label) + 28

    def png(self) -> bytes:
        ink = self._ink[:HEIGHT, :WIDTH]
        image = Image.fromarray(np.where(ink, _WHITE + ink, np.asarray(self.image)))
        image.putpalette([channel for colour in _COLOURS for channel in colour])
        return png(image)


def heat_map_png(grid: Grid, measure: str) -> bytes:
    heat = heat_map(grid)
    canvas = _Canvas(f"{measure} by layer and step", heat.layers)
    width = _RIGHT - canvas.left
    cells = Image.fromarray(np.asarray(heat.cells))
    size = width, _BOTTOM - _TOP
    canvas.image.paste(cells.resize(size, Image.Resampling.NEAREST), (canvas.left, _TOP))
    canvas.text(canvas.left - 14, _BOTTOM + 10, "step", align=1)
    canvas.labels(_BOTTOM + 10, heat.steps)
    ramp = np.tile(np.linspace(0, SHADES - 1, width).astype(np.uint8), (8, 1))
    canvas.image.paste(Image.fromarray(ramp), (canvas.left, _BOTTOM + 22))
    canvas.labels(_BOTTOM + 39, heat.scale)
    canvas.key({"zero or none": NOTHING, "not finite": NOT_FINITE})
    return canvas.png()


def depth_png(grid: Grid, measure: str) -> bytes:
    """Each layer at the first and at the latest sample, the first layer on top."""
    profiles = grid.profiles()
    axis = Axis(list(profiles.values()), log=True)
    canvas = _Canvas(f"{measure} by depth", layer_labels(grid))
    for at, _ in axis.ticks():
        canvas.draw.line((canvas.x(at), _TOP, canvas.x(at), _BOTTOM), _WHITE + 2)
    canvas.labels(_BOTTOM + 10, axis.ticks())
    count = len(grid.names)
    ys, radius = canvas.y((np.arange(count) + 0.5) / count), 3 if count <= 60 else 1
    key = {label: _FIRST_LINE + index for index, label in enumerate(profiles)}
    for label, values in profiles.items():
        for x, y in zip(canvas.x(axis.positions(values)).tolist(), ys.tolist(), strict=True):
            if x == x:
                canvas.draw.ellipse((x - radius, y - radius, x + radius, y + radius), key[label])
    idle = ys[grid.idle].tolist()
    for y in idle:
        canvas.draw.rectangle((canvas.left - 3, y - 2, canvas.left + 3, y + 2), NOT_FINITE)
    canvas.key({**key, IDLE: NOT_FINITE} if idle else key)
    return canvas.png()
