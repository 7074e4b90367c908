"""Calls a hook on the probes, checks or sinks that have it, and drops one that raises."""

from collections.abc import Callable, Iterable
from typing import Any, Concatenate, Generic, ParamSpec, TypeVar

from lightning_nndebug.core.events import Load, Save

T = TypeVar("T")
R = TypeVar("R")
P = ParamSpec("P")


class Listeners(Generic[T]):
    """A hook is named by its base class's method, as in ``each(Probe.show, sample)``.

    Attributes:
        members: Those that are still on.
    """

    def __init__(self, members: Iterable[T]) -> None:
        self.members = list(members)
        # By ``id``, since a user's subclass need not be hashable.
        self._listening: dict[Callable[..., Any], dict[int, T]] = {}

    def listening(self, hook: Callable[..., Any]) -> dict[int, T]:
        """Those that override it, so that a step calls no empty method."""
        if hook not in self._listening:
            own = (m for m in self.members if getattr(type(m), hook.__name__) is not hook)
            self._listening[hook] = {id(member): member for member in own}
        return self._listening[hook]

    def each(
        self, hook: Callable[Concatenate[T, P], R], /, *args: P.args, **kwargs: P.kwargs
    ) -> list[R]:
        return self.among(list(self.listening(hook).values()), hook, *args, **kwargs)

    def among(
        self,
        members: Iterable[T],
        hook: Callable[Concatenate[T, P], R],
        /,
        *args: P.args,
        **kwargs: P.kwargs,
    ) -> list[R]:
        results, listening = [], self.listening(hook)
        for member in members:
            if id(member) in listening:
                try:
                    results.append(getattr(member, hook.__name__)(*args, **kwargs))
                except Exception as error:
                    self.drop(member, error)
        return results

    def drop(self, member: T, error: Exception) -> None:
        self.members = [other for other in self.members if other is not member]
        for listening in self._listening.values():
            listening.pop(id(member), None)


class Stateful:
    """A probe or a check, which may keep something in a checkpoint."""

    def on_save(self, save: Save) -> dict[str, Any]:
        """Returns plain containers, which come back with ``on_load``."""
        return {}

    def on_load(self, load: Load) -> None:
        """Before the first batch of a loop that starts from a checkpoint."""
