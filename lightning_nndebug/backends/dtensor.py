"""FSDP2 and tensor parallelism, whose parameters are DTensors."""

from math import prod
from typing import Any

from torch import Tensor, nn
from torch.distributed._functional_collectives import AsyncCollectiveTensor
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import FSDPModule
from torch.distributed.tensor import DTensor

from lightning_nndebug.backends.distributed import HIDDEN_BACKWARD, Part, Sharded


def _data_mesh(model: nn.Module) -> Any:
    """The ranks over which ``fully_shard`` averages, if it is in use."""
    groups: list[Any] = []
    for state in (m._get_fsdp_state() for m in model.modules() if isinstance(m, FSDPModule)):
        has_several = hasattr(state, "_fsdp_param_groups")  # Older versions of torch allow one.
        groups += state._fsdp_param_groups if has_several else [state._fsdp_param_group]
    meshes = (group.mesh_info.mesh for group in groups if group is not None)
    # Experts are sharded over a part of the ranks that have batches of their own.
    return max(meshes, key=DeviceMesh.size, default=None)


class DTensors(Sharded):
    """A DTensor's own ``norm`` answers for this rank's part only, so parts are read as they lie."""

    def __init__(self, model: nn.Module, scaler: Any) -> None:
        super().__init__(scaler)
        mesh = _data_mesh(model)
        self._averages = mesh is not None and mesh.size() > 1
        if mesh is not None:
            self.lacks = HIDDEN_BACKWARD
            self.replica = mesh.mesh.flatten().tolist().index(self.rank)
        else:
            meshes = (p.device_mesh for p in model.parameters() if isinstance(p, DTensor))
            self.replica = int(next(meshes).mesh.min())

    def is_sharded(self, parameter: Tensor) -> bool:
        return isinstance(parameter, DTensor)

    def is_left_out(self, parameter: Tensor) -> bool:
        return self._averages and not isinstance(parameter, DTensor)

    def part(self, parameter: Tensor) -> Part:
        if not isinstance(parameter, DTensor):
            return self.everything
        mesh = parameter.device_mesh
        split = [axis for axis, kind in enumerate(parameter.placements) if not kind.is_replicate()]
        copies = self.world_size // prod(map(mesh.size, split))
        return Part(tuple(map(mesh.get_local_rank, split)), copies)

    def local(self, parameter: Tensor) -> Tensor:
        """For a loss, its whole value: a collective if it is split, as its backward is."""
        if not isinstance(parameter, DTensor):
            return parameter.detach()
        is_loss = not isinstance(parameter, nn.Parameter) and parameter.numel() == 1
        if is_loss and not all(kind.is_replicate() for kind in parameter.placements):
            return self.whole(parameter)
        values = parameter._local_tensor
        return (values.wait() if isinstance(values, AsyncCollectiveTensor) else values).detach()

    def whole(self, parameter: Tensor) -> Tensor:
        values = parameter.detach()
        return values.full_tensor() if isinstance(values, DTensor) else values

    def local_gradient(self, parameter: Tensor) -> Tensor | None:
        gradient = parameter.grad
        if not (isinstance(gradient, DTensor) and isinstance(parameter, DTensor)):
            return gradient
        # Sequence parallelism leaves a norm layer's gradient as one summand per rank.
        if gradient.placements != parameter.placements:
            gradient = gradient.redistribute(placements=parameter.placements)
        return gradient._local_tensor
