"""Reads the token ids and their labels off the opening steps."""

from functools import cached_property
from math import isclose
from typing import Any

import torch
from torch import Tensor, nn

from lightning_nndebug.backends.values import dense_values
from lightning_nndebug.checks.loss.probes import main_criterion, only_loss, supervised
from lightning_nndebug.checks.tokens.padding import (
    SHORTEST_SEQUENCE,
    Padding,
    is_ids,
    padding_of,
    trailing_padding,
)
from lightning_nndebug.checks.tokens.replays import AttendingProbe as AttendingProbe
from lightning_nndebug.checks.tokens.rules import Supervision, Tokens
from lightning_nndebug.checks.tokens.tokenizers import unknown_id
from lightning_nndebug.core.criteria import Criterion
from lightning_nndebug.core.fit import Fit
from lightning_nndebug.core.forward import ForwardPass
from lightning_nndebug.core.probe import Interest, Probe

_MOST_TOKENS = 2**22
_SHIFTS = 1, 2
# Labels are the inputs if nearly all agree. Constant data agrees at any shift, so they must vary.
_AGREEING, _VARYING, _FEWEST_LABELS = 0.99, 0.5, 8
_ENOUGH_ROWS = 64
_MOST_ROWS_READ = 1024
_UNTRAINED = 0.01  # Of the typical row's distance from the mean row.
_SAME_LOSS = 1e-2


def embedded_ids(forward: ForwardPass) -> tuple[Tensor, dict[str, Tensor]] | None:
    """The batch's most varied ids that were embedded, and all of its dense tensors."""
    lineage = forward.lineage
    values = [dense_values(leaf) for leaf in lineage.leaves]
    looked_up = (values[n] for n in {n for leaves, _ in lineage.lookups for n in leaves})
    found = [t.cpu().long() for t in looked_up if t is not None and is_ids(t)]
    # Positions are embedded too, and count up.
    found = [
        t for t in found if t.numel() <= _MOST_TOKENS and (t.diff() != 1).float().mean() > _VARYING
    ]
    if not found:
        return None
    named = {name: t for name, t in zip(lineage.leaf_names, values, strict=True) if t is not None}
    return max(found, key=lambda ids: len(ids.unique())), named


def by_row(criterion: Criterion, rows: int) -> tuple[Tensor, Tensor] | None:
    """The labels, and which of them count."""
    size = criterion.target.numel()
    if (
        not criterion.has_labels
        or size % rows
        or not SHORTEST_SEQUENCE * rows <= size <= _MOST_TOKENS
    ):
        return None
    return criterion.target.reshape(rows, -1).cpu(), criterion.counted.reshape(rows, -1).cpu()


def shift_of(ids: Tensor, labels: Tensor, counted: Tensor) -> int | None:
    for shift in _SHIFTS:
        span = min(labels.shape[1], ids.shape[1] - shift)
        ahead, asked = ids[:, shift : shift + span], counted[:, :span]
        asked = asked & (ahead != ids[:, shift - 1 : shift - 1 + span])
        agree = (ahead == labels[:, :span])[asked]
        if len(agree) >= _FEWEST_LABELS and agree.float().mean() > _AGREEING:
            return shift
    return None


def _is_the_mean(forward: ForwardPass, criterion: Criterion) -> bool:
    """Whether the training loss is this one, averaged over its own labels."""
    loss, value = only_loss(forward), criterion.value
    if loss is None or value is None:
        return False
    return isclose(loss, value.item() / criterion.terms, rel_tol=_SAME_LOSS)


def _stop_ids(modules: dict[str, nn.Module]) -> set[int]:
    found: set[int] = set()
    for module in modules.values():
        for name in ("generation_config", "config"):
            ids: Any = getattr(vars(module).get(name), "eos_token_id", None)
            found.update(n for n in (ids if isinstance(ids, list) else [ids]) if isinstance(n, int))
    return found


class TokenProbe(Probe):
    makes = Tokens, Supervision
    has_cadence = False

    def __init__(self, fit: Fit) -> None:
        super().__init__(fit)
        self._seen = self.facts[Supervision]
        self._mean_row: Tensor | None = None

    def interest(self) -> Interest | None:
        wants_more = self._seen.rows < _ENOUGH_ROWS or (self.fit.accumulation or 1) > 1
        has_reason = self.facts[Tokens].starts and wants_more
        if not self._seen.rows:  # Without a label for each token, only the inputs are read.
            has_reason = 0 < self.facts[Tokens].starts.total() < _ENOUGH_ROWS
        return Interest(lineage=True) if self.traces(has_reason) else None

    def end_forward(self, forward: ForwardPass) -> None:
        if (found := embedded_ids(forward)) is None:
            return
        ids, batch = found
        padding = padding_of(ids, batch.items())
        self._read_inputs(ids, padding)
        main, criteria = main_criterion(forward), supervised(forward)
        is_hidden = not any(criterion.has_labels for criterion in criteria)
        if is_hidden and (labels := self.fit.token_labels(batch)) is not None:
            main = Criterion("cross_entropy", torch.empty(0, 0, device="meta"), labels)
            criteria = [main]
        for criterion in criteria:
            if (arranged := by_row(criterion, len(ids))) is None:
                continue
            if shift := shift_of(ids, *arranged):
                self._seen.shifts.add(shift)
            self.facts.touch(Supervision)
            # A loss that is left unreduced may be masked later.
            if criterion is main or (criterion.is_sum and len(forward.lineage.criteria) == 1):
                self._read_labels(forward, criterion, *arranged)
                if padding is not None and shift == 1:
                    self._read_endings(ids, padding, arranged[0][arranged[1]])

    def _read_inputs(self, ids: Tensor, padding: Padding | None) -> None:
        tokens = self.facts[Tokens]
        self.facts.touch(Tokens)
        if padding is not None and padding.marks_padding and "attention_mask" in padding.mask:
            tokens.inverted_mask = padding.mask
        first = torch.zeros(len(ids), dtype=torch.long) if padding is None else padding.first
        opening = ids.gather(1, (first[:, None] + torch.arange(3)).clamp(max=ids.shape[1] - 1))
        tokens.starts.update(a if a == b != c else None for a, b, c in opening.tolist())
        if self._unknown_id is not None:
            # A run of that id at either end of a row may be the user's own padding.
            is_known = ids != self._unknown_id
            real = (is_known.cumsum(1) > 0) & (is_known.flip(1).cumsum(1).flip(1) > 0)
            real &= True if padding is None else padding.real
            tokens.real += int(real.sum())
            tokens.unknown += int((real & ~is_known).sum())

    @cached_property
    def _unknown_id(self) -> int | None:
        return unknown_id(self.fit)

    def _read_labels(
        self, forward: ForwardPass, criterion: Criterion, labels: Tensor, counted: Tensor
    ) -> None:
        seen, count = self._seen, int(counted.sum())
        seen.rows, seen.positions = seen.rows + len(labels), seen.positions + labels.numel()
        seen.labels += count
        seen.empty_rows += int((~counted.any(1)).sum())
        if not criterion.has_weights:
            self._count_padding(labels, counted)
        if (self.fit.accumulation or 1) > 1 and count and _is_the_mean(forward, criterion):
            seen.per_batch.append(count)
        if forward.layer is not None:
            self._read_head(*forward.layer, criterion.classes, labels[counted].unique())

    def _count_padding(self, labels: Tensor, counted: Tensor) -> None:
        # transformers shifts by appending an ignored label to each row.
        width = labels.shape[1] - int(not counted[:, -1].any())
        found = trailing_padding(labels[:, :width])
        if found is not None and (pads := int((counted & (labels == found[0])).sum())):
            self._seen.padding[found[0]] += max(pads - found[1], 0)

    def _read_endings(self, ids: Tensor, padding: Padding, targets: Tensor) -> None:
        seen = self._seen
        is_whole = ~padding.real.all(1)  # A full row may have been cut off.
        seen.endings.update(ids.gather(1, padding.last[:, None])[is_whole, 0].tolist())
        if seen.pad_id is None:
            seen.stop_ids = _stop_ids(self.fit.modules)
        seen.pad_id = padding.pad_id
        seen.targets |= {padding.pad_id, *seen.stop_ids}.intersection(targets.tolist())

    def _read_head(self, name: str, head: nn.Module, classes: int | None, ids: Tensor) -> None:
        weight = head.weight if type(head) is nn.Linear and head.bias is None else None
        if type(weight) is not nn.Parameter or weight.requires_grad or len(weight) != classes:
            return
        if self.fit.backend.is_sharded(weight) or len(ids) < _FEWEST_LABELS:
            return
        if self._mean_row is None:
            self._mean_row = weight.mean(0).float()
        ids = ids[-_MOST_ROWS_READ:]  # New ones come last.
        rows = weight[ids.to(weight.device)].float()
        distances = torch.minimum((rows - self._mean_row).norm(dim=1), rows.norm(dim=1)).cpu()
        if untrained := ids[distances < _UNTRAINED * distances.median()].tolist():
            self._seen.untrainable.setdefault(name, set()).update(untrained)

    def close(self) -> None:
        self._mean_row = None
