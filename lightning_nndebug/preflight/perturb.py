"""Repeatable forward passes, to see which outputs respond to a change in the batch."""

from typing import Any

import torch
from torch import Tensor

from lightning_nndebug.backends import private
from lightning_nndebug.errors import Unavailable
from lightning_nndebug.fit import Fit
from lightning_nndebug.measure.batch import map_tensors
from lightning_nndebug.measure.forward import ForwardPass
from lightning_nndebug.preflight.differences import MASK_MAGNITUDE
from lightning_nndebug.preflight.trace import Output, fewer_rows, trace

# Few enough to be cheap, and unlikely to equal any other dimension.
_ROWS = 7
# Logits are compared in pieces, since they may take most of a device's memory.
_PIECE = 2**22


def changed(before: Tensor, after: Tensor) -> Tensor | None:
    """Which elements differ by more than rounding. None if the shapes differ."""
    if before.shape != after.shape:
        return None
    olds, news = (tensor.reshape(-1).split(_PIECE) for tensor in (before, after))
    rounding = 2e-5 if before.element_size() > 2 else 4 * torch.finfo(before.dtype).eps
    limit = rounding * torch.stack([_largest(old.float()) for old in olds]).max()
    masks = [(new.float() - old.float()).abs() > limit for old, new in zip(olds, news, strict=True)]
    return torch.cat(masks).view(before.shape)


def _largest(values: Tensor) -> Tensor:
    return values.nan_to_num(0.0, 0.0, 0.0).where(values > -MASK_MAGNITUDE, 0.0).abs().max()


class Experiment:
    """A copy of the model whose output depends on the batch alone.

    Noise is drawn from one seed, batch statistics are fixed, and state that a step leaves on the
    modules is put back before the next.

    Attributes:
        batch: A few rows of the real batch.
        is_cut: Whether the step accepted fewer rows, which shows that they are samples.
    """

    def __init__(self, fit: Fit, batch: Any) -> None:
        self.fit = fit
        self.sandbox = fit.sandbox(share_weights=True)
        modules = list(self.sandbox.model.modules())
        norms = [
            module
            for module in modules
            if isinstance(module, private.BatchNorm) and module.training
        ]
        for norm in norms:
            norm.momentum = 1.0
            if norm.running_mean is None:
                norm.track_running_stats = True
                norm.running_mean = torch.zeros(norm.num_features, device=fit.device)
                norm.running_var = torch.ones(norm.num_features, device=fit.device)
        attributes = [dict(vars(module)) for module in modules]
        self.batch = fewer_rows(fit, self.sandbox, batch, _ROWS)
        self.is_cut = self.batch is not batch
        if not self.is_cut:
            self.sandbox.run(map_tensors(batch))
        self._state = [
            (module, {k: v for k, v in saved.items() if k != "training"}, self._buffers(module))
            for module, saved in zip(modules, attributes, strict=True)
        ]
        for norm in norms:
            norm.eval()
            vars(norm)["train"] = lambda mode=True: None  # The step may switch modes itself.
        self.forward, self.outputs = self.run(self.batch)
        if not self.outputs:
            raise Unavailable("no layer with weights ran")

    @staticmethod
    def _buffers(module: torch.nn.Module) -> dict[str, Tensor]:
        found = private.own_buffers(module).items()
        return {key: buffer.detach().clone() for key, buffer in found if buffer is not None}

    def run(self, batch: Any, every_module: bool = False) -> tuple[ForwardPass, list[Output]]:
        for module, attributes, buffers in self._state:
            vars(module).update(attributes)
            private.own_buffers(module).update(
                {key: value.clone() for key, value in buffers.items()}
            )
        return trace(self.fit, self.sandbox, batch, every_module)

    def require_repeatable(self) -> None:
        """To be called before any verdict: a step with noise of its own changes everything."""
        again = changed(self.outputs[-1].value, self.run(self.batch)[1][-1].value)
        if again is None or again.any():
            raise Unavailable("the step gives another result each time")

    def responses(self, *batches: Any) -> list[tuple[Output, list[Tensor]]]:
        """Per module call, in order: which elements respond to each of the changed batches."""
        base = self.run(self.batch, every_module=True)[1]
        others = [self.run(batch, every_module=True)[1] for batch in batches]
        found = []
        for output, *twins in zip(base, *others, strict=False):
            masks = [
                changed(output.value, t.value) if t.name == output.name else None for t in twins
            ]
            if all(mask is not None for mask in masks):
                found.append((output, [mask for mask in masks if mask is not None]))
        return found
