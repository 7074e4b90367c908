"""What an optimizer holds, and copies of it that run none of the user's code."""

import inspect
from collections.abc import Iterable, Mapping
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import SGD, Adagrad, Adam, AdamW, Optimizer

from lightning_nndebug.backends import private

# Far below torch's default, since a side run has too few steps to search for its scale.
SIDE_RUN_SCALE = 2.0**8
# Those that can be fused, each with an entry that it keeps for a parameter once it has stepped.
_FUSABLE = {Adam: "exp_avg", AdamW: "exp_avg", SGD: "momentum_buffer", Adagrad: "sum"}


def parameters_of(*optimizers: Optimizer) -> list[nn.Parameter]:
    return [p for o in optimizers for group in o.param_groups for p in group["params"]]


def groups_with_a_rate(optimizers: Iterable[Optimizer]) -> list[dict[str, Any]]:
    return [group for o in optimizers for group in o.param_groups if group.get("lr") is not None]


def side_run_scaler(device: torch.device) -> torch.amp.GradScaler:
    return torch.amp.GradScaler(device.type, init_scale=SIDE_RUN_SCALE)


def _step_of(kind: type) -> Any:
    """Without the wrapper that calls the step hooks, which may be global ones."""
    return inspect.unwrap(kind.step)  # type: ignore[attr-defined]


def torch_class_of(optimizer: Optimizer) -> type[Optimizer] | None:
    """The class in ``torch.optim`` that steps this optimizer, unless other code does."""
    step = _step_of(type(optimizer))
    kinds = (kind for kind in type(optimizer).__mro__ if kind.__module__.startswith("torch.optim"))
    return next((kind for kind in kinds if kind is not Optimizer and _step_of(kind) is step), None)


def fresh_optimizer(optimizer: Optimizer, weights: Mapping[int, Tensor]) -> Optimizer:
    """One of torch's with the same settings and no state. ``weights`` go by ``id``."""
    kind = torch_class_of(optimizer)
    assert kind is not None

    def settings(group: dict[str, Any], keys: Iterable[str]) -> dict[str, Any]:
        kept = ((key, group[key]) for key in keys if key in group and key != "params")
        return {key: value.clone() if isinstance(value, Tensor) else value for key, value in kept}

    groups = [
        {
            **settings(group, [*optimizer.defaults, "initial_lr", "max_lr"]),
            "params": [weights[id(p)] for p in group["params"] if id(p) in weights],
        }
        for group in optimizer.param_groups
    ]
    return kind(groups, **settings(optimizer.defaults, inspect.signature(kind).parameters))


def step_unhooked(optimizer: Optimizer) -> None:
    with torch.no_grad():
        _step_of(type(optimizer))(optimizer)


def leaves_step_to_torch(optimizer: Optimizer) -> bool:
    """Whether only torch's code runs from its gradients on, and no loss scaler has a hand in it."""
    is_scaled = "found_inf" in vars(optimizer) or "grad_scale" in vars(optimizer)
    # Reading a rate that lies on the device is a wait in any case.
    rates = (group.get("lr") for group in optimizer.param_groups)
    return (
        type(optimizer) in _FUSABLE
        and not (is_scaled or private.has_step_post_hooks(optimizer))
        and not any(isinstance(rate, Tensor) and not rate.is_cpu for rate in rates)
    )


def is_fused(optimizer: Optimizer) -> bool:
    return all(group.get("fused") for group in optimizer.param_groups)


def can_be_fused(optimizer: Optimizer) -> bool:
    """Whether ``fused=True`` is all that it takes. Adagrad's needs a CPU in an older torch."""
    rivals = (g.get(key) for g in optimizer.param_groups for key in ("foreach", "differentiable"))
    return type(optimizer) is not Adagrad and not any(rivals)


def has_all_state(optimizer: Optimizer) -> bool:
    """Or a step would make some even if it is skipped, and SGD's would hold arbitrary values."""
    key, state = _FUSABLE[type(optimizer)], optimizer.state
    groups = (group for group in optimizer.param_groups if group.get("momentum", 1))
    stepping = (p for group in groups for p in group["params"] if p.grad is not None)
    return all(state.get(parameter, {}).get(key) is not None for parameter in stepping)


def skip_if(optimizer: Optimizer, condition: Tensor) -> None:
    """Tell a fused optimizer as a loss scaler does. Its kernels take only a float32 of just 1."""
    vars(optimizer)["found_inf"] = condition.float()


def forget_skip(optimizer: Optimizer) -> None:
    vars(optimizer).pop("found_inf", None)


def base_rate(group: dict[str, Any]) -> float:
    """The rate that a parameter group was given, before any scheduler scaled it."""
    return max(float(group.get(key) or 0.0) for key in ("lr", "initial_lr", "max_lr"))
