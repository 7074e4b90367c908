"""Whether the ranks get different batches and different noise, and how many samples in all."""

import random
from collections import Counter, defaultdict
from collections.abc import Hashable
from typing import Any, NamedTuple

import numpy as np
import torch
import xxhash

from lightning_nndebug.backends.batch import digest, fingerprint, of_any_layout, row_count
from lightning_nndebug.backends.distributed import Distributed
from lightning_nndebug.core.cadence import OPENING_STEPS
from lightning_nndebug.core.fit import Fit
from lightning_nndebug.facts.ranks import Feeding
from lightning_nndebug.measure.ranks import RankProbe

_MOST_BATCHES = 32
_AGES = (2, OPENING_STEPS - 1)
# Fewer label tensors than this may be equal on two ranks by chance.
_BATCHES_FOR_A_PART = 8
_GAPS_FOR_NOISE = 3
_WORKERS = "the loader's workers"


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


def _strangers(reports: list[_Report]) -> list[int]:
    first: dict[int, int] = {}
    for rank, report in enumerate(reports):
        partner = first.setdefault(report.replica, rank)
        if reports[partner].batches != report.batches:
            return [partner, rank]
    return []


class FeedingProbe(RankProbe):
    """Hashes the opening batches, and sees which generators move between two steps."""

    topics = ("rank_batches", "rank_feeding")

    def __init__(self, fit: Fit, backend: Distributed) -> None:
        super().__init__(fit, backend)
        self.wants_every_batch = True
        self._batches: list[str | None] = []
        self._parts: dict[str, list[tuple[torch.Size | None, str | None]]] = defaultdict(list)
        self._rows: list[int] = []
        self._seen = self._first_window = self._gaps = 0
        self._first_states: dict[str, int] = {}
        self._after_step: tuple[int, dict[str, int]] | None = None
        self._moved: Counter[str] = Counter()
        self.history.unmeasured["rank_batches"] = "the batches hold no tensors"

    def each_batch(self, batch: Any) -> None:
        self._seen += 1
        self.wants_every_batch = self.in_opening
        if len(self._batches) < _MOST_BATCHES:
            self._batches.append(fingerprint(batch))
            self._rows.append(row_count(batch) or 0)
            for path, tensor in of_any_layout(batch):
                shape = None if tensor.is_nested else tensor.shape
                self._parts[path].append((shape, fingerprint(tensor)))

    def begin_sample(self, batch: Any) -> None:
        if not self.in_opening:
            return
        states = _random_states()
        self._first_states = self._first_states or states
        # A new epoch draws a seed, whether or not the data set uses noise.
        if self._after_step is not None and self._after_step[0] == self.history.epochs:
            self._gaps += 1
            self._moved.update(name for name in states if states[name] != self._after_step[1][name])
        if self.history.age in _AGES:
            self._exchange()

    def end_sample(self) -> None:
        self._first_window = self._first_window or self._seen
        if self.in_opening:
            self._after_step = self.history.epochs, _random_states()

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
        has_own_seeds = getattr(loader, "worker_init_fn", None) or getattr(
            loader, "generator", None
        )
        if getattr(loader, "num_workers", 0) and not has_own_seeds:
            noise[_WORKERS] = self._first_states.get("torch")
        rows = self.history.plan.batch_size or max(self._rows, default=0) or None
        return _Report(self.backend.replica, rows, tuple(self._batches), parts, noise)

    def _exchange(self) -> None:
        reports = self.backend.all_gather(self._report())
        own = reports[self.backend.rank]
        rows = {report.replica: report.rows for report in reports}
        feeding = self.ranks.feeding = Feeding(
            batches=len(own.batches),
            twins=_alike(reports, [r.batches if any(r.batches) else None for r in reports]),
            strangers=_strangers(reports),
            rows=[count for count in rows.values() if count] if all(rows.values()) else [],
            accumulation=self.fit.accumulation or self._first_window or 1,
            loss_factor=self.fit.loss_factor,
            configured=self.backend.configured_batch,
            batches_per_epoch=self.fit.batches_per_epoch(),
        )
        for path in reports[0].parts:
            if not feeding.twins:
                feeding.twins = _alike(reports, [report.parts.get(path) for report in reports])
                feeding.twin_part = f"batch{path}" if feeding.twins else None
        for source in reports[0].noise:
            if _alike(reports, [report.noise.get(source) for report in reports]):
                feeding.same_noise = source
        self.history.touch("rank_feeding")
        if any(own.batches):
            self.history.touch("rank_batches")
