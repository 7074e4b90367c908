"""What is kept of an evaluation, and each score as it should be and as slips would make it."""

from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from lightning_nndebug.checks.scores.conventions import (
    AVERAGES,
    KINDS,
    OF_COUNTS,
    SWAPPED,
    scores,
    two_classes,
)

BATCH_MEAN, LAST_BATCH, OTHER_CUT, EARLIER = "batch mean", "last batch", "other cut", "earlier"
SWAP, FLATTENED, DIVISOR, OWN_RANK, HARD = "swap", "flattened", "divisor", "own rank", "hard"
SOME_BATCHES, SMOOTHED, UNDIVIDED = "some batches", "smoothed", "undivided"
_MOST_BATCHES = 4096
_STRIDES, _DECAYS = (5, 10, 20, 50, 100), np.array([0.5, 0.7, 0.8, 0.9, 0.95, 0.98, 0.99])
_MISTAKEN_FOR = {"RMSE": "MSE", "MSE": "RMSE", "MAE": "MSE", "IoU": "Dice", "Dice": "IoU"}


def _added(one: dict[Any, Any], other: dict[Any, Any]) -> dict[Any, Any]:
    return {key: one.get(key, 0) + other.get(key, 0) for key in one | other}


@dataclass
class Sums:
    """Of some batches. Each table goes by the names in ``KINDS``.

    Attributes:
        widest: The rows of the largest batch.
        by_batch: By that name and a score, the batches' own values, added up with and without
            their sizes.
        accuracies: The rows and the accuracy of each batch, unless there are very many.
    """

    is_multilabel: bool = False
    rows: int = 0
    batches: int = 0
    widest: int = 0
    whole: dict[str, np.ndarray] = field(default_factory=dict)
    last: dict[str, np.ndarray] = field(default_factory=dict)
    by_batch: dict[tuple[str, str], np.ndarray] = field(default_factory=dict)
    accuracies: list[tuple[int, float]] = field(default_factory=list)

    @classmethod
    def of(cls, sums: dict[str, np.ndarray], rows: list[int], is_multilabel: bool) -> "Sums":
        """From sums with the batches along their first axis."""
        found = cls(is_multilabel, sum(rows), len(rows), max(rows))
        for name, values in sums.items():
            found.whole[name], found.last[name] = values.sum(0), values[-1]
            for kind in KINDS.get(name, ()):
                each = scores(kind, values, is_multilabel)
                with np.errstate(all="ignore"):
                    found.by_batch[name, kind] = np.stack([rows @ each, each.sum(0)])
                if (name, kind) == ("counts", "accuracy"):
                    found.accuracies = list(zip(rows, each[:, 0].tolist(), strict=True))
        return found

    def fits(self, other: "Sums") -> bool:
        return {k: v.shape for k, v in self.whole.items()} == {
            k: v.shape for k, v in other.whole.items()
        }

    def __add__(self, later: "Sums") -> "Sums":
        return Sums(
            later.is_multilabel,
            self.rows + later.rows,
            self.batches + later.batches,
            max(self.widest, later.widest),
            _added(self.whole, later.whole),
            later.last,
            _added(self.by_batch, later.by_batch),
            (self.accuracies + later.accuracies) * (self.batches + later.batches <= _MOST_BATCHES),
        )

    def score(self, name: str, kind: str) -> np.ndarray:
        return scores(kind, self.whole[name], self.is_multilabel)

    def batch_means(self, name: str, kind: str) -> list[np.ndarray]:
        return list(self.by_batch[name, kind] / np.array([[self.rows], [self.batches]]))


def _of_some_batches(accuracies: list[tuple[int, float]]) -> dict[str, list[np.ndarray]]:
    """What a meter shows that skips batches, or forgets the earlier ones."""
    rows, values = np.array(accuracies).T
    parts = [slice(1), slice(-1), *(slice(n, None, k) for k in _STRIDES for n in (0, k - 1))]
    means = [np.average(values[part], weights=rows[part]) for part in parts if len(rows[part])]
    ages = np.arange(len(values))[::-1]
    from_zero, left = (1 - _DECAYS) * (_DECAYS[:, None] ** ages @ values), _DECAYS ** len(values)
    smoothed = from_zero, from_zero + left * values[0], from_zero / (1 - left)
    return {
        SOME_BATCHES: list(np.array(means)[:, None]),
        SMOOTHED: list(np.hstack(smoothed)[:, None]),
    }


class Reading(NamedTuple):
    """One score.

    Attributes:
        whole: A value for each convention.
        fair: Further values that are right, such as those at other thresholds.
        slips: What each slip would give, in the order of the conventions.
    """

    whole: np.ndarray
    fair: list[np.ndarray]
    slips: dict[str, list[np.ndarray]]


@dataclass
class Recount:
    """What we make of one loader's outputs and targets, on all ranks.

    Attributes:
        is_dense: Whether a row has many targets, as a mask has.
        is_sure: Whether the loss function got these outputs, and the model makes no others.
        is_only: Whether the step has no other predictions that it may score.
        is_partial: Whether the step has other targets too, which it may score.
        is_read_plainly: Whether Python took that function's plain mean, and no other loss.
        averaged: The names that the step logs, and the loop adds up.
        own: The sums of this rank alone, if there are others.
        earlier: Those of all evaluations before this one, with and without the sanity check.
        ranked: The scores that take all rows at once, if those could be kept.
        divisors: Counts that a mean may have been divided by in error.
    """

    sums: Sums
    is_dense: bool = False
    is_sure: bool = False
    is_only: bool = False
    is_partial: bool = False
    is_read_plainly: bool = False
    averaged: frozenset[str] = frozenset()
    own: Sums | None = None
    earlier: list[Sums] = field(default_factory=list)
    ranked: dict[str, Reading] = field(default_factory=dict)
    divisors: tuple[int, ...] = ()
    confusion: np.ndarray | None = None
    loss_kind: str = "loss"

    @property
    def are_logits(self) -> bool:
        return bool(self.sums.whole.get("outside", 1))

    def reading(self, kind: str) -> Reading | None:
        sums, other = self.sums, _MISTAKEN_FOR.get(kind)  # A loss may be any of the errors.
        kind = self.loss_kind if kind == "loss" else kind
        names = [name for name in KINDS if kind in KINDS[name] and name in sums.whole]
        if not names:
            return self.ranked.get(kind)
        name, *others = names if self.are_logits else names[::-1]
        whole, means = sums.score(name, kind), sums.batch_means(name, kind)
        by_rows, plain = sums.by_batch[name, kind]
        counts = sums.batches - 1, sums.batches + 1, sums.rows, *self.divisors
        slips = {
            BATCH_MEAN: means,
            EARLIER: [v for old in self.earlier for v in self._all(old + sums, name, kind)],
            OTHER_CUT: [v for cut in others for v in self._all(sums, cut, kind)],
            OWN_RANK: self._all(self.own, name, kind) if self.own else [],
            SWAP: [scores(kind, swapped, sums.is_multilabel) for swapped in self._swapped(name)],
            LAST_BATCH: [scores(kind, sums.last[name], sums.is_multilabel)[:1]],
            DIVISOR: [plain[:1] / count for count in counts if count > 1]
            + [by_rows[:1] / count for count in (sums.batches * sums.widest, *self.divisors)],
        }
        if sums.batches > 1:
            slips[UNDIVIDED] = [plain[:1]]
        if sums.is_multilabel and kind in OF_COUNTS:
            flat = scores(kind, two_classes(sums.whole[name].sum(0, keepdims=True)))
            slips[FLATTENED] = [np.roll(flat, -1)[:1], flat[:AVERAGES]]
        if (name, kind) == ("counts", "accuracy") and len(sums.accuracies) > 1 and not self.own:
            slips |= _of_some_batches(sums.accuracies)
        if other is not None:
            slips[other] = self._all(sums, name, other)
        if kind == "perplexity":
            return Reading(whole, list(np.exp(sums.batch_means(name, "loss")[:1])), slips)
        is_mean = kind in ("loss", "MSE", "MAE", "MAPE") or (self.is_dense and kind in OF_COUNTS)
        ranked = self.ranked.get(kind)
        return Reading(whole, means[: int(is_mean)] + (ranked.fair if ranked else []), slips)

    @staticmethod
    def _all(sums: Sums, name: str, kind: str) -> list[np.ndarray]:
        return [sums.score(name, kind), *sums.batch_means(name, kind)]

    def _swapped(self, name: str) -> list[np.ndarray]:
        order = SWAPPED.get(name.partition(" ")[0])
        return [] if order is None else [self.sums.whole[name][..., order]]
