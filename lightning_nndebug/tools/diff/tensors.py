"""Finds the weights in a module, a state dict or a loaded checkpoint."""

import re
from collections.abc import Iterator, Mapping

import numpy as np
import torch
from torch import Tensor

from lightning_nndebug.errors import InputError

# Each rank wrote its own part of these, and only a pickle says how the parts fit.
TORCH_SHARDS = (
    "a sharded torch.distributed checkpoint; join it into one file first, with "
    "'python -m lightning.pytorch.utilities.consolidate_checkpoint' or "
    "'python -m torch.distributed.checkpoint.format_utils dcp_to_torch'"
)
DEEPSPEED_SHARDS = "a DeepSpeed checkpoint; join it into one file first, with its zero_to_fp32.py"
# Where Lightning, hand-written loops and DeepSpeed put the weights, beside optimizer state.
_WEIGHTS_KEYS = ("state_dict", "model_state_dict", "model", "module")
_COMPARABLE = re.compile(r"bool|u?int(8|16|32|64)|b?float(16|32|64)|float8_\w+|complex(64|128)")


def find_weights(content: object, label: str) -> dict[str, Tensor]:
    """The tensors by dotted name, without reading their values. Errors begin with ``label``."""
    if isinstance(content, torch.nn.Module):
        content = content.state_dict()
    elif isinstance(content, Tensor):
        content = {"tensor": content}
    elif isinstance(content, list | tuple):
        content = dict(enumerate(content))
    if not isinstance(content, Mapping):
        raise InputError(f"{label}: expected named tensors, found {type(content).__name__}")
    tensors = dict(_flatten(_weights_entry(content, label), ()))
    for name, tensor in tensors.items():
        if problem := _why_not_comparable(name, tensor):
            raise InputError(f"{label}: {problem}")
    return tensors


def dtype_name(tensor: Tensor) -> str:
    """A quantized tensor counts as the values that it stands for."""
    return "float32" if tensor.is_quantized else str(tensor.dtype).removeprefix("torch.")


def _weights_entry(content: Mapping, label: str) -> Mapping:
    for key in _WEIGHTS_KEYS:
        if isinstance(content.get(key), Mapping):
            return content[key]
    # A trainer's counters and scores are tensors too, and must not pass for the weights.
    if "ds_version" in content:
        raise InputError(f"{label}: holds no weights, and is part of {DEEPSPEED_SHARDS}")
    if "pytorch-lightning_version" in content:
        raise InputError(f"{label}: holds no state_dict, and may be part of {TORCH_SHARDS}")
    return content


def _flatten(state: Mapping, parents: tuple[int, ...]) -> Iterator[tuple[str, Tensor]]:
    parents = (*parents, id(state))
    for key, value in state.items():
        if isinstance(value, torch.nn.Module):
            value = value.state_dict()
        if isinstance(value, torch.ScriptObject):  # It hides weights, as a quantized LSTM's does.
            raise InputError(f"cannot compare {key!r}, which is packed into a TorchScript object")
        if isinstance(value, Tensor):
            yield str(key), value
        elif isinstance(value, np.ndarray) and _COMPARABLE.fullmatch(value.dtype.name):
            yield str(key), torch.from_numpy(value.copy())
        elif isinstance(value, Mapping | list | tuple) and id(value) not in parents:
            inner = value if isinstance(value, Mapping) else dict(enumerate(value))
            for name, tensor in _flatten(inner, (*parents, id(value))):
                yield f"{key}.{name}", tensor


def _why_not_comparable(name: str, tensor: Tensor) -> str | None:
    if tensor.is_meta or torch.nn.parameter.is_lazy(tensor):
        return f"{name!r} has no values yet (a meta or lazy tensor)"
    if hasattr(tensor, "full_tensor") or hasattr(tensor, "local_shards"):
        return f"{name!r} is sharded; gather a full state dict first"
    if tensor.is_nested:
        return f"cannot compare {name!r}, a nested tensor"
    if not _COMPARABLE.fullmatch(dtype_name(tensor)):
        return f"cannot compare {name!r}, of type {dtype_name(tensor)}"
    # ZeRO-3 and FSDP leave an empty tensor where the values lie elsewhere.
    if tensor.shape == (0,) and name.rpartition(".")[2] == "weight":
        return f"{name!r} is empty, as in a sharded model; gather a full state dict first"
    return None
