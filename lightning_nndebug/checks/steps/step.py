"""One recorded step, as its readers get it."""

from collections.abc import Iterator, Sequence
from functools import cached_property
from typing import Any

from torch import Tensor, nn

from lightning_nndebug.backends.values import is_dense
from lightning_nndebug.core.fit import Fit
from lightning_nndebug.errors import Unavailable
from lightning_nndebug.finding import Finding
from lightning_nndebug.recording.excerpt import values_of
from lightning_nndebug.recording.flow import COPYING, REORDERING, RESHAPING, Node, flow_of
from lightning_nndebug.recording.tape import Recording

MOVING = COPYING | RESHAPING | REORDERING
DISTANCES = "mse_loss", "l1_loss", "smooth_l1_loss", "huber_loss"
CLASSIFYING = "cross_entropy", "nll_loss"
BINARY = "binary_cross_entropy", "binary_cross_entropy_with_logits"
PENALISING = {"pow", "abs", "square", "norm", "linalg_norm", "linalg_vector_norm"}
_LINEAR = {"neg", "mean", "sum", *RESHAPING, "to", "clone"}


def summands(end: Node) -> list[Node]:
    """The terms that a value adds up, each without its weight."""
    waiting, found, seen = [end], [], set()
    while waiting:
        if (node := waiting.pop()) in seen:
            continue
        seen.add(node)
        scaled = [given for given in node.inputs if given.is_weighted]
        is_scaled = node.name in ("mul", "div") and len(scaled) == 1 and node.size <= 1
        if node.name in ("add", "sub", "stack") and node.size <= len(node.inputs):
            waiting += reversed(node.inputs)
        elif is_scaled or (node.name in _LINEAR and scaled and _is_few(scaled[0])):
            waiting += scaled[:1]
        else:
            found.append(node)
    return found


def _is_few(node: Node) -> bool:
    return node.size <= 1 or node.name == "stack"


class Step:
    """``trains`` is False for a step of an evaluation."""

    def __init__(self, fit: Fit, recording: Recording, trains: bool) -> None:
        self.fit, self.recording, self.trains = fit, recording, trains
        self.flow = flow_of(recording)

    def values(self, *nodes: Node) -> Sequence[Tensor]:
        """Raises ``Unavailable`` if they cannot be replayed, or are sparse or nested."""
        values = values_of(self.recording, nodes)
        if not all(map(is_dense, values)):
            raise Unavailable("the values are not dense")
        return values

    def name_of(self, module: nn.Module | None) -> str | None:
        return self.fit.names.of_module.get(id(module)) or None

    def finding(self, node: Node, message: str, fix: str, **evidence: Any) -> Finding:
        """``message`` has ``{line}`` where the user's line belongs."""
        message = message.replace("{line}", node.line)
        evidence["line"] = node.line
        return Finding(where=self.name_of(node.module), message=message, fix=fix, evidence=evidence)

    @cached_property
    def differences(self) -> list[Node]:
        """The distances that go into the loss, also those written by hand."""
        flow = self.flow
        by_hand = [
            node
            for node in flow.named("sub")
            if any(user.name in PENALISING for user in flow.onward(node, MOVING))
        ]
        return [node for node in flow.named(*DISTANCES) + by_hand if len(node.inputs) == 2]

    def pairs(self, *criteria: str) -> Iterator[tuple[Node, Node, Node]]:
        """Each distance and each of these criteria, with the output and the data that it gets."""
        for node in self.differences + self.flow.named(*criteria):
            sides = sorted(node.inputs[:2], key=lambda side: not side.is_weighted)
            if len(sides) == 2 and sides[0].is_output and not sides[1].is_weighted:
                yield node, sides[0], sides[1]
