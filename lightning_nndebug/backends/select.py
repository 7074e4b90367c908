"""Chooses the backend from the model as the loop wrapped it."""

from collections.abc import Sequence
from typing import Any

import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel
from torch.optim import Optimizer

from lightning_nndebug.backends.base import Backend
from lightning_nndebug.backends.distributed import Distributed
from lightning_nndebug.backends.optimizers import parameters_of


def is_named(instance: object, *class_names: str) -> bool:
    """``isinstance`` for classes that are slow to import, or exist under two import names."""
    return any(kind.__name__ in class_names for kind in type(instance).__mro__)


def backend_for(
    model: nn.Module, optimizers: Sequence[Optimizer], scaler: Any = None, together: bool = False
) -> Backend:
    """The backend for a model with its wrappers still on. Not a collective.

    Args:
        together: Whether all ranks train this one model, even if no wrapper shows it. Without
            either, a process may run a job of its own, so none waits for another.
    """
    if not (dist.is_available() and dist.is_initialized()):
        return Backend(scaler)
    # Fabric's wrapper lists only the modules inside the engine's.
    modules = list(getattr(model, "_forward_module", model).modules())
    engine: Any = next((m for m in modules if is_named(m, "DeepSpeedEngine")), None)
    if engine is not None:
        from lightning_nndebug.backends.deepspeed import DeepSpeed, DeepSpeedStage3

        return (DeepSpeedStage3 if engine.zero_optimization_stage() == 3 else DeepSpeed)(engine)
    if any(is_named(module, "FullyShardedDataParallel") for module in modules):
        from lightning_nndebug.backends.fsdp import Fsdp

        return Fsdp(modules[0], scaler)
    # The optimizers hold the shards also while a module holds gathered weights.
    held = parameters_of(*optimizers)
    if any(is_named(parameter, "DTensor") for parameter in (*held, *model.parameters())):
        from lightning_nndebug.backends.dtensor import DTensors

        return DTensors(modules[0], scaler)
    wrapper = next((m for m in modules if isinstance(m, DistributedDataParallel)), None)
    group = None if wrapper is None else wrapper.process_group
    if (wrapper is None and not together) or dist.get_world_size(group) == 1:
        alone = Backend(scaler)
        alone.may_average_by_hand = wrapper is None and dist.get_world_size() > 1
        return alone
    backend = Distributed(scaler, group)
    backend.wrapper, backend.may_average_by_hand = wrapper, wrapper is None
    backend.broadcasts_buffers = wrapper is not None and wrapper.will_sync_module_buffers()
    return backend
