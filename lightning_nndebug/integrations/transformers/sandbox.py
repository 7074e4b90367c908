"""Runs the Trainer's ``compute_loss`` on a copy of the model, and on a copy of the Trainer."""

import copy
from collections.abc import Sequence
from typing import Any

from torch import nn
from torch.optim import Optimizer

from lightning_nndebug.integrations.patch import LastingPatch, Patch
from lightning_nndebug.sandbox.run import Sandbox, do_nothing

# A longer container holds data or numbers, and not further tallies.
_LONGEST_SEARCHED = 100
_DEEPEST = 3


def _own_containers(value: Any, depth: int = _DEEPEST) -> Any:
    """A subclass tallies its metrics in lists and dicts. What those hold stays shared."""
    if not (depth and isinstance(value, list | dict)):
        return value
    own = copy.copy(value)
    if len(own) <= _LONGEST_SEARCHED:
        for key in list(own) if isinstance(own, dict) else range(len(own)):
            own[key] = _own_containers(own[key], depth - 1)
    return own


def _stand_in(trainer: Any, model: nn.Module) -> Any:
    stand_in = object.__new__(type(trainer))
    kept = {k: v for k, v in vars(trainer).items() if not isinstance(v, Patch | LastingPatch)}
    vars(stand_in).update({name: _own_containers(value) for name, value in kept.items()})
    vars(stand_in).update(
        model=model,
        model_wrapped=model,
        state=copy.copy(trainer.state),
        control=copy.copy(trainer.control),
        log=do_nothing,
    )
    return stand_in


def sandbox_of(
    trainer: Any,
    model: nn.Module,
    optimizers: Sequence[Optimizer],
    items_in_window: Any,
    share_weights: bool,
) -> Sandbox:
    """Mixed precision needs no context here, since Accelerate has put it into ``forward``."""

    def step(clone: nn.Module, batch: Any) -> Any:
        stand_in = _stand_in(trainer, clone)
        with stand_in.compute_loss_context_manager():
            return stand_in.compute_loss(clone, batch, num_items_in_batch=items_in_window).mean()

    shared = type(trainer), type(trainer.accelerator)
    return Sandbox(model, optimizers, step, share_weights=share_weights, shared_types=shared)
