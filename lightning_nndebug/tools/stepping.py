"""Optimizer steps of a plain copy on one batch."""

from typing import Any

from torch import nn

from lightning_nndebug.backends import private
from lightning_nndebug.backends.batch import map_tensors
from lightning_nndebug.backends.optimizers import base_rate
from lightning_nndebug.core.fit import Fit
from lightning_nndebug.sandbox.run import Sandbox, reseed

_LONGEST_WINDOW = 64


def plain_copy(fit: Fit) -> Sandbox:
    """A copy that clips as the run does, without dropout, weight decay or schedule."""
    sandbox = fit.sandbox()
    sandbox.clip_norm = fit.run.plan.clip_norm
    for module in sandbox.model.modules():
        if isinstance(module, private.Dropout):
            module.p = 0.0
        elif isinstance(module, nn.MultiheadAttention | nn.RNNBase):
            module.dropout = 0.0
    for optimizer in sandbox.optimizers:
        for group in optimizer.param_groups:
            group["lr"] = group.get("lr") if group.get("lr") is None else base_rate(group)
            if "weight_decay" in group:
                group["weight_decay"] = 0.0
    return sandbox


def losses_of(fit: Fit, sandbox: Sandbox, batch: Any, seed: int = 0) -> list[float]:
    """One forward pass with fixed noise."""
    reseed(fit.device, seed)
    return [loss.item() for loss in sandbox.run(map_tensors(batch))]


def take_step(fit: Fit, sandbox: Sandbox, batch: Any) -> float:
    """Feed the batch until an optimizer steps, since a step may accumulate by hand.

    Returns the sum of the losses before that step.
    """
    stepped: list[Any] = []
    totals: list[float] = []
    sandbox.at_step = stepped.append
    while not stepped and len(totals) < (_LONGEST_WINDOW if fit.several_passes else 1):
        reseed(fit.device)
        losses = sandbox.run(map_tensors(batch), update=True)
        totals.append(sum((loss.item() for loss in losses), 0.0))
        sandbox.batch_index += 1
    return totals[0]
