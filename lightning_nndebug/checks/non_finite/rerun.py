"""Runs an accumulation window again on a copy of the model."""

import copy
from collections.abc import Sequence
from contextlib import nullcontext
from dataclasses import dataclass, field, replace
from math import hypot, inf, nan

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from lightning_nndebug.backends import private
from lightning_nndebug.backends.batch import map_tensors, tensors
from lightning_nndebug.backends.generators import CPU, set_generator_states
from lightning_nndebug.backends.norms import exact_norm, norms_of
from lightning_nndebug.backends.optimizers import (
    fresh_optimizer,
    parameters_of,
    step_unhooked,
    torch_class_of,
)
from lightning_nndebug.checks.non_finite.culprit import Culprit, is_bad
from lightning_nndebug.checks.non_finite.tracer import Tracer
from lightning_nndebug.core.undo.window import WindowBatch
from lightning_nndebug.sandbox.run import Hooks, Sandbox, StopStep


@dataclass
class Rerun:
    """What the window did the second time.

    Attributes:
        failed: Whether a loss or a gradient was not finite.
        culprit: Where that began, if it was traced.
        losses: Up to the first failure, as the step returned them.
        grad_norm: NaN after a failure.
        edits_batch: Whether the step wrote to its batch, as the real one has done before it.
    """

    failed: bool = False
    culprit: Culprit | None = None
    losses: list[float] = field(default_factory=list)
    grad_norm: float = nan
    edits_batch: bool = False


EDITED = "The step edits its batch in place, so it was run again on edited values."


def rerun(
    sandbox: Sandbox,
    batches: Sequence[WindowBatch],
    index: int,
    device: torch.device,
    trace: bool = True,
) -> Rerun:
    """Run up to the step of optimizer ``index``, with no loss scale. Only inside ``isolated``.

    No optimizer steps. If another has stepped earlier in the same batch, the copy has its result.
    """
    result, tracer = Rerun(), Tracer(sandbox.model) if trace else None
    optimizer = sandbox.optimizers[index]
    spoiled: list[Tensor] = []
    gradients: list[Tensor] = []

    def before_backward(loss: Tensor) -> None:
        if is_bad(loss):
            spoiled.append(loss)
            raise StopStep

    def at_step(stepping: Optimizer) -> None:
        if stepping is optimizer:
            raise StopStep

    sandbox.scaler = None
    for batch, position, (on_host, on_device) in batches:
        batch, sandbox.batch_index = map_tensors(batch), position
        writes = [(tensor, private.times_written(tensor)) for tensor in tensors(batch)]
        states = {} if on_device is None else {device: on_device}
        set_generator_states({**states, CPU: on_host})
        with tracer.following(batch, position) if tracer else nullcontext():
            losses = sandbox.run(batch, Hooks(before_backward, at_step), backward=True)
        result.losses += [float(loss.detach().sum()) * sandbox.loss_factor for loss in losses]
        result.edits_batch |= any(private.times_written(t) > before for t, before in writes)
        loss_is_bad = bool(spoiled)
        gradients = [p.grad for p in parameters_of(optimizer) if p.grad is not None]
        spoiled += filter(is_bad, reversed(gradients))
        if spoiled:
            result.failed = True
            if tracer is not None and (culprit := tracer.blame(spoiled[0])) is not None:
                hidden = not loss_is_bad and culprit.stage != "backward"
                result.culprit = replace(culprit, batch=position, hidden=hidden)
            break
    else:
        result.grad_norm = hypot(*norms_of(gradients))
        if result.grad_norm == inf:
            result.grad_norm = hypot(*map(exact_norm, gradients))
    return result


def update_ruins(optimizer: Optimizer) -> list[nn.Parameter]:
    """The finite parameters that the next step would leave not finite.

    It steps a copy, and only of one of torch's optimizers, since another's code is the user's.
    """
    if torch_class_of(optimizer) is None:
        return []
    ruined = []
    for real in parameters_of(optimizer):
        if real.grad is not None and not is_bad(real):
            clone = nn.Parameter(real.detach().clone())
            clone.grad = real.grad.clone()
            trial = fresh_optimizer(optimizer, {id(real): clone})
            if real in optimizer.state:
                trial.state[clone] = copy.deepcopy(optimizer.state[real])
            step_unhooked(trial)
            ruined += [real] * is_bad(clone)
    return ruined
