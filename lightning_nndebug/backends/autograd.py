"""Autograd's graph, and the private names that tie its nodes to the forward calls."""

from collections.abc import Iterator
from typing import Any

import torch


def latest_node() -> int:
    """The number of the autograd node that was made last: that of the running forward operation."""
    return torch._C._autograd._get_sequence_nr() - 1


def number_of(node: Any) -> int:
    return node._sequence_nr()


def running_node() -> tuple[int, str] | None:
    """The number and name of the node that backward is at. None in a forward pass."""
    node = torch._C._current_autograd_node()
    # Activation checkpointing runs a forward pass inside a node, with gradients on.
    if node is None or torch.is_grad_enabled():
        return None
    return number_of(node), node.name()


def times_written(tensor: torch.Tensor) -> int:
    """Also counts writes to its views. An inference tensor keeps no count."""
    return 0 if tensor.is_inference() else tensor._version


def writes_in_place(operation: Any) -> bool:
    return operation._schema.is_mutable


def upstream(start: Any, visited: set[Any]) -> Iterator[Any]:
    """The autograd node and those that feed it, apart from the ``visited``, which they join."""
    pending = [start]
    while pending:
        node = pending.pop()
        if node is not None and node not in visited:
            visited.add(node)
            yield node
            pending.extend(following for following, _ in node.next_functions)
