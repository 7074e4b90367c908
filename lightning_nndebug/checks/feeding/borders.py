"""Reads off a mask what lies between two regions whose class ids are far apart."""

from collections.abc import Iterator

import numpy as np
from torch import Tensor

_MOST_LINES, _MOST_BORDERS = 128, 1024
_FLAT, _WIDEST_RAMP = 3, 4  # Pixels.
# With only one id in between, a blend could not be told from a class for outlines.
_FAR_APART = 3


def borders(masks: Tensor) -> Iterator[tuple[int, int, tuple[int, ...]]]:
    """The lower and the higher id of each, and the ids of a ramp between them, if there is one."""
    lines = masks.flatten(0, -2)
    lines = lines[:: len(lines) // _MOST_LINES | 1]
    values = lines.long().numpy(force=True).ravel()
    is_start = np.diff(values, prepend=values[0]) != 0
    is_start[:: lines.shape[1]] = True
    starts = np.flatnonzero(is_start)
    ends = np.append(starts[1:], len(values))
    starts, ends = (each[ends - starts >= _FLAT] for each in (starts, ends))
    left, right = ends[:-1] - 1, starts[1:]
    is_border = (left // lines.shape[1] == right // lines.shape[1]) & (
        np.abs(values[left] - values[right]) >= _FAR_APART
    )
    for first, last in np.stack([left, right], 1)[is_border][:_MOST_BORDERS].tolist():
        low, *between, high = course = values[first : last + 1].tolist()
        if low > high:
            low, *between, high = course = course[::-1]
        is_ramp = len(between) <= _WIDEST_RAMP and course == sorted(course)
        yield low, high, tuple(sorted(set(between))) if is_ramp else ()
