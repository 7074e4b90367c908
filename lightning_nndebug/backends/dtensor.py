"""FSDP2 and tensor parallelism, whose parameters are DTensors."""

from math import prod
from typing import Any

from torch import Tensor, nn
from torch.distributed.fsdp import FSDPModule
from torch.distributed.tensor import DTensor

from lightning_nndebug.backends.distributed import Part
from lightning_nndebug.backends.sharded import HIDDEN_BACKWARD, Sharded


def _data_mesh(model: nn.Module) -> Any:
    """The ranks over which ``fully_shard`` averages, if it is in use."""
    for module in model.modules():
        if isinstance(module, FSDPModule):
            group = module._get_fsdp_state()._fsdp_param_group
            if group is not None:
                return group.mesh_info.mesh
    return None


class DTensors(Sharded):
    """A DTensor's own ``norm`` answers for this rank's part only, so parts are read as they lie."""

    def __init__(self, model: nn.Module, scaler: Any) -> None:
        super().__init__(scaler)
        mesh = _data_mesh(model)
        self._averages = mesh is not None and mesh.size() > 1
        if mesh is not None:
            self.cannot_check = HIDDEN_BACKWARD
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
        values = parameter._local_tensor if isinstance(parameter, DTensor) else parameter
        return values.detach()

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
