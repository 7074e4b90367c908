"""The data that the first layers receive in the opening steps."""

import torch
from torch import Tensor

from lightning_nndebug.backends.batch import leading_rows
from lightning_nndebug.checks.data.repeats import RepeatProbe as RepeatProbe
from lightning_nndebug.checks.data.rules import Column, Input, Inputs
from lightning_nndebug.checks.loss.probes import supervised
from lightning_nndebug.core.criteria import Criterion
from lightning_nndebug.core.fit import Fit
from lightning_nndebug.core.forward import ForwardPass
from lightning_nndebug.core.lineage import Entry
from lightning_nndebug.core.probe import Interest, Probe

_MOST_ELEMENTS = 2**21
_MOST_COLUMNS = 4096
_MOST_CLASSES = 100
_ROWS_FOR_A_LEAK = 48


def _answers(criterion: Criterion) -> Tensor | None:
    """One target per sample, as a column; for classes, their indicators as well."""
    target = criterion.target
    if target.ndim == 0 or target.numel() != len(target):
        return None
    answers = target.reshape(-1, 1).float()
    if criterion.has_labels and (criterion.classes or 0) <= _MOST_CLASSES:
        indicators = answers == torch.arange(criterion.classes or 0, device=answers.device)
        answers = torch.cat([answers, indicators.float()], 1)
    return answers


class InputProbe(Probe):
    """Measures the scale of the inputs, and looks for a column that repeats the target."""

    makes = (Inputs,)

    def __init__(self, fit: Fit) -> None:
        super().__init__(fit)
        self._pairs: dict[str, list[tuple[Tensor, Tensor]]] = {}

    def interest(self) -> Interest | None:
        return Interest(lineage=True) if self.in_opening else None

    def end_forward(self, forward: ForwardPass) -> None:
        # A recurrent cell meets the data once per position; its first call stands for all.
        entries = {entry.where: entry for entry in reversed(forward.lineage.entries)}
        if forward.lineage.uses_batch:
            self.facts.touch(Inputs)
        criteria = supervised(forward)
        # A side task, such as telling the domain, may well be that easy.
        is_only_task = len(forward.lineage.criteria) <= len(criteria) == 1
        for entry in list(entries.values())[-8:]:
            if not entry.normalises:
                self._measure(entry)
            if is_only_task and (pooled := self._pool(entry, criteria[0])):
                self._find_leak(entry, *pooled)

    def _measure(self, entry: Entry) -> None:
        # On the host, since the end of a forward pass is when a device is fullest.
        values = leading_rows(entry.values, _MOST_ELEMENTS).cpu().float()
        if not values.isfinite().all():
            return
        columns = values.movedim(1, -1) if entry.channels_first else values
        squares = columns.reshape(-1, columns.shape[-1]).square().mean(0)
        centred = values - (values.mean(0) if len(values) > 1 else values.mean())
        low, high = map(float, values.aminmax())
        has_new_norm = self._is_new(entry.normalised_by)
        is_renormalised = has_new_norm and bool(squares.max() < 25 * squares.median())
        first = Input(entry.where, is_renormalised=is_renormalised)
        seen = self.facts[Inputs].layers.setdefault(entry.where, first)
        seen.low, seen.high = min(seen.low, low), max(seen.high, high)
        seen.spread = max(seen.spread, centred.abs().max().item())
        seen.sample_norm = max(seen.sample_norm, values.flatten(1).norm(dim=1).mean().item())
        # The smallest, so that one outlier is not taken for the scale of the data.
        seen.rms = min(seen.rms, squares.mean().sqrt().item())
        seen.largest_column = min(seen.largest_column, squares.max().sqrt().item())

    def _is_new(self, name: str | None) -> bool:
        """Pretrained statistics belong to the scale on which they were taken."""
        module = self.fit.modules.get(name) if name else None
        if module is None or not module.training:
            return False
        seen = getattr(module, "num_batches_tracked", None)
        return seen is None or int(seen) <= self.run.step + 1 + (self.fit.accumulation or 1)

    def _pool(self, entry: Entry, criterion: Criterion) -> tuple[Tensor, Tensor] | None:
        """This layer's inputs so far and their answers, once there are enough rows."""
        values, answers = torch.atleast_2d(entry.values), _answers(criterion)
        # A fit of one or two features may well be exact.
        is_tabular = 3 <= values.shape[1:].numel() <= _MOST_COLUMNS
        if answers is None or not is_tabular or len(values) != len(answers):
            return None
        pair = values[:256].flatten(1).cpu().double(), answers[:256].cpu().double()
        pairs = self._pairs.setdefault(entry.where, [])
        if pairs and [side.shape[1] for side in pairs[0]] != [side.shape[1] for side in pair]:
            return None
        pairs.append(pair)
        columns, wanted = (torch.cat(side) for side in zip(*pairs, strict=True))
        return (columns, wanted) if len(columns) >= _ROWS_FOR_A_LEAK else None

    def _find_leak(self, entry: Entry, columns: Tensor, wanted: Tensor) -> None:
        inputs, where, in_sequence = self.facts[Inputs], entry.where, entry.values.ndim > 2
        # A class with a few members matches some sparse column by chance.
        enough = (wanted != wanted.mode(0).values).sum(0) >= 12
        # Target encoding leaks on rare categories: it copies the target in those rows only.
        copies = (columns == wanted[:, :1]).double().mean(0)
        copies *= len(wanted[:, 0].unique()) > len(wanted) / 2 and copies.topk(2).values[1] < 0.1
        columns, wanted = (side - side.mean(0) for side in (columns, wanted))
        products = columns.T @ wanted / torch.outer(columns.norm(dim=0), wanted.norm(dim=0))
        strengths = products.abs().nan_to_num(0.0, 0.0) * enough
        # In a slow series every recent value is close to the target; a leak stands out from them.
        errors = 1 - strengths.topk(2, dim=0).values.square()
        strengths *= (errors[0] < 1e-6) | (errors[0] < errors[1] / 10)
        if copies.max() > 0.6:
            column = int(copies.argmax())
            correlation = float(products[column, 0])
            inputs.leaking_column = Column(where, column, correlation, in_sequence, is_copy=True)
            return
        # One indicator proves a leak only if the other classes have theirs too.
        by_answer, column_of = strengths.max(0)
        indicators = by_answer[1:][enough[1:]]
        best = 0
        if len(indicators) > 1 and indicators.min() > by_answer[0]:
            best = 1 + int(by_answer[1:].argmax())
            by_answer[best] = indicators.min()
        known, correlation = inputs.leaking_column, float(by_answer[best])
        if known is None or known.where == where or correlation > known.correlation:
            inputs.leaking_column = Column(where, int(column_of[best]), correlation, in_sequence)
        self.facts.touch(Inputs)
