"""Recognises checkpoints whose ranks each wrote their own part, which cannot be compared.

What says which slice belongs where is a pickle, and reading that could run any code.
"""

from collections.abc import Mapping
from pathlib import Path

from lightning_nndebug.errors import InputError
from lightning_nndebug.tools.diff.tensors import Stored

_TORCH = (
    "a sharded torch.distributed checkpoint; join it into one file first, with "
    "'python -m lightning.pytorch.utilities.consolidate_checkpoint' or "
    "'python -m torch.distributed.checkpoint.format_utils dcp_to_torch'"
)
_DEEPSPEED = "a DeepSpeed checkpoint; join it into one file first, with its zero_to_fp32.py"
_BY_PATTERN = {
    "*.distcp": _TORCH,
    "*_model_states.pt": _DEEPSPEED,
    "*_optim_states.pt": _DEEPSPEED,
    "*rank[_0-9-]*.pt": "a file for each rank; gather a full state dict and save that",
}


def refuse_sharded_folder(folder: Path) -> None:
    """DeepSpeed and Accelerate put the shards in a folder of their own, beside other state."""
    for pattern, what in _BY_PATTERN.items():
        if any(folder.glob(pattern)) or any(folder.glob(f"*/{pattern}")):
            raise InputError(f"{folder}: holds {what}")


def refuse_part(file: Path) -> None:
    if file.suffix == ".distcp" or file.name == ".metadata":
        raise InputError(f"{file}: part of {_TORCH}")


def refuse_bookkeeping(content: Mapping, label: str) -> None:
    """For a checkpoint that has no entry of weights. Its counters and scores are tensors too."""
    if "ds_version" in content:
        raise InputError(f"{label}: holds no weights, and is part of {_DEEPSPEED}")
    if "pytorch-lightning_version" in content:
        raise InputError(f"{label}: holds no state_dict, and may be part of {_TORCH}")


def refuse_placeholders(tensors: Mapping[str, Stored], label: str) -> None:
    """ZeRO-3 and FSDP leave an empty tensor where the values lie elsewhere."""
    for name, tensor in tensors.items():
        if tensor.shape == (0,) and name.rpartition(".")[2] == "weight":
            raise InputError(
                f"{label}: {name!r} is empty, as in a sharded model; gather a full state dict first"
            )
