"""Finds an evaluation step that learns from its batch."""

from collections.abc import Iterator

from torchmetrics import Metric

from lightning_nndebug.backends.private import BatchNorm, own_buffers, own_parameters, unsaved
from lightning_nndebug.checks.steps.step import Step
from lightning_nndebug.finding import Finding


def _saved_tensors(step: Step) -> dict[int, str]:
    """BatchNorm in train mode has a rule of its own."""
    return {
        id(tensor): f"{prefix}.{name}".lstrip(".")
        for prefix, module in step.fit.modules.items()
        if not isinstance(module, BatchNorm | Metric)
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
            if name and leaf in in_layers and leaf.value.is_floating_point():
                yield step.finding(
                    node,
                    f"The evaluation step writes to {name} ({{line}}), so the model learns from "
                    "the data that scores it.",
                    "Update it only if self.training.",
                )
