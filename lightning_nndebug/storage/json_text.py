"""Valid JSON that tells NaN from infinity: each is spelt as in ``{"float": "-inf"}``."""

import json
from collections.abc import Callable
from dataclasses import fields, is_dataclass
from math import isfinite
from typing import Any

import numpy as np

_NOT_FINITE = [{"float": text} for text in ("nan", "inf", "-inf")]


def spelt(value: float) -> Any:
    return value if isfinite(value) else {"float": str(value)}


def _plain(value: Any, spell: Callable[[float], Any]) -> Any:
    """What JSON has no type for becomes text."""
    if isinstance(value, float):
        return value if isfinite(value) else spell(value)
    if value is None or isinstance(value, int | str):
        return value
    if isinstance(value, np.ndarray | np.generic):
        if value.dtype == np.float32:  # Widened as it is, 0.1 would take 17 digits.
            value = value.astype(str).astype(float)
        is_finite = value.dtype == float and np.isfinite(value).all()
        return value.tolist() if is_finite else _plain(value.tolist(), spell)
    if isinstance(value, list | tuple):
        return [_plain(item, spell) for item in value]
    if is_dataclass(value) and not isinstance(value, type):
        value = {field.name: getattr(value, field.name) for field in fields(value)}
    if isinstance(value, dict):
        return {str(key): _plain(item, spell) for key, item in value.items()}
    return str(value)


def dumps(value: Any) -> bytes:
    """One line, without its end. Takes dataclasses and NumPy's values too."""
    return json.dumps(_plain(value, spelt), separators=(",", ":")).encode()


def loads(line: bytes) -> Any:
    """Raises ``ValueError`` if it is not JSON in UTF-8."""
    try:
        return json.loads(line.decode(), object_hook=_read_float)
    except RecursionError:
        raise ValueError("nested too deeply") from None


def _read_float(entries: dict[str, Any]) -> Any:
    return float(entries["float"]) if entries in _NOT_FINITE else entries


def printed(value: Any) -> str:
    """What a command prints for ``--json``: indented, and ``null`` for what is not finite."""
    return json.dumps(_plain(value, lambda _: None), indent=2)
