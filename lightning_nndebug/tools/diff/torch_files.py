"""Finds the tensors in a torch or Lightning checkpoint, a state dict or a module."""

import argparse
import os
import pickle
import re
import struct
import sys
import warnings
import zipfile
from collections.abc import Iterator, Mapping
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch

from lightning_nndebug.errors import InputError
from lightning_nndebug.tools.diff.shards import refuse_bookkeeping
from lightning_nndebug.tools.diff.tensors import HELD_AS, InFile, Stored

# Where Lightning, hand-written loops and DeepSpeed put the weights, beside optimizer state.
_WEIGHTS_KEYS = ("state_dict", "model_state_dict", "model", "module")
# Plain data that ``save_hyperparameters`` often leaves in a checkpoint.
_HARMLESS: list[Any] = [argparse.Namespace, type(Path())]
# The lengths of the name and the extra field end a zip entry's header.
_ZIP_ENTRY_HEADER = struct.Struct("<26xHH")


def list_in_memory(source: object, label: str) -> dict[str, Stored]:
    """List the tensors of a module, a state dict or a loaded checkpoint."""
    state = source.state_dict() if isinstance(source, torch.nn.Module) else source
    return {name: _describe(tensor, name, label) for name, tensor in _weights(state, label)}


def list_torch_file(path: Path, is_zip: bool) -> dict[str, Stored]:
    """List the tensors of a file written by ``torch.save``. No code in it is run."""
    addresses = set()

    def keep_on_cpu(storage: Any, _device: str) -> Any:
        if storage.nbytes():
            addresses.add(storage.data_ptr())
        return storage

    try:
        offsets = _storage_offsets(path) if is_zip else None
        with torch.serialization.safe_globals(_HARMLESS), warnings.catch_warnings():
            warnings.simplefilter("ignore")  # Advice on pickle protocols, ahead of our own error.
            content = torch.load(path, keep_on_cpu, weights_only=True, mmap=offsets is not None)
    except Exception as error:  # A damaged pickle raises nearly every kind.
        raise InputError(f"{path}: {_why_unreadable(error)}") from error

    # Pages read through torch's mapping would stay in memory, so read the file ourselves. The
    # storages lie in that mapping in the order in which they lie in the file.
    offset_of = {}
    if offsets is not None and len(offsets) == len(addresses):
        offset_of = dict(zip(sorted(addresses), offsets, strict=True))
    tensors = {}
    for name, tensor in _weights(content, str(path)):
        tensors[name] = stored = _describe(tensor, name, str(path))
        if _is_plain(tensor) and (start := offset_of.get(tensor.untyped_storage().data_ptr())):
            width = tensor.element_size()
            strides = None if tensor.is_contiguous() else tuple(s * width for s in tensor.stride())
            place = InFile(os.fspath(path), start + int(tensor.storage_offset()) * width, strides)
            tensors[name] = stored._replace(source=place)
    return tensors


def _storage_offsets(path: Path) -> list[int] | None:
    """Where each storage starts, or ``None`` if the bytes cannot be used as they lie."""
    offsets = []
    with path.open("rb") as file, zipfile.ZipFile(file) as archive:
        for entry in archive.infolist():
            name = entry.filename.partition("/")[2]
            if name != "byteorder" and not (name.startswith("data/") and entry.file_size):
                continue
            if entry.compress_type != zipfile.ZIP_STORED:
                return None
            # Not through zipfile, which insists on the checksums that torch may leave out.
            file.seek(entry.header_offset)
            file.seek(sum(_ZIP_ENTRY_HEADER.unpack(file.read(_ZIP_ENTRY_HEADER.size))), os.SEEK_CUR)
            if name != "byteorder":
                offsets.append(file.tell())
            elif file.read(entry.file_size) != sys.byteorder.encode():
                return None
    return sorted(offsets)


def _why_unreadable(error: Exception) -> str:
    if "not in the zipfile format" in str(error):
        return (
            "not in torch's zip format, the only one that this torch loads safely; if it is a "
            "checkpoint in the older format and you trust it, load it yourself and save it again"
        )
    if isinstance(error, pickle.UnpicklingError):
        found = re.search(r"GLOBAL (\S+)", str(error))
        return (
            f"holds {found[1] if found else 'data'} that torch.load(weights_only=True) refuses; "
            "if you trust the file, load it yourself and save its state dict alone"
        )
    detail = str(error).partition("\n")[0].partition(". ")[0] or type(error).__name__
    return f"truncated, damaged or not a torch checkpoint ({detail})"


def _weights(content: object, label: str) -> Iterator[tuple[str, torch.Tensor]]:
    if isinstance(content, torch.Tensor):
        content = {"tensor": content}
    elif isinstance(content, list | tuple):
        content = dict(enumerate(content))
    if not isinstance(content, Mapping):
        raise InputError(f"{label}: expected named tensors, found {type(content).__name__}")
    for key in _WEIGHTS_KEYS:
        if isinstance(content.get(key), Mapping):
            return _flatten(content[key], ())
    refuse_bookkeeping(content, label)
    return _flatten(content, ())


def _flatten(state: Mapping, parents: tuple[int, ...]) -> Iterator[tuple[str, torch.Tensor]]:
    parents = (*parents, id(state))
    for key, value in state.items():
        if isinstance(value, torch.nn.Module):
            value = value.state_dict()
        if isinstance(value, torch.ScriptObject):  # It hides weights, as a quantized LSTM's does.
            raise InputError(f"cannot compare {key!r}, which is packed into a TorchScript object")
        if isinstance(value, torch.Tensor):
            yield str(key), value
        elif isinstance(value, np.ndarray) and value.dtype.name in HELD_AS:
            yield str(key), torch.from_numpy(value.copy())
        elif isinstance(value, Mapping | list | tuple) and id(value) not in parents:
            inner = value if isinstance(value, Mapping) else dict(enumerate(value))
            for name, tensor in _flatten(inner, (*parents, id(value))):
                yield f"{key}.{name}", tensor


def _is_plain(tensor: torch.Tensor) -> bool:
    """Whether the bytes in its storage are its values."""
    return tensor.layout == torch.strided and not (
        tensor.is_quantized or tensor.is_conj() or tensor.is_neg()
    )


def _describe(tensor: torch.Tensor, name: str, label: str) -> Stored:
    if tensor.is_meta or torch.nn.parameter.is_lazy(tensor):
        raise InputError(f"{label}: {name!r} has no values yet (a meta or lazy tensor)")
    if hasattr(tensor, "full_tensor") or hasattr(tensor, "local_shards"):
        raise InputError(f"{label}: {name!r} is sharded; gather a full state dict first")
    dtype = "float32" if tensor.is_quantized else str(tensor.dtype).removeprefix("torch.")
    if dtype not in HELD_AS or tensor.is_nested:
        kind = "a nested tensor" if tensor.is_nested else f"of type {dtype}"
        raise InputError(f"{label}: cannot compare {name!r}, {kind}")
    shape = tuple(tensor.shape)
    identity = None
    if _is_plain(tensor) and tensor.numel():
        identity = (tensor.device, tensor.data_ptr(), dtype, shape, tensor.stride())
    return Stored(dtype, shape, partial(_as_array, tensor, dtype), identity)


def _as_array(tensor: torch.Tensor, dtype: str) -> np.ndarray:
    tensor = tensor.detach().cpu()
    tensor = tensor.dequantize() if tensor.is_quantized else tensor.to_dense()
    return tensor.resolve_conj().resolve_neg().view(getattr(torch, HELD_AS[dtype].name)).numpy()
