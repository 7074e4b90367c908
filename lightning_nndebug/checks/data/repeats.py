"""Hashes of the first batches and their rows."""

from collections.abc import Callable
from itertools import pairwise
from typing import Any
from weakref import ref

import torch
import xxhash
from torch import Tensor
from torch.utils.data import (
    DataLoader,
    DistributedSampler,
    IterableDataset,
    RandomSampler,
    SequentialSampler,
)

from lightning_nndebug.backends.batch import all_tensors, as_bytes, digest, fingerprint
from lightning_nndebug.backends.values import computable, dense_values, is_sparse, whole_values
from lightning_nndebug.checks.data.rules import Repeats, ValidationRows
from lightning_nndebug.core.events import Batch, Evaluation, EvaluationBatch
from lightning_nndebug.core.fit import Fit
from lightning_nndebug.core.probe import Probe
from lightning_nndebug.core.sink import Sample

_HASHED_BATCHES = 100
_ROWS_PER_BATCH = 512
_ELEMENTS_PER_ROW = 4096
_VALIDATION_ROWS = 8192
# Shorter rows, such as a pair of ids, coincide by chance.
_SHORTEST_ROW = 4
_PLAIN_SAMPLERS = (SequentialSampler, RandomSampler, DistributedSampler)


def _row_count(batch: Any) -> int | None:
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


def _row_bytes(tensor: Tensor, count: int) -> list[bytes] | None:
    """What tells each of the first rows from any other. None if they cannot be read."""
    if is_sparse(tensor):
        return _sparse_bytes(tensor, count)
    if tensor.is_nested:
        samples = tensor.detach().unbind()[:count]
        return [_sampled_bytes(sample[None])[0] if sample.numel() else b"" for sample in samples]
    values = whole_values(tensor)
    return None if values is None else _sampled_bytes(values[:count])


def _row_hashes(batch: Any) -> list[int]:
    """One hash per sample. Trailing zeros are left out, so that padding does not matter."""
    count = _row_count(batch)
    found = [tensor for tensor in all_tensors(batch) if tensor.ndim and tensor.numel()]
    if not count or sum(tensor.numel() for tensor in found) < _SHORTEST_ROW * count:
        return []
    hashers = [xxhash.xxh3_64() for _ in range(min(count, _ROWS_PER_BATCH))]
    for tensor in found:
        rows = _row_bytes(tensor, len(hashers))
        if rows is None:  # The rest may be labels, which say nothing of which sample it is.
            return []
        for hasher, row in zip(hashers, rows, strict=True):
            hasher.update(row + b"|")
    return [hasher.intdigest() for hasher in hashers]


def _can_coincide(batch: Any) -> bool:
    """Whether the rows take so few values that two independent samples may be equal."""
    floats = (dense_values(t) for t in all_tensors(batch) if t.is_floating_point() and t.ndim)
    firsts = (values[:64] for values in floats if values is not None and values.numel())
    # On the host, since not every device can sort out the distinct columns.
    found = (computable(rows.reshape(len(rows), -1)[:, :512].cpu()) for rows in firsts)
    return not any(map(_is_varied, found))


def _is_varied(rows: Tensor) -> bool:
    if len(rows.unique()) > 4 * len(rows):
        return True
    # However many columns one-hot rows have, few of them are set.
    return rows.unique(dim=1).shape[1] >= 32 and int(rows.count_nonzero()) >= 8 * len(rows)


def _is_unbatched(loader: Any) -> bool:
    if not isinstance(loader, DataLoader) or isinstance(loader.dataset, IterableDataset):
        return False
    return loader.batch_sampler is None and type(loader.sampler) in _PLAIN_SAMPLERS


class RepeatProbe(Probe):
    """Counts batches that come twice in an epoch, and validation rows that are training rows."""

    makes = Repeats, ValidationRows

    def __init__(self, fit: Fit) -> None:
        super().__init__(fit)
        self.wants_every_batch = True
        self._epoch_batches: set[tuple[int, ...]] = set()
        self._rows: set[int] = set()
        self._first_epoch_rows = 0
        self._previous: Callable[[], Tensor | None] = lambda: None
        self._can_coincide = True
        self._validation: ValidationRows | None = ValidationRows()  # None after the first one.

    def on_batch(self, batch: Batch) -> None:
        data, repeats = batch.data, self.facts[Repeats]
        key: tuple[int, ...] = ()
        if not self.run.epochs:
            self._can_coincide = self._can_coincide and _can_coincide(data)
            hashes = _row_hashes(data)
            self._rows.update(hashes)
            self._first_epoch_rows += len(hashes)
            # The same rows in another order are the same batch.
            if len(set(hashes)) == _row_count(data) and len(hashes) > 1:
                key = tuple(sorted(hashes))
        key = key or tuple(map(digest, all_tensors(data)))
        if key:
            repeats.repeated += key in self._epoch_batches
            self._epoch_batches.add(key)
            self._note_one_item(all_tensors(data)[0])
            self.facts.touch(Repeats)
        repeats.batches += 1
        self.wants_every_batch = repeats.batches < _HASHED_BATCHES

    def _note_one_item(self, tensor: Tensor) -> None:
        # A data set that draws the same rows anew for each item does not mean to. On a device,
        # every batch is a new copy.
        is_held = not tensor.is_cpu or self._previous() is tensor
        self._previous = ref(tensor)
        is_one = len(self._epoch_batches) == 1 and is_held
        self.facts[Repeats].is_one_item = is_one and _is_unbatched(self.fit.loader())

    def end_epoch(self) -> None:
        self._epoch_batches.clear()

    def begin_evaluation_batch(self, batch: EvaluationBatch) -> None:
        rows = self._validation if batch.stage != "test" and self._rows else None
        if rows is not None and rows.validation_rows < _VALIDATION_ROWS:
            hashes = _row_hashes(batch.data)
            rows.validation_rows += len(hashes)
            rows.shared_rows += sum(row in self._rows for row in hashes)

    def end_evaluation(self, evaluation: Evaluation) -> None:
        rows = self._validation
        if rows is None or not rows.validation_rows:
            return
        self._validation = None
        if self._can_coincide:
            rows.duplicate_share = 1 - len(self._rows) / self._first_epoch_rows
        size = self.run.plan.dataset_size
        rows.coverage = min(1.0, self._first_epoch_rows / size) if size else 1.0
        self.facts.put(rows)


class FingerprintProbe(Probe):
    """Puts a hash of the batch into the record, so that two runs' data can be compared."""

    _batch: Any = None

    def begin_sample(self, batch: Batch) -> None:
        self._batch = batch.data

    def show(self, sample: Sample) -> None:
        with torch.no_grad():
            sample.fingerprint, self._batch = fingerprint(self._batch), None

    def close(self) -> None:
        self._batch = None
