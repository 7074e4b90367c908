"""Finds results that the user's code computes and then drops."""

from collections.abc import Iterator
from itertools import islice

from lightning_nndebug.backends.bytecode import fate, is_installed
from lightning_nndebug.backends.source import Site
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
_MOST_SITES = 64
_MEANT_FOR_USE = {"masked_fill", "dropout", "layer_norm", "batch_norm"}


def _loose_ends(step: Step) -> Iterator[tuple[Node, Site]]:
    """The values of the user's own expressions that nothing took."""
    flow, calls = step.flow, list(step.recording.calls())
    read = {slot for call in calls if call.read is not None for slot in call.operands}
    # A module of torch's makes many calls for one expression.
    last_at = {call.site: call.name for call in calls}
    for call in calls:
        site = call.site
        if site is None or call.only_logs or len(call.results) != 1 or is_installed(site):
            continue
        node = flow.latest.get(call.results[0])
        is_loose = node and node not in flow.feeding and not flow.users[node]
        if (
            node
            and node.batch
            and is_loose
            and node.slot not in read
            and last_at[site] == call.name
        ):
            yield node, site


def _what_is_lost(step: Step, node: Node) -> str | None:
    """None for a prediction or a size that is taken and not needed."""
    if not node.is_attached:
        return None
    lost = list(ancestors([node], lambda each: each not in step.flow.feeding))
    if any(each.leaf and each.is_trained for each in lost):
        return "layers"
    if node.size == 1 and node.name == "add":
        return "terms"
    is_drawn = node.is_noisy and any(each.is_noisy and not each.inputs for each in lost)
    return (
        "values" if is_drawn or (node.name in _MEANT_FOR_USE and not node.inputs[0].leaf) else None
    )


def _overwriting(step: Step, node: Node, site: Site, variable: str | None) -> Node | None:
    """A later value in that variable of that function, which does go into the loss."""
    later = {
        n.call.site: n
        for n in step.flow.feeding
        if n.event > node.event and n.call and n.call.site and n.call.site.code is site.code
        if n.shape == node.shape
    }
    return next((n for at, n in later.items() if variable and fate(at).variable == variable), None)


def unused_result(step: Step) -> Iterator[Finding]:
    # Of a line that runs several times, the first will do.
    firsts: dict[Site, Node] = {}
    for node, site in _loose_ends(step):
        firsts.setdefault(site, node)
    for site, node in islice(firsts.items(), _MOST_SITES):
        assert node.call is not None
        what, name, lost = fate(site), node.call.name, _what_is_lost(step, node)
        is_pure = node.name in _TAKEN_FOR_IN_PLACE and not node.call.written
        if what.is_dropped and is_pure and node.inputs[0] in step.flow.feeding:
            yield step.finding(
                node,
                f"The result of {name} ({{line}}) is dropped. It does not work in place, so the "
                "step goes on with the old values.",
                "Assign the result.",
            )
        elif what.is_dead and lost and not node.call.written:
            yield step.finding(
                node,
                f"`{what.variable}` ({{line}}) is never read, so it has no effect on the loss.",
                "Check which variable the next lines use, or remove the line.",
            )
        elif lost in ("layers", "terms") and (
            other := _overwriting(step, node, site, what.variable)
        ):
            yield step.finding(
                node,
                f"`{what.variable}` ({{line}}) is overwritten ({other.line}) before anything has "
                f"used it, so the {lost} that made it have no effect on the loss.",
                "Add to it, or pass it on to the next layer.",
            )
