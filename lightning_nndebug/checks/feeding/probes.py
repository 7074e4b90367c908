"""Compares the openings of the first epochs, and looks at the data set behind them."""

from collections.abc import Callable, Iterator, Mapping, Sized
from itertools import islice, pairwise
from typing import Any
from weakref import ref

import numpy as np
from torch import Tensor, nn
from torch.utils.data import DataLoader, Dataset, IterableDataset
from torch.utils.data.dataloader import default_collate

from lightning_nndebug.backends.batch import fingerprint, row_count, tensors, thin
from lightning_nndebug.backends.source import calling_line
from lightning_nndebug.backends.values import is_dense
from lightning_nndebug.checks.feeding.alignment import AlignmentProbe as AlignmentProbe
from lightning_nndebug.checks.feeding.marks import mark_of
from lightning_nndebug.checks.feeding.resuming import ResumptionProbe as ResumptionProbe
from lightning_nndebug.checks.feeding.rules import Feeding
from lightning_nndebug.checks.feeding.workers import unseeded_draw
from lightning_nndebug.core.events import Batch
from lightning_nndebug.core.fit import Fit
from lightning_nndebug.core.forward import ForwardPass
from lightning_nndebug.core.probe import Interest, Probe

_EPOCHS = _STEPS = 3
_FEWEST_BATCHES = 4  # With fewer, an epoch may open with the same batch by chance.
_DEEPEST, _MOST_ARRAYS, _VALUES_READ, _FEWEST_VALUES = 4, 16, 1024, 16
_RESEMBLES = 0.5  # A correlation. What is drawn or shuffled anew has none.
_DRAWS = "rand", "randn", "rand_like", "randn_like", "randint", "randperm"


def _arrays(value: Any, path: str, depth: int = 0) -> Iterator[tuple[str, np.ndarray]]:
    """A sample of each. It reads attributes only, so none of the user's code runs."""
    if type(value) is Tensor and is_dense(value) and not (value.is_meta or value.is_complex()):
        yield path, thin(value.detach(), _VALUES_READ).cpu().double().numpy().copy()
    elif type(value) is np.ndarray and value.dtype.kind in "fiu":
        yield path, value.flat[:: value.size // _VALUES_READ | 1].astype(float)
    elif depth < _DEEPEST:
        parts: Any = ()
        if type(value) in (list, tuple):
            parts = ((f"[{n}]", item) for n, item in enumerate(value[:2]))
        elif type(value) is dict:
            parts = ((f"[{key!r}]", item) for key, item in islice(value.items(), _DEEPEST))
        elif (isinstance(value, Dataset) or not depth) and not isinstance(value, nn.Module):
            parts = ((f".{key}", item) for key, item in getattr(value, "__dict__", {}).items())
        for step, item in parts:
            yield from _arrays(item, path + step, depth + 1)


def _has_drifted(before: np.ndarray, after: np.ndarray) -> bool:
    """By the values that have changed. In a buffer or a cache, those are new ones."""
    if before.shape != after.shape:
        return False
    with np.errstate(all="ignore"):
        changed = np.abs(after - before) > 0
        if changed.sum() < _FEWEST_VALUES:
            return False
        likeness = np.corrcoef(before[changed], after[changed])[0, 1]
    # Among few possible values, those that differ go against each other by themselves.
    is_varied = len(np.unique(before[changed])) >= _FEWEST_VALUES
    return (abs(likeness) if is_varied else likeness) > _RESEMBLES


def _shuffler(loader: DataLoader[Any]) -> str | None:
    for part in (loader.sampler, loader.batch_sampler, loader.dataset):
        options: Mapping[str, Any] = getattr(part, "__dict__", {})
        is_random = "Random" in type(part).__name__ and not isinstance(part, Dataset)
        is_in_charge = isinstance(part, IterableDataset) or not isinstance(part, Dataset)
        if is_random or (options.get("shuffle") is True and is_in_charge):
            return type(part).__name__
    return None


class FeedingProbe(Probe):
    makes = (Feeding,)
    has_cadence = False

    def __init__(self, fit: Fit) -> None:
        super().__init__(fit)
        self._seen = self.facts[Feeding]
        self._openings: list[str | None] = []
        self._marks_vary = False
        self._stored: list[dict[str, np.ndarray]] = []
        self._owner: Callable[[], object] = lambda: None
        self._draws: list[tuple[str, str | None]] = []
        self._generator_state: bytes | None = None

    def _loader(self) -> DataLoader[Any] | None:
        loader = self.fit.loader()
        return loader if isinstance(loader, DataLoader) else None

    def begin_epoch(self, batch: Batch) -> None:
        if (loader := self._loader()) is None or self.run.epochs >= _EPOCHS or batch.index:
            return
        self._openings.append(mark_of(batch))
        if loader.num_workers:
            self._read_workers(loader)
        is_long = self.run.age >= _FEWEST_BATCHES * self.run.epochs
        if is_long and self._marks_vary and self._openings == self._openings[:1] * _EPOCHS:
            self._seen.same_order = _shuffler(loader)
        owner = loader.dataset if isinstance(loader.dataset, Dataset) else loader
        if self._owner() is not owner:  # Data that is made anew has not been changed.
            self._owner, self._stored = ref(owner), []
        if not isinstance(loader.dataset, IterableDataset):
            self._stored.append(dict(islice(_arrays(loader.dataset, "dataset"), _MOST_ARRAYS)))
        if len(self._stored) == _EPOCHS:
            stored, self._stored = self._stored, []
            for name in (name for name in stored[0] if all(name in each for each in stored)):
                course = [each[name] for each in stored]
                if all(_has_drifted(*pair) for pair in pairwise(course)):
                    self._seen.changing = name, float(course[0].std()), float(course[-1].std())
        self.facts.touch(Feeding)

    def _read_workers(self, loader: DataLoader[Any]) -> None:
        """A lone worker repeats itself if each epoch starts it anew from the same state."""
        is_first = len(self._openings) == 1
        if not (is_first or self._generator_state) or (draw := unseeded_draw(loader)) is None:
            return
        if loader.num_workers > 1 or draw.state() == self._generator_state:
            self._seen.copied_generator = draw.path, loader.num_workers, draw.is_certain
        elif not loader.persistent_workers:
            self._generator_state = draw.state()

    def begin_sample(self, batch: Batch) -> None:
        loader, plan, rows = self._loader(), self.run.plan, row_count(batch.data)
        # Episodes may have the same labels in every batch, and a dummy loader the same values.
        if self._openings and not self._marks_vary:
            self._marks_vary = batch.index > 0 and mark_of(batch) != self._openings[0]
        is_users = loader is not None and loader.collate_fn is not default_collate
        is_last = batch.index + 1 >= (self.fit.batches_per_epoch() or 0)
        # Packing makes fewer rows too, but has no one label for each.
        is_labelled = any(tensor.ndim == 1 for tensor in tensors(batch.data))
        if is_users and is_labelled and rows and rows > 1 and plan.batch_size and not is_last:
            self._seen.sizes.append(rows)
        self.facts.touch(Feeding)

    def interest(self) -> Interest | None:
        return Interest(functions=_DRAWS) if len(self._draws) == self.run.age < _STEPS else None

    def on_function(
        self, forward: ForwardPass, name: str, args: Any, kwargs: Any, result: Any
    ) -> None:
        is_telling = result.numel() >= _FEWEST_VALUES and kwargs.get("generator") is None
        if not is_telling or len(self._draws) != self.run.age or result.is_meta:
            return
        values = thin(result, _VALUES_READ)
        if values.ne(values[0]).any():
            self._draws.append((calling_line(), fingerprint(result)))
            if len(self._draws) == _STEPS and len(set(self._draws)) == 1:
                self._seen.same_noise = self._draws[0][0]

    def finish(self) -> None:
        loader = self._loader()
        data = loader.dataset if self.run.age == 0 and loader is not None else None
        if loader is not None and isinstance(data, Sized) and len(loader) == 0:
            self._seen.too_few = len(data), loader.batch_size
            self.facts.touch(Feeding)
