"""Changes to the whole process, which last only while someone needs them."""

import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, Generic, TypeVar

T = TypeVar("T")


class SharedPatch(Generic[T]):
    """Replaces an attribute from when its first user comes until the last has left."""

    def __init__(self, replacement: Any) -> None:
        self.users: list[T] = []
        self._replacement = replacement
        self._original: Any = None

    @contextmanager
    def held(self, user: T, owner: Any, name: str) -> Iterator[None]:
        if not self.users:
            self._original = vars(owner).get(name)
            setattr(owner, name, self._replacement)
        self.users.append(user)
        try:
            yield
        finally:
            self.users.remove(user)
            if not self.users and self._original is None:  # It was inherited.
                delattr(owner, name)
            elif not self.users:
                setattr(owner, name, self._original)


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
