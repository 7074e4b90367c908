"""Shows one forward pass to the probes, through one set of hooks."""

import threading
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from functools import cache, partial
from typing import Any

from torch import Tensor, nn
from torch.nn.modules.module import register_module_forward_hook, register_module_forward_pre_hook
from torch.overrides import TorchFunctionMode

from lightning_nndebug.backends import private
from lightning_nndebug.measure.lineage import Lineage
from lightning_nndebug.measure.probe import Interest, Probe
from lightning_nndebug.names import clean_name

# In eval mode these take a fused path with other rounding, unless a function mode or a hook of
# their own is present.
_FUSED_IN_EVAL = (nn.MultiheadAttention, nn.TransformerEncoderLayer, nn.TransformerEncoder)


def has_matrix(module: nn.Module) -> bool:
    return any(p is not None and p.ndim > 1 for p in private.own_parameters(module).values())


def is_layer(module: nn.Module) -> bool:
    """Whether the module computes something itself, as opposed to holding others."""
    children = private.own_children(module)
    return (
        not children or isinstance(module, nn.MultiheadAttention) or "parametrizations" in children
    )


def _is_matrix_layer(modules: dict[str, nn.Module], name: str) -> bool | None:
    """None unless it is a layer with parameters. Ask after its forward, in case it is lazy."""
    module = modules[name]
    return has_matrix(module) if private.own_parameters(module) and is_layer(module) else None


class Names:
    """The user's own names for the modules and parameters of a model or of its copy."""

    def __init__(self, model: nn.Module) -> None:
        self.of_module = {id(module): clean_name(name) for name, module in model.named_modules()}
        self.of_parameter = {id(p): clean_name(name) for name, p in model.named_parameters()}
        self.modules = {self.of_module[id(module)]: module for module in model.modules()}
        self.has_fused_layers = any(isinstance(m, _FUSED_IN_EVAL) for m in self.modules.values())
        self.is_matrix_layer = cache(partial(_is_matrix_layer, self.modules))


class _Functions(TorchFunctionMode):
    def __init__(self, forward: "ForwardPass") -> None:
        super().__init__()
        self.forward = forward

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        result = func(*args, **kwargs)
        name = getattr(func, "__name__", "")
        if name == "__get__":
            if not isinstance(result, Tensor):
                return result
            name = getattr(func.__self__, "__name__", "")
        self.forward.show_function(name, args, kwargs, result)
        return result


class ForwardPass:
    """While entered, hands module outputs and function calls to the probes that asked.

    Attributes:
        stack: The names of the modules that are running, outermost first.
        layer: The layer with parameters that ran last, and its name.
        matrix_calls: How many calls to layers with a weight matrix have ended.
        losses: What was handed to backward, detached.
    """

    def __init__(
        self,
        names: Names,
        batch: Any,
        interests: Sequence[tuple[Probe, Interest]],
        on_error: Callable[[Probe, Exception], None] | None = None,
    ) -> None:
        self.names = names
        self.probes = [probe for probe, _ in interests]
        self.stack: list[str] = []
        self.layer: tuple[str, nn.Module] | None = None
        self.matrix_calls = 0
        self.losses: list[Tensor] = []
        self.loss_factor = 1.0
        self.paused = False
        self._interests = list(interests)
        self._on_error = on_error
        self._thread = threading.get_ident()
        self._exit = ExitStack()
        self._fused_depth = 0
        self._traces = any(interest.lineage for _, interest in interests)
        self.lineage = Lineage(batch if self._traces else None)
        self._listeners = [(p, i) for p, i in interests if i.functions or i.every_function]
        self._mode = _Functions(self) if self._listeners or self._traces else None

    @property
    def where(self) -> str | None:
        """The innermost running module, unless that is the root."""
        return (self.stack[-1] or None) if self.stack else None

    def __enter__(self) -> "ForwardPass":
        wanted = [interest.modules for _, interest in self._interests]
        if self._mode is not None or None in wanted or self.names.has_fused_layers:
            self._exit.enter_context(register_module_forward_pre_hook(self._before_module))
            self._exit.enter_context(
                register_module_forward_hook(self._after_any_module, always_call=True)
            )
        else:
            self._hook_only({name for names in wanted for name in names or ()})
        if self._mode is not None:
            self._exit.enter_context(self._mode)
        return self

    def _hook_only(self, names: set[str]) -> None:
        """A hook on the modules themselves would go into a copy that the step makes or saves."""
        modules = self.names.modules
        chosen = {id(modules[name]) for name in names & modules.keys()}

        def hook(module: nn.Module, args: Any, output: Any) -> None:
            if id(module) in chosen:
                self._after_module(module, args, output)

        self._exit.enter_context(register_module_forward_hook(hook))

    def __exit__(self, *exception: object) -> None:
        self.paused = True
        self._exit.close()
        # The mode points back here, and a cycle would keep the logits until a garbage collection.
        self._mode = None

    def _is_live(self) -> bool:
        return not (self.paused or private.is_replaying()) and threading.get_ident() == self._thread

    def _before_module(self, module: nn.Module, args: Any) -> None:
        if not self._is_live():
            return
        self.stack.append(self.names.of_module.get(id(module), self.where or ""))
        if self._mode is not None and isinstance(module, _FUSED_IN_EVAL) and not module.training:
            if not self._fused_depth:
                self._mode.__exit__(None, None, None)
            self._fused_depth += 1

    def _after_any_module(self, module: nn.Module, args: Any, output: Any) -> None:
        if not self.stack or not self._is_live():
            return
        self.stack.pop()
        if self._mode is not None and self._fused_depth and isinstance(module, _FUSED_IN_EVAL):
            self._fused_depth -= 1
            if not self._fused_depth:
                self._mode.__enter__()
        with private.unobserved():
            if self._traces:
                self.lineage.pass_through(args, output)
            self._after_module(module, args, output)

    def _after_module(self, module: nn.Module, args: Any, output: Any) -> None:
        if not self._is_live():
            return
        name = self.names.of_module.get(id(module))
        for probe, interest in self._interests:
            if interest.modules is None or name in interest.modules:
                try:
                    probe.on_module(self, "" if name is None else name, module, output)
                except Exception as error:
                    self._drop(probe, error)
        if name and (is_matrix := self.names.is_matrix_layer(name)) is not None:
            self.layer = name, module
            self.matrix_calls += is_matrix

    def show_function(self, name: str, args: Any, kwargs: Any, result: Any) -> None:
        listeners = [p for p, i in self._listeners if i.every_function or name in i.functions]
        if not (listeners or self._traces) or not self._is_live():
            return
        with private.unobserved():
            for probe in listeners:
                try:
                    probe.on_function(self, name, args, kwargs, result)
                except Exception as error:
                    self._drop(probe, error)
            if self._traces:
                try:
                    self.lineage.follow(name, args, kwargs, result, self.where)
                except Exception as error:
                    self._traces = False
                    for probe in [p for p, interest in self._interests if interest.lineage]:
                        self._drop(probe, error)

    def _drop(self, probe: Probe, error: Exception) -> None:
        if self._on_error is None:
            raise error
        self.probes = [other for other in self.probes if other is not probe]
        self._interests = [pair for pair in self._interests if pair[0] is not probe]
        self._listeners = [pair for pair in self._listeners if pair[0] is not probe]
        self._on_error(probe, error)
