"""Does the prediction for a row that is padded on the left depend on its last token?"""

import torch
from torch import Tensor

from lightning_nndebug.checks.loss.probes import supervised
from lightning_nndebug.checks.preflight.perturb import Experiment, changed
from lightning_nndebug.checks.tokens.padding import padding_of
from lightning_nndebug.checks.tokens.probes import embedded_ids
from lightning_nndebug.checks.tokens.rules import Pooling

_FEWEST_ROWS = 3


def _responding(experiment: Experiment, ids: Tensor, edited: Tensor) -> Tensor | None:
    """Per row, whether its prediction changes."""

    def edit(leaf: Tensor) -> Tensor:
        is_ids = leaf.shape == ids.shape and leaf.cpu().long().equal(ids)
        return edited.to(leaf) if is_ids and not leaf.is_floating_point() else leaf

    passes = experiment.forward, experiment.run([edit(leaf) for leaf in experiment.batch])[0]
    before, after = (supervised(forward)[0].prediction for forward in passes)
    mask = changed(before, after)
    return None if mask is None else mask.reshape(len(ids), -1).any(1).cpu()


def find_deaf_rows(experiment: Experiment) -> Pooling:
    found, criteria = embedded_ids(experiment.forward), supervised(experiment.forward)
    if found is None or not criteria:
        return Pooling()
    ids, batch = found
    padding = padding_of(ids, batch.items())
    if padding is None or criteria[0].target.numel() != len(ids) or criteria[0].prediction.is_meta:
        return Pooling()
    # Each token in place of the next, which keeps the ids valid.
    earlier = torch.where(padding.real & padding.real.roll(1, 1), ids.roll(1, 1), ids)
    rows = (padding.first > 0) & (earlier[:, -1] != ids[:, -1])
    if rows.sum() < _FEWEST_ROWS:
        return Pooling()
    to_last = _responding(experiment, ids, torch.cat([ids[:, :-1], earlier[:, -1:]], 1))
    if to_last is None or to_last[rows].all():
        return Pooling()
    # A head that starts at zero responds to nothing.
    to_any = _responding(experiment, ids, earlier)
    if to_any is None or not to_any.any():
        return Pooling()
    experiment.require_conclusive()
    return Pooling(int(rows.sum()), int((rows & ~to_last).sum()))
