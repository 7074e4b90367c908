"""A model's parts: their names, their kinds, and which of its modules is running."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache, partial
from typing import TYPE_CHECKING, Any, TypeGuard

from torch import Tensor, nn
from torch.nn.modules.module import register_module_forward_hook, register_module_forward_pre_hook

from lightning_nndebug.backends import private
from lightning_nndebug.names import clean_name, joined
from lightning_nndebug.recording.compiled import unannounced_hooks

if TYPE_CHECKING:
    from torchmetrics import Metric

_MODULE_INTERNALS = frozenset(vars(nn.Module()))
_HOLDERS = list, tuple, dict, set, Tensor, nn.Module


def has_matrix(module: nn.Module) -> bool:
    return any(p is not None and p.ndim > 1 for p in private.own_parameters(module).values())


def is_layer(module: nn.Module) -> bool:
    """Whether the module computes something itself, as opposed to holding others."""
    children = private.own_children(module)
    is_opaque = isinstance(module, nn.MultiheadAttention) or "_orig_mod" in children
    return not children or is_opaque or "parametrizations" in children


def _is_matrix_layer(modules: dict[str, nn.Module], name: str) -> bool | None:
    """None unless it is a layer with parameters. Ask after its forward, in case it is lazy."""
    module = modules[name]
    with private.unobserved():
        return has_matrix(module) if private.own_parameters(module) and is_layer(module) else None


class Names:
    """The user's own names for the modules and parameters of a model or of its copy.

    Args:
        parameters: By name, if they are not the ones that the modules hold just now.
    """

    def __init__(self, model: nn.Module, parameters: dict[str, nn.Parameter] | None = None) -> None:
        self.root = model
        self.of_module = {id(module): clean_name(name) for name, module in model.named_modules()}
        self.modules = {self.of_module[id(module)]: module for module in model.modules()}
        self.parameters = parameters or {clean_name(n): p for n, p in model.named_parameters()}
        self.of_parameter = {id(p): name for name, p in self.parameters.items()}
        self.is_matrix_layer = cache(partial(_is_matrix_layer, self.modules))


class ModuleStack:
    """The names of the running modules. One from outside the model goes by its caller's name.

    Attributes:
        running: Outermost first. The root's name is empty.
    """

    def __init__(self, names: Names) -> None:
        self.names = names
        self.running: list[str] = []

    def __len__(self) -> int:
        return len(self.running)

    @property
    def where(self) -> str | None:
        """The name of the innermost running module, unless that is the root."""
        return (self.running[-1] or None) if self.running else None

    @property
    def innermost(self) -> nn.Module | None:
        """The module that ``where`` names."""
        return self.names.modules[self.where] if self.where else None

    def enter(self, module: nn.Module, *_: Any) -> None:
        self.running.append(self.names.of_module.get(id(module), self.where or ""))

    def leave(self, *_: Any) -> None:
        del self.running[-1:]

    @contextmanager
    def following(self) -> Iterator[None]:
        """Keep up with every call of a module, through global hooks."""
        with (
            unannounced_hooks(),
            register_module_forward_pre_hook(self.enter),
            register_module_forward_hook(self.leave, always_call=True),
        ):
            yield


def is_metric(module: nn.Module) -> TypeGuard["Metric"]:
    """``isinstance`` would ask each of that abstract class's hundreds of subclasses."""
    return any(kind.__module__ == "torchmetrics.metric" for kind in type(module).__mro__)


def is_matrix(shape: tuple[int, ...]) -> bool:
    """Whether a parameter mixes features, unlike a gain or a token with extra axes of one."""
    return len(shape) == 2 or (len(shape) > 2 and (shape[1] > 1 or min(shape[0], shape[-1]) > 1))


def acts_in_training_only(module: nn.Module) -> bool:
    """Whether eval mode changes what the module computes."""
    if isinstance(module, private.Dropout):
        return module.p > 0
    if isinstance(module, nn.MultiheadAttention | nn.RNNBase):
        return module.dropout > 0
    return isinstance(module, private.BatchNorm) and module.track_running_stats


def user_attributes(modules: dict[str, nn.Module]) -> Iterator[tuple[str, Any]]:
    """The containers, tensors and modules that the user hung on the modules as plain attributes."""
    for name, module in modules.items():
        attributes = vars(module)
        for key in attributes.keys() - _MODULE_INTERNALS:
            # Sharding wrappers keep state under dunder names, and views of their flat parameter.
            value = attributes[key]
            if isinstance(value, Tensor) and private.is_view_of_flat_parameter(value):
                continue
            if not key.startswith("__") and isinstance(value, _HOLDERS):
                yield joined(name, key), value
