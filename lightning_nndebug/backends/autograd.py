"""Walks autograd's graph."""

from collections.abc import Iterator
from typing import Any


def sources(node: Any) -> list[Any]:
    """The nodes that it hands its gradients to. None stands for an operand without one."""
    try:
        return [source for source, _ in node.next_functions]
    except RuntimeError:  # On torch 2.6, a custom function's node does not outlive its outputs.
        return []


def upstream(start: Any, visited: set[Any]) -> Iterator[Any]:
    """The autograd node and those that feed it, apart from the ``visited``, which they join."""
    pending = [start]
    while pending:
        node = pending.pop()
        if node is not None and node not in visited:
            visited.add(node)
            yield node
            pending += sources(node)
