"""One hash for each row of a batch."""

from itertools import pairwise
from typing import Any

import torch
import xxhash
from torch import Tensor

from lightning_nndebug.backends.batch import all_tensors, as_bytes
from lightning_nndebug.backends.values import is_sparse, whole_values

ROWS_PER_BATCH = 512
_ELEMENTS_PER_ROW = 4096
# Shorter rows, such as a pair of ids, coincide by chance.
_SHORTEST_ROW = 4


def shared_length(batch: Any) -> int | None:
    lengths = {tensor.size(0) for tensor in all_tensors(batch) if tensor.ndim}
    return lengths.pop() if len(lengths) == 1 else None


def _sampled_bytes(rows: Tensor) -> list[bytes]:
    rows = rows.reshape(len(rows), -1)
    rows = rows[:, :: max(1, rows.shape[1] // _ELEMENTS_PER_ROW) | 1]
    return [row.tobytes().rstrip(b"\0") for row in as_bytes(rows).reshape(len(rows), -1)]


def _sparse_bytes(tensor: Tensor, count: int) -> list[bytes]:
    listed = tensor.detach().cpu().to_sparse_coo().coalesce()
    indices, values = listed.indices(), listed.values()
    ends = torch.searchsorted(indices[0], torch.arange(count + 1)).tolist()
    return [
        as_bytes(indices[1:, start:end]).tobytes() + as_bytes(values[start:end]).tobytes()
        for start, end in pairwise(ends)
    ]


def row_bytes(tensor: Tensor, count: int) -> list[bytes] | None:
    """What tells each of the first rows from any other. None if they cannot be read."""
    if is_sparse(tensor):
        return _sparse_bytes(tensor, count)
    if tensor.is_nested:
        samples = tensor.detach().unbind()[:count]
        return [_sampled_bytes(sample[None])[0] if sample.numel() else b"" for sample in samples]
    values = whole_values(tensor)
    return None if values is None else _sampled_bytes(values[:count])


def row_hashes(batch: Any) -> list[int]:
    """One hash per sample. Trailing zeros are left out, so that padding does not matter."""
    count = shared_length(batch)
    found = [tensor for tensor in all_tensors(batch) if tensor.ndim and tensor.numel()]
    if not count or sum(tensor.numel() for tensor in found) < _SHORTEST_ROW * count:
        return []
    hashers = [xxhash.xxh3_64() for _ in range(min(count, ROWS_PER_BATCH))]
    for tensor in found:
        rows = row_bytes(tensor, len(hashers))
        if rows is None:  # The rest may be labels, which say nothing of which sample it is.
            return []
        for hasher, row in zip(hashers, rows, strict=True):
            hasher.update(row + b"|")
    return [hasher.intdigest() for hasher in hashers]
