"""``FullyShardedDataParallel``, whose parameters are slices of one flat tensor per unit."""

from typing import Any, NamedTuple

import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.fsdp import FullyShardedDataParallel

from lightning_nndebug.backends.distributed import FLAT_SHARDS, HIDDEN_BACKWARD, Part, Sharded


class _Slice(NamedTuple):
    part: Part
    shape: tuple[int, ...]
    start: int
    group: Any


class Fsdp(Sharded):
    """Without ``use_orig_params``, each unit's flat tensor counts as one parameter."""

    def __init__(self, model: nn.Module, scaler: Any) -> None:
        super().__init__(scaler)
        self.lacks = {**FLAT_SHARDS, **HIDDEN_BACKWARD}
        self._slices: dict[int, _Slice] = {}
        for unit in FullyShardedDataParallel.fsdp_modules(model):
            if unit._handle is not None:
                self._map(unit._handle)

    def _map(self, handle: Any) -> None:
        flat, part, group = handle.flat_param, self.everything, None
        if handle.uses_sharded_strategy:
            part = Part(handle.rank, self.world_size // handle.world_size)
            group = handle.process_group
        if flat._params is None:
            size = flat.numel() * (self.world_size // part.copies)
            start = 0 if group is None else flat.numel() * handle.rank
            self._slices[id(flat)] = _Slice(part, (size,), start, group)
            return
        members = zip(flat._params, flat._shapes, flat._shard_param_infos, strict=True)
        for parameter, shape, info in members:
            start = info.intra_param_start_idx or 0
            self._slices[id(parameter)] = _Slice(part, tuple(shape), start, group)

    def is_sharded(self, parameter: Tensor) -> bool:
        return id(parameter) in self._slices

    def is_left_out(self, parameter: Tensor) -> bool:
        return not self.is_sharded(parameter)

    def part(self, parameter: Tensor) -> Part:
        return self._slices[id(parameter)].part if self.is_sharded(parameter) else self.everything

    def shape(self, parameter: Tensor) -> tuple[int, ...]:
        found = self._slices.get(id(parameter))
        return tuple(parameter.shape) if found is None else found.shape

    def whole(self, parameter: Tensor) -> Tensor:
        found, values = self._slices.get(id(parameter)), parameter.detach()
        if found is None or found.group is None:
            return values
        whole = values.new_zeros(found.shape)
        whole.view(-1)[found.start : found.start + len(values)] = values
        dist.all_reduce(whole, group=found.group)
        return whole
