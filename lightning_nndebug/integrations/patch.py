"""Replaces a method on one instance, in a way that a copy or a pickle of it does not take along."""

from collections.abc import Callable
from functools import wraps
from typing import Any
from weakref import ref


def _same(value: Any) -> Any:
    return value


class Patch:
    """While it is open, a call goes to ``replacement``, with the original as its first argument."""

    def __init__(self, owner: Any, name: str, replacement: Callable[..., Any]) -> None:
        original = getattr(owner, name)
        vars(self).update(getattr(original, "__dict__", {}))  # A scheduler looks for its own mark.
        self.__wrapped__, self.__self__, self.__name__ = original, owner, name
        self._replacement: Callable[..., Any] | None = replacement
        self._earlier = vars(owner).get(name)
        vars(owner)[name] = self

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if self._replacement is None:
            return self.__wrapped__(*args, **kwargs)
        return self._replacement(self.__wrapped__, *args, **kwargs)

    @property
    def __func__(self) -> Callable[..., Any]:
        """A scheduler that is made later wraps ``step`` too, and takes it for a bound method."""

        @wraps(getattr(type(self.__self__), self.__name__))
        def function(_: Any, *args: Any, **kwargs: Any) -> Any:
            return self(*args, **kwargs)

        return function

    def __reduce__(self) -> tuple[Any, ...]:
        if self._earlier is not None:
            return _same, (self._earlier,)
        # The copy has no attributes yet when this is called, so it finds the method of its class.
        return getattr, (self.__self__, self.__name__)

    def close(self) -> None:
        """Whoever wrapped it after us keeps the wrapper, through which calls now just pass."""
        self._replacement, attributes = None, vars(self.__self__)
        if attributes.get(self.__name__) is self:
            del attributes[self.__name__]
            if self._earlier is not None:
                attributes[self.__name__] = self._earlier


class LastingPatch:
    """Like ``Patch``, for the owner's whole life. It forms no cycle, so ``del`` frees that."""

    def __init__(self, owner: Any, name: str, replacement: Callable[..., Any]) -> None:
        self._owner, self._name, self._replacement = ref(owner), name, replacement
        self._earlier = vars(owner).get(name)
        vars(owner)[name] = self

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        owner = self._owner()
        original = self._earlier or getattr(type(owner), self._name).__get__(owner)
        return self._replacement(original, *args, **kwargs)

    def __reduce__(self) -> tuple[Any, ...]:
        if self._earlier is not None:
            return _same, (self._earlier,)
        return getattr, (self._owner(), self._name)
