"""Tries the formula of each logged value on predictions of our own, in a replay."""

from collections.abc import Iterator
from contextlib import suppress
from math import isclose, isfinite
from typing import NamedTuple

import torch
from torch import Tensor

from lightning_nndebug.backends import private
from lightning_nndebug.checks.evaluation.names import ERRORS, is_bare, score_named
from lightning_nndebug.checks.scores.bookkeeping import Formulas
from lightning_nndebug.checks.scores.conventions import OF_COUNTS
from lightning_nndebug.checks.scores.pairs import Layout, fits, only_layout
from lightning_nndebug.checks.steps.step import BINARY, CLASSIFYING, MOVING, Step
from lightning_nndebug.core.events import EvaluationBatch
from lightning_nndebug.core.fit import Fit
from lightning_nndebug.core.probe import Interest, Probe
from lightning_nndebug.errors import Unavailable
from lightning_nndebug.recording.excerpt import values_of
from lightning_nndebug.recording.flow import COPYING, Node, ancestors
from lightning_nndebug.recording.tape import Recording

_MOST_VALUES = 2**24  # Up to which float32 tells each place from the next.
_SURE = 20.0  # A logit.
_SMOOTHING = 0.05
_FEWEST_ROWS = 4
_ROUNDING = 1e-3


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


class _Task(NamedTuple):
    """``cut`` is where the predictions are put in. ``places`` leads from the output to there."""

    cut: Node
    layout: Layout
    target: Tensor
    batch: frozenset[int]
    places: Tensor
    counted: Tensor

    def predictions(self, wrong: Tensor) -> Tensor:
        """Perfect but for the rows that are marked."""
        places, (kind, axis) = self.places, self.layout
        shape = [size for n, size in enumerate(places.shape) if kind != "classes" or n != axis]
        target = self.target.reshape(shape).float()
        is_wrong = (
            wrong.to(target.device).repeat_interleave(target.numel() // len(wrong)).view(shape)
        )
        if kind == "numbers":
            values = target + is_wrong * (1 + target.abs().mean())
        else:
            if kind == "classes":
                chosen = ((target + is_wrong) % places.shape[axis]).long().unsqueeze(axis)
                is_set = torch.zeros_like(places, dtype=torch.bool).scatter(axis, chosen, True)
            else:
                is_set = (target == 1) != is_wrong
            ends = {"sigmoid": (0, 1), "softmax": (0, 1), "log_softmax": (-_SURE, 0)}
            low, high = ends.get(self.cut.name, (-_SURE, _SURE))
            values = low + (high - low) * is_set.float()
        made = values.new_zeros(self.cut.size).index_put([places.flatten()], values.flatten())
        return made.view(self.cut.shape or ()).to(self.cut.dtype)

    def least_share(self) -> float:
        """What perfect predictions get where a class that is absent counts as missed."""
        target, (kind, axis) = self.target, self.layout
        if kind == "classes":
            classes = torch.arange(self.places.shape[axis], device=target.device)
            present = (target.reshape(len(target), -1, 1) == classes).any(1)
        else:
            target = target.reshape(self.places.shape)
            present = (target == 1).reshape(*target.shape[: 2 - (target.ndim == 3)], -1).any(-1)
        present = present.reshape(len(present), -1)
        is_dense = target.numel() > present.numel() or (kind == "classes" and target.ndim > 1)
        present = (present if is_dense else present.any(0, keepdim=True)).float()
        return min(present.mean().item(), present[:, -max(present.shape[1] - 1, 1) :].mean().item())


def _bypasses(node: Node, cut: Node) -> bool:
    """Whether weights reach it on another way than through the cut."""
    others = ancestors([node], lambda each: each is not cut)
    return any(each.is_weighted and not any(i.is_weighted for i in each.inputs) for each in others)


def _task(step: Step) -> _Task | None:
    pairs = {
        (output.through(MOVING), t.batch): (n, output, t)
        for n, output, t in step.pairs(*CLASSIFYING, *BINARY)
    }
    if len(pairs) == 1:
        ((node, output, given),) = pairs.values()
        kinds = {**dict.fromkeys(CLASSIFYING, "classes"), **dict.fromkeys(BINARY, "yes or no")}
        layout = Layout(kinds.get(node.name, "numbers"))  # type: ignore[arg-type]
        target, batch = step.values(given)[0], given.batch
        counted = target != node.argument(4, "ignore_index", -100)
        if layout.kind == "yes or no" and not ((target == 0) | (target == 1)).all():
            return None
    elif not pairs and (found := _by_shape(step)):
        output, layout, position = found
        target, batch = step.recording.inputs()[position], frozenset({position})
        counted = target >= 0
    else:
        return None
    cut = output.through(MOVING | {"getitem"})
    if not (cut.shape and cut.dtype == torch.float32 and cut.size <= _MOST_VALUES):
        return None
    places = torch.arange(cut.size, dtype=cut.dtype, device=target.device).view(cut.shape)
    if _bypasses(output, cut):
        return None
    places = values_of(step.recording, [output], {cut: places})[0].long()
    is_usable = fits(layout, places, target) and (layout.kind != "classes" or counted.any())
    return _Task(cut, layout, target, batch, places, counted) if is_usable else None


def _by_shape(step: Step) -> tuple[Node, Layout, int] | None:
    batch = {str(n): t for n, t in enumerate(step.recording.inputs()) if t.ndim and t.numel()}
    for output in sorted(step.flow.outputs.values(), key=lambda node: -node.event):
        if output.shape and output.is_output and output in step.flow.feeding:
            found = only_layout(torch.empty(output.shape, device="meta"), batch)
            # Without a loss, nothing shows that outputs of the right shape are meant to fit.
            is_direct = any(
                n.name in ("argmax", "max", "sigmoid", "gt") for n in step.flow.users[output]
            )
            return (output, found[1], int(found[0])) if found and is_direct else None
    return None


def _trial(step: Step, task: _Task, kind: str, value: Node) -> str | None:
    """What is wrong with this value as a score of that kind."""
    if _bypasses(value, task.cut):
        return None
    rows = next(iter(step.recording.inputs())).shape[:1].numel()
    rows = rows if task.target.numel() % rows == 0 and task.counted.all() else 1

    def score(wrong: Tensor) -> float:
        return values_of(step.recording, [value], {task.cut: task.predictions(wrong)})[0].item()

    every = torch.arange(rows)
    best, worst = score(every < 0), score(every >= 0)
    if not (isfinite(best) and isfinite(worst)):
        return None
    if kind in ERRORS:
        is_best = abs(best) <= _ROUNDING * abs(worst)
    else:
        least = (1.0 if kind == "R²" else task.least_share()) - _SMOOTHING
        is_count = kind == "accuracy" and best == task.counted.sum()
        is_best = is_count or any(least <= best / top <= 1 + _SMOOTHING for top in (1, 100))
    if not is_best:
        return f"is {best:.3g} for perfect predictions"
    if rows >= _FEWEST_ROWS and kind in ("accuracy", *ERRORS) and not isclose(best, worst):
        for place, row in (("first", 0), ("last", rows - 1)):
            if isclose(score(every != row), best) and isclose(score(every == row), worst):
                return f"depends on the {place} row of the batch alone"
    return None


def _faults(step: Step) -> Iterator[tuple[str, str, Node]]:
    recording, flow = step.recording, step.flow
    # A value may come back from NumPy as a constant.
    sees_all = not any(call.read is not None and not call.numbers for call in recording.calls())
    task = None
    with suppress(Unavailable):
        task = _task(step)
    values = {
        name: logged_values(end) for name, end in zip(recording.logged, flow.ends, strict=False)
    }
    in_losses = set(ancestors(v for n in values if score_named(n) == "loss" for v in values[n]))
    for name, given in values.items():
        kind = score_named(name)
        if not given or kind is None or not is_bare(name):
            continue
        if len({value.batch for value in given if value.is_output}) > 1:
            yield name, "is logged more than once in a step, for different targets", given[0]
        elif not (value := given[0]).is_weighted and sees_all and (value.batch or value.leaf):
            yield name, "does not depend on what the model makes of this batch", value
        elif task and task.batch <= value.batch and value.size == 1 and value not in in_losses:
            is_of_numbers = task.layout.kind == "numbers"
            if kind in ((*ERRORS, "R²") if is_of_numbers else OF_COUNTS):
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
