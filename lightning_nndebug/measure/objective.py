"""The loss and its targets in the opening steps."""

from math import log

import torch
from torch import Tensor
from torch.nn.parameter import is_lazy

from lightning_nndebug.fit import Fit
from lightning_nndebug.measure.batch import thin
from lightning_nndebug.measure.criteria import Criterion, explaining, guessing_loss
from lightning_nndebug.measure.forward import ForwardPass
from lightning_nndebug.measure.probe import Interest, Probe

_POOLED_ELEMENTS = 2**16
_WATCH_CONSTANT_STEPS = 2000


def main_criterion(forward: ForwardPass) -> Criterion | None:
    """The loss function that the training loss consists of, if there is one."""
    if len(forward.losses) != 1:
        return None
    loss = forward.losses[0].item() * forward.loss_factor
    return explaining(forward.lineage.criteria, forward.lineage.difference, loss)


def supervised(forward: ForwardPass) -> list[Criterion]:
    """The loss functions whose targets come from the batch."""
    lineage = forward.lineage
    found = lineage.criteria or [c for c in [lineage.difference] if c is not None]
    return [criterion for criterion in found if criterion.target_leaves]


class ObjectiveProbe(Probe):
    """Finds what the loss is given, the loss of guessing, and whether the targets vary."""

    topics = ("objective", "baseline", "targets")

    def __init__(self, fit: Fit) -> None:
        super().__init__(fit)
        self._pool: list[Tensor] = []
        self._same = 0
        self._squares = 0.0

    def interest(self) -> Interest | None:
        # Rare classes look constant at first, so such a verdict stays open to new evidence.
        constant = self.history.targets.same_share == 1 and self.history.age < _WATCH_CONSTANT_STEPS
        return Interest(lineage=True) if self.in_opening or constant else None

    def end_forward(self, forward: ForwardPass) -> None:
        objective, lineage = self.history.objective, forward.lineage
        objective.squashed = objective.squashed or lineage.squashed
        objective.broadcast = objective.broadcast or lineage.broadcast
        self.history.touch("objective")
        self.history.unmeasured["targets"] = "no target from the batch was seen in the loss"
        self.history.unmeasured["baseline"] = "the loss of guessing is not known for this loss"
        criterion = main_criterion(forward)
        if criterion is not None and objective.broadcast is None:
            self._pool_targets(criterion)
            inputs = [entry.values for entry in lineage.entries[:1]]
            objective.reconstructs = any(
                criterion.target_leaves & criterion.input_leaves
                and x.numel() == criterion.target.numel()
                for x in inputs
            )
        elif self.history.age == 0:
            self._assume_uniform_guess(forward)
        criteria = [c for c in supervised(forward) if not self._ranks_candidates(c)]
        if criteria:
            self._count_targets(
                torch.cat([thin(c.target[c.counted], 2**20).float() for c in criteria])
            )

    def _ranks_candidates(self, criterion: Criterion) -> bool:
        """Whether no weight belongs to a class, so that the right answer may always come first."""
        if not criterion.has_labels:
            return False
        shapes = (self.fit.backend.shape(p) for p in self.fit.parameters.values() if not is_lazy(p))
        return not any(criterion.classes in shape[:2] for shape in shapes if len(shape) > 1)

    def _pool_targets(self, criterion: Criterion) -> None:
        objective = self.history.objective
        rows = criterion.target_rows()
        step = max(1, rows.numel() // _POOLED_ELEMENTS) | 1
        rows = rows[::step].cpu()
        if self._pool and (objective.criterion, self._pool[0].shape[1:]) != (
            criterion.name,
            rows.shape[1:],
        ):
            self._pool = []
        self._pool = [*self._pool[-19:], rows]
        if objective.criterion is None:
            outputs = torch.atleast_2d(criterion.prediction)[:64].float()
            over = None if criterion.is_elementwise else 1
            objective.first_output_std = outputs.std(over, correction=0).mean().item()
        objective.criterion, objective.classes = criterion.name, criterion.classes
        objective.terms = max(objective.terms, criterion.terms)
        mean = guessing_loss(criterion, torch.cat(self._pool))
        objective.baseline = mean and mean * objective.terms
        if objective.baseline is not None:
            self.history.touch("baseline")

    def _assume_uniform_guess(self, forward: ForwardPass) -> None:
        """A cross-entropy written by hand shows by starting at the log of the head's width."""
        width = getattr(forward.layer and forward.layer[1], "out_features", 0)
        if width > 2 and len(forward.losses) == 1 and not forward.lineage.criteria:
            loss = forward.losses[0].item() * forward.loss_factor
            if abs(loss / log(width) - 1) < 0.05:
                self.history.objective.baseline = log(width)
                self.history.touch("baseline")

    def _count_targets(self, values: Tensor) -> None:
        targets = self.history.targets
        targets.batches += 1
        self.history.touch("targets")
        if not len(values):
            return
        if targets.first_value is None:
            targets.first_value = values[0].item()
        targets.elements += len(values)
        same = int((values == targets.first_value).sum())
        if targets.batches > 10 and targets.same_share == 1:
            targets.is_sorted = same < len(values) / 2
        self._same += same
        self._squares += values.square().sum().item()
        targets.same_share = self._same / targets.elements
        targets.rms = (self._squares / targets.elements) ** 0.5
