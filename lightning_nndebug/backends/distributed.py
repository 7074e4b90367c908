"""Several processes that each hold the whole model, and what the sharded engines build on."""

from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager
from math import inf
from typing import Any, NamedTuple, TypeVar

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor, nn
from xxhash import xxh3_64_intdigest

from lightning_nndebug.backends.base import Backend
from lightning_nndebug.backends.capability import Capability
from lightning_nndebug.backends.norms import (
    GradientReader,
    exact_norm,
    gather,
    is_plain,
    make_plain,
    plain_norms,
)
from lightning_nndebug.backends.roll_call import RollCall
from lightning_nndebug.errors import OnAnotherRank

T = TypeVar("T")
FLAT_SHARDS = {Capability.MATRIX_ROWS: "the shards of a weight matrix do not keep its rows"}
HIDDEN_BACKWARD = {
    Capability.GRADIENT_HOOKS: "backward reaches the gathered weights, not the shards"
}


class Part(NamedTuple):
    """Which part of a tensor this rank holds.

    Attributes:
        key: Equal on the ranks that hold the same part.
        copies: How many ranks that is.
    """

    key: Hashable
    copies: int


class OutOfStep(OnAnotherRank):
    """Another rank has left the work that this collective belongs to."""


class Distributed(Backend):
    """DDP: the gradients arrive averaged, so an ordinary step needs no collective of ours.

    Attributes:
        stage: How far this rank has come in each of the nested stretches of work that another rank
            may abandon. It ends with infinity, so that a stretch sorts before what follows it.
        wrapper: DDP's, if the model has one.
        replica: Equal on the ranks that work on one batch together, as tensor parallel ones do.
        configured_batch: The micro-batch size and accumulation that the engine was told of.
    """

    wrapper: Any = None
    configured_batch: tuple[int, int] | None = None

    def __init__(self, scaler: Any = None, group: Any = None) -> None:
        super().__init__(scaler)
        self.group = group
        self.rank = self.replica = dist.get_rank(group)
        self.world_size = dist.get_world_size(group)
        self.stage: tuple[float, ...] = (inf,)
        self._roll_call: RollCall | None = None
        self.everything = Part(None, self.world_size)

    def part(self, parameter: Tensor) -> Part:
        """The part that ``local`` gives."""
        return self.everything

    def gradient_part(self, parameter: Tensor) -> Part:
        """The part that ``local_gradient`` gives."""
        return self.part(parameter)

    def local_gradient(self, parameter: Tensor) -> Tensor | None:
        return parameter.grad

    def working_copy(self, parameter: Tensor) -> tuple[Part, Tensor]:
        """What this rank contributes to the forward pass, as opposed to a master copy."""
        return self.part(parameter), self.local(parameter)

    def is_left_out(self, parameter: Tensor) -> bool:
        """Whether the engine does not know the parameter, so that nothing averages its gradient."""
        return False

    def gradient_reader(self, parameters: list[nn.Parameter]) -> GradientReader:
        return _Reader(parameters, self)

    def is_averaged(self) -> bool:
        in_no_sync = self.wrapper is not None and not self.wrapper.require_backward_grad_sync
        return super().is_averaged() and not in_no_sync

    def compare_norms(self, parameters: list[nn.Parameter]) -> bool:
        if self.reduces_norms:
            return False
        _, vector = GradientReader(parameters).read([])
        norms = [] if vector is None else vector.tolist()
        # Gradients that bypass the all-reduce would let one rank skip a step alone.
        self.reduces_norms = len(set(self.all_gather(xxh3_64_intdigest(repr(norms).encode())))) > 1
        return self.reduces_norms

    def begin_roll_call(self, name: str) -> None:
        self._roll_call = RollCall(name, self.group) if self.world_size > 1 else None

    def meet(self) -> None:
        if self._roll_call is not None:
            self._roll_call.meet()

    def leave(self, reason: str) -> None:
        if self._roll_call is not None:
            self._roll_call.leave(reason)

    @contextmanager
    def at_stage(self, position: int) -> Iterator[None]:
        outer, self.stage = self.stage, (*self.stage[:-1], position, inf)
        try:
            yield
        finally:
            self.stage = outer

    def all_gather(self, value: T) -> list[T]:
        """Every rank's value. Waits for ranks at an earlier ``stage`` to give theirs up.

        Raises:
            OutOfStep: If a rank is at a later stage, and so will never send its value.
        """
        while True:
            self.meet()
            received: list[Any] = [None] * self.world_size
            dist.all_gather_object(received, (self.stage, value), self.group)
            stages = [stage for stage, _ in received]
            if max(stages) > self.stage:
                raise OutOfStep(f"rank {stages.index(max(stages))} left this measurement")
            if min(stages) == self.stage:
                return [value for _, value in received]

    def broadcast(self, value: T) -> T:
        """Rank 0's value. A collective."""
        self.all_gather(None)  # Only this one notices a rank that has left.
        box = [value]
        dist.broadcast_object_list(box, group=self.group, group_src=0)
        return box[0]

    def add_up(self, values: Tensor) -> Tensor:
        """The sum over the ranks. A collective that no rank may leave out."""
        self.meet()
        if "gloo" not in dist.get_backend(self.group) and values.is_cpu:
            values = values.to(torch.accelerator.current_accelerator())
        dist.all_reduce(values, group=self.group)
        return values


class _Reader(GradientReader):
    """Adds up the squares of the shards' norms, for all parameters in one collective."""

    def __init__(self, parameters: list[nn.Parameter], backend: Distributed) -> None:
        super().__init__(parameters)
        self._backend = backend
        shares = [1 / backend.gradient_part(parameter).copies for parameter in parameters]
        self._shares = torch.tensor(shares, dtype=torch.float64)

    def read(self, extras: list[Tensor]) -> tuple[list[int], Tensor | None]:
        backend = self._backend
        if not backend.reduces_norms:
            return super().read(extras)
        # One slot per parameter: a rank with an empty shard has no gradient, and the others do.
        found = list(map(backend.local_gradient, self.parameters))
        held = [index for index, gradient in enumerate(found) if gradient is not None]
        scalars = plain_norms([g if is_plain(g) else make_plain(g) for g in found if g is not None])
        scalars += extras
        local = gather(scalars).double() if scalars else self._shares[:0]
        total = self._add_up(held, local[: len(held)])
        on_host = torch.cat([total, local[len(held) :].to(total.device)]).cpu()
        norms, holders, rest = on_host.split([len(found), len(found), len(extras)])
        present = holders.nonzero().flatten().tolist()
        return present, torch.cat([norms[present], rest])

    def total_norm(self, extras: list[Tensor]) -> tuple[list[int], list[float]] | None:
        return None if self._backend.reduces_norms else super().total_norm(extras)

    def _add_up(self, held: list[int], norms: Tensor) -> Tensor:
        """Each parameter's whole norm, followed by how many ranks have a gradient for each."""
        self._shares = shares = self._shares.to(norms.device)
        slots = shares.new_zeros(2, len(shares))
        slots[0, held] = norms.square() * shares[held]
        slots[1, held] = 1.0
        squares, holders = self._backend.add_up(slots)
        return torch.cat([squares.sqrt() / (self._backend.engine_scale or 1.0), holders])

    def exact(self, present: list[int], norms: list[float]) -> list[float]:
        if not self._backend.reduces_norms:
            return super().exact(present, norms)
        doubtful = {i for i, norm in zip(present, norms, strict=True) if norm in (0, inf)}
        found = {i: self._backend.local_gradient(self.parameters[i]) for i in doubtful}
        local = {i: exact_norm(gradient) for i, gradient in found.items() if gradient is not None}
        again = self._add_up(list(local), self._shares.new_tensor(list(local.values()))).tolist()
        return [again[i] if i in doubtful else norm for i, norm in zip(present, norms, strict=True)]


class Sharded(Distributed):
    """Norms and verdicts on weights are put together from all ranks' parts."""

    reduces_norms = True
    cannot_copy: str | None = "a sharded model cannot be copied"

    def addresses(self, parameters: list[nn.Parameter]) -> list[int]:
        return [self.local(parameter).data_ptr() for parameter in parameters]

    def sum_over_shards(self, parameters: list[nn.Parameter], values: np.ndarray) -> np.ndarray:
        copies = np.array([self.part(parameter).copies for parameter in parameters])
        return np.sum(self.all_gather(values / copies), axis=0)

    def combine(self, value: T, reduce: Callable[[list[T]], T]) -> T:
        return reduce(self.all_gather(value))
