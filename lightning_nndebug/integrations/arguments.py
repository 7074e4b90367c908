"""Arguments that take one object, a list of them, or None."""

from typing import Any


def listed(value: Any) -> list[Any]:
    return [] if value is None else list(value) if isinstance(value, list | tuple) else [value]
