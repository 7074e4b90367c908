"""Finds the checkpoint at a path, and maps it into memory. No code in it is run."""

import argparse
import json
import pickle
import re
import stat
import warnings
import zipfile
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError
from safetensors.torch import load_file
from torch import Tensor

from lightning_nndebug.errors import InputError
from lightning_nndebug.tools.diff.tensors import DEEPSPEED_SHARDS, TORCH_SHARDS, find_weights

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
_WRITTEN_BY_RANK = {
    "*.distcp": TORCH_SHARDS,
    "*_model_states.pt": DEEPSPEED_SHARDS,
    "*_optim_states.pt": DEEPSPEED_SHARDS,
    "*rank[_0-9-]*.pt": "a file for each rank; gather a full state dict and save that",
}
# Plain data that ``save_hyperparameters`` often leaves in a checkpoint.
_HARMLESS: list[Any] = [argparse.Namespace, type(Path())]


def open_checkpoint(path: Path) -> tuple[dict[str, Tensor], bool]:
    """The tensors of a file, a shard index or a folder, and whether they are a PEFT adapter."""
    try:
        file = _weights_in(path) if path.is_dir() else path
        if file.suffix == ".distcp" or file.name == ".metadata":
            raise InputError(f"{file}: part of {TORCH_SHARDS}")
        tensors = _open_shards(file) if file.suffix == ".json" else _open_file(file)
    except OSError as error:
        raise InputError(f"{error.filename or path}: {error.strerror or error}") from error
    return tensors, file.stem == "adapter_model"


def _weights_in(folder: Path) -> Path:
    # Hidden files include the "._name" companions that macOS leaves in archives.
    files = sorted(file for file in folder.iterdir() if not file.name.startswith("."))
    files = [file for file in files if not _BOOKKEEPING.fullmatch(file.stem)]
    for patterns in (*_STANDARD_NAMES, *_OTHER_NAMES):
        if patterns is _OTHER_NAMES[0]:
            _refuse_sharded_folder(folder)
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


def _refuse_sharded_folder(folder: Path) -> None:
    """DeepSpeed and Accelerate put the shards in a folder of their own, beside other state."""
    for pattern, what in _WRITTEN_BY_RANK.items():
        if any(folder.glob(pattern)) or any(folder.glob(f"*/{pattern}")):
            raise InputError(f"{folder}: holds {what}")


def _open_shards(index: Path) -> dict[str, Tensor]:
    try:
        content = json.loads(index.read_bytes())
    except (ValueError, RecursionError) as error:
        raise InputError(f"{index}: not a shard index, as it is not JSON ({error})") from error
    shard_of = content.get("weight_map") if isinstance(content, dict) else None
    if not isinstance(shard_of, dict):
        raise InputError(f"{index}: not a shard index, as it has no 'weight_map'")
    shards: dict[str, dict[str, Tensor]] = {}
    for name, shard in shard_of.items():
        if not _is_inside_folder(shard):
            raise InputError(f"{index}: {shard!r} is not the name of a file in its folder")
        if shard not in shards:
            shards[shard] = _open_file(index.parent / shard)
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


def _open_file(path: Path) -> dict[str, Tensor]:
    if not stat.S_ISREG(path.stat().st_mode):
        raise InputError(f"{path}: not a regular file")
    with path.open("rb") as file:
        start = file.read(32)
    if start.startswith(b"version https://git-lfs"):
        raise InputError(f"{path}: a Git LFS pointer, not the weights; run 'git lfs pull'")
    # A safetensors file starts with a length, which can look like any other format's signature.
    is_safetensors = start[4:9] == bytes(4) + b"{"
    if not is_safetensors and not start.startswith((b"PK\x03\x04", b"\x80")):
        cause = "neither a safetensors file nor a torch checkpoint"
        raise InputError(f"{path}: {cause if start else 'the file is empty'}")
    try:
        content = load_file(path) if is_safetensors else _load_torch(path, start.startswith(b"PK"))
    except Exception as error:  # A damaged pickle raises nearly every kind.
        raise InputError(f"{path}: {_why_unreadable(error)}") from error
    return find_weights(content, str(path))


def _load_torch(path: Path, is_zip: bool) -> object:
    can_map = False
    if is_zip:
        # torch would map a compressed entry too, and take the compressed bytes for the values.
        with zipfile.ZipFile(path) as archive:
            can_map = all(entry.compress_type == zipfile.ZIP_STORED for entry in archive.infolist())
    with torch.serialization.safe_globals(_HARMLESS), warnings.catch_warnings():
        warnings.simplefilter("ignore")  # Advice on pickle protocols, ahead of our own error.
        return torch.load(path, "cpu", weights_only=True, mmap=can_map)


def _why_unreadable(error: Exception) -> str:
    if isinstance(error, SafetensorError):
        if "header" in str(error):
            return f"truncated or damaged safetensors file ({error})"
        return f"cannot compare a tensor of a type that torch lacks ({error})"
    if "unable to mmap" in str(error):
        return f"{error}; if the file is larger than this machine's memory, save it in shards"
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
