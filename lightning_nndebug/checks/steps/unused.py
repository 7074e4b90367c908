"""Finds results that the user's code computes and then drops."""

from collections.abc import Iterator

from lightning_nndebug.backends.bytecode import fate, is_installed
from lightning_nndebug.checks.steps.step import Step
from lightning_nndebug.finding import Finding
from lightning_nndebug.recording.flow import Node, ancestors

# Each has a twin that works in place, or is a layer that people expect to.
_TAKEN_FOR_IN_PLACE = {
    "masked_fill", "clamp", "clamp_min", "clamp_max", "add", "sub", "mul", "div", "scatter",
    "scatter_add", "index_add", "index_fill", "detach", "transpose", "permute", "nan_to_num",
    "relu", "leaky_relu", "gelu", "silu", "elu", "sigmoid", "tanh", "softmax", "log_softmax",
    "dropout", "normalize", "layer_norm", "batch_norm", "squeeze", "unsqueeze",
}  # fmt: skip
_MEANT_FOR_USE = {"masked_fill", "dropout", "layer_norm", "batch_norm"}


def _is_a_loss_to_the_model(step: Step, node: Node, used_weights: set[Node]) -> bool:
    """Unlike a prediction or a size that is taken and not needed."""
    lost = list(ancestors([node], lambda each: each not in step.flow.feeding))
    has_layer = any(each.leaf and each.is_trained and each not in used_weights for each in lost)
    is_drawn = node.is_noisy and any(each.is_noisy and not each.inputs for each in lost)
    is_meant = node.name in _MEANT_FOR_USE and not node.inputs[0].leaf
    return node.is_attached and (has_layer or is_drawn or is_meant)


def unused_result(step: Step) -> Iterator[Finding]:
    flow = step.flow
    last_at = {node.call.site: node for node in flow.nodes if node.call}
    used_weights = {node for node in flow.feeding if node.leaf}
    is_used = {node.call.site for node in flow.feeding if node.call}
    read = {
        slot for call in step.recording.calls() if call.read is not None for slot in call.operands
    }
    for site, node in last_at.items():
        call = node.call
        if site is None or call is None or site in is_used or flow.users[node] or node.slot in read:
            continue
        if call.written or call.only_logs or len(call.results) > 1 or not node.inputs:
            continue
        if not node.batch or is_installed(site) or (what := fate(site)) is None:
            continue
        if (
            what == "dropped"
            and node.name in _TAKEN_FOR_IN_PLACE
            and node.inputs[0] in flow.feeding
        ):
            yield step.finding(
                node,
                f"The result of {call.name} ({{line}}) is dropped. It does not work in place, so "
                "the step goes on with the old values.",
                "Assign the result.",
            )
        elif what == "never read" and _is_a_loss_to_the_model(step, node, used_weights):
            yield step.finding(
                node,
                f"The result of {call.name} ({{line}}) goes into a variable that is never read, so "
                "it has no effect on the loss.",
                "Check which variable the next lines use, or remove the line.",
            )
