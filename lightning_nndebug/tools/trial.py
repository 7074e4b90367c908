"""The copy of the model that a tool experiments on."""

from collections.abc import Callable
from typing import Any

import torch
from torch import nn
from torch.nn.parameter import is_lazy

from lightning_nndebug.backends import private
from lightning_nndebug.backends.batch import first_rows, map_tensors, row_count
from lightning_nndebug.backends.generators import reseed
from lightning_nndebug.backends.optimizers import base_rate, groups_with_a_rate
from lightning_nndebug.backends.values import holds_codes
from lightning_nndebug.core.fit import Fit
from lightning_nndebug.core.forward import ForwardPass
from lightning_nndebug.core.model import Names
from lightning_nndebug.core.probe import Interest, Probe
from lightning_nndebug.sandbox.run import NO_HOOKS, Hooks

_LONGEST_WINDOW = 64


class Trial:
    """A copy that clips as the run does, at the learning rates before any scheduler.

    Each pass draws the same noise, and gets a copy of the batch.

    Args:
        plain: Leave out dropout and weight decay.
    """

    def __init__(self, fit: Fit, plain: bool = True) -> None:
        self.fit = fit
        self.sandbox = sandbox = fit.sandbox()
        self.model, self.optimizers = sandbox.model, sandbox.optimizers
        self.names = Names(self.model)
        sandbox.clip_norm = fit.run.plan.clip_norm
        for group in groups_with_a_rate(self.optimizers):
            group["lr"] = base_rate(group)  # A warm-up may start at zero.
        if plain:
            self._drop_regularisation()

    def _drop_regularisation(self) -> None:
        for module in self.model.modules():
            if isinstance(module, private.Dropout):
                module.p = 0.0
            elif isinstance(module, nn.MultiheadAttention | nn.RNNBase):
                module.dropout = 0.0
        for optimizer in self.optimizers:
            for group in optimizer.param_groups:
                if "weight_decay" in group:
                    group["weight_decay"] = 0.0

    def losses(self, batch: Any, seed: int = 0) -> list[float]:
        """Of one forward pass."""
        reseed(self.fit.device, seed)
        return [loss.item() for loss in self.sandbox.run(map_tensors(batch))]

    def step(self, batch: Any, hooks: Hooks = NO_HOOKS) -> float:
        """Feed the batch until an optimizer steps, since a step may accumulate by hand.

        Returns the sum of the losses before that step.
        """
        sandbox, updates, totals = self.sandbox, self.sandbox.updates, list[float]()
        most = _LONGEST_WINDOW if self.fit.several_passes else 1
        while sandbox.updates == updates and len(totals) < most:
            reseed(self.fit.device)
            losses = sandbox.run(map_tensors(batch), hooks, update=True)
            totals.append(sum((loss.item() for loss in losses), 0.0))
            sandbox.batch_index += 1
        return totals[0]

    def trace(
        self, batch: Any, probe: Probe, on_error: Callable[[Probe, Exception], None] | None = None
    ) -> ForwardPass:
        """While entered, shows the probe every module that runs."""
        interests = [(probe, Interest(modules=None, lineage=True))]
        return ForwardPass(self.names, batch, interests, on_error)

    def fewer_rows(self, batch: Any, count: int) -> Any:
        """The first rows of the batch, or all of it if the step cannot do with fewer."""
        rows = row_count(batch)
        if rows is None or rows <= count or self.fit.run.plan.batch_size not in (None, rows):
            return batch
        smaller = first_rows(batch, count)
        try:
            self.sandbox.run(map_tensors(smaller))
        except Exception:
            return batch
        return smaller


def is_quantized_layer(module: nn.Module) -> bool:
    """torch's own keep their codes where no parameter or buffer shows them."""
    package = type(module).__module__
    own = (*module.parameters(recurse=False), *module.buffers(recurse=False))
    is_torchs = package.startswith("torch.ao.nn.") and ".quantized." in package
    return is_torchs or any(not is_lazy(tensor) and holds_codes(tensor) for tensor in own)


def convert_weights(model: nn.Module, dtype: torch.dtype) -> None:
    """Like ``model.double()``, which would also convert codes that lie in a float tensor."""
    for module in model.modules():
        if not is_quantized_layer(module):
            private.convert_own(module, lambda t: t.to(dtype) if t.is_floating_point() else t)
