"""Reads the loss off the first step, which is recorded in any case."""

from inspect import unwrap
from math import isclose

import torch

from lightning_nndebug.backends.batch import row_count
from lightning_nndebug.backends.private import unobserved
from lightning_nndebug.checks.objective.ratios import noisy_ratio
from lightning_nndebug.checks.objective.rules import FirstLoss
from lightning_nndebug.checks.steps.step import summands
from lightning_nndebug.core.events import Update
from lightning_nndebug.core.probe import Interest, ReplayingProbe
from lightning_nndebug.errors import Unavailable
from lightning_nndebug.recording.flow import flow_of
from lightning_nndebug.recording.tape import Recording


class FirstLossProbe(ReplayingProbe):
    makes = (FirstLoss,)
    has_cadence = False

    def interest(self) -> Interest | None:
        if self.run.age:
            return None
        if reason := self.fit.cannot_replay():
            self.facts.unmeasured[FirstLoss] = reason
        return None if reason else Interest(recording=True)

    def use(self, recording: Recording, update: Update) -> None:
        if recording.failure is not None:
            self.facts.unmeasured[FirstLoss] = recording.failure
            return
        self.facts.put(FirstLoss(division=self._division(recording)))
        try:
            with unobserved():
                self.facts[FirstLoss].ratio = noisy_ratio(recording)
        except (Unavailable, torch.OutOfMemoryError):
            self.facts.incomplete[FirstLoss] = "the log-ratio could not be replayed"

    def _division(self, recording: Recording) -> tuple[str, int] | None:
        batches, step = self.fit.loss_factor, getattr(type(self.fit.model), "training_step", None)
        code = getattr(unwrap(step), "__code__", None) if step and batches > 1 else None
        # The mean of two terms is divided by 2 as well, so the number alone proves nothing.
        if code is None or not any("accum" in name.lower() for name in code.co_names):
            return None
        for end in flow_of(recording).ends:
            number = end.argument(1, "other")
            is_scaled = end.name in ("div", "mul") and type(number) in (int, float)
            if is_scaled and isclose(number, batches if end.name == "div" else 1 / batches):
                is_mean = batches in (len(summands(end)), row_count(recording.inputs()))
                return None if is_mean else (end.line, int(batches))
        return None
