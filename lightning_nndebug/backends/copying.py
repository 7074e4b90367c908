"""Copies a model so that nothing in the copy leads back to the original."""

import copy
from collections import defaultdict, deque
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import is_dataclass
from functools import update_wrapper
from types import CellType, FunctionType, MethodType, SimpleNamespace
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.parameter import is_lazy
from torch.optim import Optimizer
from torch.utils.data import DataLoader, Dataset

from lightning_nndebug.backends import private
from lightning_nndebug.errors import Unavailable, describe

# Other data that is larger than this is shared with a copy that only reads.
_MOST_COPIED_BYTES = 2**20
_LONGEST_COPIED_CONTAINER = 1000


def require_room(size: int) -> None:
    """Raise unless the host has these bytes to spare.

    A device that runs out raises an error that can be caught. The host gets the process killed.
    """
    import psutil  # Keeps our import quick.

    if size > 0.8 * (free := psutil.virtual_memory().available):
        raise Unavailable(
            f"no room for a copy of the weights: {size / 2**30:.1f} GiB needed, "
            f"{free / 2**30:.1f} GiB free"
        )


def _training_bytes(model: nn.Module) -> int:
    """On the host: a copy, its gradients and two optimizer moments."""
    held = (p for p in model.parameters() if not is_lazy(p) and p.is_cpu)
    return sum(p.numel() * p.element_size() * (4 if p.requires_grad else 1) for p in held)


def shared_data(model: nn.Module) -> dict[int, tuple[Any, Any]]:
    """Each parameter and each large piece of other data, with a view of it, by its ``id``."""
    found: dict[int, tuple[Any, Any]] = {}
    seen = set(map(id, model.modules()))
    pending = [value for module in model.modules() for value in vars(module).values()]
    while pending:
        value = pending.pop()
        if id(value) in seen or is_lazy(value):
            continue
        seen.add(id(value))
        if isinstance(value, nn.Parameter):
            found[id(value)] = value, _alias(value)
        elif isinstance(value, Tensor):
            if value.numel() * value.element_size() > _MOST_COPIED_BYTES:
                found[id(value)] = value, _alias(value)
        elif isinstance(value, np.ndarray):
            if value.nbytes > _MOST_COPIED_BYTES:
                view = value.view()
                view.flags.writeable = False
                found[id(value)] = value, view
        elif isinstance(value, list | tuple | dict | set | deque):
            if len(value) > _LONGEST_COPIED_CONTAINER and not _holds_modules(value):
                found[id(value)] = value, copy.copy(value)
            else:
                pending.extend(value.values() if isinstance(value, dict) else value)
        elif isinstance(value, nn.Module) or is_dataclass(value) or type(value) is SimpleNamespace:
            pending.extend(getattr(value, "__dict__", {}).values())
    return found


def _holds_modules(container: Any) -> bool:
    first = next(iter(container.values() if isinstance(container, dict) else container))
    return isinstance(first, nn.Module | nn.Parameter)


def _alias(tensor: Tensor) -> Tensor:
    """Of the same class and with the same attributes, which quantized weights depend on."""
    alias = tensor.detach()
    if isinstance(tensor, nn.Parameter) and type(alias) is Tensor:
        alias = Tensor._make_subclass(type(tensor), alias)
    vars(alias).update(vars(tensor))
    return alias.requires_grad_(tensor.requires_grad and tensor.is_leaf)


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


def _memo(model: nn.Module, shared_types: tuple[type, ...]) -> dict[int, Any]:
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
    views: dict[int, Any] | None = None,
    shared_types: tuple[type, ...] = (),
) -> tuple[nn.Module, list[Optimizer]]:
    """Copied together, so that the optimizers hold exactly the copies of what they held.

    Args:
        views: What to use in place of copies, by the original's ``id``. Such a copy cannot update.
    """
    memo = _memo(model, (Dataset, DataLoader, *shared_types))
    if views is None:
        require_room(_training_bytes(model))
    else:
        memo.update(views)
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
    if views is None:
        for optimizer, optimizer_clone in zip(optimizers, optimizer_clones, strict=True):
            _copy_own_attributes(optimizer, optimizer_clone, memo)
    return clone, optimizer_clones
