"""One training step on one batch, laid out in tables."""

from collections import Counter
from collections.abc import Iterator
from math import isfinite
from typing import Any

import numpy as np
from torch import Tensor, nn
from torch.nn.parameter import is_lazy
from torch.optim import Optimizer

from lightning_nndebug.backends import private
from lightning_nndebug.backends.batch import digest, main_output, map_tensors, of_any_layout, thin
from lightning_nndebug.backends.generators import reseed
from lightning_nndebug.backends.norms import exact_norm
from lightning_nndebug.backends.optimizers import parameters_of
from lightning_nndebug.backends.values import (
    computable,
    is_sparse,
    readable_values,
    unpacked_shape,
    values_of,
    weight_values,
)
from lightning_nndebug.checks.activations.probes import STATISTICS, summarise
from lightning_nndebug.checks.causes import RULES
from lightning_nndebug.checks.loss.probes import main_criterion, supervised
from lightning_nndebug.checks.preflight.rehearsal import Rehearsal
from lightning_nndebug.core.criteria import guessing_loss
from lightning_nndebug.core.diagnosis import fold
from lightning_nndebug.core.events import Loss
from lightning_nndebug.core.fit import Fit
from lightning_nndebug.core.forward import ForwardPass
from lightning_nndebug.core.model import Names, is_layer, user_attributes
from lightning_nndebug.core.probe import Probe
from lightning_nndebug.errors import describe, raise_if_asked
from lightning_nndebug.finding import Finding, Findings
from lightning_nndebug.integrations.lightning.first_batch import on_first_batch
from lightning_nndebug.names import clean_name, some
from lightning_nndebug.sandbox.run import Hooks
from lightning_nndebug.thresholds import Thresholds
from lightning_nndebug.tools.blame import owning_up, raise_unless_theirs
from lightning_nndebug.tools.examine import batch as examine_batch
from lightning_nndebug.tools.examine.operands import OperandWatch
from lightning_nndebug.tools.examine.result import Examination, LayerOutput, ParameterStep, fault
from lightning_nndebug.tools.examine.tokens import first_row
from lightning_nndebug.tools.trial import Trial

_MOST_ELEMENTS = 2**20
_MOST_CALLS = 3


def examine(
    model: Any, loader: Any = None, datamodule: Any = None, **trainer_kwargs: Any
) -> Examination:
    """Take one training step on a copy of the model, and print what went in and what came of it.

    If the step raises, the tables show how far it got and the last lines name the cause.

    Args:
        trainer_kwargs: Settings of the fit to come, such as ``precision`` or ``accelerator``.

    Example:
        >>> result = examine(model, loader)
        >>> result.problems, result.baseline
    """
    result = on_first_batch(_examine, model, loader, datamodule, **trainer_kwargs)
    print(result)
    return result


class _Layers(Probe):
    """Summarises each layer's output, and notes which tensors of the batch reach a layer."""

    def __init__(self, fit: Fit) -> None:
        super().__init__(fit)
        self.outputs: list[LayerOutput] = []
        self.inputs: set[int] = set()
        self.first_non_finite: str | None = None
        self._calls: Counter[str] = Counter()

    def on_module(self, forward: ForwardPass, name: str, module: nn.Module, output: Any) -> None:
        output = main_output(output)
        value = readable_values(output) if output is not None and name else None
        if value is None:
            return
        if next(module.parameters(), None) is not None and is_layer(module):
            self.inputs |= forward.lineage.origin(output).leaves
        if self.first_non_finite is None and (value.isnan() | value.isposinf()).any():
            self.first_non_finite = name
        self._calls[name] += 1
        calls = self._calls[name]
        if is_layer(module) and calls <= _MOST_CALLS:
            with np.errstate(all="ignore"):
                found = summarise([thin(value.detach(), _MOST_ELEMENTS).clone()])[0]
            site = name if calls == 1 else f"{name}#{calls}"
            statistics = {key: float(found[key][0]) for key in STATISTICS}
            self.outputs.append(
                LayerOutput(
                    site, type(module).__name__, examine_batch.shape_of(output), **statistics
                )
            )


class _Step:
    """One watched step of a copy, and what is left of it if it raises."""

    def __init__(self, fit: Fit, original: Any) -> None:
        trial = Trial(fit, plain=False)
        self.sandbox = sandbox = trial.sandbox
        self.layers = _Layers(fit)
        self.error: Exception | None = None
        self.notes: list[str] = []
        self._parameters = trial.names.parameters
        self._before: dict[str, Tensor] = {
            n: p for n, p in fit.parameters.items() if not is_lazy(p)
        }
        self._gradients: dict[str, float] = {}
        batch = map_tensors(original)
        self.tensors = dict(_every_tensor(trial.names, batch))
        self.forward = forward = trial.trace(batch, self.layers, self._probe_failed)
        self.operands = OperandWatch(forward, self._name_of)
        hooks = Hooks(
            before_backward=lambda loss: forward.losses.append(loss.detach()),
            before_update=self._before_update,
            after_update=lambda optimizer: setattr(forward, "paused", False),
        )
        reseed(fit.device)
        try:
            with self.operands, forward:
                sandbox.run(batch, hooks, update=True)
            if fit.several_passes and not sandbox.updates:  # It accumulates by hand.
                sandbox.batch_index = 1
                trial.step(original, Hooks(before_update=self._before_update))
        except Exception as error:  # The user's code may raise anything.
            raise_unless_theirs(error, "examine")
            self.error = error

    def _probe_failed(self, probe: Probe, error: Exception) -> None:
        raise_if_asked(error)
        self.notes.append(f"Some layers are left out, after an internal error ({describe(error)}).")

    def _name_of(self, tensor: Tensor) -> str | None:
        whole = private.base_of(tensor)
        return next((n for n, t in self.tensors.items() if t is tensor or t is whole), None)

    def _before_update(self, optimizer: Optimizer) -> None:
        self.forward.paused = True
        held = _held([optimizer])
        for name, parameter in self._parameters.items():
            if id(parameter) in held and parameter.grad is not None:
                self._gradients.setdefault(name, exact_norm(parameter.grad))
                if name not in self._before:  # It was lazy until this step.
                    self._before[name] = parameter.detach().clone()

    def parameter_steps(self) -> Iterator[ParameterStep]:
        held, scaler = _held(self.sandbox.optimizers), self.sandbox.scaler
        for name, p in self._parameters.items():
            gradient, change = self._gradients.get(name), None
            if gradient is None and p.grad is not None:
                gradient = exact_norm(p.grad) / (1.0 if scaler is None else scaler.get_scale())
            if self.error is None and name in self._before and p.numel():
                change = _largest_change(self._before[name], p)
            shape = () if is_lazy(p) else unpacked_shape(p)
            yield ParameterStep(name, shape, p.requires_grad, id(p) in held, gradient, change)


def _largest_change(before: Tensor, after: Tensor) -> float | None:
    if digest(before) == digest(after):  # Spares decoding a frozen base.
        return 0.0
    if is_sparse(after):  # The update may have stored other positions.
        change = values_of(after.detach().to_sparse_coo() - before.detach().to_sparse_coo())
    else:
        old, new = weight_values(before), weight_values(after)
        change = None if old is None or new is None else computable(new) - computable(old)
    return None if change is None else float(change.abs().max())


def _held(optimizers: list[Optimizer]) -> set[int]:
    return set(map(id, parameters_of(*optimizers)))


def _every_tensor(names: Names, batch: Any) -> Iterator[tuple[str, Tensor]]:
    yield from of_any_layout(batch, "batch")
    for name, tensor in (*names.root.named_parameters(), *names.root.named_buffers()):
        yield clean_name(name), tensor
    for name, value in user_attributes(names.modules):
        if isinstance(value, nn.Module):  # One that a plain list hides is not moved either.
            yield from value.named_parameters(name)
        yield from of_any_layout(value, name)


def _non_finite(step: _Step, batch: Any, parameters: list[ParameterStep]) -> Finding | None:
    if not all(loss.isfinite().all() for loss in step.forward.losses):
        seen = "The loss is not finite"
        if spoiled := examine_batch.non_finite_tensors(batch):
            return fault(f"{seen}, and neither is {some(spoiled)}.", "Clean the data.", spoiled[0])
        if layer := step.layers.first_non_finite:
            return fault(f"{seen}. The first output that is not comes from {layer}.", where=layer)
        return fault(f"{seen}, though no layer's output is to blame.", "Check its formula.")
    spoiled = [p.name for p in reversed(parameters) if not isfinite(p.gradient or 0.0)]
    if spoiled and step.sandbox.scaler is None:  # Under a loss scaler, overflows are routine.
        return fault(
            f"The loss is finite, and the gradient of {some(spoiled)} is not.",
            "Look for an infinite derivative, such as that of sqrt at zero.",
            spoiled[0],
        )
    return None


def _exact_faults(fit: Fit, batch: Any) -> list[Finding]:
    """The rules that a few more steps settle, so that a layer which starts at zero is no fault."""
    sandbox = Trial(fit).sandbox
    own = Fit(sandbox.model, sandbox.optimizers)
    own.several_passes = fit.several_passes
    rehearsal = Rehearsal(own, Thresholds(), fit.run.ignore)
    monitor = rehearsal.monitor
    hooks = Hooks(
        before_backward=lambda loss: monitor.before_backward(Loss(loss)),
        before_update=lambda optimizer: monitor.before_update(own.optimizers.index(optimizer)),
        after_update=lambda optimizer: monitor.after_update(own.optimizers.index(optimizer)),
    )
    try:
        while rehearsal.is_watching:
            with rehearsal.watching(copied := map_tensors(batch)):
                sandbox.run(copied, hooks, update=True)
            sandbox.batch_index += 1
    except Exception as error:
        raise_unless_theirs(error, "examine")
        return [fault(f"The first step went through, and a later one raised {describe(error)}")]
    return fold(rehearsal.findings, RULES)


@owning_up("examine")
def _examine(fit: Fit, batch: Any) -> Examination:
    step = _Step(fit, batch)
    forward, parameters = step.forward, list(step.parameter_steps())
    findings = Findings(step.operands.findings)
    if step.error is not None:
        findings.append(step.operands.explain(step.error))
    elif not _held(fit.optimizers):
        fix = "Return one from configure_optimizers."
        findings.append(fault("No optimizer holds a parameter.", fix))
    elif non_finite := _non_finite(step, batch, parameters):
        findings.append(non_finite)
    else:
        findings += _exact_faults(fit, batch)
    is_scalar = all(loss.numel() == 1 and not loss.is_meta for loss in forward.losses)
    main = main_criterion(forward) if is_scalar and forward.lineage.broadcast is None else None
    criteria = [c for c in (main, *supervised(forward), step.operands.criterion) if c is not None]
    targets = {leaf for criterion in criteria for leaf in criterion.target_leaves}
    counts = examine_batch.class_counts(criteria[0] if criteria else None)
    guess = guessing_loss(main, main.target_rows()) if main else None
    return Examination(
        findings=findings,
        notes=step.notes,
        error=None if step.error is None else describe(step.error),
        batch=examine_batch.describe_batch(batch, step.layers.inputs, targets),
        class_counts=counts,
        samples=examine_batch.first_samples(batch, targets),
        first_row=first_row(fit, forward),
        layers=step.layers.outputs,
        parameters=parameters,
        device=str(fit.device),
        misplaced={n: str(t.device) for n, t in step.tensors.items() if t.device != fit.device},
        losses=[loss.item() for loss in forward.losses] if is_scalar else [],
        criterion=None if main is None else main.name,
        baseline=guess * main.terms if main and guess is not None else None,
        majority_accuracy=max(counts.values()) / sum(counts.values()) if counts else None,
    )
