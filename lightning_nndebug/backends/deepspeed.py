"""DeepSpeed, which keeps the gradients to itself and decides when to update."""

from collections.abc import Sequence
from contextlib import ExitStack
from typing import Any
from unittest.mock import patch

from torch import Tensor, nn
from torch.optim import SGD, Optimizer

from lightning_nndebug.backends.capability import Capability
from lightning_nndebug.backends.distributed import FLAT_SHARDS, Part, Sharded

# Each of DeepSpeed's optimizers has its own name for the model's parameters.
_GROUPS = ("bit16_groups", "bf16_groups", "fp16_groups")


def _nothing(*args: Any, **kwargs: Any) -> None:
    pass


class DeepSpeed(Sharded):
    """ZeRO 0 to 2: whole weights on every rank, and from stage 1 on a part of the gradients."""

    cannot_copy: str | None = "DeepSpeed's optimizer cannot be copied"

    def __init__(self, engine: Any) -> None:
        super().__init__()
        self.engine = engine
        self._own = Part(self.rank, 1)
        self._scales = engine.fp16_enabled()
        # Under its ``torch_autocast``, a GradScaler scales in place of DeepSpeed's own scaler.
        self._autocast_scaler = getattr(engine, "torch_autocast_z0_gradscaler", None) or getattr(
            engine.optimizer, "torch_autocast_gradscaler", None
        )
        # The optimizer then updates float32 copies, and small updates show only in those.
        self._has_masters = self._scales or engine.bfloat16_enabled()
        is_partitioned = engine.zero_optimization_stage() > 0
        self.reduces_norms = is_partitioned or bool(self.engine_scale)
        if self._has_masters:
            hidden = {Capability.WORKING_WEIGHTS: "DeepSpeed updates float32 copies of the weights"}
            self.lacks = FLAT_SHARDS if is_partitioned else hidden

    @property
    def configured_batch(self) -> tuple[int, int] | None:  # type: ignore[override]
        engine = self.engine
        if self.is_configured_by_loop:
            return None
        return engine.train_micro_batch_size_per_gpu(), engine.gradient_accumulation_steps()

    @property
    def engine_scale(self) -> float:
        if self._autocast_scaler is not None:
            return float(self._autocast_scaler.get_scale())
        return float(self.engine.optimizer.loss_scale) if self._scales else 0.0

    def is_updating(self) -> bool:
        return self.engine.is_gradient_accumulation_boundary()

    def inner(self, optimizer: Optimizer) -> Optimizer:
        return getattr(optimizer, "optimizer", optimizer)

    def optimized(self, optimizer: Optimizer) -> list[nn.Parameter]:
        for name in _GROUPS:
            if hasattr(self.engine.optimizer, name):
                return [p for group in getattr(self.engine.optimizer, name) for p in group]
        return super().optimized(optimizer)

    def gradient_part(self, parameter: Tensor) -> Part:
        return self._own if hasattr(parameter, "_hp_mapping") else self.everything

    def local_gradient(self, parameter: Any) -> Tensor | None:
        if not hasattr(parameter, "_hp_mapping"):
            return parameter.grad
        mapping = parameter._hp_mapping
        if mapping is None:
            return None
        gradient = mapping.get_lp_grad_fragment(parameter._index_in_param_group).reshape(-1)
        span = mapping.lp_fragment_address
        is_whole = len(gradient) == parameter.numel()
        return gradient.narrow(0, span.start, span.numel) if is_whole else gradient

    def part(self, parameter: Tensor) -> Part:
        return self.gradient_part(parameter) if self._has_masters else self.everything

    def local(self, parameter: Any) -> Tensor:
        if not (self._has_masters and hasattr(parameter, "_hp_mapping")):
            return parameter.detach()
        if parameter._hp_mapping is None:
            return parameter.detach().reshape(-1)[:0].float()
        return parameter._hp_mapping.hp_fragment.detach()

    def working_copy(self, parameter: Tensor) -> tuple[Part, Tensor]:
        return self.everything, parameter.detach()

    def optimizers_for_a_copy(
        self, optimizers: Sequence[Optimizer], share_weights: bool
    ) -> Sequence[Optimizer]:
        """A copy that only reads whole weights needs nothing of the engine."""
        if not share_weights or self.engine.zero_optimization_stage() == 3:
            return super().optimizers_for_a_copy(optimizers, share_weights)
        return [SGD(self.optimized(optimizer)) for optimizer in optimizers]

    def detach_copy(self, model: nn.Module) -> None:
        model._forward_pre_hooks.pop(self.engine.module_forward_pre_hook.id, None)
        model._forward_hooks.pop(self.engine.module_forward_post_hook.id, None)

    def discard_gradients(self, optimizer: Optimizer) -> None:
        """Only the engine's step clears its buffers, so it runs with the update taken out."""
        wrapper = self.engine.optimizer
        with ExitStack() as stack:
            for updater in self.inner(wrapper), getattr(wrapper, "backup_optimizer", None):
                if updater is not None:
                    stack.enter_context(patch.object(updater, "step", _nothing))
            # It would take a NaN for an overflow, and a spike for a step towards a larger scale.
            stack.enter_context(patch.object(wrapper, "_update_scale", _nothing, create=True))
            if (scaler := self._autocast_scaler) is not None:
                stack.callback(scaler.load_state_dict, scaler.state_dict())
            self.engine.step()


class DeepSpeedStage3(DeepSpeed):
    """ZeRO 3: outside its own forward and backward pass, a parameter is an empty tensor."""

    cannot_copy = Sharded.cannot_copy

    def __init__(self, engine: Any) -> None:
        super().__init__(engine)
        self.lacks = FLAT_SHARDS
        self._optimized = set(map(id, self.optimized(engine.optimizer)))

    def is_sharded(self, parameter: Tensor) -> bool:
        return hasattr(parameter, "ds_id")

    def part(self, parameter: Tensor) -> Part:
        return self._own if self.is_sharded(parameter) else self.everything

    gradient_part = part

    def _unpadded(self, parameter: Any, values: Tensor) -> Tensor:
        return values.detach()[: max(0, parameter.ds_numel - self.rank * len(values))]

    def local(self, parameter: Any) -> Tensor:
        if not self.is_sharded(parameter):
            return parameter.detach()
        values = parameter.ds_tensor
        if id(parameter) in self._optimized and parameter.requires_grad:
            values = self.engine.optimizer.get_local_fp32_param(parameter)
        return self._unpadded(parameter, values)

    def local_gradient(self, parameter: Any) -> Tensor | None:
        gradient = self.engine.optimizer.get_local_fp32_grad_for_param(parameter)
        return None if gradient is None else self._unpadded(parameter, gradient)

    def working_copy(self, parameter: Tensor) -> tuple[Part, Tensor]:
        return self.part(parameter), self.local(parameter)

    def shape(self, parameter: Tensor) -> tuple[int, ...]:
        return tuple(getattr(parameter, "ds_shape", parameter.shape))

    def whole(self, parameter: Tensor) -> Tensor:
        if id(parameter) not in self._optimized:
            from deepspeed.runtime.zero import GatheredParameters

            with GatheredParameters([parameter]):
                return parameter.detach().clone()
        return self.engine.optimizer.get_full_hp_param(parameter)
