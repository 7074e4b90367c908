"""Reads and writes safetensors files, on a disk or at a URL."""

from collections.abc import Iterator, Mapping
from pathlib import Path

from safetensors.torch import load, load_file, save, save_file
from torch import Tensor

from lightning_nndebug.backends.values import is_sparse, stored, weight_values, whole_values
from lightning_nndebug.storage.location import Location


def _plain(tensors: Mapping[str, Tensor]) -> Iterator[tuple[str, Tensor]]:
    """safetensors takes dense tensors only. What cannot be decoded is written as its parts."""
    for name, tensor in tensors.items():
        values = whole_values(tensor) if is_sparse(tensor) else weight_values(tensor)
        if values is None:
            yield from ((f"{name}.{i}", part) for i, part in enumerate(stored(tensor)))
        else:
            yield name, values


def _unshared(tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """safetensors refuses tensors that share memory. The others are written from where they lie."""
    seen, kept = set(), {}
    for name, tensor in _plain(tensors):
        tensor = tensor.cpu().contiguous()
        storage = tensor.untyped_storage()
        is_shared = storage.data_ptr() in seen or storage.nbytes() != tensor.nbytes
        seen.add(storage.data_ptr())
        kept[name] = tensor.clone() if is_shared else tensor
    return kept


def write_tensors(tensors: Mapping[str, Tensor], file: Location) -> None:
    if isinstance(file, Path):
        save_file(_unshared(tensors), file)
    else:  # Not by way of a temporary file, which would put the data on this machine's disk.
        file.write_bytes(save(_unshared(tensors)))


def read_tensors(file: Location, device: str) -> dict[str, Tensor]:
    if isinstance(file, Path):
        return load_file(file, device)
    return {name: tensor.to(device) for name, tensor in load(file.read_bytes()).items()}
