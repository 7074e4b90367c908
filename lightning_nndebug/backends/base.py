"""How to reach the tensors of a model that lives whole in this process."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any, TypeVar

import numpy as np
from torch import Tensor, nn
from torch.optim import Optimizer

from lightning_nndebug.backends import private
from lightning_nndebug.backends.capability import Capability
from lightning_nndebug.backends.norms import GradientReader
from lightning_nndebug.backends.optimizers import parameters_of
from lightning_nndebug.errors import Unavailable

T = TypeVar("T")


class Backend:
    """One process, with or without a loss scaler. Distributed engines override this.

    Attributes:
        scaler: The ``GradScaler`` in use, if any.
        cannot_copy: Why the model cannot be copied and run on the side, if so.
        lacks: What this engine cannot show, each with the reason.
        engine: What updates the weights in the optimizer's stead, if anything does.
        may_average_by_hand: Whether there are other processes, and no wrapper that averages.
        reduces_norms: Whether each step's norms come from a collective.
        broadcasts_buffers: Whether rank 0's buffers replace the others before a forward pass.
        is_configured_by_loop: Whether the loop itself gives an engine its batch size, tells it
            when to update, and keeps it from dividing the loss.
    """

    rank = 0
    world_size = 1
    cannot_copy: str | None = None
    lacks: Mapping[Capability, str] = {}
    engine: Any = None
    may_average_by_hand = reduces_norms = broadcasts_buffers = is_configured_by_loop = False

    def __init__(self, scaler: Any = None) -> None:
        self.scaler = scaler if scaler is not None and scaler.is_enabled() else None

    @property
    def engine_scale(self) -> float:
        """The loss scale of an engine that applies one inside its own backward, or else 0."""
        return 0.0

    @property
    def has_peers(self) -> bool:
        """Whether other processes may have a hand in the gradients."""
        return self.world_size > 1 or self.may_average_by_hand

    def is_averaged(self) -> bool:
        """After a backward: False if the gradients may yet be averaged over processes."""
        return not self.may_average_by_hand

    def is_updating(self) -> bool:
        """False if the loop's call to ``step`` will only count a batch towards a window."""
        return True

    def inner(self, optimizer: Optimizer) -> Optimizer:
        """The user's optimizer inside the engine's."""
        return optimizer

    def is_sharded(self, parameter: Tensor) -> bool:
        """Whether an engine owns the parameter, and may put a stand-in in its module."""
        return False

    def optimized(self, optimizer: Optimizer) -> list[nn.Parameter]:
        """The parameters that the optimizer updates."""
        return parameters_of(optimizer)

    def gradient_reader(self, parameters: list[nn.Parameter]) -> GradientReader:
        return GradientReader(parameters)

    def compare_norms(self, parameters: list[nn.Parameter]) -> bool:
        """On a sampled step: True if the ranks' norms have begun to differ. A collective."""
        return False

    def local(self, parameter: Tensor) -> Tensor:
        """The values of a parameter that this process holds."""
        return parameter.detach()

    def whole(self, parameter: Tensor) -> Tensor:
        """All values of a parameter. A collective when sharded."""
        return parameter.detach()

    def addresses(self, parameters: list[nn.Parameter]) -> list[int]:
        """Values that stay equal for as long as views of ``local`` stay valid."""
        return [parameter.data_ptr() for parameter in parameters]

    def sum_over_shards(self, parameters: list[nn.Parameter], values: np.ndarray) -> np.ndarray:
        """Add up one value per parameter over its distinct shards. A collective when sharded."""
        return values

    def shape(self, parameter: Tensor) -> tuple[int, ...]:
        """The shape of the whole parameter."""
        return tuple(parameter.shape)

    def loss_scale(self) -> Tensor | None:
        return None if self.scaler is None else private.scale_tensor(self.scaler)

    def gradients_are_scaled(self, optimizer: Optimizer) -> bool:
        return self.scaler is not None and not private.has_unscaled(self.scaler, optimizer)

    def has_found_overflow(self, optimizer: Optimizer) -> bool:
        """Whether the scaler has unscaled these gradients, and found one that is not finite."""
        if self.scaler is None or self.gradients_are_scaled(optimizer):
            return False
        return private.found_overflow(self.scaler, optimizer)

    def skips_overflow(self, optimizer: Optimizer) -> bool:
        """Whether loss scaling will leave out a step whose gradients are not finite."""
        will_look = bool(self.engine_scale) or self.gradients_are_scaled(optimizer)
        return will_look or self.has_found_overflow(optimizer)

    def begin_roll_call(self, name: str) -> None:
        """From here on, a rank may ``leave``. All give the same name, which no other fit has."""

    def meet(self) -> None:
        """Wait for all ranks, and raise ``RankLeft`` if one has left. A collective."""

    def leave(self, reason: str) -> None:
        """Take no more part in our collectives. The others learn it at their next one."""

    def at_stage(self, position: int) -> AbstractContextManager[None]:
        """Around one of several pieces of work with collectives, which a rank may abandon."""
        return nullcontext()

    def all_gather(self, value: T) -> list[T]:
        """Every rank's value. A collective: every rank must call it, or none."""
        return [value]

    def combine(self, value: T, reduce: Callable[[list[T]], T]) -> T:
        """Put together what each rank found in its shard. A collective when sharded."""
        return value

    def optimizers_for_a_copy(
        self, optimizers: Sequence[Optimizer], share_weights: bool
    ) -> Sequence[Optimizer]:
        """Raises ``Unavailable`` if the engine allows no copy of the model."""
        if self.cannot_copy:
            raise Unavailable(self.cannot_copy)
        return optimizers

    def detach_copy(self, model: nn.Module) -> None:
        """Take the engine's own hooks off a copy of the model."""

    def discard_gradients(self, optimizer: Optimizer) -> None:
        """After a skipped window. Zeros and not None, since code after the step may read them."""
        for parameter in parameters_of(optimizer):
            if parameter.grad is not None:
                parameter.grad.detach().zero_()
        private.mark_as_stepped(optimizer)
