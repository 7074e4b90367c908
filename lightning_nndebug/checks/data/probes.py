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


def describe_input(entry: Entry, has_new_norm: bool = False) -> Input | None:
    # On the host, since the end of a forward pass is when a device is fullest.
    values = leading_rows(entry.values, _MOST_ELEMENTS).cpu().float()
    if not values.isfinite().all():
        return None
    columns = values.movedim(1, -1) if entry.channels_first else values
    column_squares = columns.reshape(-1, columns.shape[-1]).square().mean(0)
    centred = values - (values.mean(0) if len(values) > 1 else values.mean())
    low, high = values.aminmax()
    return Input(
        entry.where,
        low=low.item(),
        high=high.item(),
        rms=column_squares.mean().sqrt().item(),
        largest_column=column_squares.max().sqrt().item(),
        spread=centred.abs().max().item(),
        sample_norm=values.flatten(1).norm(dim=1).mean().item(),
        is_renormalised=has_new_norm and bool(column_squares.max() < 25 * column_squares.median()),
    )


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
        for where, entry in list(entries.items())[-8:]:
            seen = (
                None
                if entry.normalises
                else describe_input(entry, self._is_new(entry.normalised_by))
            )
            if seen is not None:
                self._merge(seen)
            # A side task, such as telling the domain, may well be that easy.
            answers = (
                _answers(criteria[0])
                if len(forward.lineage.criteria) <= len(criteria) == 1
                else None
            )
            values = torch.atleast_2d(entry.values)
            # A fit of one or two features may well be exact.
            tabular = 3 <= values.shape[1:].numel() <= _MOST_COLUMNS
            if answers is not None and tabular and len(values) == len(answers):
                self._correlate(
                    where,
                    values[:256].flatten(1).cpu().double(),
                    answers[:256].cpu().double(),
                    entry.values.ndim > 2,
                )

    def _is_new(self, name: str | None) -> bool:
        """Pretrained statistics belong to the scale on which they were taken."""
        module = self.fit.modules.get(name) if name else None
        if module is None or not module.training:
            return False
        seen = getattr(module, "num_batches_tracked", None)
        return seen is None or int(seen) <= self.run.step + 1 + (self.fit.accumulation or 1)

    def _merge(self, seen: Input) -> None:
        known = self.facts[Inputs].layers.setdefault(seen.where, seen)
        known.low, known.high = min(known.low, seen.low), max(known.high, seen.high)
        known.spread = max(known.spread, seen.spread)
        known.sample_norm = max(known.sample_norm, seen.sample_norm)
        # The smallest, so that one outlier is not taken for the scale of the data.
        known.rms = min(known.rms, seen.rms)
        known.largest_column = min(known.largest_column, seen.largest_column)

    def _correlate(self, where: str, values: Tensor, answers: Tensor, in_sequence: bool) -> None:
        pairs = self._pairs.setdefault(where, [])
        if pairs and (pairs[0][0].shape[1], pairs[0][1].shape[1]) != (
            values.shape[1],
            answers.shape[1],
        ):
            return
        pairs.append((values, answers))
        columns, wanted = (torch.cat(side) for side in zip(*pairs, strict=True))
        if len(columns) < _ROWS_FOR_A_LEAK:
            return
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
            leak = Column(where, column, float(products[column, 0]), in_sequence, is_copy=True)
            self.facts[Inputs].leaking_column = leak
            return
        # One indicator proves a leak only if the other classes have theirs too.
        by_answer, column_of = strengths.max(0)
        indicators = by_answer[1:][enough[1:]]
        best = 0
        if len(indicators) > 1 and indicators.min() > by_answer[0]:
            best = 1 + int(by_answer[1:].argmax())
            by_answer[best] = indicators.min()
        known = self.facts[Inputs].leaking_column
        if known is None or known.where == where or by_answer[best] > known.correlation:
            self.facts[Inputs].leaking_column = Column(
                where, int(column_of[best]), float(by_answer[best]), in_sequence
            )
        self.facts.touch(Inputs)
