"""The validation loss, and training-only layers that stay active in validation."""

import re
from collections import Counter
from contextlib import ExitStack
from math import isfinite
from typing import Any

from torch import Tensor

from lightning_nndebug.backends.batch import fingerprint
from lightning_nndebug.backends.private import BatchNorm
from lightning_nndebug.core.fit import Fit
from lightning_nndebug.core.forward import ForwardPass
from lightning_nndebug.core.model import Names
from lightning_nndebug.core.probe import Interest, Probe
from lightning_nndebug.measure.graph import DROPOUT_FUNCTIONS, dropout_is_active
from lightning_nndebug.measure.wiring import acts_in_training_only

_MASK_FUNCTIONS = {"bernoulli", "bernoulli_", "rand", "rand_like"}
_LOSSES = {"bce", "ce", "elbo", "mae", "mse", "nll", "rmse"}
# A best value starts at infinity, and the spread of a single value is NaN.
_NOT_A_MEAN = {"best", "lowest", "min", "std", "var"}


def _is_loss(name: str) -> bool:
    words = set(re.findall("[a-z]+", name.lower()))
    return ("loss" in name.lower() or bool(words & _LOSSES)) and not words & _NOT_A_MEAN


def _returned_name(loader: int | None) -> str:
    """Several loaders are told apart as Lightning does it for what is logged."""
    return "the returned loss" + ("" if loader is None else f"/dataloader_idx_{loader}")


class ValidationLossProbe(Probe):
    """Follows the logged validation loss or, without one, what ``validation_step`` returns."""

    topics = ("validation_loss", "validation_run")

    def __init__(self, fit: Fit) -> None:
        super().__init__(fit)
        self._name: str | None = None
        self._returned: dict[int | None, tuple[Tensor | float, int]] = {}
        for topic in self.topics:
            self.history.unmeasured[topic] = "no validation loss was logged or returned"

    def end_validation_batch(self, loss: Any) -> None:
        if isinstance(loss, Tensor) and loss.ndim == 0:
            loss = loss.detach().float()
        elif not isinstance(loss, float):
            return
        loader = getattr(self.fit, "validation_loader", None)
        total, count = self._returned.get(loader, (0.0, 0))
        self._returned[loader] = total + loss, count + 1

    def end_validation(self, losses: dict[str, float]) -> None:
        returned, self._returned = self._returned, {}
        # Among `val_loss` and `val_kl_loss`, the shorter name is the total.
        named = [name for name in losses if "loss" in name.lower() and _is_loss(name)]
        self._name = self._name or min(named, key=len, default=None)
        value = losses.get(self._name or "")
        every = {name: losses[name] for name in filter(_is_loss, losses)}
        # A step that logs a loss may return it too, before leaving out the batches that are NaN.
        if self._name is None and returned:
            means = {i: float(total) / count for i, (total, count) in returned.items()}
            every |= {_returned_name(loader): mean for loader, mean in means.items()}
            totals, counts = zip(*returned.values(), strict=True)
            value = sum(map(float, totals)) / sum(counts)
        if every:
            self.history.latest_validation = every
            self.history.touch("validation_run")
        if value is not None and isfinite(value):
            self.history.validation_losses.append((self.history.step, value))
            self.history.touch("validation_loss")
        elif value is not None:
            self.history.unmeasured["validation_loss"] = "the validation loss was never finite"


class ValidationModeProbe(Probe):
    """Watches the first validation batch for dropout that still drops."""

    topics = ("validation_mode",)

    def __init__(self, fit: Fit) -> None:
        super().__init__(fit)
        self._exit = ExitStack()
        self._active: dict[str, None] = {}
        self._draws: Counter[tuple[str | None, str | None]] = Counter()
        self._watching = self._done = False
        self._error: Exception | None = None

    def begin_validation_batch(self, batch: Any) -> None:
        if self._done:
            return
        self._done = self._watching = True
        interests = [(self, Interest(functions=DROPOUT_FUNCTIONS | _MASK_FUNCTIONS))]
        self._forward = ForwardPass(Names(self.fit.model), None, interests, self._note)
        self._exit.enter_context(self._forward)

    def _note(self, probe: Probe, error: Exception) -> None:
        """Raised after the batch, since here it would be raised in the user's step."""
        self._error = error

    def on_function(
        self, forward: ForwardPass, name: str, args: Any, kwargs: Any, result: Any
    ) -> None:
        running = forward.names.modules.get(forward.where or "")
        if name in _MASK_FUNCTIONS:  # Only its name tells a hand-written dropout from other noise.
            if "drop" in type(running).__name__.lower():
                self._active[forward.where or ""] = None
        elif dropout_is_active(name, args, kwargs):
            self._active[forward.where or ""] = None
            self._draws[forward.where, fingerprint(args[:1])] += 1

    def end_validation_batch(self, loss: Any) -> None:
        if not self._watching:
            return
        self.close()
        if self._error is not None:
            raise self._error
        for name, module in self.fit.modules.items():
            if module.training and acts_in_training_only(module):
                self._active[name] = None
        # Several draws for one input are Monte Carlo dropout, which does not excuse BatchNorm.
        is_sampling = max(self._draws.values(), default=0) > 2
        is_sampling |= self._forward.ran_compiled  # Which hides the draws.
        self.history.active_in_validation = [
            name
            for name in self._active
            if not is_sampling or isinstance(self.fit.modules.get(name), BatchNorm)
        ]
        self.history.touch("validation_mode")

    def close(self) -> None:
        self._watching = False
        self._exit.close()
