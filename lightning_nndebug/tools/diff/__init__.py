"""Compares two checkpoints tensor by tensor."""

import math
import os
from collections.abc import Mapping
from contextlib import ExitStack
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import TYPE_CHECKING, Any, TypeAlias

import numpy as np

from lightning_nndebug.errors import InputError, describe
from lightning_nndebug.storage.location import locate
from lightning_nndebug.tools.diff.files import Checkpoint, open_checkpoint
from lightning_nndebug.tools.diff.match import Naming, is_adapter_tensor, match_names
from lightning_nndebug.tools.diff.result import Diff, TensorDiff
from lightning_nndebug.tools.diff.shards import refuse_placeholders
from lightning_nndebug.tools.diff.tensors import Stored
from lightning_nndebug.tools.diff.values import Comparer

if TYPE_CHECKING:
    from torch import nn

Source: TypeAlias = "str | os.PathLike[str] | Mapping[str, Any] | nn.Module"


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
        sides = _open(before, "BEFORE", downloads), _open(after, "AFTER", downloads)
        return _diff(*sides, tolerance, before_prefix, after_prefix)


def _diff(
    old_side: Checkpoint,
    new_side: Checkpoint,
    tolerance: float,
    before_prefix: str | None,
    after_prefix: str | None,
) -> Diff:
    old_names, new_names = match_names(
        old_side.tensors, new_side.tensors, before_prefix, after_prefix
    )
    old = {name: old_side.tensors[stored] for name, stored in old_names.stored.items()}
    new = {name: new_side.tensors[stored] for name, stored in new_names.stored.items()}

    tied = _tied_to_shared(old, new) | _tied_to_shared(new, old)
    outside: set[str] = set()
    if old_side.is_adapter and not new_side.is_adapter:
        outside = _base_model(new_names, old)
    elif new_side.is_adapter and not old_side.is_adapter:
        outside = _base_model(old_names, new)
    skipped = tied | outside

    comparer = Comparer()
    with np.errstate(all="ignore"):
        tensors = tuple(
            _compare(name, old.get(name), new.get(name), comparer, tolerance)
            for name in old | new
            if name not in skipped
        )
    return Diff(
        tensors,
        tolerance,
        old_names.prefix,
        new_names.prefix,
        tied=tuple(sorted(tied)),
        outside_adapter=tuple(sorted(outside - tied)),
    )


def _open(source: Source, side: str, downloads: ExitStack) -> Checkpoint:
    if isinstance(source, str | os.PathLike):
        label, checkpoint = os.fspath(source), open_checkpoint(_on_disk(source, downloads))
    else:
        from lightning_nndebug.tools.diff.torch_files import list_in_memory

        label, checkpoint = side, Checkpoint(list_in_memory(source, side))
    if not checkpoint.tensors:
        raise InputError(f"{label}: holds no tensors")
    refuse_placeholders(checkpoint.tensors, label)
    return checkpoint


def _on_disk(source: str | os.PathLike[str], downloads: ExitStack) -> Path:
    place = locate(source)
    if isinstance(place, Path):
        return place
    copy = Path(downloads.enter_context(TemporaryDirectory()), place.name)
    try:
        place.download(copy)
    except OSError as error:
        raise InputError(f"{place}: {error.strerror or describe(error)}") from error
    return copy


def _tied_to_shared(side: dict[str, Stored], other: dict[str, Stored]) -> set[str]:
    """Second names of compared tensors. Safetensors files keep one name for tied tensors."""
    shared = {tensor.identity for name, tensor in side.items() if name in other} - {None}
    return {name for name in side.keys() - other.keys() if side[name].identity in shared}


def _base_model(full: Naming, adapter: dict[str, Stored]) -> set[str]:
    alone = full.stored.keys() - adapter.keys()
    return {name for name in alone if not is_adapter_tensor(full.stored[name])}


def _compare(
    name: str, old: Stored | None, new: Stored | None, comparer: Comparer, tolerance: float
) -> TensorDiff:
    if old and new and old.shape == new.shape:
        distance = comparer.distance(old, new)
        changed = distance.largest > tolerance or distance.non_finite_differ
        return TensorDiff(
            name,
            old.shape,
            new.shape,
            old.dtype,
            new.dtype,
            changed=changed,
            largest_change=distance.largest,
            only_cast=changed and comparer.is_cast(old, new),
            non_finite_before=distance.non_finite_before,
            non_finite_after=distance.non_finite_after,
            newly_non_finite=distance.newly_non_finite,
        )
    old_bad = comparer.count_non_finite(old) if old else 0
    new_bad = comparer.count_non_finite(new) if new else 0
    return TensorDiff(
        name,
        old.shape if old else None,
        new.shape if new else None,
        old.dtype if old else None,
        new.dtype if new else None,
        non_finite_before=old_bad,
        non_finite_after=new_bad,
        newly_non_finite=0 if old_bad else new_bad,
    )
