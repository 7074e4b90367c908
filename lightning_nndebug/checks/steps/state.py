"""Finds an evaluation step that learns from its batch."""

from collections.abc import Iterator

import torch
from torch import Tensor, nn

from lightning_nndebug.backends.batch import thin
from lightning_nndebug.backends.private import BatchNorm, own_buffers, own_parameters, unsaved
from lightning_nndebug.backends.values import is_ordinary
from lightning_nndebug.checks.steps.step import Step
from lightning_nndebug.core.fit import Fit
from lightning_nndebug.core.model import is_metric
from lightning_nndebug.finding import Finding
from lightning_nndebug.names import joined, owner, place, some, spread_evenly

_MOST_SAMPLED = 64
_ROUNDINGS = 4  # A weight that is normalised again moves in its last bits.


def _has_moved(before: Tensor, now: Tensor) -> bool:
    if before.shape != now.shape:
        return True
    rounding = _ROUNDINGS * torch.finfo(before.dtype).eps
    return not now.to(before).allclose(before, rounding, atol=0, equal_nan=True)


def _saved_tensors(step: Step) -> dict[int, str]:
    """BatchNorm in train mode has a rule of its own."""
    return {
        id(tensor): joined(prefix, name)
        for prefix, module in step.fit.modules.items()
        if not (isinstance(module, BatchNorm) or is_metric(module))
        for name, tensor in (own_parameters(module) | own_buffers(module)).items()
        if name not in unsaved(module)
    }


def evaluation_writes(step: Step) -> Iterator[Finding]:
    flow, saved = step.flow, {} if step.trains else _saved_tensors(step)
    # A total of the user's own is written to as well, and goes into no layer.
    in_layers = {leaf for n in flow.feeding if n.call and n.module for leaf in n.call.leaves}
    for node in (n for n in flow.nodes if saved and n.batch and n.call and n.module):
        assert node.call is not None
        for leaf in node.call.changes if node.name != "data=" else node.call.leaves[:1]:
            name = saved.get(id(leaf.source))
            is_read = name and leaf in in_layers and leaf.value.is_floating_point()
            # A normalisation counts as writing to its statistics in either mode.
            if is_read and is_ordinary(leaf.value) and not leaf.value.equal(leaf.source):
                yield step.finding(
                    node,
                    f"The evaluation step writes to {name} ({{line}}), so the model learns from "
                    "the data that scores it.",
                    "Update it only if self.training.",
                )


def sampled_weights(fit: Fit) -> dict[str, Tensor]:
    """Of some that can be trained. A lookup may rescale the rows of its table."""
    names = [
        name
        for name, p in fit.parameters.items()
        if type(p) is nn.Parameter and p.requires_grad and not fit.backend.is_sharded(p)
        if is_ordinary(p) and not p.is_meta
        if getattr(fit.modules.get(owner(name)), "max_norm", None) is None
    ]
    chosen = spread_evenly(names, _MOST_SAMPLED)
    return {name: thin(fit.parameters[name].detach(), _MOST_SAMPLED).clone() for name in chosen}


def trained_in_evaluation(fit: Fit, before: dict[str, Tensor]) -> Iterator[Finding]:
    after = sampled_weights(fit)
    if names := [name for name, now in after.items() if _has_moved(before.get(name, now), now)]:
        yield Finding(
            where=place(names),
            message=f"An evaluation step changes {some(names)}, so the model learns from the data "
            "that scores it.",
            fix="Adapt a copy of the weights, or put them back after each step.",
        )
