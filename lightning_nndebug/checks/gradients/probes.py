"""Per-tensor gradient norms on sampled steps, and what backward delivers in the opening ones."""

from collections import deque
from contextlib import ExitStack
from functools import partial
from math import hypot

import numpy as np
from torch import Tensor, nn
from torch.nn.parameter import is_lazy

from lightning_nndebug.backends.private import gradient_hook, unobserved
from lightning_nndebug.backends.values import is_zero
from lightning_nndebug.checks.gradients.flow import GradientFlow
from lightning_nndebug.checks.gradients.rules import Gradients, NoGradient, Norms
from lightning_nndebug.checks.parameters.rules import Wiring
from lightning_nndebug.core.events import Batch, Update
from lightning_nndebug.core.fit import Fit
from lightning_nndebug.core.probe import Probe
from lightning_nndebug.core.run import APPLIED, EMPTY
from lightning_nndebug.core.sink import Sample

_KEPT_SAMPLES = 5
NO_GRADIENT = -1.0


class GradientProbe(Probe):
    """Keeps the latest per-tensor norms, and which parameters have never had a gradient."""

    makes = (Gradients,)

    def __init__(self, fit: Fit) -> None:
        super().__init__(fit)
        self._fed: set[str] = set()
        self._latest: dict[int, Norms] = {}

    def before_update(self, update: Update) -> None:
        gradients = self.facts[Gradients]
        index, step, norms = update.optimizer, update.step, update.norms
        self._latest[index] = norms
        if step.outcome not in (APPLIED, EMPTY):
            return
        if step.is_typical:
            gradients.first.setdefault(index, norms)
            gradients.latest.setdefault(index, deque(maxlen=_KEPT_SAMPLES)).append(norms)
        for name in [name for name in norms if name not in self._fed]:
            if norms[name]:
                self._fed.add(name)
                gradients.absent.pop(name, None)
                continue
            absent = gradients.absent.setdefault(name, NoGradient())
            absent.is_none &= norms[name] is None
            # At a learning rate of zero, a layer behind a zero-initialised one cannot wake.
            absent.steps += absent.is_none or step.rate != 0
        self.facts.touch(Gradients)

    def show(self, sample: Sample) -> None:
        norms = {name: norm for found in self._latest.values() for name, norm in found.items()}
        values = np.array([NO_GRADIENT if norm is None else norm for norm in norms.values()])
        sample.layers["grad_norm"] = list(norms), values


class ClippingProbe(Probe):
    """Measures the norm again after the update, where clipping is not by one known norm."""

    def __init__(self, fit: Fit) -> None:
        super().__init__(fit)
        self._before = self._after = 0.0
        self._clipped: deque[bool] = deque(maxlen=20)

    def before_update(self, update: Update) -> None:
        self._before = update.step.norm if update.step.outcome == APPLIED else 0.0

    def after_update(self, update: Update) -> None:
        if not (self.run.plan.clips_otherwise and self._before):
            return
        reader = self.fit.backend.gradient_reader(self.fit.optimized[update.optimizer])
        present, vector = reader.read([])
        if present and vector is not None:
            self._after = hypot(*vector.tolist())
            self._clipped.append(self._after < self._before * (1 - 1e-6))

    def show(self, sample: Sample) -> None:
        if self._clipped:
            sample.scalars["nndebug/grad_norm_clipped"] = self._after
            sample.scalars["nndebug/clipped_share"] = sum(self._clipped) / len(self._clipped)


def _is_clear(gradient: Tensor | None) -> bool:
    return gradient is None or is_zero(gradient)


class GradientFlowProbe(Probe):
    """Sees which parameters get a gradient, and whether the old one was cleared first."""

    makes = (GradientFlow,)
    reads = (Wiring,)

    def __init__(self, fit: Fit) -> None:
        super().__init__(fit)
        self._hooks = ExitStack()
        self._arrived = False
        # The parameters that had a gradient at their last step, and whether backward has since
        # found it cleared. None until it arrives.
        self._cleared: dict[str, bool | None] = {}
        # The old gradients that backward found. One that is then replaced has not been added to.
        self._old: dict[str, Tensor | None] = {}
        self._flow = self.facts[GradientFlow]

    def begin_sample(self, batch: Batch) -> None:
        self.close()
        if not self.in_opening:
            self._old.clear()
            return
        received = self._flow.received
        # One hook is enough to see that backward ran, once a parameter is known to be reached.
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
                self._flow.reached.add(name)
            if name not in self._flow.received and not _is_clear(gradient):
                self._flow.received.add(name)
            if not self._cleared.get(name, True):
                self._cleared[name] = _is_clear(parameter.grad)
                self._old[name] = None if self._cleared[name] else parameter.grad

    def before_update(self, update: Update) -> None:
        if not self.in_opening:
            self._notice_unfrozen()
            return
        norms = update.norms
        if not self._arrived and self.fit.backend.world_size > 1:
            self._read_shards(norms)
        piled_up = self._flow.piled_up
        for name, norm in norms.items():
            old = self._old.pop(name, None)
            if self._cleared.pop(name, None) is False and old is self.fit.parameters[name].grad:
                piled_up[name] += 1
            if norm and update.step.outcome == APPLIED:
                self._cleared[name] = None

    def _notice_unfrozen(self) -> None:
        """Layers in no optimizer that were unfrozen when no hook sees gradients arrive any more."""
        for name in self.facts[Wiring].left_out:
            if name not in self._flow.received and self.fit.parameters[name].grad is not None:
                self._flow.received.add(name)
                self.facts.changed.add(GradientFlow)

    def _read_shards(self, norms: dict[str, float | None]) -> None:
        """Under FSDP, backward reaches gathered stand-ins, and the shards only get the result."""
        for name, parameter in self.fit.parameters.items():
            if norms.get(name, parameter.grad is not None):
                self._arrived = True
                self._flow.reached.add(name)
                self._flow.received.add(name)

    def end_sample(self) -> None:
        self.close()
        if self._arrived:
            self._arrived = False
            self.facts.touch(GradientFlow)

    def close(self) -> None:
        self._hooks.close()
