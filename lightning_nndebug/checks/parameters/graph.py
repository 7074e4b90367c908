"""How the opening batches run through the model, and where they leave autograd."""

from collections import Counter
from typing import Any

import torch
from torch import nn

from lightning_nndebug.backends.autograd import upstream
from lightning_nndebug.backends.batch import first_float
from lightning_nndebug.backends.private import own_parameters
from lightning_nndebug.backends.source import calling_line
from lightning_nndebug.checks.parameters.rules import Graph
from lightning_nndebug.core.fit import Fit
from lightning_nndebug.core.forward import ForwardPass
from lightning_nndebug.core.lineage import copies_only_shape, operands
from lightning_nndebug.core.model import has_matrix, is_layer
from lightning_nndebug.core.probe import Interest, Probe

_ATTENTION = "scaled_dot_product_attention"
DROPOUT_FUNCTIONS = {
    _ATTENTION, "alpha_dropout", "feature_alpha_dropout",
    *(f"dropout{rank}" for rank in ("", "1d", "2d", "3d")),
}  # fmt: skip
_TO_PYTHON = {"item", "tolist", "numpy", "__float__", "__int__", "__array__"}
# These look at a tensor, or take its type, without passing its values on.
_INSPECTING = {"isnan", "isinf", "isfinite", "grad", "type_as"}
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


class GraphProbe(Probe):
    """Records the order of the modules, and why a gradient might not reach one of them."""

    makes = (Graph,)

    def __init__(self, fit: Fit) -> None:
        super().__init__(fit)
        self._with_autograd: set[str] = set()
        self._calls: Counter[str] = Counter()
        self._outsiders: list[tuple[str, nn.Module]] = []
        self._cuts: list[tuple[Any, str]] = []
        self._producers: dict[Any, str] = {}

    def interest(self) -> Interest | None:
        if self.run.age >= _TRACED_STEPS:
            return None
        return Interest(modules=None, every_function=True, lineage=True)

    def on_module(self, forward: ForwardPass, name: str, module: nn.Module, output: Any) -> None:
        graph, value = self.facts[Graph], first_float(output)
        if id(module) not in forward.names.of_module:
            own = own_parameters(module).values()
            trainable = any(p is not None and p.requires_grad for p in own)
            if trainable and value is not None and value.requires_grad and module.training:
                self._outsiders.append((forward.where or "", module))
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
            self._cuts.append((source.grad_fn, f"{action} at {calling_line()}"))

    def end_forward(self, forward: ForwardPass) -> None:
        graph = self.facts[Graph]
        graph.without_autograd = graph.order.keys() - self._with_autograd
        graph.was_seen = True
        graph.uses_batch |= forward.lineage.uses_batch
        visited: set[Any] = set()
        for start, description in self._cuts:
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
                for start, _ in output.next_functions:
                    feeding = map(self._producers.get, upstream(start, visited))
                    graph.hidden.update(filter(None, feeding))

    def _note_foreign(self, graph: Graph) -> None:
        # A layer that this very pass built and attached is the model's by now.
        known = known_parameters(self.fit) if self._outsiders else set()
        for where, module in self._outsiders:
            if known.isdisjoint(map(id, module.parameters())):
                graph.foreign.setdefault(where, type(module).__name__)

    def close(self) -> None:
        self._cuts, self._outsiders, self._producers, self._calls = [], [], {}, Counter()
