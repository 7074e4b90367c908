"""Copies a model so that nothing in the copy leads back to the original."""

import copy
from collections import defaultdict
from collections.abc import Sequence
from contextlib import suppress
from functools import update_wrapper
from types import CellType, FunctionType, MethodType
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.parameter import is_lazy
from torch.optim import Optimizer
from torch.utils.data import DataLoader, Dataset

from lightning_nndebug.backends import private
from lightning_nndebug.errors import Unavailable, describe


def require_room(model: nn.Module) -> None:
    """Raise unless a copy, its gradients and two optimizer moments fit in memory."""
    import psutil  # Keeps our import quick.

    needed: dict[torch.device, int] = {}
    for p in model.parameters():
        if not is_lazy(p):
            size = p.numel() * p.element_size() * (4 if p.requires_grad else 1)
            needed[p.device] = needed.get(p.device, 0) + size
    for device, size in needed.items():
        # A device that runs out raises an error we can catch. The host gets the process killed.
        if device.type == "cpu" and size > 0.8 * (free := psutil.virtual_memory().available):
            raise Unavailable(
                f"no room for a copy of the model: {size / 2**30:.1f} GiB needed, "
                f"{free / 2**30:.1f} GiB free"
            )


def _may_lead_back(value: Any) -> bool:
    if not isinstance(value, FunctionType) or private.is_compiled_function(value):
        return False
    is_torchs = (value.__module__ or "").startswith("torch.")
    return bool(value.__closure__ or value.__defaults__) and not is_torchs


def _twin(function: FunctionType) -> FunctionType:
    """The same function with cells of its own. deepcopy shares functions, and with them whatever
    a hook such as ``lambda m, i, o: self.outputs.append(o)`` closes over."""
    cells = tuple(CellType() for _ in function.__closure__ or ())
    for cell, original in zip(cells, function.__closure__ or (), strict=True):
        with suppress(ValueError):  # A variable that has no value yet.
            cell.cell_contents = original.cell_contents
    twin = FunctionType(function.__code__, function.__globals__, None, function.__defaults__, cells)
    twin.__kwdefaults__ = function.__kwdefaults__
    return update_wrapper(twin, function)  # type: ignore[return-value]


def _redirect(twin: FunctionType, memo: dict[int, Any]) -> None:
    """Point a twin's variables at the copies of what they held."""
    twin.__defaults__ = tuple(memo.get(id(value), value) for value in twin.__defaults__ or ())
    for cell in twin.__closure__ or ():
        with suppress(ValueError):
            held = cell.cell_contents
            is_method = isinstance(held, MethodType) and id(held.__self__) in memo
            cell.cell_contents = (
                copy.deepcopy(held, memo) if is_method else memo.get(id(held), held)
            )


def _memo(model: nn.Module, shared_types: tuple[type, ...], share_weights: bool) -> dict[int, Any]:
    memo: dict[int, Any] = {}
    for module in model.modules():
        for attribute in (*vars(module).values(), *private.own_buffers(module).values()):
            held = attribute.values() if isinstance(attribute, dict) else attribute
            for value in held if isinstance(attribute, list | tuple | dict) else [attribute]:
                if isinstance(value, Tensor) and value.grad_fn is not None:
                    memo[id(value)] = value.detach().clone()  # deepcopy refuses these.
                elif isinstance(value, shared_types):
                    memo[id(value)] = value
                elif _may_lead_back(value):
                    memo[id(value)] = _twin(value)
        # In mid-step our own hooks are in place, and would take the whole monitor along.
        for hook in module._forward_hooks.values():
            if getattr(hook, "__module__", "").startswith("lightning_nndebug.measure."):
                memo[id(hook)] = lambda *args: None
    if share_weights:
        for p in model.parameters():
            if not is_lazy(p):
                memo[id(p)] = nn.Parameter(p.detach(), p.requires_grad)
    return memo


def _copy_scripted(module: nn.Module, memo: dict[int, Any]) -> None:
    """TorchScript clones its weights past the memo, and with gradients that reach the original."""
    if not isinstance(module, torch.jit.ScriptModule):
        for child in module.children():
            _copy_scripted(child, memo)
    elif id(module) not in memo:
        with torch.no_grad():
            memo[id(module)] = clone = copy.deepcopy(module)
        for real, cloned in zip(module.parameters(), clone.parameters(), strict=True):
            memo[id(real)] = cloned.requires_grad_(real.requires_grad)


def _drop_compiled_code(model: nn.Module) -> None:
    # A compiled method is a closure over the original, which would receive the gradients.
    for module in model.modules():
        for name, value in list(vars(module).items()):
            if private.is_compiled_function(value) and hasattr(type(module), name):
                if name == "forward" and hasattr(module, "_orig_mod"):
                    vars(module)["forward"] = module._orig_mod
                else:
                    del vars(module)[name]


def _copy_own_attributes(optimizer: Optimizer, clone: Optimizer, memo: dict[int, Any]) -> None:
    """A copied optimizer has only its groups and state. LBFGS, for one, needs more."""
    for name, value in vars(optimizer).items():
        # Hooks and a scheduler's wrapper around ``step`` act on the original.
        if name not in vars(clone) and "hook" not in name and not callable(value):
            with suppress(TypeError):  # A lock or a process group.
                vars(clone)[name] = copy.deepcopy(value, memo)


def copy_model(
    model: nn.Module,
    optimizers: Sequence[Optimizer] = (),
    share_weights: bool = False,
    shared_types: tuple[type, ...] = (),
) -> tuple[nn.Module, list[Optimizer]]:
    """Copied together, so that the optimizers hold exactly the copies of what they held."""
    if not share_weights:
        require_room(model)
    memo = _memo(model, (Dataset, DataLoader, *shared_types), share_weights)
    if share_weights:
        memo.update({id(optimizer.state): defaultdict(dict) for optimizer in optimizers})
    twins = [value for value in memo.values() if isinstance(value, FunctionType)]
    try:
        _copy_scripted(model, memo)
        clone, optimizer_clones = copy.deepcopy((model, list(optimizers)), memo)
    except Exception as error:
        raise Unavailable(f"the model cannot be copied: {describe(error)}") from error
    for twin in twins:
        _redirect(twin, memo)
    _drop_compiled_code(clone)
    if not share_weights:
        for optimizer, optimizer_clone in zip(optimizers, optimizer_clones, strict=True):
            _copy_own_attributes(optimizer, optimizer_clone, memo)
    return clone, optimizer_clones
