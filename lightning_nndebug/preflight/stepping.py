"""Optimizer steps of a plain copy on one batch."""

from typing import Any

from lightning_nndebug.backends.sandbox import Sandbox, reseed
from lightning_nndebug.fit import Fit
from lightning_nndebug.measure.batch import map_tensors
from lightning_nndebug.preflight.overfit import plain_training

_LONGEST_WINDOW = 64


def plain_copy(fit: Fit) -> Sandbox:
    """A copy that clips as the run does, without dropout, weight decay or schedule."""
    sandbox = fit.sandbox()
    sandbox.clip_norm = fit.history.plan.clip_norm
    plain_training(sandbox)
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
