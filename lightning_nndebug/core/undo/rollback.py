"""Takes back what an optimizer such as SAM or LBFGS does to the weights before it updates them."""

from copy import copy
from inspect import Parameter, signature
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.parameter import is_lazy
from torch.optim import LBFGS, Optimizer

from lightning_nndebug.backends.base import Backend
from lightning_nndebug.backends.batch import thin

_MARKED_TENSORS = 4
_MARKED_VALUES = 256


def trainable(parameters: list[nn.Parameter]) -> list[nn.Parameter]:
    return [p for p in parameters if p.requires_grad and not is_lazy(p)]


class Marks:
    """A few values of a few weights, which show whether the weights have moved since."""

    def __init__(self, parameters: list[nn.Parameter], backend: Backend) -> None:
        found = trainable(parameters)
        self._parameters = found[:: max(1, len(found) // _MARKED_TENSORS)]
        self._backend = backend
        self._values = self._read()

    def _read(self) -> list[Tensor]:
        values = map(self._backend.local, self._parameters)
        dense = (v for v in values if type(v) is Tensor and v.layout is torch.strided)
        return [thin(value, _MARKED_VALUES).clone() for value in dense]

    def have_moved(self) -> bool:
        return not all(map(torch.equal, self._values, self._read()))


def is_known_to_move_first(optimizer: Optimizer) -> bool:
    """Whether it cannot do without a closure, or has the two half steps of SAM."""
    closure = signature(type(optimizer).step).parameters.get("closure")
    needs_closure = closure is not None and closure.default is Parameter.empty
    return needs_closure or hasattr(optimizer, "first_step")


class Rollback:
    """A copy of an optimizer's trainable weights, and of which entries its state has.

    Args:
        on_host: Keep the copy off the accelerator, whose memory was not planned with it in mind.
    """

    def __init__(
        self, optimizer: Optimizer, parameters: list[nn.Parameter], on_host: bool = False
    ) -> None:
        self._optimizer = optimizer
        self._weights = [
            (p, p.detach().to("cpu" if on_host else p.device, copy=True))
            for p in trainable(parameters)
        ]
        # Only LBFGS writes to its state between two evaluations.
        keep = _copied if isinstance(optimizer, LBFGS) else copy
        self._state = {key: keep(held) for key, held in optimizer.state.items()}

    def is_ruined(self) -> bool:
        """Whether a weight that was finite is so no longer."""
        return any(_is_ruined(now, before) for now, before in self._weights)

    def restore(self, only_ruined: bool = False) -> None:
        for now, before in self._weights:
            if not only_ruined or _is_ruined(now, before):
                now.data.copy_(before)
        if not only_ruined:
            self._optimizer.state.clear()
            self._optimizer.state.update(self._state)


def _copied(state: dict[str, Any]) -> dict[str, Any]:
    return {k: v.clone() if isinstance(v, Tensor) else copy(v) for k, v in state.items()}


def _is_ruined(now: Tensor, before: Tensor) -> bool:
    bad = ~now.detach().isfinite()
    return bool(bad.any()) and bool((bad.to(before.device) & before.isfinite()).any())
