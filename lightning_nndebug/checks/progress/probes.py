"""Whether a sample's prediction fits its own target better than another sample's."""

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from lightning_nndebug.backends.values import PIECE, whole_values
from lightning_nndebug.checks.loss.rules import Baseline, Objective
from lightning_nndebug.checks.progress.rules import Pairing
from lightning_nndebug.core.criteria import plain_operands
from lightning_nndebug.core.fit import Fit
from lightning_nndebug.core.forward import ForwardPass
from lightning_nndebug.core.probe import Interest, Probe

_LAST_STEP = 2000
_CLEAR_GAIN = 1.1
_STANDARD_ERRORS = 5
_FEWEST_PAIRINGS = 16


def _is_divisible(prediction: Tensor, target: Tensor, options: dict[str, Any]) -> bool:
    """Not so with weights that have a row per sample, which a piece could not use."""
    weights = [v for v in options.values() if isinstance(v, Tensor) and v.ndim == prediction.ndim]
    return len(prediction) == len(target) and all(len(weight) == 1 for weight in weights)


def _exchanged_loss(
    loss: Callable[..., Tensor], prediction: Tensor, target: Tensor, own: float
) -> float:
    # Half a batch away is another sample, also where the positions were flattened.
    exchanged = target.roll(len(target) // 2, 0)
    # A second loss needs as much memory as the first, so a large one is taken in pieces.
    if prediction.numel() <= PIECE:
        return loss(prediction, exchanged).item()
    rows = max(1, PIECE // prediction.shape[1:].numel())

    def total(wanted: Tensor) -> Tensor:
        pieces = zip(prediction.split(rows), wanted.split(rows), strict=True)
        return torch.stack([loss(*pair, reduction="none").float().sum() for pair in pieces]).sum()

    return own * (total(exchanged) / total(target)).item()


class PairingProbe(Probe):
    """Takes the loss again with the targets exchanged, until the right ones are clearly better.

    Where targets are masks or sequences, learning their average already beats the best constant.
    """

    makes = (Pairing,)
    reads = Objective, Baseline

    def __init__(self, fit: Fit) -> None:
        super().__init__(fit)
        self._is_settled = False
        self._on_new_samples: list[tuple[float, float]] = []

    def interest(self) -> Interest | None:
        objective = self.facts[Objective]
        if self._is_settled or not objective.is_dense or self.run.age > _LAST_STEP:
            return None
        return Interest(functions={objective.criterion or ""})

    def on_function(
        self, forward: ForwardPass, name: str, args: Any, kwargs: Any, result: Any
    ) -> None:
        if not result.requires_grad:
            return
        prediction, target = plain_operands(args[0], args[1])
        run, pairings = self.run, self.facts[Pairing].losses
        has_others = result.ndim == 0 < target.ndim and len(target) > 1 and not prediction.is_meta
        is_small = prediction.numel() <= PIECE
        if has_others and (is_small or _is_divisible(prediction, target, kwargs)):
            weights = {k: whole_values(v) for k, v in kwargs.items() if isinstance(v, Tensor)}
            own, loss = result.item(), partial(getattr(F, name), **kwargs | weights)
            other = _exchanged_loss(loss, prediction, target, own)
            pairings.append((own, other))
            # On samples that it has seen before, memorising would give the same gain.
            if not (run.epochs or run.resumed):
                self._on_new_samples.append((own, other))
            if other <= _CLEAR_GAIN * own:
                return
        pairings.clear()

    def end_forward(self, forward: ForwardPass) -> None:
        pairing = self.facts[Pairing]
        if gains_steadily(self._on_new_samples, self.facts[Baseline].loss or 0.0):
            pairing.is_paired = True
            pairing.losses.clear()
        # A loss that is written by hand cannot be taken again.
        self._is_settled = not pairing.losses


def gains_steadily(pairings: list[tuple[float, float]], baseline: float) -> bool:
    """Whether the right targets fit better beyond doubt, by most of what was learned.

    It is asked after every sample, and one yes is final. The evidence grows with the run, so that
    the chance of a false yes does not.
    """
    if len(pairings) < _FEWEST_PAIRINGS:
        return False
    own, exchanged = np.array(pairings[len(pairings) // 2 :]).T
    gains = exchanged - own
    error = gains.std(ddof=1) / len(gains) ** 0.5
    return bool(gains.mean() > max(_STANDARD_ERRORS * error, (baseline - own.mean()) / 2))
