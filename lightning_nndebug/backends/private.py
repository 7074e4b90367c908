"""torch's private names, in one place."""

import sys
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

BatchNorm = nn.modules.batchnorm._BatchNorm
Dropout = nn.modules.dropout._DropoutNd
Loss = nn.modules.loss._Loss


def foreach_norm(tensors: list[Tensor], dtype: torch.dtype | None = None) -> list[Tensor]:
    return list(torch._foreach_norm(tensors, 2, dtype))


def foreach_copy(targets: list[Tensor], sources: list[Tensor]) -> None:
    torch._foreach_copy_(targets, sources)


def own_parameters(module: nn.Module) -> dict[str, Any]:
    """The live table of a module's parameters. Ten times faster to read than the iterator."""
    return module._parameters


def own_buffers(module: nn.Module) -> dict[str, Any]:
    return module._buffers


def own_children(module: nn.Module) -> dict[str, Any]:
    return module._modules


def is_replaying() -> bool:
    """Whether this forward is a checkpoint's recomputation or runs inside ``torch.func``."""
    return torch._C._current_graph_task_id() != -1 or torch._C._are_functorch_transforms_active()


def unobserved() -> AbstractContextManager[Any]:
    """Hide our own tensor operations from every ``TorchFunctionMode``."""
    return torch._C.DisableTorchFunction()


def scale_tensor(scaler: Any) -> Tensor | None:
    """The loss scale where it lives, since ``get_scale`` waits for the device."""
    return scaler._scale


def has_unscaled(scaler: Any, optimizer: Optimizer) -> bool:
    """False under a fused optimizer, which unscales the gradients inside its own step."""
    state = scaler._per_optimizer_states.get(id(optimizer))
    return state is not None and state["stage"].name != "READY"


def is_compiled_function(value: object) -> bool:
    attributes = getattr(value, "__dict__", {}) if callable(value) else {}
    return "_torchdynamo_orig_callable" in attributes and "_torchdynamo_disable" not in attributes


def uses_compile(modules: list[nn.Module]) -> bool:
    """Whether the modules, their classes or the files that define them hold compiled code."""
    if "torch._dynamo" not in sys.modules:
        return False
    classes = {base for kind in set(map(type, modules)) for base in kind.__mro__}
    classes = {kind for kind in classes if not kind.__module__.startswith(("torch.", "builtins"))}
    files = {sys.modules.get(kind.__module__) for kind in classes} - {None}
    return any(
        is_compiled_function(value)
        for holder in (*modules, *classes, *files)
        for value in list(vars(holder).values())
    )


@contextmanager
def without_process_group() -> Iterator[None]:
    """Look like a single process, so that a side run cannot wait for the other ranks."""
    if not (torch.distributed.is_available() and torch.distributed.is_initialized()):
        yield
        return
    world = torch.distributed.distributed_c10d._world
    group, world.default_pg = world.default_pg, None
    try:
        yield
    finally:
        world.default_pg = group
