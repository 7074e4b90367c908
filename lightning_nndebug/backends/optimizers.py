"""What an optimizer holds, and a loss scaler for a copy of it."""

from collections.abc import Iterable
from typing import Any

import torch
from torch import nn
from torch.optim import Optimizer

# Far below torch's default, since a side run has too few steps to search for its scale.
_SIDE_RUN_SCALE = 2.0**8


def parameters_of(*optimizers: Optimizer) -> list[nn.Parameter]:
    return [p for o in optimizers for group in o.param_groups for p in group["params"]]


def groups_with_a_rate(optimizers: Iterable[Optimizer]) -> list[dict[str, Any]]:
    return [group for o in optimizers for group in o.param_groups if group.get("lr") is not None]


def side_run_scaler(device: torch.device) -> torch.amp.GradScaler:
    return torch.amp.GradScaler(device.type, init_scale=_SIDE_RUN_SCALE)
