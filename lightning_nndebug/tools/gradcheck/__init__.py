"""Checks the backward of each module by itself, and then that of the whole step.

A wrong backward spoils the gradient of every layer before it. Run alone, on the inputs that it
had in the step, only the culprit and the modules that contain it disagree.
"""

import copy
from collections.abc import Callable, Sequence
from contextlib import ExitStack, nullcontext, suppress
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd.function import BackwardCFunction
from torch.nn.parameter import is_lazy

from lightning_nndebug.backends import private
from lightning_nndebug.backends.batch import map_tensors, tensors
from lightning_nndebug.backends.select import is_named
from lightning_nndebug.backends.values import is_ordinary
from lightning_nndebug.core.fit import Fit
from lightning_nndebug.core.model import ModuleStack, Names, is_layer
from lightning_nndebug.errors import Unavailable, why_not
from lightning_nndebug.integrations.lightning.first_batch import on_first_batch
from lightning_nndebug.measure.wiring import user_attributes
from lightning_nndebug.sandbox.run import reseed
from lightning_nndebug.thresholds import require_positive
from lightning_nndebug.tools.blame import owning_up, raise_unless_theirs
from lightning_nndebug.tools.gradcheck.differences import (
    FAILS_OVER,
    PASSES_UNDER,
    UNREPEATABLE,
    Direction,
    Projection,
    differentiate,
    jitter,
)
from lightning_nndebug.tools.gradcheck.float64 import in_float64, widen
from lightning_nndebug.tools.gradcheck.result import STEP, GradientCheck, LayerGradient, Status
from lightning_nndebug.tools.gradcheck.stop_gradients import StopGradients
from lightning_nndebug.tools.gradcheck.verdict import judge
from lightning_nndebug.tools.trace import fewer_rows
from lightning_nndebug.tools.weights import convert_weights, is_quantized_layer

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


@dataclass
class _Call:
    """A copy of the arguments that a module received, and those that need a gradient."""

    arguments: tuple[Any, dict[str, Any]]
    inputs: list[Tensor]

    @classmethod
    def copy_of(cls, arguments: Any) -> "_Call":
        copies = {
            id(t): widen(t.detach().clone()).requires_grad_(t.requires_grad)
            for t in tensors(arguments)
        }
        inputs = [
            t
            for t in copies.values()
            if t.requires_grad and t.is_floating_point() and is_ordinary(t)
        ]
        return cls(copy.deepcopy(arguments, dict(copies)), inputs)

    def repeat(self, module: nn.Module) -> Any:
        clones = {id(tensor): tensor.clone() for tensor in tensors(self.arguments)}
        args, kwargs = copy.deepcopy(self.arguments, clones)  # The module may work in place.
        return module(*args, **kwargs)


def _rewinder(model: nn.Module) -> Callable[[], None]:
    """What puts back the buffers and attributes that a forward pass changes."""
    saved = [(m, dict(vars(m)), dict(private.own_buffers(m))) for m in model.modules()]

    def rewind() -> None:
        for module, attributes, buffers in saved:
            vars(module).update(attributes)
            private.own_buffers(module).update(
                {key: None if b is None else b.detach().clone() for key, b in buffers.items()}
            )

    return rewind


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
    pending, seen = [output.grad_fn for output in outputs], {}
    while pending:
        node = pending.pop()
        if node is not None and id(node) not in seen:
            seen[id(node)] = node
            pending.extend(following for following, _ in node.next_functions)
    kinds = {type(node) for node in seen.values() if isinstance(node, BackwardCFunction)}
    return tuple(sorted(kind.__name__.removesuffix("Backward") for kind in kinds))


class _Checker:
    def __init__(self, fit: Fit, batch: Any, samples: int) -> None:
        self._fit = fit
        self._sandbox = sandbox = fit.sandbox()
        self._names = Names(sandbox.model)
        self._generator = torch.Generator().manual_seed(0)
        self._batch = fewer_rows(fit, sandbox, batch, samples)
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

    def _record_calls(self) -> tuple[dict[str, _Call], int]:
        """One call of each module, in the order in which they ended, and the count of losses."""
        calls: dict[str, _Call] = {}
        stack = ModuleStack(self._names)
        ended: dict[str, None] = {}

        def before(name: str, module: nn.Module, args: Any, kwargs: Any) -> None:
            self._callers.setdefault(name, {STEP}).update(set(stack.running) - {name, ""})
            needed = sum(tensor.requires_grad for tensor in tensors((args, kwargs)))
            if name not in calls or (needed and not calls[name].inputs):
                # Arguments that cannot be copied leave the module to the one that calls it.
                with suppress(TypeError, RuntimeError):
                    calls[name] = _Call.copy_of((args, kwargs))

        def after(module: nn.Module, args: Any, output: Any) -> None:
            ended.setdefault(self._names.of_module[id(module)])

        with stack.following(), ExitStack() as hooks:
            for name, module in self._names.modules.items():
                if name and not isinstance(module, torch.jit.ScriptModule):
                    hooks.enter_context(
                        module.register_forward_pre_hook(
                            partial(before, name), prepend=True, with_kwargs=True
                        )
                    )
                    hooks.enter_context(module.register_forward_hook(after, always_call=True))
            losses = self._run_step()
        return {name: calls[name] for name in ended if name in calls}, len(losses)

    def _check_module(self, name: str, call: _Call) -> LayerGradient | None:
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
        rewind, stops = _rewinder(module), StopGradients()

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
