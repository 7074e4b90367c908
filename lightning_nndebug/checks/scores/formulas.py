"""Tries the formula of each logged value on predictions of our own, in a replay."""

from collections.abc import Iterator
from contextlib import suppress
from itertools import product
from math import inf, isclose, isfinite, log2, log10

import torch
from torch import Tensor

from lightning_nndebug.backends import private
from lightning_nndebug.checks.evaluation.names import (
    ERRORS,
    is_bare,
    score_named,
    without_training,
    words,
)
from lightning_nndebug.checks.scores.bookkeeping import Formulas
from lightning_nndebug.checks.scores.conventions import OF_COUNTS
from lightning_nndebug.checks.steps.step import BINARY, CLASSIFYING, Step
from lightning_nndebug.checks.steps.task import Task, bypasses, task_of
from lightning_nndebug.core.events import EvaluationBatch, Update
from lightning_nndebug.core.fit import Fit
from lightning_nndebug.core.probe import Interest, ReplayingProbe
from lightning_nndebug.errors import Unavailable
from lightning_nndebug.recording.excerpt import values_of
from lightning_nndebug.recording.flow import COPYING, Node, ancestors
from lightning_nndebug.recording.tape import Recording

_SMOOTHING = 0.05
_FEWEST_ROWS = 4
_ROUNDING, _IN_DOUBLE = 1e-3, 1e-12
_PERCENT = 100
_POWERS = {"MSE": 2, "RMSE": 1, "MAE": 1, "PSNR": 2}
_SHARES_OFF, _DECIBELS = (0.1, 0.2), 10 * log10(2)
# Where a moving average that begins at zero stands after one step.
_STARTS = list(product((1, _PERCENT), (0.5, 0.4, 0.3, 0.2, 0.1, 0.05, 0.02, 0.01, 0.005, 0.001)))
_BENT = 0.02  # By rounding to pixels, or by a unit that is not linear.
# By whether the targets are numbers.
_TRIED = {True: (*ERRORS, "R²", "PSNR"), False: (*OF_COUNTS, "NDCG")}
_FEW_LEFT_OUT, _FILLINGS = 0.25, 3


def logged_values(total: Node) -> list[Node]:
    """What the user gave the loop, which copies each value before it adds them up."""
    waiting, found = [total], []
    while waiting:
        node = waiting.pop()
        if node.name in ("clone", "tensor"):
            found.append(node.through(COPYING | {"squeeze", "tensor"}))
        elif node.call is not None and node.call.only_logs:
            waiting += node.inputs
    return found


def _count_behind(step: Step, value: Node) -> tuple[Node, float] | None:
    """For a share that Python has worked out: the one count that it read, and the factor."""
    share = value.argument(0, "data")
    if value.name != "tensor" or not (type(share) is float and share > 0):
        return None
    reads = [call for call in step.recording.calls() if call.read is not None]
    losses = set(ancestors(step.flow.named(*CLASSIFYING, *BINARY)))
    nodes = [(step.flow.latest.get(call.operands[0]), call.read) for call in reads]
    scored = [
        (node, read)
        for node, read in nodes
        if node and node.is_weighted and not node.is_attached and node not in losses
    ]
    if len(scored) != 1 or type(read := scored[0][1]) not in (int, float) or not read > 0:
        return None
    divisor = _PERCENT * read / share
    is_exact = isclose(divisor, round(divisor), rel_tol=_IN_DOUBLE)
    return (scored[0][0], share / read) if is_exact else None


def _wrong_power(step: Step, task: Task, kind: str, value: Node) -> str | None:
    """Doubling every error shows a missing root or square, in whatever unit it is logged."""
    if kind not in _POWERS or task.left_out:
        return None
    small, large = (
        values_of(step.recording, [value], {task.cut: task.near(share)})[0].item()
        for share in _SHARES_OFF
    )
    if kind == "PSNR":
        power, seen = (small - large) / _DECIBELS, f"falls by {small - large:.1f} dB, not by 6,"
    elif 0 < small < inf and large > 0:
        power, seen = log2(large / small), f"grows {large / small:.2g} times"
    else:
        return None
    is_off = any(isclose(power, _POWERS[kind] * slip, rel_tol=_BENT) for slip in (0.5, 2))
    return f"{seen} when every error is doubled, as no {kind} does" if is_off else None


def _trial(step: Step, task: Task, kind: str, value: Node, factor: float) -> str | None:
    """What is wrong with this value, times the factor, as a score of that kind."""
    if bypasses(value, task.cut):
        return None
    if (fault := _wrong_power(step, task, kind, value)) or kind == "PSNR":
        return fault
    rows = next(iter(step.recording.inputs())).shape[:1].numel()
    rows = rows if rows and task.target.numel() % rows == 0 and task.counted.all() else 1

    def score(wrong: Tensor, seed: int | None = None) -> float:
        given = {task.cut: task.predictions(wrong, seed)}
        return factor * values_of(step.recording, [value], given)[0].item()

    every = torch.arange(rows)
    best, worst = score(every < 0), score(every >= 0)
    if not (isfinite(best) and isfinite(worst)) or (factor != 1 and best < worst):
        return None  # Python may have taken a count of errors from the total.
    if kind in ERRORS:
        is_best = abs(best) <= _ROUNDING * abs(worst)
    else:
        least = task.least_share(by_row=kind == "NDCG") - _SMOOTHING
        is_count = kind == "accuracy" and best == task.counted.sum()
        is_best = is_count or any(least <= best / top <= 1 + _SMOOTHING for top in (1, _PERCENT))
    if not is_best:
        if step.trains and any(isclose(best / top, n, rel_tol=_ROUNDING) for top, n in _STARTS):
            return None
        # It may score outputs that the loss leaves out, as those of a graph's other nodes.
        is_partial = task.left_out > (0 if kind in ERRORS else _FEW_LEFT_OUT)
        if is_partial and any(score(every < 0, seed) != best for seed in range(_FILLINGS)):
            return None
        return f"is {best:.3g} for perfect predictions"
    if rows >= _FEWEST_ROWS and kind in ("accuracy", *ERRORS) and not isclose(best, worst):
        for place, row in (("first", 0), ("last", rows - 1)):
            if isclose(score(every != row), best) and isclose(score(every == row), worst):
                return f"depends on the {place} row of the batch alone"
        if kind == "accuracy" and worst == 0 and score(every == 0) == 0:
            return "is 0 as soon as one row is wrong"
    return None


def _kind_of(name: str, trains: bool) -> str | None:
    """The score that the name plainly stands for. A training step's loss is the real one."""
    name = without_training(name) if trains else name
    kind = next((k for k in ("NDCG", "PSNR") if k.lower() in words(name)), score_named(name))
    return kind if is_bare(name) and not (trains and kind in ("loss", "perplexity")) else None


def _faults(step: Step) -> Iterator[tuple[str, str, Node]]:
    recording, flow = step.recording, step.flow
    # A value may come back from NumPy as a constant, and a count as any number.
    sees_all = not any(
        call.read is not None and not (call.numbers and all(type(n) is float for n in call.numbers))
        for call in recording.calls()
    )
    values = {
        name: logged_values(end) for name, end in zip(recording.logged, flow.ends, strict=False)
    }
    in_losses = set(ancestors(v for n in values if score_named(n) == "loss" for v in values[n]))
    in_losses.update(ancestors(flow.ends[len(values) :]))
    kinds = {name: kind for name in values if (kind := _kind_of(name, step.trains))}
    task = None
    if set(kinds.values()) - {"loss"}:
        with suppress(Unavailable):
            task = task_of(step)
    for name, kind in kinds.items():
        if not (given := values[name]):
            continue
        if len({value.batch for value in given if value.is_output}) > 1:
            if not step.trains:  # Training may take several loaders' batches at once.
                yield name, "is logged more than once in a step, for different targets", given[0]
        elif not (value := given[0]).is_weighted and sees_all and (value.batch or value.leaf):
            yield name, "does not depend on what the model makes of this batch", value
        elif task and kind in _TRIED[task.layout.kind == "numbers"]:
            value, factor = (kind == "accuracy" and _count_behind(step, value)) or (value, 1.0)
            if task.batch <= value.batch and value.size == 1 and value not in in_losses:
                with suppress(Unavailable):
                    if fault := _trial(step, task, kind, value, factor):
                        yield name, fault, value


class FormulaProbe(ReplayingProbe):
    """Records the first training step, and the first batch of the first validation or test."""

    makes = (Formulas,)
    has_cadence = False

    def __init__(self, fit: Fit) -> None:
        super().__init__(fit)
        self._stages = {"sanity_check"}

    def evaluation_interest(self, batch: EvaluationBatch) -> Interest | None:
        is_new = batch.stage not in self._stages
        self._stages.add(batch.stage)
        return Interest(recording=True) if is_new and not self.fit.cannot_replay() else None

    def interest(self) -> Interest | None:
        return None if self.run.age or self.fit.cannot_replay() else Interest(recording=True)

    def use(self, recording: Recording, update: Update) -> None:
        logs = recording.of_logs
        if logs is not None and any(_kind_of(name, trains=True) for name in logs.logged):
            self._try(Step(self.fit, logs, trains=True))

    def on_evaluation_recording(self, recording: Recording) -> None:
        self._try(Step(self.fit, recording, trains=False))

    def _try(self, step: Step) -> None:
        with private.unobserved(), suppress(torch.OutOfMemoryError):
            for name, fault, value in _faults(step):
                self.facts[Formulas].faults[name] = fault, value.line
        self.facts.touch(Formulas)
