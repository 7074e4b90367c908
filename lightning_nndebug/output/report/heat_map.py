"""A layer-by-time heat map: its cells as a picture, and the labels that go around it."""

from dataclasses import dataclass
from io import BytesIO
from itertools import dropwhile, pairwise

import numpy as np
from PIL import Image

from lightning_nndebug.output.report.axis import Axis
from lightning_nndebug.output.report.timeline import Grid

SHADES = 64
NOTHING, NOT_FINITE = SHADES, SHADES + 1
_RAMP = np.array([(38, 24, 95), (42, 100, 150), (35, 160, 135), (140, 205, 80), (250, 232, 60)])
_STOPS = np.linspace(0, SHADES - 1, len(_RAMP))
PALETTE: list[tuple[int, ...]] = [
    *zip(*(np.interp(range(SHADES), _STOPS, c).astype(int).tolist() for c in _RAMP.T), strict=True),
    (200, 200, 200),
    (220, 38, 38),
]
_MOST_ROWS = 240
_ROW_LABELS = 16
_STEP_LABELS = 5
_LONGEST_LABEL = 22


@dataclass(frozen=True)
class HeatMap:
    """Each list of labels holds pairs of a position from 0 to 1 and a text.

    Attributes:
        cells: One pixel per cell, in the colours of ``PALETTE``.
        scale: The labels of the colour ramp.
    """

    cells: Image.Image
    layers: list[tuple[float, str]]
    steps: list[tuple[float, str]]
    scale: list[tuple[float, str]]


def heat_map(grid: Grid) -> HeatMap:
    values = grid.values
    axis = Axis(values[values > 0], log=True)
    shades = np.nan_to_num(axis.positions(values)).clip(0, 1) * (SHADES - 1)
    indices = np.where(values <= 0, NOTHING, shades.round())
    indices[~np.isfinite(values)] = NOT_FINITE
    cells = Image.fromarray(_merge_rows(indices).astype(np.uint8))
    cells.putpalette([channel for colour in PALETTE for channel in colour])
    steps = _spread(list(map(str, grid.steps)), _STEP_LABELS)
    return HeatMap(cells, layer_labels(grid), steps, axis.ticks())


def layer_labels(grid: Grid) -> list[tuple[float, str]]:
    return [(at, _shortened(name)) for at, name in _spread(grid.names, _ROW_LABELS)]


def _shortened(name: str) -> str:
    """Keeps what tells layers apart: the number of the block, and the end."""
    if len(name) > _LONGEST_LABEL:
        name = name.removesuffix(".weight")
    if len(name) > _LONGEST_LABEL:
        name = ".".join(dropwhile(lambda part: not part.isdigit(), name.split("."))) or name
    return name if len(name) <= _LONGEST_LABEL else f"{name[:10]}..{name[12 - _LONGEST_LABEL :]}"


def png(image: Image.Image) -> bytes:
    buffer = BytesIO()
    image.save(buffer, "png")
    return buffer.getvalue()


def _spread(labels: list[str], most: int) -> list[tuple[float, str]]:
    """At a fixed stride, so that no two come closer than the others."""
    stride = -(-len(labels) // most)
    chosen = range((len(labels) - 1) % stride // 2, len(labels), stride)
    return [((index + 0.5) / len(labels), labels[index]) for index in chosen]


def _merge_rows(indices: np.ndarray) -> np.ndarray:
    """Layers that must share a row show their oddest, so one dead layer in a thousand is seen."""
    if len(indices) <= _MOST_ROWS:
        return indices
    oddness = np.where(indices >= SHADES, indices, np.abs(indices - np.median(indices, axis=0)))
    edges = np.linspace(0, len(indices), _MOST_ROWS + 1).astype(int)
    rows = [a + oddness[a:b].argmax(axis=0) for a, b in pairwise(edges)]
    return np.take_along_axis(indices, np.array(rows), axis=0)
