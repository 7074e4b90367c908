"""Whether the ranks hold equal copies of the model's tensors, and get batches of their own."""

import random
from collections import Counter, defaultdict
from collections.abc import Hashable
from math import isfinite
from typing import Any, NamedTuple

import numpy as np
import torch
import xxhash
from torch import Tensor
from torch.nn.parameter import is_lazy

from lightning_nndebug.backends.batch import digest, fingerprint, row_count
from lightning_nndebug.backends.buffers import named_buffers
from lightning_nndebug.backends.distributed import Distributed, Part
from lightning_nndebug.checks.ranks.batches import BatchHashes, RankBatches
from lightning_nndebug.checks.ranks.rules import Copies, Difference, Replicas
from lightning_nndebug.core.cadence import OPENING_STEPS, Thinning, replica_hashes
from lightning_nndebug.core.events import Batch, Update
from lightning_nndebug.core.fit import Fit
from lightning_nndebug.core.probe import Probe
from lightning_nndebug.names import owner

Held = dict[str, tuple[Part, Tensor]]
_MOST_BATCHES = 32
_AGES = (2, OPENING_STEPS - 1)
# Fewer label tensors than this may be equal on two ranks by chance.
_BATCHES_FOR_A_PART = 8
_GAPS_FOR_NOISE = 3
_WORKERS = "the loader's workers"


def find_difference(
    step: int, hashes: list[dict[str, tuple[Hashable, int]]]
) -> tuple[int, Difference | None]:
    """From each rank's part and hash per name: how many tensors have copies, and which differ."""
    holders: dict[tuple[str, Hashable], dict[int, int]] = defaultdict(dict)
    for rank, found in enumerate(hashes):
        for name, (part, hashed) in found.items():
            holders[name, part][rank] = hashed
    copied = {name for (name, _), by_rank in holders.items() if len(by_rank) > 1}
    names: dict[str, None] = {}
    ranks, references = set(), []
    for (name, _), by_rank in holders.items():
        usual = Counter(by_rank.values()).most_common(1)[0][0]
        if odd := [rank for rank, hashed in by_rank.items() if hashed != usual]:
            names[name] = None
            ranks.update(odd)
            references.append(next(rank for rank in by_rank if rank not in odd))
    if not names:
        return len(copied), None
    return len(copied), Difference(step, list(names), sorted(ranks), references[0], len(copied))


class RankProbe(Probe):
    """A probe that needs several ranks."""

    def __init__(self, fit: Fit) -> None:
        super().__init__(fit)
        assert isinstance(fit.backend, Distributed)
        self.backend = fit.backend

    def compare(self, held: Held) -> tuple[int, Difference | None]:
        """A collective, in which only hashes travel."""
        hashes = {
            name: (part.key, digest(value))
            for name, (part, value) in held.items()
            if part.copies > 1 and not self.run.ignores(name)
        }
        return find_difference(self.run.step, self.backend.all_gather(hashes))

    def weights(self) -> Held:
        parameters = self.fit.parameters.items()
        return {name: self.backend.working_copy(p) for name, p in parameters if not is_lazy(p)}

    def buffers(self) -> Held:
        buffers = named_buffers(self.fit.modules)
        return {name: self.backend.working_copy(buffer) for name, buffer in buffers}

    def is_statistic(self, buffer: str) -> bool:
        return hasattr(self.fit.modules[owner(buffer)], "running_mean")


class ReplicaProbe(RankProbe):
    """Hashes every element, so its spacing widens with the run unless the user chose one."""

    makes = (Replicas,)

    def __init__(self, fit: Fit, thins: bool = True) -> None:
        super().__init__(fit)
        self._spacing = replica_hashes() if thins else Thinning(0.0)
        self._replicas = self.facts[Replicas]
        self._is_due = False
        self._replicas.broadcasts_buffers = self.backend.broadcasts_buffers

    def begin_sample(self, batch: Batch) -> None:
        self._is_due = self._spacing.admits(self.run.age)
        if self.run.age == 0:
            # An earlier fit of this model may have left each rank its own statistics.
            fixed = {n: held for n, held in self.buffers().items() if not self.is_statistic(n)}
            self._replicas.first_buffers = self.compare(fixed)[1]

    def before_update(self, update: Update) -> None:
        if not self._is_due:
            return
        backend, gradients = self.backend, {}
        for name in update.norms:
            parameter = self.fit.parameters[name]
            if backend.is_left_out(parameter):
                self._replicas.left_out.add(name)
            part = backend.gradient_part(parameter)
            if part.copies > 1 and (gradient := backend.local_gradient(parameter)) is not None:
                gradients[name] = part, gradient
        # The bits of a NaN may differ.
        if isfinite(update.step.norm):
            self._note(self._replicas.gradients, gradients)
        self.finish()

    def finish(self) -> None:
        self._note(self._replicas.weights, self.weights())
        buffers = self.buffers()
        self._replicas.statistics.update(filter(self.is_statistic, buffers))
        self._replicas.buffers = self.compare(buffers)[1] or self._replicas.buffers
        self.facts.touch(Replicas)

    def _note(self, copies: Copies, held: Held) -> None:
        if copies.difference is None:
            count, copies.difference = self.compare(held)
            copies.count = max(copies.count, count)
            if copies.difference is None:
                copies.equal_at = self.run.step


def _random_states() -> dict[str, int]:
    numpy_state: Any = np.random.get_state()
    return {
        "torch": digest(torch.get_rng_state()),
        "NumPy": xxhash.xxh3_64_intdigest(numpy_state[1].tobytes(), seed=numpy_state[2]),
        "Python's random": hash(random.getstate()[1]),
    }


class _Report(NamedTuple):
    """One rank's opening batches.

    Attributes:
        batches: A hash of each.
        parts: The hashes of each tensor that keeps its shape and changes with every batch.
        noise: The state of each generator that the loader draws from.
    """

    replica: int
    rows: int | None
    batches: tuple[str | None, ...]
    parts: dict[str, Hashable]
    noise: dict[str, Hashable]


def _alike(reports: list[_Report], keys: list[Hashable]) -> list[int]:
    """The first ranks that should have batches of their own and yet share a key."""
    groups: dict[Hashable, dict[int, int]] = defaultdict(dict)
    for rank, (report, key) in enumerate(zip(reports, keys, strict=True)):
        if key is not None:
            groups[key].setdefault(report.replica, rank)
    return next((list(group.values()) for group in groups.values() if len(group) > 1), [])


def _mismatched_ranks(reports: list[_Report]) -> list[int]:
    first: dict[int, int] = {}
    for rank, report in enumerate(reports):
        partner = first.setdefault(report.replica, rank)
        if reports[partner].batches != report.batches:
            return [partner, rank]
    return []


class RankBatchProbe(RankProbe):
    """Hashes the opening batches, and sees which generators move between two steps."""

    makes = BatchHashes, RankBatches
    wants_every_batch = True

    def __init__(self, fit: Fit) -> None:
        super().__init__(fit)
        self._batches: list[str | None] = []
        self._parts: dict[str, list[tuple[torch.Size | None, str | None]]] = defaultdict(list)
        self._seen = self._most_rows = self._first_window = self._gaps = 0
        self._first_states: dict[str, int] = {}
        self._after_step: tuple[int, dict[str, int]] | None = None
        self._moved: Counter[str] = Counter()

    def on_batch(self, batch: Batch) -> None:
        self._seen += 1
        self.wants_every_batch = self.in_opening
        if len(self._batches) < _MOST_BATCHES:
            self._batches.append(fingerprint(batch.data))
            self._most_rows = max(self._most_rows, row_count(batch.data) or 0)
            for path, tensor in batch.tensors.items():
                shape = None if tensor.is_nested else tensor.shape
                self._parts[path].append((shape, fingerprint(tensor)))

    def begin_sample(self, batch: Batch) -> None:
        if not self.in_opening:
            return
        states = _random_states()
        self._first_states = self._first_states or states
        # A new epoch draws a seed, whether or not the data set uses noise.
        if self._after_step is not None and self._after_step[0] == self.run.epochs:
            self._gaps += 1
            self._moved.update(name for name in states if states[name] != self._after_step[1][name])
        if self.run.age in _AGES:
            self._exchange()

    def end_sample(self) -> None:
        self._first_window = self._first_window or self._seen
        if self.in_opening:
            self._after_step = self.run.epochs, _random_states()

    def finish(self) -> None:
        if self.in_opening:
            self._exchange()

    def _report(self) -> _Report:
        parts: dict[str, Hashable] = {
            path: tuple(seen)
            for path, seen in self._parts.items()
            if len(set(seen)) >= _BATCHES_FOR_A_PART and len({shape for shape, _ in seen}) <= 2
        }
        noise: dict[str, Hashable] = {
            name: self._first_states[name]
            for name, moves in self._moved.items()
            if moves == self._gaps >= _GAPS_FOR_NOISE
        }
        loader = self.fit.loader()
        has_own_seeds = any(getattr(loader, key, None) for key in ("worker_init_fn", "generator"))
        if getattr(loader, "num_workers", 0) and not has_own_seeds:
            noise[_WORKERS] = self._first_states.get("torch")
        rows = self.run.plan.batch_size or self._most_rows or None
        return _Report(self.backend.replica, rows, tuple(self._batches), parts, noise)

    def _exchange(self) -> None:
        reports = self.backend.all_gather(self._report())
        own = reports[self.backend.rank]
        rows = {report.replica: report.rows for report in reports}
        batches = RankBatches(
            rows=[count for count in rows.values() if count] if all(rows.values()) else [],
            accumulation=self.fit.accumulation or self._first_window or 1,
            loss_factor=self.fit.loss_factor,
            configured=self.backend.configured_batch,
            batches_per_epoch=self.fit.batches_per_epoch(),
        )
        for source in reports[0].noise:
            if _alike(reports, [report.noise.get(source) for report in reports]):
                batches.same_noise = source
        self.facts.put(batches)
        equal = _alike(reports, [r.batches if any(r.batches) else None for r in reports])
        hashes = BatchHashes(len(own.batches), equal, None, _mismatched_ranks(reports))
        for path in reports[0].parts:
            if not hashes.equal_ranks:
                hashes.equal_ranks = _alike(reports, [r.parts.get(path) for r in reports])
                hashes.equal_part = f"batch{path}" if hashes.equal_ranks else None
        if any(own.batches):
            self.facts.put(hashes)
