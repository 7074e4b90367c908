"""Trains copies of the weights on a replay."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.parameter import is_lazy
from torch.optim import Optimizer

from lightning_nndebug.backends.norms import norms_of
from lightning_nndebug.backends.optimizers import (
    SIDE_RUN_SCALE,
    base_rate,
    fresh_optimizer,
    groups_with_a_rate,
    parameters_of,
    step_unhooked,
    torch_class_of,
)
from lightning_nndebug.checks.preflight.outputs import Rows
from lightning_nndebug.core.events import Loss
from lightning_nndebug.core.fit import Fit
from lightning_nndebug.core.monitor import Monitor
from lightning_nndebug.errors import Unavailable
from lightning_nndebug.recording.memory import copy_size
from lightning_nndebug.recording.player import as_unavailable
from lightning_nndebug.recording.replay import Replay, stand_in
from lightning_nndebug.sandbox.copying import COPIES_PER_WEIGHT, require_room

_ADAM_RATE = 3e-4


class NeedsAllRows(Exception):
    """A weight gets a gradient from the whole batch, and none from the rows that were chosen."""


def uses_own_optimizers(fit: Fit) -> bool:
    """Whether torch's code alone steps them. LBFGS would evaluate the loss many times a step."""
    return all(torch_class_of(o) not in (None, torch.optim.LBFGS) for o in fit.optimizers)


def _has_gradient(tensor: Tensor) -> bool:
    return tensor.grad is not None and norms_of([tensor.grad]) != [0]


def own_rates(fit: Fit) -> list[float]:
    """Each group's learning rate, before any schedule or warm-up scaled it."""
    groups = groups_with_a_rate(fit.optimizers)
    rates = [max(base_rate(group), fit.first_rates.get(id(group), 0.0)) for group in groups]
    if any(rates):
        return rates
    # A callback may have begun its warm-up before ours saw the groups.
    return [base_rate(o.defaults) for o in fit.optimizers for _ in groups_with_a_rate([o])]


class Training:
    """No dropout, weight decay or schedule. Only the weights that an optimizer updates are copied.

    Args:
        factor: For the learning rates.
        with_adam: In place of the run's own optimizers.

    Attributes:
        stand_ins: What takes the place of each trainable tensor, by the ``id`` of that.
        stale: The line at which the step's Python would have read something else, if it would.
        rewrites_weights: Whether the step itself writes to weights that are being trained.
    """

    def __init__(
        self, fit: Fit, replay: Replay, rows: Rows, factor: float = 1.0, with_adam: bool = False
    ) -> None:
        self._fit, self._replay, self._rows = fit, replay, rows
        self.stale: str | None = None
        self._held = held = set(map(id, parameters_of(*fit.optimizers)))
        leaves = {id(leaf.source): leaf for leaf in replay.leaves.values() if leaf.requires_grad}
        # An optimizer may hold a backbone that runs without gradients.
        trained = {
            k: leaf for k, leaf in leaves.items() if k in held and leaf.source.grad is not None
        }
        on_host = [leaf.value for leaf in trained.values() if leaf.value.is_cpu]
        graph = int(replay.recording.graph_bytes * rows.share) if fit.device.type == "cpu" else 0
        require_room(COPIES_PER_WEIGHT * sum(map(copy_size, on_host)) + graph)
        self.rewrites_weights = any(leaf.is_written for leaf in trained.values())
        self.stand_ins = {
            key: stand_in(leaf, copies=key in trained)
            for key, leaf in leaves.items()
            if key in held or isinstance(leaf.source, nn.Parameter)
        }
        self._weights = [self.stand_ins[key] for key in trained]
        self._with_adam = with_adam
        if with_adam:
            self.optimizers: list[Any] = [torch.optim.Adam([{"params": self._weights}], _ADAM_RATE)]
        else:
            copies = {key: self.stand_ins[key] for key in trained}
            self.optimizers = [fresh_optimizer(optimizer, copies) for optimizer in fit.optimizers]
        self.groups = [group for optimizer in self.optimizers for group in optimizer.param_groups]
        rates = [_ADAM_RATE] if with_adam else own_rates(fit)
        for group, rate in zip(self.groups, rates, strict=True):
            group["lr"] = rate * factor
            if "weight_decay" in group:
                group["weight_decay"] = 0.0
        self._scale = SIDE_RUN_SCALE if torch.float16 in replay.recording.casts() else 1.0
        self._is_compared = False

    @property
    def has_gradients(self) -> bool:
        """From the latest step."""
        return any(map(_has_gradient, self.stand_ins.values()))

    def step(self, batch: list[Tensor], monitor: Monitor | None = None) -> Tensor:
        """One update, which the monitor sees as it would a real one. Returns the loss before it."""
        for tensor in self.stand_ins.values():
            tensor.grad = None
        rows, observer = self._rows, None if monitor is None else monitor.sampler.forward
        run = self._replay.run(batch, self.stand_ins, rows.edits, observer, rows.share, True)
        self.stale, (loss,) = self.stale or run.stale, run.losses
        if monitor is not None:
            monitor.before_backward(Loss(loss))
        with as_unavailable("the backward pass of a replay"):
            (loss if self._scale == 1 else loss * self._scale).backward()
        if not self._is_compared:
            self._require_real_gradients()
        is_finite = self._scale == 1 or self._unscale()
        indices = range(len(self._fit.optimizers))
        if monitor is not None:
            for index in indices:
                monitor.before_update(index)
        if is_finite:
            self._update()
        if monitor is not None:
            for index in indices:
                monitor.after_update(index)
        return loss.detach()

    def _require_real_gradients(self) -> None:
        """The step may do things to gradients and weights that no recorded call shows."""
        self._is_compared = True
        driven = {name: p for name, p in self._fit.parameters.items() if _has_gradient(p)}
        for name, real in driven.items():
            own = self.stand_ins.get(id(real))
            if own is None or own.grad is None:
                raise Unavailable(f"{name} gets its gradient in a way that was not recorded")
            if self._rows.share != 1 and not _has_gradient(own):
                raise NeedsAllRows
            if self._fit.several_passes and id(real) not in self._held:
                raise Unavailable(f"no optimizer holds {name}, which the step may update itself")
        if not driven and self.has_gradients:
            raise Unavailable("the real step had no gradient left after its first batch")

    def _unscale(self) -> bool:
        gradients = [t.grad for t in self.stand_ins.values() if t.grad is not None]
        for gradient in gradients:
            gradient.div_(self._scale)
        is_finite = sum(norms_of(gradients)) < float("inf")
        self._scale = self._scale if is_finite else max(self._scale / 2, 2.0)
        return is_finite

    def _update(self) -> None:
        limit = self._fit.run.plan.clip_norm
        with as_unavailable("the optimizer"):
            for weight in self._weights if self._with_adam else ():
                if weight.grad is not None and weight.grad.is_sparse:
                    weight.grad = weight.grad.to_dense()
            if limit:
                nn.utils.clip_grad_norm_(self._weights, limit)
            for optimizer in self.optimizers:
                step_unhooked(optimizer)


class _Groups:
    """All that the probes ask of an optimizer."""

    def __init__(self, real: Optimizer, rate: float, stand_in: Callable[[Any], Any]) -> None:
        parameters = (list(map(stand_in, group["params"])) for group in real.param_groups)
        self.param_groups = [{"lr": rate, "params": each} for each in parameters]


class ReplayFit(Fit):
    """The real modules, to be read only, with the stand-ins of a training as their parameters."""

    def __init__(self, real: Fit, training: Training) -> None:
        self._stand_ins = {
            id(p): training.stand_ins.get(id(p), nn.Parameter(p.detach()))
            for p in real.parameters.values()
            if p.requires_grad and not is_lazy(p)
        }
        rate = max(own_rates(real), default=_ADAM_RATE)
        optimizers: list[Any] = [_Groups(each, rate, self._stand_in) for each in real.optimizers]
        super().__init__(real.model, optimizers)

    def _stand_in(self, parameter: nn.Parameter) -> Any:
        return self._stand_ins.get(id(parameter), parameter)

    def named_parameters(self) -> list[tuple[str, nn.Parameter]]:
        return [(name, self._stand_in(p)) for name, p in self.model.named_parameters()]
