"""The scale of a plot, for values that may be zero, NaN or dozens of decades apart."""

from math import ceil, floor, log10

import numpy as np
from numpy.typing import ArrayLike

_MOST_TICKS = 6


class Axis:
    """Spans the finite values.

    Args:
        log: Take a logarithmic scale if the positive values are over ten times apart.
        whole: The values are counts, so no tick falls between two of them.
    """

    def __init__(self, values: ArrayLike, log: bool = False, whole: bool = False) -> None:
        numbers = np.asarray(values, float).ravel()
        numbers = numbers[np.abs(numbers) < 1e300]
        self.is_log = bool(log and numbers.size and numbers.min() >= 0 and numbers.max() > 0)
        self.is_log = self.is_log and numbers.max() > 10 * numbers[numbers > 0].min()
        if self.is_log:
            numbers = np.log10(numbers[numbers > 0])
        low, high = (float(numbers.min()), float(numbers.max())) if numbers.size else (0.0, 1.0)
        self._whole = whole or self.is_log
        if self.is_log:
            low, high = floor(low), ceil(high)
        elif high - low <= (0 if whole else max(abs(high) * 1e-3, 1e-300)):
            margin = 1.0 if whole or abs(high) < 1e-290 else abs(high) / 10
            low, high = low - margin * (low != 0), high + margin
        self._low, self._high = low, high

    def positions(self, values: ArrayLike) -> np.ndarray:
        """From 0 to 1 along the axis. NaN for a value that has no place on it."""
        numbers = np.asarray(values, float)
        with np.errstate(all="ignore"):
            scaled = np.log10(numbers) if self.is_log else numbers
            return np.where(np.abs(scaled) < 1e300, self._share(scaled), np.nan)

    def _share(self, scaled: ArrayLike) -> np.ndarray:
        return (np.asarray(scaled) - self._low) / (self._high - self._low)

    def ticks(self) -> list[tuple[float, str]]:
        """Round values, each as its position and its label."""
        least = (self._high - self._low) / _MOST_TICKS
        decade = 10.0 ** floor(log10(least))
        step = next(decade * factor for factor in (1, 2, 5, 10, 20) if decade * factor > least)
        step = max(step, 1.0) if self._whole else step
        first, last = ceil(self._low / step - 1e-9), floor(self._high / step + 1e-9)
        values = [multiple * step for multiple in range(first, last + 1)]
        return [(float(self._share(value)), self._label(value)) for value in values]

    def _label(self, value: float) -> str:
        if self.is_log:
            return f"{10**value:g}" if abs(value) < 4 else f"1e{value:.0f}"
        return f"{value:,.0f}" if self._whole else f"{value:.5g}"
