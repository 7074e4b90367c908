"""L2 norms of many tensors in one pass."""

from collections import defaultdict
from math import hypot, inf, isfinite, nan, sqrt

import torch
from torch import Tensor, nn

from lightning_nndebug.backends.private import flatten, foreach_norm
from lightning_nndebug.backends.values import computable, is_dense, pieces, weight_values

# The CPU kernel sums in float32 from left to right, which loses digits on longer tensors.
_LONG = 2**18
# Up to here, copying a tensor takes less time than a call of its own.
_SHORT = 2**13
_BATCHED = frozenset({torch.float32, torch.bfloat16, torch.float16})


def is_plain(tensor: Tensor) -> bool:
    """Whether the batched kernel gives this tensor's norm as it is."""
    if type(tensor) is not Tensor or tensor.dtype not in _BATCHED or not is_dense(tensor):
        return False
    return not (tensor.is_cpu and tensor.numel() > _LONG)


def _values(tensor: Tensor) -> Tensor:
    values = weight_values(tensor)
    # A subclass that keeps its numbers to itself may still know its norm.
    return torch.tensor([torch.linalg.vector_norm(tensor).item()]) if values is None else values


def make_plain(tensor: Tensor) -> Tensor:
    """A tensor with the same norm, for which ``is_plain`` holds."""
    values = _values(tensor)
    if values.dtype is torch.float64:
        return torch.linalg.vector_norm(values).float()
    if values.numel() <= _LONG:
        return computable(values)
    # A CPU converts all that it is given to float32 before it sums.
    return torch.cat([_partial_norms(computable(piece)) for piece in pieces(values)])


def _partial_norms(values: Tensor) -> Tensor:
    if not values.is_contiguous() and values.ndim > 1:
        rows, rest = values, values[:0].flatten()
    else:
        flat = values.reshape(-1)
        whole = len(flat) - len(flat) % 4096
        rows, rest = flat[:whole].view(-1, 4096), flat[whole:]
    parts = torch.linalg.vector_norm(rows, dim=tuple(range(1, rows.ndim)), dtype=torch.float32)
    return torch.cat([parts, rest])


def plain_norms(tensors: list[Tensor]) -> list[Tensor]:
    # float32, because a float16 norm overflows at 65504.
    return foreach_norm(tensors, torch.float32) if tensors else []


def _suits_a_dot_product(tensor: Tensor) -> bool:
    if type(tensor) is not Tensor or not is_dense(tensor) or not tensor.is_cpu:
        return False
    return tensor.dtype is torch.float32 and (tensor.numel() <= _LONG or tensor.is_contiguous())


def plan_bundles(tensors: list[Tensor]) -> list[list[int]]:
    """Positions to join for ``squared_norm``. Empty where the batched kernel is the faster way."""
    if not all(map(_suits_a_dot_product, tensors)):
        return []
    short: dict[int, list[int]] = defaultdict(list)
    long, total = [], 0
    for position, tensor in enumerate(tensors):
        if tensor.numel() > _SHORT:
            long.append([position])
        else:
            total += tensor.numel()
            short[total // (_LONG - _SHORT)].append(position)
    return [*short.values(), *long]


def squared_norm(tensors: list[Tensor], bundles: list[list[int]]) -> float:
    """The square of the tensors' joint norm. They are on the host, so reading costs no transfer."""
    total = 0.0
    for bundle in bundles:
        flat = flatten([tensors[position] for position in bundle]).float()
        for piece in (flat,) if flat.numel() <= _LONG else flat.split(_LONG):
            total += piece.dot(piece).item()
    return total


def norms_of(tensors: list[Tensor]) -> list[float]:
    """The norms of any tensors, on the host."""
    with torch.no_grad():
        norms = plain_norms([t if is_plain(t) else make_plain(t) for t in tensors])
    return gather(norms).tolist() if norms else []


def finite_norm(tensor: Tensor) -> float:
    """The norm without the infinities, of which masks are made."""
    kept = (computable(piece).nan_to_num(nan, 0.0, 0.0) for piece in pieces(_values(tensor)))
    return hypot(*map(exact_norm, kept))


def gather(scalars: list[Tensor]) -> Tensor:
    """One vector, so that one transfer brings all of them to the host."""
    try:
        return torch.stack(scalars)
    except RuntimeError:  # A model that is split over devices, or a loss of shape (1,).
        return torch.stack([scalar.to(scalars[0].device).reshape(()) for scalar in scalars])


def exact_norm(tensor: Tensor) -> float:
    """The norm where float32 squares overflow or vanish, as they do at 1e20 and 1e-24."""
    values = computable(_values(tensor)).abs()
    peak = values.max().item() if values.numel() else 0.0
    if not 0 < peak < inf:
        return float(peak)
    return float(peak * torch.linalg.vector_norm(values / peak).item())


class GradientReader:
    """Takes the per-tensor gradient norms of a fixed list of parameters."""

    def __init__(self, parameters: list[nn.Parameter]) -> None:
        self.parameters = parameters
        self._all = list(range(len(parameters)))
        self._present: list[int] = []
        self._awkward: list[int] = []
        self._bundles: list[list[int]] = []

    def _gradients(self) -> list[Tensor]:
        found = [parameter.grad for parameter in self.parameters]
        gradients = [gradient for gradient in found if gradient is not None]
        present = self._all
        if len(gradients) < len(found):
            present = [index for index, gradient in enumerate(found) if gradient is not None]
        if present != self._present:
            self._present = present
            self._awkward = [i for i, gradient in enumerate(gradients) if not is_plain(gradient)]
            self._bundles = plan_bundles(gradients)
        return gradients

    def _norms(self) -> list[Tensor]:
        gradients = self._gradients()
        for index in self._awkward:
            gradients[index] = make_plain(gradients[index])
        return plain_norms(gradients)

    def read(self, extras: list[Tensor]) -> tuple[list[int], Tensor | None]:
        """The indices that have a gradient, and a vector of their norms followed by ``extras``."""
        try:
            scalars = self._norms() + extras
        except RuntimeError:  # A dense gradient has turned sparse, as when a penalty ends.
            self._present = []
            scalars = self._norms() + extras
        return self._present, gather(scalars) if scalars else None

    def total_norm(self, extras: list[Tensor]) -> tuple[list[int], list[float]] | None:
        """Like ``read``, but with the joint norm alone, which a CPU takes faster.

        None if it would not be faster, or if the numbers call for a look at each tensor.
        """
        gradients = self._gradients() if self._bundles else []
        if not self._bundles:  # Asked again, since other parameters may have a gradient now.
            return None
        try:
            square = squared_norm(gradients, self._bundles)
        except RuntimeError:  # ``read`` plans again.
            return None
        numbers = [sqrt(square), *map(Tensor.item, extras)]
        return (self._present, numbers) if square and isfinite(sum(numbers)) else None

    def exact(self, present: list[int], norms: list[float]) -> list[float]:
        """Take again the norms that came out as zero or infinite. A collective when sharded."""
        gradients = [self.parameters[index].grad for index in present]
        return [
            exact_norm(gradient) if norm in (0, inf) and gradient is not None else norm
            for gradient, norm in zip(gradients, norms, strict=True)
        ]
