"""The validation loss, and training-only layers that stay active in validation."""

from collections import Counter
from collections.abc import Mapping
from math import isfinite
from typing import Any

from torch import Tensor

from lightning_nndebug.backends.batch import fingerprint
from lightning_nndebug.backends.private import BatchNorm
from lightning_nndebug.checks.evaluation.names import is_loss
from lightning_nndebug.checks.evaluation.rules import (
    LatestValidation,
    ValidationLosses,
    ValidationMode,
)
from lightning_nndebug.checks.parameters.graph import DROPOUT_FUNCTIONS, dropout_is_active
from lightning_nndebug.core.events import Evaluation, EvaluationBatch
from lightning_nndebug.core.fit import Fit
from lightning_nndebug.core.forward import ForwardPass
from lightning_nndebug.core.model import acts_in_training_only
from lightning_nndebug.core.probe import Interest, Probe
from lightning_nndebug.names import owner

_MASK_FUNCTIONS = {"bernoulli", "bernoulli_", "rand", "rand_like"}


def _returned_name(loader: int | None) -> str:
    """Several loaders are told apart as Lightning does it for what is logged."""
    return "the returned loss" + ("" if loader is None else f"/dataloader_idx_{loader}")


class ValidationLossProbe(Probe):
    """Follows the logged validation loss or, without one, what ``validation_step`` returns."""

    makes = ValidationLosses, LatestValidation

    def __init__(self, fit: Fit) -> None:
        super().__init__(fit)
        self._name: str | None = None
        self._returned: dict[int | None, tuple[Tensor | float, int]] = {}

    def end_evaluation_batch(self, batch: EvaluationBatch) -> None:
        loss = batch.outputs.get("loss") if isinstance(batch.outputs, Mapping) else batch.outputs
        if isinstance(loss, Tensor) and loss.ndim == 0:
            loss = loss.detach().float()
        elif not isinstance(loss, float):
            return
        total, count = self._returned.get(batch.loader, (0.0, 0))
        self._returned[batch.loader] = total + loss, count + 1

    def end_evaluation(self, evaluation: Evaluation) -> None:
        losses, returned, self._returned = evaluation.logged, self._returned, {}
        if evaluation.stage != "validation":
            return
        # Among `val_loss` and `val_kl_loss`, the shorter name is the total.
        named = [name for name in losses if "loss" in name.lower() and is_loss(name)]
        self._name = self._name or min(named, key=len, default=None)
        value = losses.get(self._name or "")
        every = {name: losses[name] for name in filter(is_loss, losses)}
        # A step that logs a loss may return it too, before leaving out the batches that are NaN.
        if self._name is None and returned:
            means = {i: float(total) / count for i, (total, count) in returned.items()}
            every |= {_returned_name(loader): mean for loader, mean in means.items()}
            totals, counts = zip(*returned.values(), strict=True)
            value = sum(map(float, totals)) / sum(counts)
        if every:
            self.facts.put(LatestValidation(every))
        if value is not None and isfinite(value):
            self.facts[ValidationLosses].losses.append((self.run.step, value))
            self.facts.touch(ValidationLosses)
        elif value is not None:
            self.facts[ValidationLosses].not_finite.append((self.run.step, value))
            self.facts.unmeasured[ValidationLosses] = "the validation loss was never finite"


class ValidationModeProbe(Probe):
    """Watches the first validation batch for dropout that still drops."""

    makes = (ValidationMode,)

    def __init__(self, fit: Fit) -> None:
        super().__init__(fit)
        self._active: dict[str, None] = {}
        self._draws: Counter[tuple[str | None, str | None]] = Counter()

    def evaluation_interest(self, batch: EvaluationBatch) -> Interest | None:
        is_first = ValidationMode not in self.facts.measured
        return Interest(functions=DROPOUT_FUNCTIONS | _MASK_FUNCTIONS) if is_first else None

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

    def end_evaluation_forward(self, forward: ForwardPass, batch: EvaluationBatch) -> None:
        for name, module in self.fit.modules.items():
            if module.training and acts_in_training_only(module):
                self._active[name] = None
        # Several draws for one input are Monte Carlo dropout, which does not excuse BatchNorm.
        is_sampling = max(self._draws.values(), default=0) > 2
        is_sampling |= forward.ran_compiled  # Which hides the draws.
        active = [
            name
            for name in self._active
            if isinstance(self.fit.modules.get(name), BatchNorm)
            or not (is_sampling or self._was_picked(name))
        ]
        self.facts.put(
            ValidationMode(active, "the test" if batch.stage == "test" else "validation")
        )

    def _was_picked(self, name: str) -> bool:
        """A layer is in train mode within a module in eval mode only if someone has seen to it."""
        layer, parent = (self.fit.modules.get(each) for each in (name, owner(name)))
        is_layer = layer is not None and layer.training and acts_in_training_only(layer)
        return is_layer and parent is not None and not parent.training
