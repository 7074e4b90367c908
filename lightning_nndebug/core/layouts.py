"""The ways in which an output may meet its target, told by their shapes."""

from typing import Literal, NamedTuple

from torch import Tensor

MOST_CLASSES = 1024


class Layout(NamedTuple):
    """How an output meets its target. ``axis`` is that of the classes."""

    kind: Literal["classes", "yes or no", "numbers"]
    axis: int = 1


def without_ones(shape: tuple[int, ...]) -> tuple[int, ...]:
    return (*shape[:1], *(size for size in shape[1:] if size != 1))


def fits(layout: Layout, output: Tensor, target: Tensor) -> bool:
    shape = list(output.shape)
    if layout.kind == "classes":
        if len(shape) <= layout.axis or target.is_floating_point() or shape.pop(layout.axis) < 2:
            return False
    elif layout.kind == "yes or no" and len(shape) > 1 and shape[1] > MOST_CLASSES:
        return False
    return without_ones(tuple(shape)) == without_ones(tuple(target.shape))


def is_binary(target: Tensor) -> bool:
    return bool(((target == 0) | (target == 1)).all())


def only_layout(output: Tensor, batch: dict[str, Tensor]) -> tuple[str, Layout] | None:
    """None unless exactly one tensor of the batch can be this output's target, in one way."""
    found = []
    for name, target in batch.items():
        for axis in {1, output.ndim - 1} - {0}:
            if fits(Layout("classes", axis), output, target) and output.shape[axis] <= MOST_CLASSES:
                is_class = (target >= 0) & (target < output.shape[axis])
                found += [(name, Layout("classes", axis))] * bool(is_class.float().mean() > 1 / 2)
        if fits(Layout("yes or no"), output, target) and is_binary(target):
            found.append((name, Layout("yes or no")))
        elif fits(Layout("numbers"), output, target) and target.is_floating_point():
            found.append((name, Layout("numbers")))
    return found[0] if len(found) == 1 else None
