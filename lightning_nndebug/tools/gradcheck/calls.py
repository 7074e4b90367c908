"""Notes what each module receives in a step, so that it can run again by itself."""

import copy
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from lightning_nndebug.backends import private
from lightning_nndebug.backends.batch import tensors
from lightning_nndebug.backends.values import is_ordinary
from lightning_nndebug.core.model import ModuleStack, Names
from lightning_nndebug.tools.blame import runs_users_code
from lightning_nndebug.tools.gradcheck.modes import widen
from lightning_nndebug.tools.gradcheck.result import STEP


@dataclass
class ModuleCall:
    """A copy of the arguments that a module received, and those that need a gradient."""

    arguments: tuple[Any, dict[str, Any]]
    inputs: list[Tensor]

    @classmethod
    def copy_of(cls, arguments: Any) -> "ModuleCall":
        copies = {
            id(t): widen(t.detach().clone()).requires_grad_(t.requires_grad)
            for t in tensors(arguments)
        }
        inputs = [
            t
            for t in copies.values()
            if t.requires_grad and t.is_floating_point() and is_ordinary(t)
        ]
        return cls(copy.deepcopy(arguments, dict(copies)), inputs)

    @runs_users_code
    def repeat(self, module: nn.Module) -> Any:
        clones = {id(tensor): tensor.clone() for tensor in tensors(self.arguments)}
        args, kwargs = copy.deepcopy(self.arguments, clones)  # The module may work in place.
        return module(*args, **kwargs)


def state_rewinder(model: nn.Module) -> Callable[[], None]:
    """What puts back the buffers and attributes that a forward pass changes."""
    saved = [(m, dict(vars(m)), dict(private.own_buffers(m))) for m in model.modules()]

    def rewind() -> None:
        for module, attributes, buffers in saved:
            vars(module).update(attributes)
            private.own_buffers(module).update(
                {key: None if b is None else b.detach().clone() for key, b in buffers.items()}
            )

    return rewind


@contextmanager
def recording_calls(names: Names, callers: dict[str, set[str]]) -> Iterator[dict[str, ModuleCall]]:
    """One call of each module, in the order in which they ended.

    Args:
        callers: Gets, for each module, all that were running around it.
    """
    stack, begun, ended = ModuleStack(names), dict[str, ModuleCall](), dict[str, ModuleCall]()

    def before(name: str, module: nn.Module, args: Any, kwargs: Any) -> None:
        callers.setdefault(name, {STEP}).update(set(stack.running) - {name, ""})
        needed = any(tensor.requires_grad for tensor in tensors((args, kwargs)))
        if name not in begun or (needed and not begun[name].inputs):
            # Arguments that cannot be copied leave the module to the one that calls it.
            with suppress(TypeError, RuntimeError):
                begun[name] = ModuleCall.copy_of((args, kwargs))

    def after(name: str, *_: Any) -> None:
        if name in begun:
            ended[name] = begun[name]

    with stack.following(), ExitStack() as hooks:
        for name, module in names.modules.items():
            if name and not isinstance(module, torch.jit.ScriptModule):
                first, last = partial(before, name), partial(after, name)
                hooks.push(module.register_forward_pre_hook(first, prepend=True, with_kwargs=True))
                hooks.push(module.register_forward_hook(last, always_call=True))
        yield ended
