"""Finds the tensors in a file or a folder. Only torch's own format needs torch."""

import json
import os
import re
import stat
from pathlib import Path
from typing import NamedTuple

import orjson
from safetensors import SafetensorError, safe_open

from lightning_nndebug.errors import InputError
from lightning_nndebug.tools.diff.shards import refuse_part, refuse_sharded_folder
from lightning_nndebug.tools.diff.tensors import InFile, Stored

_SAFETENSORS_DTYPES = {
    "BOOL": "bool",
    **{f"U{bits}": f"uint{bits}" for bits in (8, 16, 32, 64)},
    **{f"I{bits}": f"int{bits}" for bits in (8, 16, 32, 64)},
    **{f"F{bits}": f"float{bits}" for bits in (16, 32, 64)},
    "BF16": "bfloat16",
    "C64": "complex64",
    "F8_E4M3": "float8_e4m3fn",
    "F8_E4M3FNUZ": "float8_e4m3fnuz",
    "F8_E5M2": "float8_e5m2",
    "F8_E5M2FNUZ": "float8_e5m2fnuz",
    "F8_E8M0": "float8_e8m0fnu",
}
# Best first. Under these names the file is the whole model, whatever else the folder holds.
_STANDARD_NAMES = (
    ("*.safetensors.index.json", "model.safetensors", "adapter_model.safetensors"),
    ("*.bin.index.json", "pytorch_model.bin", "adapter_model.bin"),
)
_OTHER_NAMES = (("*.safetensors",), ("*.ckpt", "*.pt", "*.pth", "*.bin"))
# What trainers save beside the weights.
_BOOKKEEPING = re.compile(
    r"(meta|optim(izer)?|(lr_)?scheduler|scaler|sampler|rng|random_states|training_args)"
    r"(_states?)?[_\d]*"
)


class Checkpoint(NamedTuple):
    """Named tensors. An adapter holds only a part of its model, on purpose."""

    tensors: dict[str, Stored]
    is_adapter: bool = False


def open_checkpoint(path: Path) -> Checkpoint:
    """List the tensors of a file, a shard index or a folder, without reading their values."""
    try:
        file = _weights_in(path) if path.is_dir() else path
        refuse_part(file)
        tensors = _list_shards(file) if file.suffix == ".json" else _list_file(file)
    except OSError as error:
        raise InputError(f"{error.filename or path}: {error.strerror or error}") from error
    return Checkpoint(tensors, is_adapter=file.stem == "adapter_model")


def _weights_in(folder: Path) -> Path:
    # Hidden files include the "._name" companions that macOS leaves in archives.
    files = sorted(file for file in folder.iterdir() if not file.name.startswith("."))
    files = [file for file in files if not _BOOKKEEPING.fullmatch(file.stem)]
    for patterns in (*_STANDARD_NAMES, *_OTHER_NAMES):
        if patterns is _OTHER_NAMES[0]:
            refuse_sharded_folder(folder)
        found = [file for file in files if any(map(file.match, patterns))]
        if any(file.match("*-[0-9]*-of-[0-9]*") for file in found):
            raise InputError(f"{folder}: holds shards, but not the *.index.json that lists them")
        if len(found) > 1:
            raise InputError(
                f"{folder}: holds {len(found)} checkpoints, such as {found[0].name} and "
                f"{found[1].name}; name the file to compare"
            )
        if found:
            return found[0]
    raise InputError(f"{folder}: holds no safetensors file, shard index or torch file of weights")


def _list_shards(index: Path) -> dict[str, Stored]:
    try:
        content = json.loads(index.read_bytes())
    except (ValueError, RecursionError) as error:
        raise InputError(f"{index}: not a shard index, as it is not JSON ({error})") from error
    shard_of = content.get("weight_map") if isinstance(content, dict) else None
    if not isinstance(shard_of, dict):
        raise InputError(f"{index}: not a shard index, as it has no 'weight_map'")
    shards: dict[str, dict[str, Stored]] = {}
    for name, shard in shard_of.items():
        if not _is_inside_folder(shard):
            raise InputError(f"{index}: {shard!r} is not the name of a file in its folder")
        if shard not in shards:
            shards[shard] = _list_file(index.parent / shard)
        if name not in shards[shard]:
            raise InputError(f"{index}: places {name!r} in {shard}, which does not hold it")
    # Loaders take all that a shard holds, so a tensor that the index omits still counts.
    unlisted = {name: tensor for shard in shards.values() for name, tensor in shard.items()}
    return unlisted | {name: shards[shard][name] for name, shard in shard_of.items()}


def _is_inside_folder(shard: object) -> bool:
    if not isinstance(shard, str) or not shard.isprintable():
        return False
    path = Path(shard)
    return not path.anchor and ".." not in path.parts


def _list_file(path: Path) -> dict[str, Stored]:
    if not stat.S_ISREG(path.stat().st_mode):
        raise InputError(f"{path}: not a regular file")
    with path.open("rb") as file:
        start = file.read(32)
    # A safetensors file starts with a length, which can look like any other format's signature.
    if start[8:9] == b"{" and start[4:8] == bytes(4):
        return _list_safetensors(path)
    if start.startswith((b"PK\x03\x04", b"\x80")):
        from lightning_nndebug.tools.diff.torch_files import list_torch_file

        return list_torch_file(path, is_zip=start.startswith(b"PK"))
    if start.startswith(b"version https://git-lfs"):
        raise InputError(f"{path}: a Git LFS pointer, not the weights; run 'git lfs pull'")
    cause = "neither a safetensors file nor a torch checkpoint" if start else "the file is empty"
    raise InputError(f"{path}: {cause}")


def _list_safetensors(path: Path) -> dict[str, Stored]:
    # The library validates the header against the file, but does not tell the offsets.
    try:
        with safe_open(path, framework="numpy"), path.open("rb") as file:
            header = orjson.loads(file.read(int.from_bytes(file.read(8), "little")))
            data_start = file.tell()
    except SafetensorError as error:
        raise InputError(f"{path}: truncated or damaged safetensors file ({error})") from error
    header.pop("__metadata__", None)
    location = os.fspath(path)
    tensors = {}
    for name, entry in header.items():
        if entry["dtype"] not in _SAFETENSORS_DTYPES:
            raise InputError(f"{path}: cannot compare {name!r}, of type {entry['dtype']}")
        place = InFile(location, data_start + entry["data_offsets"][0])
        tensors[name] = Stored(_SAFETENSORS_DTYPES[entry["dtype"]], tuple(entry["shape"]), place)
    return tensors
