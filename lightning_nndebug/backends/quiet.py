"""Keeps the warnings of a side run from the user."""

import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any


@contextmanager
def muted_warnings() -> Iterator[None]:
    """``catch_warnings`` would make each warning that shows only once show again."""
    filters: Any = warnings.filters
    entry = ("ignore", None, Warning, None, 0)
    filters.insert(0, entry)
    try:
        yield
    finally:
        filters[:] = [other for other in filters if other is not entry]
