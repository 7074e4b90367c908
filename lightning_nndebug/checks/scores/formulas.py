"""Tries the formula of each logged value on predictions of our own, in a replay."""

from collections.abc import Iterator
from contextlib import suppress
from math import isclose, isfinite

import torch
from torch import Tensor

from lightning_nndebug.backends import private
from lightning_nndebug.checks.evaluation.names import ERRORS, is_bare, score_named, words
from lightning_nndebug.checks.scores.bookkeeping import Formulas
from lightning_nndebug.checks.scores.conventions import OF_COUNTS
from lightning_nndebug.checks.steps.step import Step
from lightning_nndebug.checks.steps.task import Task, bypasses, task_of
from lightning_nndebug.core.events import EvaluationBatch
from lightning_nndebug.core.fit import Fit
from lightning_nndebug.core.probe import Interest, Probe
from lightning_nndebug.errors import Unavailable
from lightning_nndebug.recording.excerpt import values_of
from lightning_nndebug.recording.flow import COPYING, Node, ancestors
from lightning_nndebug.recording.tape import Recording

_SMOOTHING = 0.05
_FEWEST_ROWS = 4
_ROUNDING = 1e-3
_FEW_LEFT_OUT, _FILLINGS = 0.25, 3


def logged_values(total: Node) -> list[Node]:
    """What the user gave the loop, which copies each value before it adds them up."""
    waiting, found = [total], []
    while waiting:
        node = waiting.pop()
        if node.name in ("clone", "tensor"):
            found += [given.through(COPYING | {"squeeze"}) for given in node.inputs[:1]]
        elif node.call is not None and node.call.only_logs:
            waiting += node.inputs
    return found


def _trial(step: Step, task: Task, kind: str, value: Node) -> str | None:
    """What is wrong with this value as a score of that kind."""
    if bypasses(value, task.cut):
        return None
    rows = next(iter(step.recording.inputs())).shape[:1].numel()
    rows = rows if rows and task.target.numel() % rows == 0 and task.counted.all() else 1

    def score(wrong: Tensor, seed: int | None = None) -> float:
        given = {task.cut: task.predictions(wrong, seed)}
        return values_of(step.recording, [value], given)[0].item()

    every = torch.arange(rows)
    best, worst = score(every < 0), score(every >= 0)
    if not (isfinite(best) and isfinite(worst)):
        return None
    if kind in ERRORS:
        is_best = abs(best) <= _ROUNDING * abs(worst)
    else:
        least = task.least_share(by_row=kind == "NDCG") - _SMOOTHING
        is_count = kind == "accuracy" and best == task.counted.sum()
        is_best = is_count or any(least <= best / top <= 1 + _SMOOTHING for top in (1, 100))
    if not is_best:
        # It may score outputs that the loss leaves out, as those of a graph's other nodes.
        is_partial = task.left_out > (0 if kind in ERRORS else _FEW_LEFT_OUT)
        if is_partial and any(score(every < 0, seed) != best for seed in range(_FILLINGS)):
            return None
        return f"is {best:.3g} for perfect predictions"
    if rows >= _FEWEST_ROWS and kind in ("accuracy", *ERRORS) and not isclose(best, worst):
        for place, row in (("first", 0), ("last", rows - 1)):
            if isclose(score(every != row), best) and isclose(score(every == row), worst):
                return f"depends on the {place} row of the batch alone"
    return None


def _faults(step: Step) -> Iterator[tuple[str, str, Node]]:
    recording, flow = step.recording, step.flow
    # A value may come back from NumPy as a constant, and a count as any number.
    sees_all = not any(
        call.read is not None and not (call.numbers and all(type(n) is float for n in call.numbers))
        for call in recording.calls()
    )
    task = None
    with suppress(Unavailable):
        task = task_of(step)
    values = {
        name: logged_values(end) for name, end in zip(recording.logged, flow.ends, strict=False)
    }
    in_losses = set(ancestors(v for n in values if score_named(n) == "loss" for v in values[n]))
    for name, given in values.items():
        kind = "NDCG" if "ndcg" in words(name) else score_named(name)
        if not given or kind is None or not is_bare(name):
            continue
        if len({value.batch for value in given if value.is_output}) > 1:
            yield name, "is logged more than once in a step, for different targets", given[0]
        elif not (value := given[0]).is_weighted and sees_all and (value.batch or value.leaf):
            yield name, "does not depend on what the model makes of this batch", value
        elif task and task.batch <= value.batch and value.size == 1 and value not in in_losses:
            is_of_numbers = task.layout.kind == "numbers"
            if kind in ((*ERRORS, "R²") if is_of_numbers else (*OF_COUNTS, "NDCG")):
                with suppress(Unavailable):
                    if fault := _trial(step, task, kind, value):
                        yield name, fault, value


class FormulaProbe(Probe):
    """Records the first batch of the first validation or test."""

    makes = (Formulas,)
    has_cadence = False

    def __init__(self, fit: Fit) -> None:
        super().__init__(fit)
        self._stages = {"sanity_check"}

    def evaluation_interest(self, batch: EvaluationBatch) -> Interest | None:
        is_new = batch.stage not in self._stages
        self._stages.add(batch.stage)
        return Interest(recording=True) if is_new and not self.fit.cannot_replay() else None

    def on_evaluation_recording(self, recording: Recording) -> None:
        with private.unobserved(), suppress(torch.OutOfMemoryError):
            for name, fault, value in _faults(Step(self.fit, recording, trains=False)):
                self.facts[Formulas].faults[name] = fault, value.line
        self.facts.touch(Formulas)
