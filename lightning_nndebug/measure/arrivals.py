"""What backward delivers to each parameter in the opening steps, before anyone can clear it."""

from contextlib import ExitStack
from functools import partial
from typing import Any

from torch import Tensor, nn
from torch.nn.parameter import is_lazy

from lightning_nndebug.backends.private import gradient_hook, unobserved
from lightning_nndebug.fit import Fit
from lightning_nndebug.measure.probe import Probe
from lightning_nndebug.record import APPLIED, Step


def _is_clear(gradient: Tensor | None) -> bool:
    if gradient is None:
        return True
    return not (gradient.coalesce().values() if gradient.is_sparse else gradient).any()


class ArrivalProbe(Probe):
    """Sees which parameters get a gradient, and whether the old one was cleared first."""

    topics = ("arrivals",)

    def __init__(self, fit: Fit) -> None:
        super().__init__(fit)
        self._hooks = ExitStack()
        self._arrived = False
        # Per optimizer: a parameter that had a gradient at its last step, and what became of it.
        self._witness: dict[int, str] = {}
        self._cleared: dict[str, bool] = {}
        self.history.unmeasured["arrivals"] = "gradients do not pass through the parameters here"

    def begin_sample(self, batch: Any) -> None:
        self.close()
        if not self.in_opening:
            return
        received, witnesses = self.history.arrivals.received, set(self._witness.values())
        # One hook is enough to count the batches, once a parameter is known to be reached.
        witnesses |= set(sorted(received)[:1])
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
            if name in self._witness.values() and not self._cleared.get(name):
                self._cleared[name] = _is_clear(parameter.grad)

    def before_update(self, index: int, step: Step, norms: dict[str, float | None]) -> None:
        if not self.in_opening:
            return
        if not self._arrived and self.fit.backend.world_size > 1:
            self._read_shards(norms)
        if self._cleared.pop(self._witness.pop(index, ""), True) is False:
            piled_up = self.history.arrivals.piled_up
            piled_up[index] = piled_up.get(index, 0) + 1
        witness = next((name for name, norm in reversed(norms.items()) if norm), None)
        if witness is not None and step.outcome == APPLIED:
            self._witness[index] = witness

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
