"""torch's private names, in one place."""

import sys
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager
from traceback import walk_stack
from types import FunctionType, MethodType
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.overrides import (
    TorchFunctionMode,
    _get_current_function_mode_stack,
    _pop_mode,
    _push_mode,
)
from torch.utils._device import DeviceContext
from torch.utils._python_dispatch import _disable_current_modes, is_traceable_wrapper_subclass

BatchNorm = nn.modules.batchnorm._BatchNorm
Dropout = nn.modules.dropout._DropoutNd
Loss = nn.modules.loss._Loss
FunctionBase: Any = torch.autograd.function._SingleLevelFunction


def foreach_norm(tensors: list[Tensor], dtype: torch.dtype | None = None) -> list[Tensor]:
    return list(torch._foreach_norm(tensors, 2, dtype))


def flatten(tensors: list[Tensor]) -> Tensor:
    """The elements of tensors of one type and device, end to end. For one tensor, maybe a view."""
    return torch._C._nn.flatten_dense_tensors(tensors)


def own_parameters(module: nn.Module) -> dict[str, Any]:
    """The live table of a module's parameters. Ten times faster to read than the iterator."""
    return module._parameters


def own_buffers(module: nn.Module) -> dict[str, Any]:
    return module._buffers


def own_children(module: nn.Module) -> dict[str, Any]:
    return module._modules


def is_replaying() -> bool:
    """Whether this forward is a checkpoint's recomputation, in ``torch.func``, or being traced."""
    if torch._C._current_graph_task_id() != -1 or torch._C._are_functorch_transforms_active():
        return True
    return torch._C._is_tracing()


def unobserved() -> AbstractContextManager[Any]:
    """Hide our own tensor operations from every function mode and dispatch mode.

    Selective checkpointing, for one, would hand their results to its recomputation.
    """
    if torch._C._len_torch_dispatch_stack():
        return _unobserved_by_dispatch_modes()
    return torch._C.DisableTorchFunction()


@contextmanager
def _unobserved_by_dispatch_modes() -> Iterator[None]:
    with torch._C.DisableTorchFunction(), _disable_current_modes():
        yield


def scale_tensor(scaler: Any) -> Tensor | None:
    """The loss scale where it lives, since ``get_scale`` waits for the device."""
    return scaler._scale


def has_unscaled(scaler: Any, optimizer: Optimizer) -> bool:
    """False under a fused optimizer, which unscales the gradients inside its own step."""
    state = scaler._per_optimizer_states.get(id(optimizer))
    return state is not None and state["stage"].name != "READY"


def is_compiled_function(value: object) -> bool:
    function = value.__func__ if type(value) in (MethodType, staticmethod) else value  # type: ignore[attr-defined]
    attributes = vars(function) if type(function) is FunctionType else {}
    return "_torchdynamo_orig_callable" in attributes and "_torchdynamo_disable" not in attributes


def uses_compile(modules: list[nn.Module]) -> bool:
    """Whether these modules, or the loop that runs them, hold compiled code."""
    if "torch._dynamo" not in sys.modules:
        return False
    if _holds_compiled_code(value for module in modules for value in vars(module).values()):
        return True
    # Reading a frame's locals keeps them alive, so only in a process that has compiled something.
    if not any(map(callable, sys.modules["torch._dynamo.eval_frame"].cached_backends.values())):
        return False
    return any(
        _holds_compiled_code([*frame.f_globals.values(), *frame.f_locals.values()])
        for frame, _ in walk_stack(sys._getframe())
        if frame.f_globals.get("__name__", "").partition(".")[0] != "torch"
    )


def _holds_compiled_code(values: Iterable[Any]) -> bool:
    return any(
        is_compiled_function(vars(v).get("forward") if issubclass(type(v), nn.Module) else v)
        for v in values
    )


def after_backward(callback: Callable[[], None]) -> None:
    """From a gradient hook: call this when the running backward is over."""
    queue = torch.autograd.Variable._execution_engine.queue_callback
    # DDP queues its wait for the reduction later than we do. Queuing again puts us behind it.
    queue(lambda: queue(callback))


def constant_factor(tensor: Tensor) -> float | None:
    """The Python number by which the last operation multiplied this tensor, if it did."""
    node: Any = tensor.grad_fn
    kind = node and node.name()
    if kind not in ("DivBackward0", "MulBackward0") or node.next_functions[1][0] is not None:
        return None
    other = float(node._saved_other) if node._saved_other.numel() == 1 else 0.0
    return (1 / other if kind == "DivBackward0" else other) if other else None


def unwrap_module(model: Any) -> nn.Module:
    """Without Fabric's wrapper and that of ``torch.compile``."""
    while inner := {"_forward_module", "_orig_mod"} & own_children(model).keys():
        model = own_children(model)[inner.pop()]
    return model


def fabric_precision(optimizer: Any) -> Any:
    """The precision plugin behind an optimizer that Fabric has set up, or None."""
    return getattr(vars(optimizer).get("_strategy"), "precision", None)


def mark_as_stepped(optimizer: Optimizer) -> None:
    """After a skipped step, or a scheduler would warn that it is stepped before the optimizer."""
    vars(optimizer)["_opt_called"] = True


@contextmanager
def gradient_hook(parameter: Tensor, hook: Callable[[Any], None]) -> Iterator[None]:
    """Removing a hook leaves its empty table behind, which backward then visits for good."""
    had_table = parameter._backward_hooks is not None
    try:
        with parameter.register_hook(hook):
            yield
    finally:
        if not had_table and not parameter._backward_hooks:
            parameter._backward_hooks = None


def in_custom_function() -> bool:
    """Whether a custom autograd function's forward is running. Unlike ``no_grad``, that also turns
    forward-mode differentiation off."""
    return not torch._C._is_fwd_grad_enabled()


def _set_modes(modes: list[TorchFunctionMode]) -> None:
    for _ in _get_current_function_mode_stack():
        _pop_mode()
    for mode in modes:
        _push_mode(mode)


def has_mode(mode: TorchFunctionMode | None) -> bool:
    """False also while the mode handles a call."""
    return any(other is mode for other in _get_current_function_mode_stack())


def remove_mode(mode: TorchFunctionMode) -> int | None:
    """Take one mode off the stack, also from under others. Returns where it was."""
    modes = _get_current_function_mode_stack()
    position = next((i for i, other in enumerate(modes) if other is mode), None)
    _set_modes([other for other in modes if other is not mode])
    return position


def insert_mode(mode: TorchFunctionMode, position: int | None = None) -> None:
    """Put a mode on the stack, by default on top."""
    modes = _get_current_function_mode_stack()
    modes.insert(len(modes) if position is None else position, mode)
    _set_modes(modes)


@contextmanager
def without_modes() -> Iterator[None]:
    """Take away all function and dispatch modes, but that which sets the default device."""
    modes = _get_current_function_mode_stack()
    _set_modes([mode for mode in modes if isinstance(mode, DeviceContext)])
    try:
        with _disable_current_modes():
            yield
    finally:
        _set_modes(modes)


def inner_tensors(tensor: Tensor) -> list[Tensor] | None:
    """The tensors that hold its values. Empty if it has a storage itself, None if unknown."""
    if is_traceable_wrapper_subclass(tensor):
        return [getattr(tensor, name) for name in tensor.__tensor_flatten__()[0]]
    if type(tensor).__torch_dispatch__ is not Tensor.__torch_dispatch__ or tensor.is_mkldnn:
        return None
    if tensor.layout is torch.strided:
        return []
    tensor = tensor.detach()
    if tensor.is_sparse:
        return [tensor._values(), tensor._indices()]
    if tensor.layout in (torch.sparse_csr, torch.sparse_bsr):
        return [tensor.values(), tensor.crow_indices(), tensor.col_indices()]
    return [tensor.values(), tensor.ccol_indices(), tensor.row_indices()]


def _schemas(function: Any) -> list[Any]:
    if isinstance(function, torch._ops.OpOverload):
        return [function._schema]
    return (
        list(function._schemas.values())
        if isinstance(function, torch._ops.OpOverloadPacket)
        else []
    )


def arguments_of(operator: Any) -> dict[str, str]:
    """Each argument's type by its name, in order."""
    return {argument.name: str(argument.type) for argument in operator._schema.arguments}


def written_by_schema(function: Any, args: Any, kwargs: dict[str, Any]) -> list[Any]:
    """The arguments that an operator of ``torch.ops`` declares that it writes to."""
    return [
        args[position]
        if position < len(args) and not argument.kwarg_only
        else kwargs.get(argument.name)
        for schema in _schemas(function)
        if schema.is_mutable
        for position, argument in enumerate(schema.arguments)
        if argument.alias_info is not None and argument.alias_info.is_write
    ]


def is_collective_operator(function: Any) -> bool:
    namespaces = (schema.name.partition("::")[0] for schema in _schemas(function))
    return any("c10d" in namespace or namespace == "_dtensor" for namespace in namespaces)


def is_python_operator(function: Any) -> bool:
    """Whether ``torch.library.custom_op`` made this operator out of a Python function."""
    return any(schema.name in torch._library.custom_ops.OPDEFS for schema in _schemas(function))


def finished_work() -> Any:
    """What a collective's operator returns, for one that is over."""
    future: Any = torch.futures.Future()
    future.set_result([])
    return torch._C._distributed_c10d._create_work_from_future(future).boxed()  # type: ignore[attr-defined]
