"""The validation loss, and training-only layers that stay active in validation."""

from collections import Counter
from contextlib import ExitStack
from math import isfinite
from typing import Any

from torch import Tensor

from lightning_nndebug.backends.private import BatchNorm, uses_compile
from lightning_nndebug.fit import Fit
from lightning_nndebug.measure.batch import fingerprint
from lightning_nndebug.measure.forward import ForwardPass, Names
from lightning_nndebug.measure.graph import DROPOUT_FUNCTIONS, dropout_is_active
from lightning_nndebug.measure.probe import Interest, Probe
from lightning_nndebug.measure.wiring import acts_in_training_only

_MASK_FUNCTIONS = {"bernoulli", "bernoulli_", "rand", "rand_like"}


class ValidationLossProbe(Probe):
    """Follows the logged validation loss or, without one, what ``validation_step`` returns."""

    topics = ("validation_loss",)

    def __init__(self, fit: Fit) -> None:
        super().__init__(fit)
        self._name: str | None = None
        self._total: Tensor | float = 0.0
        self._count = 0
        self.history.unmeasured["validation_loss"] = "no validation loss was logged or returned"

    def end_validation_batch(self, loss: Any) -> None:
        if self._name is None and isinstance(loss, Tensor) and loss.ndim == 0:
            self._total, self._count = self._total + loss.detach().float(), self._count + 1

    def end_validation(self, losses: dict[str, float]) -> None:
        # Among `val_loss` and `val_kl_loss`, the shorter name is the total.
        named = [name for name in losses if "loss" in name.lower()]
        self._name = self._name or min(named, key=len, default=None)
        value = losses.get(self._name or "")
        if self._name is None and self._count:
            value = float(self._total) / self._count
        self._total, self._count = 0.0, 0
        if value is not None and isfinite(value):
            self.history.validation_losses.append((self.history.step, value))
            self.history.touch("validation_loss")


class ValidationModeProbe(Probe):
    """Watches the first validation batch for dropout that still drops."""

    topics = ("validation_mode",)

    def __init__(self, fit: Fit) -> None:
        super().__init__(fit)
        self._exit = ExitStack()
        self._active: dict[str, None] = {}
        self._draws: Counter[tuple[str | None, str | None]] = Counter()
        self._watching = self._done = False

    def begin_validation_batch(self, batch: Any) -> None:
        if self._done:
            return
        self._done = self._watching = True
        if not uses_compile(list(self.fit.model.modules())):
            interests = [(self, Interest(functions=DROPOUT_FUNCTIONS | _MASK_FUNCTIONS))]
            self._exit.enter_context(ForwardPass(Names(self.fit.model), None, interests))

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
        for name, module in self.fit.modules.items():
            if module.training and acts_in_training_only(module):
                self._active[name] = None
        # Several draws for one input are Monte Carlo dropout, which does not excuse BatchNorm.
        is_sampling = max(self._draws.values(), default=0) > 2
        self.history.active_in_validation = [
            name
            for name in self._active
            if not is_sampling or isinstance(self.fit.modules.get(name), BatchNorm)
        ]
        self.history.touch("validation_mode")

    def close(self) -> None:
        self._watching = False
        self._exit.close()
