"""Has the first training step and the first step of each kind of evaluation read."""

from collections.abc import Callable, Iterator
from contextlib import suppress

import torch

from lightning_nndebug.backends import private
from lightning_nndebug.checks.steps import axes, ranges, rows, rules, state, terms, unused
from lightning_nndebug.checks.steps.rules import Slips
from lightning_nndebug.checks.steps.step import Step
from lightning_nndebug.core.events import EvaluationBatch, Update
from lightning_nndebug.core.fit import Fit
from lightning_nndebug.core.probe import Interest, ReplayingProbe
from lightning_nndebug.errors import Unavailable
from lightning_nndebug.finding import Finding
from lightning_nndebug.recording.tape import Recording

_READERS: dict[str, Callable[[Step], Iterator[Finding]]] = {
    rules.same_operands.id: terms.same_operands,
    rules.term_without_gradient.id: terms.term_without_gradient,
    rules.target_gradient.id: terms.target_gradient,
    rules.weights_after_mean.id: terms.weights_after_mean,
    rules.target_overwritten.id: terms.target_overwritten,
    rules.softmax_axis.id: axes.softmax_axis,
    rules.reshape_for_transpose.id: axes.reshape_for_transpose,
    rules.unused_result.id: unused.unused_result,
    rules.output_range.id: ranges.output_range,
    rules.wrong_distribution.id: ranges.wrong_distribution,
    rules.rows_mispaired.id: rows.rows_mispaired,
    "loss-broadcast": rows.all_pairs,
    rules.evaluation_writes.id: state.evaluation_writes,
    rules.loss_inverted.id: terms.loss_inverted,
    rules.narrow_type.id: ranges.narrow_type,
}
_IN_EVALUATION = [rule.id for rule in rules.STEP_RULES if rule.works == "without training"]
_IN_EVALUATION.append("loss-broadcast")


class SlipProbe(ReplayingProbe):
    makes = (Slips,)
    has_cadence = False

    def __init__(self, fit: Fit) -> None:
        super().__init__(fit)
        self._stages, self._compared = {"sanity_check"}, {"sanity_check"}
        self._weights: dict[str, torch.Tensor] = {}

    def _wish(self) -> Interest | None:
        if reason := self.fit.cannot_replay():
            self.facts.unmeasured[Slips] = reason
        return None if reason else Interest(recording=True, every_update=True)

    def interest(self) -> Interest | None:
        return None if self.run.age else self._wish()

    def evaluation_interest(self, batch: EvaluationBatch) -> Interest | None:
        is_new = batch.stage not in self._stages
        self._stages.add(batch.stage)
        return self._wish() if is_new else None

    def begin_evaluation_batch(self, batch: EvaluationBatch) -> None:
        # The first batch may mask or normalise a weight, which the next finds done.
        is_due = batch.index == 1 and batch.stage not in self._compared
        self._weights = state.sampled_weights(self.fit) if is_due else {}

    def end_evaluation_batch(self, batch: EvaluationBatch) -> None:
        if self._weights:
            self._compared.add(batch.stage)
            for finding in state.trained_in_evaluation(self.fit, self._weights):
                self.facts[Slips].found.setdefault(rules.evaluation_writes.id, finding)
                self.facts.touch(Slips)

    def use(self, recording: Recording, update: Update) -> None:
        if recording.failure is None:
            self._read(Step(self.fit, recording, trains=True), list(_READERS))
        elif Slips not in self.facts.measured:
            self.facts.unmeasured[Slips] = self.facts.incomplete[Slips] = recording.failure

    def on_evaluation_recording(self, recording: Recording) -> None:
        self._read(Step(self.fit, recording, trains=False), _IN_EVALUATION)

    def _read(self, step: Step, wanted: list[str]) -> None:
        found = self.facts[Slips].found
        for name in (n for n in wanted if n not in found or found[n].severity == "info"):
            with suppress(Unavailable, torch.OutOfMemoryError), private.unobserved():
                for finding in _READERS[name](step):
                    if not self.run.ignores(finding.where):
                        found[name] = finding
                        if finding.severity != "info":
                            break
        self.facts.touch(Slips)
