"""Checks the backward of each module by itself, and then that of the whole step.

A wrong backward spoils the gradient of every layer before it. Run alone, on the inputs that it
had in the step, only the culprit and the modules that contain it disagree.
"""

from collections.abc import Callable, Sequence
from contextlib import nullcontext
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd.function import BackwardCFunction
from torch.nn.parameter import is_lazy

from lightning_nndebug.backends.autograd import upstream
from lightning_nndebug.backends.batch import map_tensors, tensors
from lightning_nndebug.backends.generators import reseed
from lightning_nndebug.backends.select import is_named
from lightning_nndebug.backends.values import is_ordinary
from lightning_nndebug.core.fit import Fit
from lightning_nndebug.core.model import is_layer, user_attributes
from lightning_nndebug.errors import Unavailable, why_not
from lightning_nndebug.integrations.lightning.first_batch import on_first_batch
from lightning_nndebug.thresholds import require_positive
from lightning_nndebug.tools.blame import owning_up, raise_unless_theirs
from lightning_nndebug.tools.gradcheck.calls import ModuleCall, recording_calls, state_rewinder
from lightning_nndebug.tools.gradcheck.differences import (
    FAILS_OVER,
    PASSES_UNDER,
    UNREPEATABLE,
    Direction,
    Projection,
    differentiate,
    jitter,
)
from lightning_nndebug.tools.gradcheck.modes import StopGradients, in_float64, widen
from lightning_nndebug.tools.gradcheck.result import (
    STEP,
    GradientCheck,
    LayerGradient,
    Status,
    judge,
)
from lightning_nndebug.tools.trial import Trial, convert_weights, is_quantized_layer

_TOOL = "check_gradients"


def check_gradients(
    model: Any,
    loader: Any = None,
    datamodule: Any = None,
    *,
    samples: int = 8,
    **trainer_kwargs: Any,
) -> GradientCheck:
    """Compare autograd with finite differences on a float64 copy, and name a wrong backward.

    A relative difference under 1e-5 passes and one over 1e-3 fails. The cost is that of some
    dozens of forward passes, however many parameters there are.

    Args:
        samples: The most samples of the batch to use.
        trainer_kwargs: Settings of the fit to come, such as ``accelerator``. The CPU takes the
            place of MPS.

    Example:
        >>> result = check_gradients(model, loader)
        >>> result.passed, result.where
    """
    require_positive("samples", samples, whole=True)
    accelerator = trainer_kwargs.get("accelerator", "auto")
    is_mps = accelerator == "mps" or is_named(accelerator, "MPSAccelerator")
    # Apple's GPUs have no float64.
    if is_mps or (accelerator in ("auto", "gpu") and torch.backends.mps.is_available()):
        trainer_kwargs.update(accelerator="cpu", devices=1)
    return on_first_batch(
        owning_up(_TOOL)(lambda fit, batch: _Checker(fit, batch, samples).run()),
        model,
        loader,
        datamodule,
        **trainer_kwargs,
    )


def _widen_attribute(value: Any) -> None:
    """``double()`` does not reach a tensor or a module that was never registered."""
    for tensor in filter(is_ordinary, tensors(value)):
        tensor.data = widen(tensor.data)
    items = value.values() if isinstance(value, dict) else value
    for item in items if isinstance(value, list | tuple | dict) else ():
        if isinstance(item, nn.Module):
            convert_weights(item, torch.float64)


def _obstacle(module: nn.Module) -> str | None:
    """Why finite differences cannot be taken of this module, or of one that holds it."""
    if any(map(is_quantized_layer, module.modules())):
        return "it has quantized weights, which have no float64 form"
    if any(p.requires_grad and not is_lazy(p) and not is_ordinary(p) for p in module.parameters()):
        return "it trains a weight that is not a plain dense tensor"
    return None


def _why_unchecked(error: Exception) -> str:
    """Raises an error of ours, which must not read as the model's."""
    try:
        raise_unless_theirs(error, _TOOL)
    except Unavailable as refusal:
        return str(refusal)
    return why_not(error)


def _custom_functions(outputs: Sequence[Tensor]) -> tuple[str, ...]:
    seen: set[Any] = set()
    nodes = [node for output in outputs for node in upstream(output.grad_fn, seen)]
    kinds = {type(node) for node in nodes if isinstance(node, BackwardCFunction)}
    return tuple(sorted(kind.__name__.removesuffix("Backward") for kind in kinds))


class _Checker:
    def __init__(self, fit: Fit, batch: Any, samples: int) -> None:
        self._fit = fit
        trial = Trial(fit, plain=False)
        self._sandbox, self._names = trial.sandbox, trial.names
        self._generator = torch.Generator().manual_seed(0)
        self._batch = trial.fewer_rows(batch, samples)
        # By design, the gradient of such a table is not the derivative, or not in every row.
        tables = [
            m for m in self._names.modules.values() if isinstance(m, nn.Embedding | nn.EmbeddingBag)
        ]
        self._padding = {id(table.weight): table.padding_idx for table in tables}
        self._exempt = {id(t.weight) for t in tables if t.max_norm or t.scale_grad_by_freq}
        self._callers: dict[str, set[str]] = {}

    def run(self) -> GradientCheck:
        # As it is first, so that an error of the step is told from one that float64 brings.
        calls, losses = self._record_calls()
        obstacle = _obstacle(self._sandbox.model)
        self._widen()
        with in_float64():
            try:
                calls, losses = (calls, losses) if obstacle else self._record_calls()
            except Exception as error:
                obstacle = f"in float64 {_why_unchecked(error)}"
            found = [self._check_module(name, call) for name, call in calls.items()]
            steps = [
                LayerGradient(STEP, "not checked", note=obstacle)
                if obstacle
                else self._check_step(position)
                for position in range(losses)
            ]
        rows = [row for row in (*found, *steps) if row is not None]
        return judge(rows, self._callers)

    def _widen(self) -> None:
        self._batch = map_tensors(self._batch, widen)
        convert_weights(self._sandbox.model, torch.float64)
        self._sandbox.autocast = nullcontext
        for _, value in user_attributes(self._names.modules):
            _widen_attribute(value)
        for parameter in self._trainable(self._sandbox.model):
            jitter(parameter, self._generator)

    def _trainable(self, module: nn.Module, recurse: bool = True) -> list[Tensor]:
        return [
            p
            for p in module.parameters(recurse)
            if p.requires_grad and not is_lazy(p) and p.is_floating_point() and p.numel()
            if id(p) not in self._exempt and is_ordinary(p)
        ]

    def _run_step(self) -> list[Tensor]:
        return self._sandbox.run(map_tensors(self._batch))

    def _record_calls(self) -> tuple[dict[str, ModuleCall], int]:
        """Also the count of losses."""
        with recording_calls(self._names, self._callers) as calls:
            losses = self._run_step()
        return calls, len(losses)

    def _check_module(self, name: str, call: ModuleCall) -> LayerGradient | None:
        module = self._names.modules[name]
        if obstacle := _obstacle(module):
            return LayerGradient(name, "not checked", note=obstacle)
        inputs = [tensor for tensor in call.inputs if tensor.numel()]
        for tensor in inputs:
            jitter(tensor, self._generator)
        own = self._trainable(module, recurse=is_layer(module))
        groups = {
            self._names.of_parameter[id(p)].removeprefix(f"{name}."): [p]
            for p in own
            if id(p) in self._names.of_parameter
        }
        if is_layer(module):
            groups["input"] = inputs
        else:
            groups["all"] = [*inputs, *self._trainable(module)]
        return self._check(name, module, lambda: tensors(call.repeat(module)), groups)

    def _check_step(self, position: int) -> LayerGradient | None:
        model = self._sandbox.model
        parameters = self._trainable(model)

        def loss() -> list[Tensor]:
            if len(losses := self._run_step()) <= position:
                raise Unavailable(UNREPEATABLE)
            return [losses[position]]

        if self._fit.several_passes:  # Each loss is meant for the optimizer that is toggled on.
            model.zero_grad()
            try:
                differentiate(loss())
            except Exception as error:
                return LayerGradient(STEP, "not checked", note=_why_unchecked(error))
            parameters = [p for p in parameters if p.grad is not None]
        own = {self._names.of_parameter[id(p)]: [p] for p in self._trainable(model, recurse=False)}
        wanted = set(map(id, parameters))
        groups = {name: group for name, group in own.items() if id(group[0]) in wanted}
        return self._check(STEP, model, loss, {**groups, "all": parameters})

    def _check(
        self,
        name: str,
        module: nn.Module,
        function: Callable[[], list[Tensor]],
        groups: dict[str, list[Tensor]],
    ) -> LayerGradient | None:
        groups = {label: group for label, group in groups.items() if group}
        rewind, stops = state_rewinder(module), StopGradients()

        def evaluate(context: Any) -> list[Tensor]:
            rewind()
            reseed(self._fit.device)
            with context:
                return [o for o in function() if o.is_floating_point() and is_ordinary(o)]

        try:
            found = self._compare(name, partial(evaluate, nullcontext()), groups)
            if found is not None and found.status != "agrees":
                held = self._compare(name, partial(evaluate, stops), groups)
                if held is not None and held.status == "agrees":
                    line = next(iter(stops.lines), None)
                    note = f"a value leaves autograd at {line}"
                    return replace(held, status="stopped", note=note) if line else held
                return held
        except Exception as error:  # The module runs alone, on other numbers than it expects.
            return LayerGradient(name, "not checked", note=_why_unchecked(error))
        finally:
            rewind()
            module.zero_grad()
        return found

    def _compare(
        self, name: str, evaluate: Callable[[], list[Tensor]], groups: dict[str, list[Tensor]]
    ) -> LayerGradient | None:
        """The group that agrees least. None if there is no backward to check."""
        if not groups:
            return None
        variables = [tensor for group in groups.values() for tensor in group]
        projection = Projection(evaluate, variables, self._generator)
        if not projection.outputs:
            return None
        functions, rows = _custom_functions(projection.outputs), []
        # Among many tensors, a few small ones that get nothing would go unnoticed.
        unreached = [tensor for tensor in groups.get("all", ()) if tensor.grad is None]
        if unreached:
            groups = {**groups, "tensors without gradient": unreached}
        for label, group in groups.items():
            directions = [Direction(t, self._generator, self._padding.get(id(t))) for t in group]
            slopes = projection.compare(directions)
            status: Status = "agrees" if slopes.difference < PASSES_UNDER else "unclear"
            if slopes.difference > FAILS_OVER:
                status = "surrogate" if slopes.numerical == 0 else "wrong"
            rows.append(LayerGradient(name, status, label, **vars(slopes), functions=functions))
        return max(rows, key=lambda row: (row.status == "wrong", row.difference))
