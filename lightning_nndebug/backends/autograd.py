"""Walks autograd's graph."""

from collections.abc import Iterator
from typing import Any


def upstream(start: Any, visited: set[Any]) -> Iterator[Any]:
    """The autograd node and those that feed it, apart from the ``visited``, which they join."""
    pending = [start]
    while pending:
        node = pending.pop()
        if node is not None and node not in visited:
            visited.add(node)
            yield node
            pending.extend(following for following, _ in node.next_functions)
