"""Copies a model so that nothing in the copy leads back to the original."""

import copy
import gc
import logging
import sys
from collections import defaultdict, deque
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import update_wrapper
from types import BuiltinFunctionType, CellType, FrameType, FunctionType, MethodType, ModuleType
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.parameter import is_lazy
from torch.optim import Optimizer
from torch.utils.data import DataLoader, Dataset

from lightning_nndebug.backends import private
from lightning_nndebug.backends.values import declared_parts, is_dense, is_wrapper
from lightning_nndebug.errors import Unavailable, describe

# In training: a weight, its gradient and two moments.
COPIES_PER_WEIGHT = 4
# Other data that is larger than this is shared with a copy that only reads.
_MOST_COPIED_BYTES = 2**20
# Many small pieces add up. Beyond this total, they are shared too.
_MOST_COPIED_IN_ALL = 2**24
_LONGEST_COPIED_CONTAINER = 1000
_CONTAINERS = (list, tuple, dict, set, frozenset, deque)
_SCALARS = (int, float, complex, str, bytes, np.generic, type(None))
# deepcopy does not look inside these either.
_ATOMS = (*_SCALARS, type, ModuleType, FunctionType, BuiltinFunctionType, FrameType, logging.Logger)
_DATA_SOURCES = (Dataset, DataLoader)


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
    """On the host."""
    held = (p for p in model.parameters() if not is_lazy(p) and p.is_cpu)
    return sum(_bytes(p) * (COPIES_PER_WEIGHT if p.requires_grad else 1) for p in held)


def _is_bulk(value: Any) -> bool:
    """Whether it is a long container whose items cannot change, or are too large to copy."""
    if not isinstance(value, _CONTAINERS) or len(value) <= _LONGEST_COPIED_CONTAINER:
        return False
    first = next(iter(value.values() if isinstance(value, dict) else value))
    if isinstance(first, nn.Module | nn.Parameter):
        return False
    return isinstance(first, _SCALARS) or len(value) * sys.getsizeof(first) > _MOST_COPIED_IN_ALL


def _is_table(value: Any) -> bool:
    """One of pandas, which from version 3 copies on write, so that a shallow copy is safe."""
    pandas = sys.modules.get("pandas")
    is_table = pandas is not None and isinstance(value, pandas.DataFrame | pandas.Series)
    return is_table and int(pandas.__version__.partition(".")[0]) >= 3  # type: ignore[union-attr]


def _reachable(model: nn.Module, closed: tuple[type, ...]) -> Iterator[Any]:
    """Each object that a deep copy would come to, on whatever it hangs. Not inside ``closed``."""
    seen: set[int] = set()
    pending: list[Any] = [model]
    while pending:
        value = pending.pop()
        if id(value) in seen or issubclass(type(value), _ATOMS):
            continue
        seen.add(id(value))
        yield value
        if isinstance(value, nn.Module):  # A copy leaves out Lightning's Trainer.
            pending.extend(item for name, item in vars(value).items() if name != "_trainer")
        elif isinstance(value, Tensor):
            if not is_wrapper(value):
                pending.extend(vars(value).values())
        elif not (isinstance(value, closed) or _is_bulk(value) or _is_table(value)):
            pending.extend(gc.get_referents(value))  # Attributes, slots and items alike.


def _bytes(data: Tensor | np.ndarray) -> int:
    return data.nbytes if isinstance(data, np.ndarray) else data.numel() * data.element_size()


def shared_data(model: nn.Module) -> dict[int, tuple[Any, Any]]:
    """Each parameter and each large piece of other data, with a view of it, by its ``id``."""
    found: dict[int, tuple[Any, Any]] = {}
    data = []
    for value in _reachable(model, (*_DATA_SOURCES, Optimizer)):
        if is_lazy(value):
            continue
        if isinstance(value, nn.Parameter):
            found[id(value)] = value, _alias(value)
        elif isinstance(value, Tensor | np.ndarray):
            data.append(value)
        elif _is_bulk(value):
            found[id(value)] = value, copy.copy(value)
        elif _is_table(value):
            found[id(value)] = value, value.copy(deep=False)
    copied = 0
    for value in sorted(data, key=_bytes):
        copied += (size := _bytes(value))
        if size > _MOST_COPIED_BYTES or copied > _MOST_COPIED_IN_ALL:
            view = _alias(value) if isinstance(value, Tensor) else _read_only(value)
            found[id(value)] = value, view
    return found


def _read_only(array: np.ndarray) -> np.ndarray:
    view = array.view()
    view.flags.writeable = False
    return view


def _dressed_as(tensor: Tensor, values: Tensor) -> Tensor:
    """Of the same class and with the same attributes, which quantized weights depend on."""
    if type(values) is Tensor and type(tensor) is not Tensor:
        values = private.as_subclass(type(tensor), values)
    vars(values).update({**vars(tensor), **vars(values)})  # A wrapper has its own inner tensors.
    return values.requires_grad_(tensor.requires_grad and tensor.is_leaf)


def _alias(tensor: Tensor) -> Tensor:
    return _dressed_as(tensor, tensor.detach())


def _needs_cloning(tensor: Tensor) -> bool:
    """deepcopy refuses results of autograd, most layouts, and subclasses that do not provide."""
    if is_lazy(tensor):
        return False
    has_own_way = type(tensor).__deepcopy__ not in (Tensor.__deepcopy__, nn.Parameter.__deepcopy__)
    is_subclass = type(tensor) not in (Tensor, nn.Parameter)
    return tensor.grad_fn is not None or not is_dense(tensor) or (is_subclass and not has_own_way)


def _clone(tensor: Tensor) -> Tensor:
    if is_wrapper(tensor) and is_dense(tensor) and (parts := declared_parts(tensor)):
        # Not every wrapper's own clone gives a wrapper, or one with memory of its own.
        names, context = tensor.__tensor_flatten__()  # type: ignore[attr-defined]
        inner = {n: _clone(parts[n]) if n in parts else getattr(tensor, n) for n in names}
        rebuild = type(tensor).__tensor_unflatten__  # type: ignore[attr-defined]
        return _dressed_as(tensor, rebuild(inner, context, tensor.shape, tensor.stride()).detach())
    return _dressed_as(tensor, tensor.detach().clone())


def _may_lead_back(value: Any) -> bool:
    if not isinstance(value, FunctionType) or private.is_compiled_function(value):
        return False
    is_torchs = (value.__module__ or "").startswith("torch.")
    return bool(value.__closure__ or value.__defaults__) and not is_torchs


def _clone_function(function: FunctionType) -> FunctionType:
    """The same function with cells of its own. deepcopy shares functions, and with them whatever
    a hook such as ``lambda m, i, o: self.outputs.append(o)`` closes over."""
    cells = tuple(CellType() for _ in function.__closure__ or ())
    for cell, original in zip(cells, function.__closure__ or (), strict=True):
        with suppress(ValueError):  # A variable that has no value yet.
            cell.cell_contents = original.cell_contents
    cloned = FunctionType(
        function.__code__, function.__globals__, None, function.__defaults__, cells
    )
    cloned.__kwdefaults__ = function.__kwdefaults__
    return update_wrapper(cloned, function)  # type: ignore[return-value]


def _redirect(cloned: FunctionType, memo: dict[int, Any]) -> None:
    """Point a cloned function's variables at the copies of what they held."""
    cloned.__defaults__ = tuple(memo.get(id(value), value) for value in cloned.__defaults__ or ())
    for cell in cloned.__closure__ or ():
        with suppress(ValueError):
            held = cell.cell_contents
            is_method = isinstance(held, MethodType) and id(held.__self__) in memo
            cell.cell_contents = (
                copy.deepcopy(held, memo) if is_method else memo.get(id(held), held)
            )


def _memo(
    model: nn.Module, shared_types: tuple[type, ...], views: dict[int, Any]
) -> dict[int, Any]:
    memo = dict(views)
    for value in _reachable(model, shared_types):
        if isinstance(value, shared_types) and value is not model:
            memo[id(value)] = value
        elif isinstance(value, Tensor) and id(value) not in memo and _needs_cloning(value):
            memo[id(value)] = _clone(value)
    for module in model.modules():
        for attribute in vars(module).values():
            held = attribute.values() if isinstance(attribute, dict) else attribute
            for value in held if isinstance(attribute, list | tuple | dict) else [attribute]:
                if _may_lead_back(value):
                    memo[id(value)] = _clone_function(value)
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
                if name == "forward" and (inner := private.uncompiled(module)) is not module:
                    vars(module)["forward"] = inner
                else:
                    del vars(module)[name]


def _copy_own_attributes(optimizer: Optimizer, clone: Optimizer, memo: dict[int, Any]) -> None:
    """A copied optimizer has only its groups and state. LBFGS, for one, needs more."""
    for name, value in vars(optimizer).items():
        # Hooks and a scheduler's wrapper around ``step`` act on the original.
        if name not in vars(clone) and "hook" not in name and not callable(value):
            with suppress(TypeError):  # A lock or a process group.
                vars(clone)[name] = copy.deepcopy(value, memo)


@contextmanager
def _classes_kept(optimizers: Sequence[Optimizer]) -> Iterator[None]:
    """Copying an optimizer adds hooks to its class's ``step``, which a wrapper cannot run."""
    steps: dict[Any, Any] = {kind: vars(kind).get("step") for kind in map(type, optimizers)}
    try:
        yield
    finally:
        for kind, step in steps.items():
            if step is not None:
                kind.step = step
            elif "step" in vars(kind):
                del kind.step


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
    if views is None:
        require_room(_training_bytes(model))
    try:
        memo = _memo(model, (*_DATA_SOURCES, *shared_types), views or {})
        if views is not None:
            memo.update({id(optimizer.state): defaultdict(dict) for optimizer in optimizers})
        cloned_functions = [value for value in memo.values() if isinstance(value, FunctionType)]
        _copy_scripted(model, memo)
        with _classes_kept(optimizers):
            clone, optimizer_clones = copy.deepcopy((model, list(optimizers)), memo)
    except Exception as error:
        raise Unavailable(f"the model cannot be copied: {describe(error)}") from error
    for cloned in cloned_functions:
        _redirect(cloned, memo)
    _drop_compiled_code(clone)
    if views is None:
        for optimizer, optimizer_clone in zip(optimizers, optimizer_clones, strict=True):
            _copy_own_attributes(optimizer, optimizer_clone, memo)
    return clone, optimizer_clones
