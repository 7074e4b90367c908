"""How the opening batches run through the model, and where they leave autograd."""

from collections import Counter
from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor, nn

from lightning_nndebug.backends.autograd import sources, upstream
from lightning_nndebug.backends.batch import fingerprint, first_float
from lightning_nndebug.backends.private import own_parameters
from lightning_nndebug.backends.source import calling_line
from lightning_nndebug.backends.tensor_table import TensorTable
from lightning_nndebug.checks.parameters.rules import Graph
from lightning_nndebug.core.fit import Fit
from lightning_nndebug.core.forward import ForwardPass
from lightning_nndebug.core.lineage import operands
from lightning_nndebug.core.model import has_matrix, is_layer
from lightning_nndebug.core.probe import Interest, Probe
from lightning_nndebug.recording.effects import copies_only_shape

_ATTENTION = "scaled_dot_product_attention"
DROPOUT_FUNCTIONS = {
    _ATTENTION, "alpha_dropout", "feature_alpha_dropout",
    *(f"dropout{rank}" for rank in ("", "1d", "2d", "3d")),
}  # fmt: skip
_TO_PYTHON = {"item", "tolist", "numpy", "__float__", "__int__", "__array__"}
# These look at a tensor, or take its type, without passing its values on.
_INSPECTING = {"isnan", "isinf", "isfinite", "grad", "type_as"}
_SAMPLING = "multinomial", "bernoulli", "normal", "torch.no_grad"
_TRACED_STEPS = 2
_RECURRENT_CALLS = 6


def dropout_is_active(name: str, args: Any, kwargs: Any) -> bool | None:
    """Whether a call to a dropout function drops anything. None if its probability is zero."""
    if name == _ATTENTION:
        return bool(args[4] if len(args) > 4 else kwargs.get("dropout_p")) or None
    options = {**dict(zip(("input", "p", "training"), args, strict=False)), **kwargs}
    return bool(options.get("training", options.get("train"))) if options.get("p") else None


def known_parameters(fit: Fit) -> set[int]:
    """The ids of those that the model or an optimizer holds just now."""
    return {id(p) for group in (*fit.optimized, fit.model.parameters()) for p in group}


def _own_leaves(module: nn.Module) -> list[Tensor]:
    """Its trainable weights, but for those that pass their gradient on to others."""
    own = own_parameters(module).values()
    return [p for p in own if p is not None and p.requires_grad and p.is_leaf]


class GraphProbe(Probe):
    """Records the order of the modules, and why a gradient might not reach one of them."""

    makes = (Graph,)

    def __init__(self, fit: Fit) -> None:
        super().__init__(fit)
        self._with_autograd: set[str] = set()
        self._calls: Counter[str] = Counter()
        # By module, its caller and what its trainable weights were at its first call.
        self._outsiders: dict[nn.Module, tuple[str, list[str | None]]] = {}
        # The results of comparisons, each with the cuts that it would be if it became a number.
        self._verdicts = TensorTable[dict[tuple[Any, str], None]]()
        self._cuts: list[tuple[Any, str]] = []
        self._producers: dict[Any, str] = {}

    def interest(self) -> Interest | None:
        if self.run.age >= _TRACED_STEPS:
            return None
        return Interest(modules=None, every_function=True, lineage=True)

    def on_module(self, forward: ForwardPass, name: str, module: nn.Module, output: Any) -> None:
        graph, value = self.facts[Graph], first_float(output)
        if id(module) not in forward.names.of_module:
            is_used = value is not None and value.requires_grad and module.training
            if is_used and module not in self._outsiders and (own := _own_leaves(module)):
                self._outsiders[module] = forward.where or "", self._fingerprints(own)
            return
        graph.order.setdefault(name, len(graph.order))
        self._calls[name] += has_matrix(module)
        if isinstance(module, nn.RNNBase) or self._calls[name] >= _RECURRENT_CALLS:
            graph.recurrent.add(name)
        graph.embeds |= isinstance(module, nn.Embedding | nn.EmbeddingBag)
        if torch.is_grad_enabled():
            self._with_autograd.add(name)
        if value is not None and value.grad_fn is not None and is_layer(module):
            self._producers[value.grad_fn] = name

    def on_function(
        self, forward: ForwardPass, name: str, args: Any, kwargs: Any, result: Any
    ) -> None:
        if name in DROPOUT_FUNCTIONS and dropout_is_active(name, args, kwargs) is False:
            self.facts[Graph].idle_dropout.add(forward.where or "")
        if self._verdicts:
            self._follow_verdicts(operands(args, kwargs), operands([result], {}))
        is_whole = type(result) is Tensor and result.requires_grad and torch.is_grad_enabled()
        if is_whole:  # Most calls.
            return
        # With autograd on, a later operand only loses its gradient if it lends no values.
        given = operands(args[:1], {}) if torch.is_grad_enabled() else operands(args, kwargs)
        source = next((tensor for tensor in given if tensor.grad_fn is not None), None)
        if source is None or copies_only_shape(name) or name in _INSPECTING:
            return
        results = operands([result], {})
        # max and topk return indices beside their values, and people go on with the indices.
        indexed = name in ("max", "min", "topk", "sort") and len(results) == 2
        # A view that is taken with autograd off still claims to need a gradient.
        is_cut = not (torch.is_grad_enabled() and any(r.requires_grad for r in results))
        if name in _TO_PYTHON or indexed or (results and is_cut):
            action = f".{name}" if name == "data" else f"{name.strip('_')}()"
            if not torch.is_grad_enabled():
                action = "torch.no_grad()"
            cut = source.grad_fn, f"{action} at {calling_line()}"
            if results and results[0].dtype is torch.bool:
                self._verdicts[results[0]] = {cut: None}
            else:
                self._cuts.append(cut)

    def _follow_verdicts(self, given: Iterable[Tensor], results: Iterable[Tensor]) -> None:
        """A comparison that only decides a branch or an assertion takes no values out."""
        cuts = {cut: None for tensor in given for cut in self._verdicts.get(tensor) or ()}
        for result in results if cuts else ():
            if result.dtype is torch.bool:
                self._verdicts[result] = cuts
            else:
                self._cuts += cuts

    def end_forward(self, forward: ForwardPass) -> None:
        graph = self.facts[Graph]
        graph.without_autograd = graph.order.keys() - self._with_autograd
        graph.was_seen, graph.calls = True, dict(+self._calls)
        graph.uses_batch |= forward.lineage.uses_batch
        visited: set[Any] = set()
        # An action that is sampled from the outputs is seldom the way that was meant.
        for start, description in sorted(self._cuts, key=lambda cut: cut[1].startswith(_SAMPLING)):
            for node in upstream(start, visited):
                # Sharded engines put temporary tensors into the graph, so modules count too.
                parameter = forward.names.of_parameter.get(id(getattr(node, "variable", None)))
                name = parameter or self._producers.get(node)
                if name:
                    graph.cuts.setdefault(name, description)
        self._note_hidden(forward, graph)
        self._note_foreign(graph)
        if forward.hides_layers:
            # The order of a part of the layers would mislead, and their types still tell something.
            graph.order.clear()
            for name, module in forward.names.modules.items():
                graph.embeds |= isinstance(module, nn.Embedding | nn.EmbeddingBag)
                if isinstance(module, nn.RNNBase | nn.RNNCellBase):
                    graph.recurrent.add(name)
        self.close()
        self.facts.touch(Graph)

    def _note_hidden(self, forward: ForwardPass, graph: Graph) -> None:
        visited: set[Any] = set()
        for output, name in self._producers.items():
            if has_matrix(forward.names.modules[name]):
                for start in sources(output):
                    feeding = map(self._producers.get, upstream(start, visited))
                    graph.hidden.update(filter(None, feeding))

    def _note_foreign(self, graph: Graph) -> None:
        # A layer that this very pass built and attached is the model's by now.
        known = known_parameters(self.fit) if self._outsiders else set()
        for module, (where, first) in self._outsiders.items():
            own = _own_leaves(module)
            # An inner loop trains its layers by itself, or adapts a copy of the model's.
            is_fixed = known.isdisjoint(map(id, own)) and self._fingerprints(own) == first
            if own and is_fixed and not self._is_copy(own[0], first[0]):
                graph.foreign.setdefault(where, type(module).__name__)

    def _fingerprints(self, weights: Iterable[Tensor]) -> list[str | None]:
        return [fingerprint(self.fit.backend.local(weight)) for weight in weights]

    def _is_copy(self, weight: Tensor, first: str | None) -> bool:
        alike = (p for p in self.fit.parameters.values() if self.fit.shape(p) == weight.shape)
        return first in self._fingerprints(alike)

    def close(self) -> None:
        self._cuts, self._outsiders, self._producers, self._calls = [], {}, {}, Counter()
        self._verdicts.clear()
