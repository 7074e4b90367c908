"""Compares two checkpoints tensor by tensor."""

import math
import os
from collections.abc import Hashable, Mapping
from contextlib import ExitStack
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, TypeAlias

import torch
from torch import Tensor, nn

from lightning_nndebug.errors import InputError, describe
from lightning_nndebug.storage.location import locate
from lightning_nndebug.tools.diff.files import open_checkpoint
from lightning_nndebug.tools.diff.match import is_adapter_tensor, match_names
from lightning_nndebug.tools.diff.result import Diff
from lightning_nndebug.tools.diff.tensors import find_weights
from lightning_nndebug.tools.diff.values import compare_tensors

Source: TypeAlias = str | os.PathLike[str] | Mapping[str, Any] | nn.Module


def diff(
    before: Source,
    after: Source,
    *,
    tolerance: float = 1e-8,
    before_prefix: str | None = None,
    after_prefix: str | None = None,
) -> Diff:
    """Find which tensors differ between two checkpoints, and by how much.

    Args:
        before: A safetensors file, a sharded or PEFT adapter folder, a Lightning or torch
            checkpoint, a state dict or a module. A state dict shares its module's memory, so
            ``copy.deepcopy`` it before training.
        after: The same, of any kind.
        tolerance: The largest absolute difference that is not a change.
        before_prefix: Compare only the tensors of ``before`` under this module.
        after_prefix: The same for ``after``.

    Raises:
        InputError: A side cannot be read, or the names do not match in exactly one way.

    Example:
        >>> result = diff("start.safetensors", "last.ckpt")
        >>> [tensor.name for tensor in result.unchanged]
    """
    if not 0 <= tolerance < math.inf:
        raise InputError(f"tolerance must be a finite number of at least 0, got {tolerance}")
    with ExitStack() as downloads:
        old, old_is_adapter = _open(before, "BEFORE", downloads)
        new, new_is_adapter = _open(after, "AFTER", downloads)
        old_names, new_names = match_names(old, new, before_prefix, after_prefix)
        old = {name: old[stored] for name, stored in old_names.stored.items()}
        new = {name: new[stored] for name, stored in new_names.stored.items()}

        tied = _tied_to_shared(old, new) | _tied_to_shared(new, old)
        outside: set[str] = set()
        if old_is_adapter != new_is_adapter:
            full, adapter = (new_names.stored, old) if old_is_adapter else (old_names.stored, new)
            outside = {n for n in full.keys() - adapter.keys() if not is_adapter_tensor(full[n])}
        names = [name for name in old | new if name not in tied and name not in outside]
        return Diff(
            tuple(compare_tensors(name, old.get(name), new.get(name), tolerance) for name in names),
            tolerance,
            old_names.prefix,
            new_names.prefix,
            tied=tuple(sorted(tied)),
            outside_adapter=tuple(sorted(outside - tied)),
        )


def _open(source: Source, side: str, downloads: ExitStack) -> tuple[dict[str, Tensor], bool]:
    """The tensors, and whether they are an adapter, which holds a part of its model on purpose."""
    if isinstance(source, str | os.PathLike):
        side = os.fspath(source)
        tensors, is_adapter = open_checkpoint(_on_disk(source, downloads))
    else:
        tensors, is_adapter = find_weights(source, side), False
    if not tensors:
        raise InputError(f"{side}: holds no tensors")
    return tensors, is_adapter


def _on_disk(source: str | os.PathLike[str], downloads: ExitStack) -> Path:
    place = locate(source)
    if isinstance(place, Path):
        return place
    # Windows does not delete a file that is still mapped.
    copy = Path(downloads.enter_context(TemporaryDirectory(ignore_cleanup_errors=True)), place.name)
    try:
        place.download(copy)
    except OSError as error:
        raise InputError(f"{place}: {error.strerror or describe(error)}") from error
    return copy


def _tied_to_shared(side: dict[str, Tensor], other: dict[str, Tensor]) -> set[str]:
    """Second names of compared tensors. Safetensors files keep one name for tied tensors."""
    shared = {_identity(tensor) for name, tensor in side.items() if name in other} - {None}
    return {name for name in side.keys() - other.keys() if _identity(side[name]) in shared}


def _identity(tensor: Tensor) -> Hashable:
    """What tied tensors share. ``None`` where the bytes in memory do not give the values."""
    is_coded = tensor.is_quantized or tensor.is_conj() or tensor.is_neg()
    if tensor.layout != torch.strided or is_coded or not tensor.numel():
        return None
    return tensor.device, tensor.data_ptr(), tensor.dtype, tensor.shape, tensor.stride()
