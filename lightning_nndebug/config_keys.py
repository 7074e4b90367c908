"""Refuses a misspelt key in a config file, and names the nearest right one."""

from collections.abc import Collection
from dataclasses import fields
from difflib import get_close_matches
from typing import Any

from lightning_nndebug.thresholds import Thresholds

_THRESHOLDS = [field.name for field in fields(Thresholds)]


def known_keys(value: object, place: str, known: Collection[str]) -> dict[str, Any]:
    """``value`` as a mapping with no other keys than these. YAML's empty section counts as one."""
    if value is None:
        return {}
    if not isinstance(value, dict):
        raise TypeError(f"{place} must hold 'key: value' entries, got {value!r:.60}.")
    for key in value:
        if key not in known:
            raise ValueError(f"unknown key {key!r} in {place}. {_hint(str(key), known)}")
    return value


def thresholds_from(value: object) -> Thresholds:
    return Thresholds(**known_keys(value, "thresholds", _THRESHOLDS))


def _hint(key: str, known: Collection[str]) -> str:
    if key in _THRESHOLDS and "thresholds" in known:
        return "It belongs under 'thresholds'."
    if close := get_close_matches(key, known, n=1):
        return f"Did you mean {close[0]!r}?"
    return f"It takes {', '.join(known)}."
