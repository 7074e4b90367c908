"""The loss and its targets in the opening steps."""

from collections import Counter
from dataclasses import replace
from math import log

import torch
import torch.nn.functional as F
from torch import Tensor

from lightning_nndebug.backends.batch import all_tensors, row_count, thin
from lightning_nndebug.backends.values import is_dense, whole_values
from lightning_nndebug.checks.loss.exchange import ExchangeProbe as ExchangeProbe
from lightning_nndebug.checks.loss.rules import Baseline, Objective, Targets
from lightning_nndebug.core.criteria import (
    Criterion,
    first_predictions,
    guessing_loss,
    loss_at_zero,
)
from lightning_nndebug.core.events import Batch
from lightning_nndebug.core.fit import Fit
from lightning_nndebug.core.forward import ForwardPass
from lightning_nndebug.core.lineage import Lineage
from lightning_nndebug.core.probe import Interest, Probe

_POOLED_ELEMENTS = 2**14
_POOLED_BATCHES = 100
_WATCH_CONSTANT_STEPS = 2000
_BY_HAND = "mse_loss", "l1_loss"


def only_loss(forward: ForwardPass) -> float | None:
    """The training loss, if there is one and this rank holds its value."""
    loss = whole_values(forward.losses[0]) if len(forward.losses) == 1 else None
    return None if loss is None else loss.item() * forward.loss_factor


def _leaf_values(leaves: list[Tensor], position: int) -> Tensor | None:
    is_there = position < len(leaves) and is_dense(leaves[position])
    return whole_values(leaves[position]) if is_there else None


def main_criterion(forward: ForwardPass, sign: int = 1) -> Criterion | None:
    """The loss function that makes up the training loss, apart from small extra terms."""
    loss = only_loss(forward)
    if loss is None:
        return None
    candidates, by_hand = forward.lineage.criteria, forward.lineage.difference
    if not candidates and by_hand is not None and not by_hand.prediction.is_meta:
        sides = by_hand.prediction.float(), by_hand.target.float()
        candidates = [replace(by_hand, name=n, value=getattr(F, n)(*sides)) for n in _BY_HAND]
    gaps = [(abs(c.value.item() - sign * loss), c) for c in candidates if c.value is not None]
    gap, closest = min(gaps, key=lambda pair: pair[0], default=(0.0, None))
    return closest if gap <= 0.05 * abs(loss) else None


def supervised(forward: ForwardPass) -> list[Criterion]:
    """The loss functions whose targets come from the batch."""
    lineage = forward.lineage
    found = lineage.criteria or [c for c in [lineage.difference] if c is not None]
    return [criterion for criterion in found if criterion.target_leaves]


class ObjectiveProbe(Probe):
    """Finds what the loss is given, the loss of guessing, and whether the targets vary."""

    makes = Objective, Baseline, Targets

    def __init__(self, fit: Fit) -> None:
        super().__init__(fit)
        self._pool: list[Tensor] = []
        self._pure_batches: Counter[float] = Counter()
        self._began_constant = self._is_mixed = False
        self._source: tuple[int, Criterion] | None = None
        self._batches = self._same = 0
        self._squares = 0.0
        self._fits_by_hand: set[bool] = set()
        self._objective, self._targets = self.facts[Objective], self.facts[Targets]
        self.wants_every_batch = True

    @property
    def _seems_constant(self) -> bool:
        """Rare classes look constant at first, so such a verdict stays open to new evidence."""
        return self._targets.same_share == 1 and self.run.age < _WATCH_CONSTANT_STEPS

    @property
    def _traces(self) -> bool:
        """Targets that the step makes, and tasks that take turns, show in no other way."""
        is_seen = self._objective.criterion or self._targets.batches
        return self.traces(is_seen and (self._source is None or self._is_mixed))

    def on_batch(self, batch: Batch) -> None:
        """Ten batches are a rough sample. Targets that come straight from the batch cost little."""
        self._batches += 1
        self.wants_every_batch = self._batches < _POOLED_BATCHES or self._seems_constant
        if self._source is None or self._traces:
            return
        position, criterion = self._source
        leaf, shape = _leaf_values(all_tensors(batch.data), position), criterion.target.shape[1:]
        if leaf is not None and leaf.numel() and leaf.numel() % shape.numel() == 0:
            criterion = replace(criterion, target=leaf.reshape(-1, *shape).to(criterion.target))
            self._pool_targets(criterion)
            if self._targets.batches:
                self._count_targets([criterion])
            if self.in_opening or self._batches % 10 == 0:
                self._estimate_baseline(criterion)

    def interest(self) -> Interest | None:
        reads_batches = self._source is not None and self.wants_every_batch
        is_wanted = self._traces or (self._seems_constant and not reads_batches)
        return Interest(lineage=True) if is_wanted else None

    def end_forward(self, forward: ForwardPass) -> None:
        objective, lineage = self._objective, forward.lineage
        objective.squashed = objective.squashed or lineage.squashed
        objective.broadcast = objective.broadcast or lineage.broadcast
        self._targets.mismatch = self._targets.mismatch or lineage.ends.mismatch
        objective.draws_latent |= lineage.draws_latent
        objective.emphasis = max([objective.emphasis, *(c.emphasis for c in lineage.criteria)])
        self.facts.touch(Objective)
        criterion = main_criterion(forward)
        if criterion is not None and objective.criterion is not None:
            known = objective.criterion, objective.classes
            self._is_mixed |= (criterion.name, criterion.classes) != known
        if self.in_opening and forward.losses and not forward.lineage.criteria:
            # A masked or weighted loss comes near a plain one now and then, by chance.
            self._fits_by_hand.add(criterion is not None)
            self._is_mixed |= len(self._fits_by_hand) > 1
        objective.has_moving_targets |= criterion is not None and criterion.has_moving_target
        # Neither these nor tasks that take turns have one loss of guessing.
        if self._is_mixed or objective.has_moving_targets:
            self.facts[Baseline].loss = self._source = None
            self.facts.measured.discard(Baseline)
        elif criterion is not None and objective.broadcast is None:
            self._describe(criterion, lineage)
        elif self.run.age == 0:
            objective.is_negated = main_criterion(forward, sign=-1) is not None
            self._assume_uniform_guess(forward)
        if criteria := [c for c in supervised(forward) if not self._ranks_candidates(c)]:
            self._count_targets(criteria)

    def _describe(self, criterion: Criterion, lineage: Lineage) -> None:
        objective, target = self._objective, criterion.target
        if objective.criterion is None and not criterion.prediction.is_meta:
            outputs = first_predictions(criterion.prediction)
            over = None if criterion.is_elementwise else 1
            objective.first_output_std = outputs.std(over, correction=0).mean().item()
        objective.ranks_candidates = self._ranks_candidates(criterion) and not target.any()
        self._pool_targets(criterion)
        self._estimate_baseline(criterion)
        objective.reconstructs = target.is_floating_point() and any(
            lineage.leaves[position].numel() == target.numel()
            for position in criterion.target_leaves & criterion.input_leaves
        )
        # A loader of ready-made batches has no batch size, and the target may be flattened.
        samples = self.run.plan.batch_size or row_count(lineage.leaves)
        samples = samples or len(torch.atleast_1d(target))
        objective.is_dense = target.numel() > samples and not objective.reconstructs
        objective.is_rectified = criterion.is_rectified
        self._source = None
        for position in criterion.target_leaves:
            leaf = _leaf_values(lineage.leaves, position)
            if leaf is None or (leaf.is_floating_point() and not target.is_floating_point()):
                continue
            # A hand-written loop moves its batch to the device itself.
            if leaf.flatten().to(target).equal(target.flatten()):
                # Only the prediction's shape is needed, and logits can be large.
                shaped = replace(criterion, prediction=criterion.prediction.to("meta"))
                self._source = position, shaped

    def _ranks_candidates(self, criterion: Criterion) -> bool:
        """Whether no weight belongs to a class, so that the right answer may always come first."""
        if not criterion.has_labels:
            return False
        shapes = (self.fit.shape(p) for p in self.fit.parameters.values())
        return not any(criterion.classes in shape[:2] for shape in shapes if len(shape) > 1)

    def _pool_targets(self, criterion: Criterion) -> None:
        objective, rows = self._objective, criterion.target_rows()
        rows = rows[:: max(1, rows.numel() // _POOLED_ELEMENTS) | 1].cpu()
        is_alike = self._pool and self._pool[0].shape[1:] == rows.shape[1:]
        if objective.criterion != criterion.name or not is_alike:
            self._pool = []
        self._pool = [*self._pool[-_POOLED_BATCHES:], rows]
        objective.criterion, objective.classes = criterion.name, criterion.classes
        objective.terms = max(objective.terms, criterion.terms)

    def _estimate_baseline(self, criterion: Criterion) -> None:
        objective, rows = self._objective, torch.cat(self._pool)
        mean = guessing_loss(criterion, rows, on_new_data=True)
        if objective.ranks_candidates:
            mean = log(objective.classes or 1)
        self.facts[Baseline].loss = mean and mean * objective.terms
        if mean is not None:
            self.facts[Baseline].at_zero = loss_at_zero(criterion, rows) * objective.terms
            self.facts.touch(Baseline)

    def _assume_uniform_guess(self, forward: ForwardPass) -> None:
        """A cross-entropy written by hand shows by starting at the log of the head's width."""
        width = getattr(forward.layer and forward.layer[1], "out_features", 0)
        loss = only_loss(forward) if width > 2 and not forward.lineage.criteria else None
        if loss is not None and abs(loss / log(width) - 1) < 0.05:
            self.facts.put(Baseline(log(width)))

    def _count_targets(self, criteria: list[Criterion]) -> None:
        values = torch.cat([thin(c.counted_targets(), 2**20).float() for c in criteria])
        targets = self._targets
        targets.batches += 1
        self.facts.touch(Targets)
        if not len(values):
            return
        if targets.first_value is None:
            targets.first_value = values[0].item()
        targets.elements += len(values)
        same = int((values == targets.first_value).sum())
        self._began_constant |= targets.batches > 10 and targets.same_share == 1
        targets.is_sorted |= self._began_constant and len(values) >= 8 and same < len(values) / 2
        if len(values) >= 8 and (values == values[0]).all():
            self._pure_batches[values[0].item()] += 1
        pure = self._pure_batches
        targets.is_sorted |= len(pure) > 1 and pure.total() > max(0.6 * targets.batches, 5)
        self._same += same
        self._squares += values.square().sum().item()
        targets.same_share = self._same / targets.elements
        targets.rms = (self._squares / targets.elements) ** 0.5
