"""Shows one row of tokens, split into the spans that the loss takes as labels and the rest."""

from collections.abc import Callable
from itertools import groupby
from operator import itemgetter

import torch

from lightning_nndebug.checks.loss.probes import supervised
from lightning_nndebug.checks.tokens.probes import by_row, embedded_ids, shift_of
from lightning_nndebug.checks.tokens.tokenizers import tokenizers_of
from lightning_nndebug.core.fit import Fit
from lightning_nndebug.core.forward import ForwardPass
from lightning_nndebug.tools.examine.result import Span


def _decoder(fit: Fit) -> Callable[[list[int]], str]:
    for value in tokenizers_of(fit):
        if hasattr(value, "decode"):
            return lambda ids, tokenizer=value: str(tokenizer.decode(ids))  # type: ignore[misc]
    return lambda ids: " ".join(map(str, ids))


def first_row(fit: Fit, forward: ForwardPass) -> list[Span]:
    """Empty unless the loss has a label for each token."""
    if (found := embedded_ids(forward)) is None:
        return []
    ids = found[0]
    for labels, counted in filter(None, (by_row(each, len(ids)) for each in supervised(forward))):
        shift = shift_of(ids, labels, counted) or 0
        if abs(labels.shape[1] - ids.shape[1]) > shift:
            continue
        marks = torch.cat([torch.zeros(shift, dtype=torch.bool), counted[0]]).tolist()
        decode, pairs = _decoder(fit), zip(marks, ids[0].tolist(), strict=False)
        spans = ((mark, [n for _, n in run]) for mark, run in groupby(pairs, itemgetter(0)))
        return [Span(is_label, len(run), decode(run)) for is_label, run in spans]
    return []
