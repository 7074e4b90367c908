"""Keeps our series out of a logger that files what it gets in a list for each name.

Its owner makes a table of those lists, which fails once they differ in length.
"""

from collections.abc import Callable, Iterable
from inspect import isabstract
from typing import Any

_LIGHTNING = ("lightning", "pytorch_lightning", "lightning_fabric")


class History:
    """The lists that a logger's dictionaries hold now for these names, also behind a prefix."""

    def __init__(self, logger: Any, names: Iterable[str]) -> None:
        self._logger = logger
        self._names = tuple(names)
        self._lengths = {(id(table), name): len(table[name]) for table, name in self._columns()}

    def _columns(self) -> list[tuple[dict[Any, Any], str]]:
        attributes = getattr(self._logger, "__dict__", {}).values()
        return [
            (table, name)
            for table in attributes
            if isinstance(table, dict)
            for name, column in table.items()
            if isinstance(column, list) and isinstance(name, str) and name.endswith(self._names)
        ]

    def take_back(self) -> bool:
        """Remove what has been added since. True if there was anything."""
        has_grown = False
        for table, name in self._columns():
            length = self._lengths.get((id(table), name))
            has_grown |= len(table[name]) > (length or 0)
            if length is None:
                del table[name]
            else:
                del table[name][length:]
        return has_grown


def stock_method(logger: Any) -> Callable[..., None] | None:
    """``log_metrics`` as the Lightning logger has it that this one derives from, if any."""
    for kind in type(logger).__mro__:
        is_stock = kind.__module__.partition(".")[0] in _LIGHTNING and not isabstract(kind)
        if is_stock and "log_metrics" in vars(kind):
            return vars(kind)["log_metrics"].__get__(logger)
    return None
