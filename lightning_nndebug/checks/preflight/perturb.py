"""Replays, to see which outputs respond to a change in the batch."""

from functools import cached_property

import torch
from torch import Tensor

from lightning_nndebug.backends.batch import map_tensors, row_count, tensors
from lightning_nndebug.backends.values import MASK_MAGNITUDE, PIECE
from lightning_nndebug.checks.loss.probes import supervised
from lightning_nndebug.checks.preflight.outputs import Output, Rows, fewer_rows, trace
from lightning_nndebug.core.fit import Fit
from lightning_nndebug.core.forward import ForwardPass
from lightning_nndebug.errors import Unavailable
from lightning_nndebug.recording.edits import FixedStatistics
from lightning_nndebug.recording.replay import Replay
from lightning_nndebug.recording.tape import Leave, flattened

# Few enough to be cheap, and unlikely to equal any other dimension.
_ROWS = 7
_SHORTEST_SEQUENCE = 16
_FLOAT32_ROUNDING = 3e-7
UNSEEN_PART = "the batch passes through code that cannot be recorded"


def changed(before: Tensor, after: Tensor, least_share: float = 0.0) -> Tensor | None:
    """Which elements differ by more than rounding. None if the shapes differ.

    Args:
        least_share: Of the largest difference. What is smaller does not count.
    """
    if before.shape != after.shape:
        return None
    olds, news = (tensor.reshape(-1).split(PIECE) for tensor in (before, after))
    rounding = 2e-5 if before.element_size() > 2 else 4 * torch.finfo(before.dtype).eps
    limit = rounding * torch.stack([_largest(old.float()) for old in olds]).max()
    if least_share:
        gaps = (_largest(new.float() - old.float()) for old, new in zip(olds, news, strict=True))
        limit = limit.maximum(least_share * torch.stack(list(gaps)).max())
    masks = [(b.float() - a.float()).abs_() > limit for a, b in zip(olds, news, strict=True)]
    return torch.cat(masks).view(before.shape)


def _largest(values: Tensor) -> Tensor:
    low, high = values.aminmax()
    if low > -MASK_MAGNITUDE and high.isfinite():
        return high.maximum(-low)
    return values.nan_to_num(0.0, 0.0, 0.0).where(values > -MASK_MAGNITUDE, 0.0).abs().max()


class Experiment:
    """A replay whose output depends on the batch alone: noise and batch statistics are fixed.

    It has all rows of the recorded batch, so that every shape that the step wrote out holds.
    """

    def __init__(self, fit: Fit, replay: Replay) -> None:
        self.fit = fit
        self.recording = replay.recording
        self.batch = replay.recording.inputs()
        if not self.batch:
            raise Unavailable("the batch holds no tensors")
        self._replay = replay
        self._statistics = FixedStatistics()
        self.forward, self.outputs = self.run(self.batch)
        if not self.outputs:
            raise Unavailable("no layer with weights ran")

    def run(
        self, batch: list[Tensor], every_module: bool = False
    ) -> tuple[ForwardPass, list[Output]]:
        return trace(self.fit, self._replay, Rows(batch).edited(self._statistics), every_module)

    @property
    def has_unseen_part(self) -> bool:
        """Whether a module's output is a constant of the replay, as that of a fused layer is."""
        leaving = (e for e in flattened(self.recording.events) if isinstance(e, Leave) and e.inputs)
        return any(event.output in self.recording.constants for event in leaving)

    @cached_property
    def _fewer_rows(self) -> Rows | None:
        return fewer_rows(self.fit, self._replay, _ROWS)

    @property
    def samples(self) -> int | None:
        """The number of rows, if the loader or a replay with fewer shows that they are samples."""
        rows = row_count(self.batch)
        is_batch_size = rows is not None and rows == self.fit.run.plan.batch_size
        return rows if is_batch_size or self._fewer_rows else None

    def has_fixed_width(self, prediction: Tensor) -> bool:
        """Whether the first criterion gets as many scores for each of fewer rows."""
        if self._fewer_rows is None:
            return False
        criteria = supervised(trace(self.fit, self._replay, self._fewer_rows)[0])
        return bool(criteria) and criteria[0].prediction.shape[1:] == prediction.shape[1:]

    def require_conclusive(self) -> None:
        """To be called before any finding."""
        # Such as the range that a quantizer observes, or an initialisation from the first batch.
        if self.recording.uses_statistics:
            raise Unavailable("the step uses statistics of the batch that it keeps on the model")
        again = changed(self.outputs[-1].value, self.run(self.batch)[1][-1].value)
        if again is None or again.any():
            raise Unavailable("the step gives another result each time")

    def responses(self, *batches: list[Tensor]) -> list[tuple[Output, list[Tensor]]]:
        """Per module call, in order: which elements respond to each of the changed batches."""
        base = self.run(self.batch, every_module=True)[1]
        per_batch = [
            [changed(old.value, new.value) for old, new in zip(base, outputs, strict=False)]
            for outputs in (self.run(batch, every_module=True)[1] for batch in batches)
        ]
        return [
            (output, masks)
            for output, *masks in zip(base, *per_batch, strict=False)
            if all(mask is not None for mask in masks)
        ]


def find_forgotten_start(experiment: Experiment) -> int | None:
    """The length of the sequences, if exchanging their first eighth leaves the output as it was."""
    length = max((t.shape[1] for t in tensors(experiment.batch) if t.ndim > 1), default=0)
    if length < _SHORTEST_SEQUENCE or experiment.samples is None:
        return None

    def exchange_start(tensor: Tensor) -> Tensor:
        if tensor.ndim > 1 and tensor.shape[1] == length:
            tensor = tensor.clone()
            tensor[:, : length // 8] = tensor[:, : length // 8].roll(1, 0)
        return tensor

    variant = map_tensors(experiment.batch, exchange_start)
    if all(map(Tensor.equal, tensors(variant), tensors(experiment.batch))):
        return None  # Padding on the left.
    before, after = experiment.outputs[-1].value, experiment.run(variant)[1][-1].value
    if before.shape != after.shape:
        return None
    return length if (after - before).abs().max() < _FLOAT32_ROUNDING * before.abs().max() else None
