"""Puts a hash of the epoch's first batch into a checkpoint, and looks for it on resuming."""

from typing import Any

from lightning_nndebug.checks.feeding.marks import mark_of
from lightning_nndebug.checks.feeding.rules import NEGLIGIBLE_SHARE, Resumption
from lightning_nndebug.core.events import Batch, Load, Save
from lightning_nndebug.core.fit import Fit
from lightning_nndebug.core.probe import Probe


class ResumptionProbe(Probe):
    makes = (Resumption,)
    has_cadence = False

    def __init__(self, fit: Fit) -> None:
        super().__init__(fit)
        # By its mark, the step of the batch with which each fit entered the current epoch.
        self._openings: dict[str, int] = {}
        self._epoch: int | None = None
        self._is_epoch_over = False
        self._suspect: tuple[str, int] | None = None

    def on_save(self, save: Save) -> dict[str, Any]:
        place = {"epoch": self._epoch, "is_over": self._is_epoch_over}
        return {"version": 1, "openings": dict(self._openings), **place} if self._openings else {}

    def on_load(self, load: Load) -> None:
        if load.state:
            self._openings = dict(load.state["openings"])
            self._epoch, self._is_epoch_over = load.state["epoch"], load.state["is_over"]
        else:
            self.facts.unmeasured[Resumption] = "the checkpoint holds no hash of a batch"

    def _matters(self) -> bool:
        """In a run of many epochs, even a whole one that is repeated is negligible."""
        plan = self.run.plan
        if plan.steps_per_epoch and plan.most_steps:
            return plan.steps_per_epoch > NEGLIGIBLE_SHARE * plan.most_steps
        return max(self.run.epochs, plan.epochs or 0) * NEGLIGIBLE_SHARE < 1

    def _is_in_mid_epoch(self, batch: Batch) -> bool:
        """Lightning goes on counting an epoch's batches. Other loops begin at 0 again."""
        length = self.run.plan.steps_per_epoch
        if self._is_epoch_over:  # Also an epoch that max_steps has cut short.
            return batch.index > 0
        if length:
            return batch.index > 0 or self.run.step % length > 0
        # After a stream's last batch, Lightning counts on into the next epoch.
        return batch.index > 0 and self.run.epoch == self._epoch

    def begin_epoch(self, batch: Batch) -> None:
        step, length = self.run.step, self.run.plan.steps_per_epoch
        if self._openings and not self.run.epochs:
            self.facts.touch(Resumption)
        if not self._is_in_mid_epoch(batch):
            self._openings = {}
        self._epoch, self._is_epoch_over = self.run.epoch, False
        if not self._matters() or (mark := mark_of(batch)) is None:
            return
        if mark in self._openings:
            left = length - step % length if length else step
            self._suspect = mark, min(step - self._openings[mark], left)
        self._openings[mark] = step

    def begin_sample(self, batch: Batch) -> None:
        # Episodes may have the same labels in every batch, and a dummy loader the same values.
        if self._suspect and mark_of(batch) != self._suspect[0]:
            self.facts.put(Resumption(self._openings[self._suspect[0]], self._suspect[1]))
            self._suspect = None

    def end_epoch(self) -> None:
        self._is_epoch_over, self._suspect = True, None
