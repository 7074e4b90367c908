"""Whether a sample's prediction fits its own target better than another sample's."""

from typing import Any

import numpy as np
import torch.nn.functional as F

from lightning_nndebug.measure.forward import ForwardPass
from lightning_nndebug.measure.probe import Interest, Probe

_LAST_STEP = 2000
# The second loss needs as much memory as the first, which a large one cannot spare.
_MOST_ELEMENTS = 2**22
_CLEAR_GAIN = 1.1
_STANDARD_ERRORS = 5


class PairingProbe(Probe):
    """Takes the loss again with the targets exchanged, until the right ones are clearly better.

    Where targets are masks or sequences, learning their average already beats the best constant.
    """

    _is_settled = False

    def interest(self) -> Interest | None:
        objective = self.history.objective
        if self._is_settled or not objective.is_dense or self.history.age > _LAST_STEP:
            return None
        return Interest(functions={objective.criterion or ""})

    def on_function(
        self, forward: ForwardPass, name: str, args: Any, kwargs: Any, result: Any
    ) -> None:
        if not result.requires_grad:
            return
        prediction, target = args[0].detach(), args[1].detach()
        pairings = self.history.objective.pairings
        has_others = result.ndim == 0 < target.ndim and len(target) > 1
        if has_others and prediction.numel() <= _MOST_ELEMENTS:
            # Half a batch away is another sample, also where the positions were flattened.
            exchanged = target.roll(len(target) // 2, 0)
            other = getattr(F, name)(prediction, exchanged, *args[2:], **kwargs).item()
            pairings.append((result.item(), other))
            if other <= _CLEAR_GAIN * result.item():
                return
        pairings.clear()

    def end_forward(self, forward: ForwardPass) -> None:
        objective = self.history.objective
        if self._gains_steadily():
            objective.is_paired = True
            objective.pairings.clear()
        # A loss that is written by hand cannot be taken again.
        self._is_settled = not objective.pairings

    def _gains_steadily(self) -> bool:
        """Whether the right targets fit better beyond doubt, by most of what was learned."""
        history, objective = self.history, self.history.objective
        # On samples that it has seen before, memorising would give the same gain.
        if (
            len(objective.pairings) != objective.pairings.maxlen
            or history.epochs
            or history.resumed
        ):
            return False
        own, exchanged = np.array(objective.pairings).T
        gains = exchanged - own
        error = gains.std(ddof=1) / len(gains) ** 0.5
        learned = (objective.baseline or 0.0) - own.mean()
        return bool(gains.mean() > max(_STANDARD_ERRORS * error, learned / 2))
