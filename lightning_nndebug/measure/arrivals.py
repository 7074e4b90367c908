"""What backward delivers to each parameter in the opening steps, before anyone can clear it."""

from contextlib import ExitStack
from functools import partial
from typing import Any

from torch import Tensor, nn
from torch.nn.parameter import is_lazy

from lightning_nndebug.backends.private import gradient_hook, unobserved
from lightning_nndebug.backends.values import is_zero
from lightning_nndebug.core.fit import Fit
from lightning_nndebug.core.probe import Probe
from lightning_nndebug.core.run import APPLIED, Step


def _is_clear(gradient: Tensor | None) -> bool:
    return gradient is None or is_zero(gradient)


class ArrivalProbe(Probe):
    """Sees which parameters get a gradient, and whether the old one was cleared first."""

    topics = ("arrivals",)

    def __init__(self, fit: Fit) -> None:
        super().__init__(fit)
        self._hooks = ExitStack()
        self._arrived = False
        # The parameters that had a gradient at their last step, and whether backward has since
        # found it cleared. None until it arrives.
        self._cleared: dict[str, bool | None] = {}
        self.history.unmeasured["arrivals"] = "gradients do not pass through the parameters here"

    def begin_sample(self, batch: Any) -> None:
        self.close()
        if not self.in_opening:
            return
        received = self.history.arrivals.received
        # One hook is enough to count the batches, once a parameter is known to be reached.
        witnesses = self._cleared.keys() | sorted(received)[:1]
        for name, parameter in self.fit.parameters.items():
            wanted = name not in received or name in witnesses
            if wanted and parameter.requires_grad and not is_lazy(parameter):
                hook = partial(self._receive, name, parameter)
                self._hooks.enter_context(gradient_hook(parameter, hook))

    def _receive(self, name: str, parameter: nn.Parameter, gradient: Tensor | None) -> None:
        with unobserved():
            self._arrived = True
            if gradient is not None:
                self.history.arrivals.reached.add(name)
            if name not in self.history.arrivals.received and not _is_clear(gradient):
                self.history.arrivals.received.add(name)
            if not self._cleared.get(name, True):
                self._cleared[name] = _is_clear(parameter.grad)

    def before_update(self, index: int, step: Step, norms: dict[str, float | None]) -> None:
        if not self.in_opening:
            return
        if not self._arrived and self.fit.backend.world_size > 1:
            self._read_shards(norms)
        piled_up = self.history.arrivals.piled_up
        for name, norm in norms.items():
            if self._cleared.pop(name, None) is False:
                piled_up[name] += 1
            if norm and step.outcome == APPLIED:
                self._cleared[name] = None

    def _read_shards(self, norms: dict[str, float | None]) -> None:
        """Under FSDP, backward reaches gathered stand-ins, and the shards only get the result."""
        for name, parameter in self.fit.parameters.items():
            if norms.get(name, parameter.grad is not None):
                self._arrived = True
                self.history.arrivals.reached.add(name)
                self.history.arrivals.received.add(name)

    def end_sample(self) -> None:
        self.close()
        if self._arrived:
            self._arrived = False
            self.history.arrivals.batches += 1
            self.history.touch("arrivals")

    def close(self) -> None:
        self._hooks.close()
