"""Hashes of the first batches and their rows."""

from collections.abc import Callable
from typing import Any
from weakref import ref

import torch
from torch import Tensor
from torch.utils.data import (
    DataLoader,
    DistributedSampler,
    IterableDataset,
    RandomSampler,
    SequentialSampler,
)

from lightning_nndebug.backends.batch import all_tensors, digest, fingerprint
from lightning_nndebug.backends.values import computable, dense_values
from lightning_nndebug.checks.data.hashes import row_hashes, shared_length
from lightning_nndebug.checks.data.received import Received
from lightning_nndebug.checks.data.rules import KnownRows, Repeats, ValidationRows
from lightning_nndebug.core.events import Batch, Evaluation, EvaluationBatch
from lightning_nndebug.core.fit import Fit
from lightning_nndebug.core.forward import ForwardPass
from lightning_nndebug.core.probe import Interest, Probe
from lightning_nndebug.core.sink import Sample

_HASHED_BATCHES = 100
_LONGEST_REUSE = 16  # PPO trains on one rollout up to ten times or so.
_VALIDATION_ROWS = 8192
_TRACED_VALIDATION_BATCHES = 3
_PLAIN_SAMPLERS = (SequentialSampler, RandomSampler, DistributedSampler)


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


def _is_own_stream(loader: Any) -> bool:
    is_stream = isinstance(loader, DataLoader) and isinstance(loader.dataset, IterableDataset)
    return is_stream and not loader.num_workers


class RepeatProbe(Probe):
    """Counts batches that come twice in an epoch, and validation rows that are training rows."""

    makes = Repeats, ValidationRows, KnownRows

    def __init__(self, fit: Fit) -> None:
        super().__init__(fit)
        self.wants_every_batch = True
        self._epoch_batches: set[tuple[int, ...]] = set()
        self._known = known = self.facts[KnownRows]
        known.tested = known.in_training = known.in_validation = 0
        self._rows = known.training
        self._latest: tuple[int, ...] = ()
        self._reuses = 0
        self._first_epoch_rows = 0
        self._previous: Callable[[], Tensor | None] = lambda: None
        self._can_coincide = True
        self._validation: ValidationRows | None = ValidationRows()  # None after the first one.
        self._hashes: list[int] = []
        self._sampled: tuple[list[int], int] = [], 0
        self._evaluated = self._sampled
        self._in_training, self._in_validation = Received(), Received()
        self._traced = 0

    def on_batch(self, batch: Batch) -> None:
        data, repeats = batch.data, self.facts[Repeats]
        key: tuple[int, ...] = ()
        if not self.run.epochs:
            self._can_coincide = self._can_coincide and _can_coincide(data)
            hashes = self._hashes = row_hashes(data)
            self._rows.update(hashes)
            self._first_epoch_rows += len(hashes)
            # The same rows in another order are the same batch.
            if len(set(hashes)) == shared_length(data) and len(hashes) > 1:
                key = tuple(sorted(hashes))
        key = key or tuple(map(digest, all_tensors(data)))
        if key:
            first = all_tensors(data)[0]
            # A data set that draws the same rows anew for each item does not mean to. On a device,
            # every batch is a new copy.
            is_held = not first.is_cpu or self._previous() is first
            self._previous = ref(first)
            is_reused = is_held and key == self._latest and _is_own_stream(self.fit.loader())
            self._reuses = self._reuses + 1 if is_reused else 0
            if self._reuses == _LONGEST_REUSE:
                repeats.repeated += self._reuses
            elif not 0 < self._reuses < _LONGEST_REUSE:
                repeats.repeated += key in self._epoch_batches
            self._epoch_batches.add(key)
            self._latest = key
            is_one = len(self._epoch_batches) == 1 and is_held
            repeats.is_one_item = is_one and _is_unbatched(self.fit.loader())
            self.facts.touch(Repeats)
        repeats.batches += 1
        self.wants_every_batch = repeats.batches < _HASHED_BATCHES

    def begin_sample(self, batch: Batch) -> None:
        if self.in_opening:
            is_hashed = not self.run.epochs and self.wants_every_batch
            hashes = self._hashes if is_hashed else row_hashes(batch.data)
            self._sampled = hashes, shared_length(batch.data) or 0

    def interest(self) -> Interest | None:
        is_wanted = (
            self.traces(self._in_training.is_masked)
            and self._sampled[0]
            and self._validation is not None
        )
        return Interest(lineage=True) if is_wanted else None

    def end_forward(self, forward: ForwardPass) -> None:
        self._in_training.add(forward.lineage, *self._sampled)

    def end_epoch(self) -> None:
        if len(self._epoch_batches) == 1 and 0 < self._reuses < _LONGEST_REUSE:
            self.facts[Repeats].repeated += self._reuses
            self.facts.touch(Repeats)
        self._epoch_batches.clear()
        self._latest, self._reuses = (), 0

    def begin_evaluation_batch(self, batch: EvaluationBatch) -> None:
        known = self._known
        if batch.stage == "test" and self._rows and known.tested < _VALIDATION_ROWS:
            hashes = row_hashes(batch.data)
            known.tested += len(hashes)
            known.in_training += sum(row in known.training for row in hashes)
            known.in_validation += sum(row in known.validation for row in hashes)
            self.facts.touch(KnownRows)

    def evaluation_interest(self, batch: EvaluationBatch) -> Interest | None:
        rows = self._validation if self.fit.trains and self._rows else None
        if rows is None or rows.validation_rows >= _VALIDATION_ROWS:
            return None
        hashes = row_hashes(batch.data)
        rows.validation_rows += len(hashes)
        self._known.validation.update(hashes)
        rows.shared_rows += sum(row in self._rows for row in hashes)
        # The step may cut the split itself. A run without shared rows is never traced.
        if self._in_training.rows.isdisjoint(hashes) or self._traced >= _TRACED_VALIDATION_BATCHES:
            return None
        self._traced += 1
        self._evaluated = hashes, shared_length(batch.data) or 0
        return Interest(lineage=True)

    def end_evaluation_forward(self, forward: ForwardPass, batch: EvaluationBatch) -> None:
        self._in_validation.add(forward.lineage, *self._evaluated)

    def end_evaluation(self, evaluation: Evaluation) -> None:
        rows = self._validation
        if rows is None or not rows.validation_rows:
            return
        self._validation = None
        if self._traced:
            rows.are_received = self._in_validation.repeats(self._in_training)
        self._in_training, self._in_validation = Received(), Received()
        if self._can_coincide:
            rows.duplicate_share = 1 - len(self._rows) / self._first_epoch_rows
        size = self.run.plan.dataset_size
        rows.coverage = min(1.0, self._first_epoch_rows / size) if size else 1.0
        self.facts.put(rows)
        if rows.are_received is False:  # The step cuts the splits itself.
            self._known.by_chance = 1.0

    def finish(self) -> None:
        if self._can_coincide and self._first_epoch_rows:
            self._known.by_chance += 2 * (1 - len(self._rows) / self._first_epoch_rows)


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
