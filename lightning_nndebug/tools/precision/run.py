"""A few steps of a copy, measured so that two precisions can be compared."""

from dataclasses import dataclass, field
from math import isclose, isfinite
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from lightning_nndebug.backends.batch import thin
from lightning_nndebug.backends.optimizers import parameters_of
from lightning_nndebug.backends.values import computable, is_sparse, weight_values
from lightning_nndebug.checks.preflight.outputs import Outputs
from lightning_nndebug.core.fit import Fit
from lightning_nndebug.errors import Unavailable
from lightning_nndebug.sandbox.run import Hooks
from lightning_nndebug.tools.trial import Trial

_SAMPLED_ELEMENTS = 2**16
# A GPU adds up in another order each time, which moves a loss by far less than this.
_SAME_LOSS = 1e-3


def _sample(tensor: Tensor) -> Tensor:
    """The same elements, whatever the layout."""
    values = weight_values(tensor.detach().to_dense() if is_sparse(tensor) else tensor)
    if values is None:
        raise Unavailable(f"the values of a {type(tensor).__name__} cannot be read")
    return computable(thin(values.contiguous(), _SAMPLED_ELEMENTS).cpu()).to(
        torch.float64, copy=True
    )


@dataclass
class Descent:
    """Tensors are samples of their elements.

    Attributes:
        losses: Before each step, and after the last.
        outputs: Of each module's first call in the first step, in the order in which they ended.
        gradients: Of the first step, unscaled.
        updates: How the first step changed the weights.
        is_noisy: Whether a second pass gives another loss, as when the step draws random numbers.
        is_repeatable: Whether a second copy takes the same course from the same seeds.
    """

    losses: list[float] = field(default_factory=list)
    outputs: dict[str, Tensor] = field(default_factory=dict)
    gradients: dict[str, Tensor] = field(default_factory=dict)
    updates: dict[str, Tensor] = field(default_factory=dict)
    is_noisy: bool = False
    is_repeatable: bool = True

    @property
    def is_finite(self) -> bool:
        return all(map(isfinite, self.losses))

    @property
    def has_finite_gradients(self) -> bool:
        return all(gradient.isfinite().all() for gradient in self.gradients.values())

    @property
    def fall(self) -> float:
        return self.losses[0] - min(self.losses)


def _first_step(fit: Fit, batch: Any, descent: Descent, scale: float | None) -> Trial:
    trial = Trial(fit)
    before: dict[Tensor, Tensor] = {}
    names = trial.names.of_parameter
    if scale is not None:
        trial.sandbox.scaler = torch.amp.GradScaler(fit.device.type, init_scale=scale)
    descent.gradients, descent.updates = {}, {}

    def before_update(optimizer: Optimizer) -> None:
        for p in parameters_of(optimizer):
            if id(p) in names and p.grad is not None and p not in before:
                descent.gradients[names[id(p)]], before[p] = _sample(p.grad), _sample(p)

    descent.losses = [trial.step(batch, Hooks(before_update=before_update))]
    descent.updates = {names[id(p)]: _sample(p) - values for p, values in before.items()}
    return trial


def _look(fit: Fit, batch: Any) -> Descent:
    descent, trial, outputs = Descent(), Trial(fit), Outputs(fit, every_module=True)
    with trial.trace(batch, outputs):
        losses = trial.losses(batch)
    for output in outputs.found:
        if output.name not in descent.outputs and weight_values(output.value) is not None:
            descent.outputs[output.name] = _sample(output.value)
    descent.is_noisy = trial.losses(batch, 1) != losses
    trial.sandbox.release()
    return descent


def descend_twice(fit: Fit, batch: Any, steps: int) -> Descent:
    """No seed of ours reaches a generator that the step keeps outside the model."""
    first, second = descend(fit, batch, steps), descend(fit, batch, steps)
    margin = _SAME_LOSS * abs(first.losses[0])
    pairs = zip(first.losses, second.losses, strict=False)
    first.is_repeatable = all(
        isclose(a, b, rel_tol=_SAME_LOSS, abs_tol=margin) for a, b in pairs if isfinite(margin)
    )
    return first


def descend(fit: Fit, batch: Any, steps: int) -> Descent:
    """Train on the batch without dropout, weight decay or schedule, and with the same noise."""
    descent = _look(fit, batch)
    scale = fit.backend.scaler and fit.backend.scaler.get_scale()
    trial = _first_step(fit, batch, descent, scale)
    # A loss scaler's first overflows are routine: it lowers its scale until they end.
    while scale and scale > 2**-8 and descent.is_finite and not descent.has_finite_gradients:
        scale /= 4
        trial.sandbox.release()
        trial = _first_step(fit, batch, descent, scale)
    while len(descent.losses) < steps and descent.is_finite:
        descent.losses.append(trial.step(batch))
    if descent.is_finite:
        descent.losses.append(sum(trial.losses(batch), 0.0))
    trial.sandbox.release()
    return descent
