"""The names of a model's parts, and which of its modules is running."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache, partial
from typing import Any

from torch import nn
from torch.nn.modules.module import register_module_forward_hook, register_module_forward_pre_hook

from lightning_nndebug.backends import private
from lightning_nndebug.names import clean_name
from lightning_nndebug.recording.compiled import unannounced_hooks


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
    """The user's own names for the modules and parameters of a model or of its copy."""

    def __init__(self, model: nn.Module) -> None:
        self.of_module = {id(module): clean_name(name) for name, module in model.named_modules()}
        self.of_parameter = {id(p): clean_name(name) for name, p in model.named_parameters()}
        self.root = model
        self.modules = {self.of_module[id(module)]: module for module in model.modules()}
        self.parameters = {self.of_parameter[id(p)]: p for p in model.parameters()}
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
