"""Compares autograd's derivative along one random direction with finite differences."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from math import isfinite

import torch
from torch import Tensor

from lightning_nndebug.backends.batch import thin
from lightning_nndebug.backends.values import MASK_MAGNITUDE
from lightning_nndebug.errors import Unavailable
from lightning_nndebug.tools.blame import runs_users_code

PASSES_UNDER, FAILS_OVER = 1e-5, 1e-3
# A step across a kink of ReLU or max spoils the estimate. A smaller one crosses fewer.
_STEPS = (1e-4, 1e-6, 1e-8)
_ROUNDING = 1e-13
_JITTER = 1e-3
UNREPEATABLE = "it gives another result each time"


@runs_users_code
def differentiate(outputs: Sequence[Tensor], weights: Sequence[Tensor] | None = None) -> None:
    torch.autograd.backward(outputs, weights)


def _scale(tensor: Tensor) -> float:
    sizes = thin(tensor.detach(), 1024).abs()
    sizes = sizes[(sizes > 0) & (sizes < MASK_MAGNITUDE)]
    return float(sizes.median()) if len(sizes) else 1.0


def _noise(shape: Sequence[int], like: Tensor, generator: torch.Generator) -> Tensor:
    return torch.randn(tuple(shape), generator=generator, dtype=torch.float64).to(like.device)


def jitter(tensor: Tensor, generator: torch.Generator) -> None:
    """Move off exact zeros and ties, where there is no derivative, without leaving the range."""
    values = tensor.data
    noise = torch.rand(values.shape, generator=generator, dtype=torch.float32).to(values) * _JITTER
    values.copy_(torch.where(values == 0, noise * _scale(values), values * (1 - noise)))


class Direction:
    """A random direction for one tensor. It has rank one, so it takes no memory to speak of.

    Args:
        fixed_row: A row that gets no gradient on purpose, as the padding of an embedding.
    """

    def __init__(
        self, tensor: Tensor, generator: torch.Generator, fixed_row: int | None = None
    ) -> None:
        self.tensor = tensor
        rows = (*tensor.shape[:1], *[1] * (tensor.ndim - 1))
        self._rows = _noise(rows, tensor, generator) * _scale(tensor)
        self._rest = _noise(tensor.shape[1:], tensor, generator).clamp(-3, 3)
        if tensor.ndim < 2:
            self._rest.fill_(1.0)
        if fixed_row is not None:
            self._rows[fixed_row] = 0

    def move(self, distance: float) -> None:
        self.tensor.data.addcmul_(self._rows, self._rest, value=distance)

    def slope(self) -> float:
        """What the tensor's gradient says of this direction."""
        gradient = self.tensor.grad
        if gradient is None:
            return 0.0
        rows = gradient.to_dense().reshape(self._rows.numel(), -1) @ self._rest.flatten()
        return float(rows @ self._rows.flatten())


@dataclass(frozen=True)
class Slopes:
    """One derivative, by both methods.

    Attributes:
        difference: Between the two, relative to the larger. 0 if rounding explains it.
    """

    backward: float
    numerical: float
    difference: float


class Projection:
    """A function of some tensors, reduced to one number by random weights on its outputs.

    Args:
        evaluate: Returns the outputs. It must draw the same noise each time.
    """

    def __init__(
        self,
        evaluate: Callable[[], list[Tensor]],
        variables: Sequence[Tensor],
        generator: torch.Generator,
    ) -> None:
        self._evaluate = evaluate
        for variable in variables:
            variable.grad = None
        outputs = evaluate()
        self.outputs = [output for output in outputs if output.requires_grad]
        self._shapes = [output.shape for output in outputs]
        self._kept = [output.requires_grad for output in outputs]
        self._centre = [output.detach().clone() for output in self.outputs]
        self._weights = [
            _noise(output.shape, output, generator) * (output.abs() < MASK_MAGNITUDE)
            for output in self._centre
        ]
        self._rounding = _ROUNDING * sum(
            float(torch.where(weights != 0, output, 0).norm())
            for output, weights in zip(self._centre, self._weights, strict=True)
        )
        if self.outputs:
            differentiate(self.outputs, self._weights)

    def _rise(self, directions: Sequence[Direction], distance: float) -> float:
        for direction in directions:
            direction.move(distance)
        try:
            outputs = self._evaluate()
            if [output.shape for output in outputs] != self._shapes:
                raise Unavailable(UNREPEATABLE)
            outputs = [o for o, kept in zip(outputs, self._kept, strict=True) if kept]
            return sum(
                float((torch.where(weights != 0, output.detach() - centre, 0) * weights).sum())
                for output, centre, weights in zip(
                    outputs, self._centre, self._weights, strict=True
                )
            )
        finally:
            for direction in directions:
                direction.move(-distance)

    def compare(self, directions: Sequence[Direction]) -> Slopes:
        """A disagreement is returned only if two step sizes and both sides confirm it.

        Raises:
            Unavailable: If the finite differences are not to be trusted.
        """
        backward = sum(direction.slope() for direction in directions)
        previous, confirmed = None, None
        for step in _STEPS:
            right, left = (self._rise(directions, side) / side for side in (step, -step))
            numerical = (right + left) / 2
            if not isfinite(numerical):
                continue
            if not isfinite(backward):
                raise Unavailable("its gradient is not finite")
            gap = abs(numerical - backward)
            difference = gap / (max(abs(numerical), abs(backward)) or 1.0)
            if difference < PASSES_UNDER:
                return Slopes(backward, numerical, difference)
            if gap <= self._rounding / step:
                return confirmed or Slopes(backward, numerical, 0.0)
            is_steady = previous is not None and abs(numerical - previous) < gap / 10
            if is_steady and abs(right - left) < gap / 2:
                confirmed = confirmed or Slopes(backward, numerical, difference)
            previous = numerical
        if abs(self._rise([], 0.0)) > 100 * self._rounding:
            raise Unavailable(UNREPEATABLE)
        if confirmed is None:
            raise Unavailable("the finite differences do not settle")
        return confirmed
