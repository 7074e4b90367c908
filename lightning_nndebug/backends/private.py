"""torch's private names, in one place. Each is looked up once.

One that only some features need may be missing: using it then raises ``Unavailable``.
"""

import pkgutil
import sys
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager
from functools import cache
from traceback import walk_stack
from types import ClassMethodDescriptorType, FunctionType, MethodType
from typing import Any

import torch
from torch import Tensor, nn
from torch._C import DisableTorchFunction, DisableTorchFunctionSubclass
from torch._ops import OpOverload, OpOverloadPacket
from torch.optim import Optimizer
from torch.optim.optimizer import _global_optimizer_post_hooks
from torch.overrides import (
    TorchFunctionMode,
    _get_current_function_mode_stack,
    _pop_mode,
    _push_mode,
)
from torch.utils._device import DeviceContext
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes

from lightning_nndebug.errors import Unavailable


def _required(path: str) -> Any:
    try:
        return pkgutil.resolve_name(path)
    except (ImportError, AttributeError):
        raise Unavailable(f"torch {torch.__version__} lacks {path}") from None


def _optional(path: str) -> Any:
    """The function, or one that says that it is missing."""
    try:
        return _required(path)
    except Unavailable:
        return lambda *args, **kwargs: _required(path)


BatchNorm = nn.modules.batchnorm._BatchNorm
Dropout = nn.modules.dropout._DropoutNd
Loss = nn.modules.loss._Loss
DispatchMode = TorchDispatchMode
# The elements of tensors of one type and device, end to end. For one tensor, maybe a view.
flatten = torch._C._nn.flatten_dense_tensors
without_subclasses = DisableTorchFunctionSubclass
# An owner, and the name under which it holds the function that tells of global module hooks.
GLOBAL_HOOK_TEST = nn.modules.module, "_has_any_global_hook"

foreach_copy = torch._foreach_copy_
foreach_multiply = torch._foreach_mul_
_foreach_norm = torch._foreach_norm
_graph_task = torch._C._current_graph_task_id
_is_in_functorch = torch._C._are_functorch_transforms_active
_is_tracing = torch._C._is_tracing
count_modes = torch._C._len_torch_function_stack
_count_dispatch_modes = torch._C._len_torch_dispatch_stack
_next_node = _optional("torch._C:_autograd._get_sequence_nr")
_current_node = _optional("torch._C:_current_autograd_node")
_has_forward_gradients = _optional("torch._C:_is_fwd_grad_enabled")
_queue_callback = _optional("torch.autograd:Variable._execution_engine.queue_callback")
_python_operator = _optional("torch._library.custom_ops:OPDEFS.get")
_work_from = _optional("torch._C:_distributed_c10d._create_work_from_future")
as_subclass = _optional("torch:Tensor._make_subclass")
leaves = _optional("torch.utils._pytree:tree_leaves")
quantized_tensor = _optional("torch:_make_per_tensor_quantized_tensor")
default_group = _optional("torch.distributed.distributed_c10d:_get_default_group")
store_of_group = _optional("torch.distributed.distributed_c10d:_get_process_group_store")


class EagerDispatchMode(TorchDispatchMode):
    """For where nothing is compiled. It spares the slow wrapper that keeps dynamo out."""

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False


@cache
def function_base() -> Any:
    """The class whose ``apply`` every custom autograd function ends in."""
    if isinstance(vars(torch.autograd.Function)["apply"], ClassMethodDescriptorType):
        return torch.autograd.Function  # From torch 2.14 that is native, and skips its bases.
    return _required("torch.autograd.function:_SingleLevelFunction")


@cache
def frame_switch() -> tuple[tuple[Any, str], Any, Any]:
    """Where dynamo holds what turns it on and off, that function, and the plain one below it.

    Not at import, since dynamo takes seconds to load. By now an optimizer has loaded it.
    """
    path, name = "torch._dynamo.eval_frame", "_maybe_set_eval_frame"
    plain = _required("torch._C._dynamo.eval_frame:set_eval_frame")
    return (_required(path), name), _required(f"{path}:{name}"), plain


@cache
def never_compile(function: Any) -> None:
    _required("torch._dynamo.eval_frame:skip_code")(function.__code__)


def foreach_norm(tensors: list[Tensor], dtype: torch.dtype | None = None) -> list[Tensor]:
    return list(_foreach_norm(tensors, 2, dtype))


def own_parameters(module: nn.Module) -> dict[str, Any]:
    """The live table of a module's parameters. Ten times faster to read than the iterator."""
    return module._parameters


def own_buffers(module: nn.Module) -> dict[str, Any]:
    return module._buffers


def unsaved(module: nn.Module) -> set[str]:
    """The names of its buffers that ``state_dict`` leaves out."""
    return module._non_persistent_buffers_set


def own_children(module: nn.Module) -> dict[str, Any]:
    return module._modules


def convert_own(module: nn.Module, change: Callable[[Tensor], Tensor]) -> None:
    """As ``module.to`` does, but not for its children."""
    module._apply(change, recurse=False)


def uncompiled(module: Any) -> Any:
    """What ``torch.compile`` has wrapped in this module, or else the module."""
    return getattr(module, "_orig_mod", module)


def forget_workers(loader: Any) -> None:
    """Make the next iteration start new ones, even if they are persistent."""
    loader._iterator = None


def is_replaying() -> bool:
    """Whether this forward is a checkpoint's recomputation, in ``torch.func``, or being traced."""
    return _graph_task() != -1 or _is_in_functorch() or _is_tracing()


def unobserved() -> AbstractContextManager[Any]:
    """Hide our own tensor operations from every function mode and dispatch mode.

    Selective checkpointing, for one, would hand their results to its recomputation.
    """
    return _unobserved_by_dispatch_modes() if _count_dispatch_modes() else DisableTorchFunction()


@contextmanager
def _unobserved_by_dispatch_modes() -> Iterator[None]:
    with DisableTorchFunction(), _disable_current_modes():
        yield


def scale_tensor(scaler: Any) -> Tensor | None:
    """The loss scale where it lives, since ``get_scale`` waits for the device."""
    return scaler._scale


def has_unscaled(scaler: Any, optimizer: Optimizer) -> bool:
    """False under a fused optimizer, which unscales the gradients inside its own step."""
    state = scaler._per_optimizer_states.get(id(optimizer))
    return state is not None and state["stage"].name != "READY"


def found_overflow(scaler: Any, optimizer: Optimizer) -> bool:
    return any(scaler._found_inf_per_device(optimizer).values())


def has_step_pre_hooks(optimizer: Optimizer) -> bool:
    """A wrapper may pass on its inner optimizer's hooks, which its own step does not run."""
    hooks = vars(optimizer).get("_optimizer_step_pre_hooks")
    return bool(hooks) and getattr(type(optimizer).step, "hooked", False)


def has_step_post_hooks(optimizer: Optimizer) -> bool:
    return bool(_global_optimizer_post_hooks or vars(optimizer).get("_optimizer_step_post_hooks"))


def has_foreign_step(optimizer: Optimizer) -> bool:
    """Whether other code than a scheduler has replaced ``step`` on this instance."""
    step = vars(optimizer).get("step")
    if step is None:
        return False
    # A wrapper around the scheduler's may have copied its mark.
    is_direct = getattr(step, "__wrapped__", None) is type(optimizer).step
    return not (is_direct and hasattr(step, "_wrapped_by_lr_sched"))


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
    # DDP queues its wait for the reduction later than we do. Queuing again puts us behind it.
    _queue_callback(lambda: _queue_callback(callback))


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
    return not _has_forward_gradients()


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


def coo_parts(tensor: Tensor) -> list[Tensor]:
    """Its indices and values, also if it is not coalesced."""
    return [tensor._indices(), tensor._values()]


def base_of(tensor: Tensor) -> Tensor:
    """The tensor that this is a view of, or itself."""
    return tensor if tensor._base is None else tensor._base


def is_view_of_flat_parameter(tensor: Tensor) -> bool:
    return hasattr(tensor._base, "_is_flat_param")


def versions(gradients: list[Tensor]) -> list[int]:
    """``times_written`` without a call for each."""
    return [gradient._version for gradient in gradients]


def times_written(tensor: Tensor) -> int:
    """Also counts writes to its views. An inference tensor keeps no count."""
    return 0 if tensor.is_inference() else tensor._version


def latest_node() -> int:
    """The number of the autograd node that was made last: that of the running forward operation."""
    return _next_node() - 1


def number_of(node: Any) -> int:
    return node._sequence_nr()


def running_node() -> tuple[int, str] | None:
    """The number and name of the node that backward is at. None in a forward pass."""
    node = _current_node()
    # Activation checkpointing runs a forward pass inside a node, with gradients on.
    if node is None or torch.is_grad_enabled():
        return None
    return number_of(node), node.name()


def _schemas(function: Any) -> list[Any]:
    if isinstance(function, OpOverload):
        return [function._schema]
    return list(function._schemas.values()) if isinstance(function, OpOverloadPacket) else []


def is_operator(function: Any) -> bool:
    return (getattr(function, "__module__", None) or "").startswith("torch._ops")


def writes_in_place(operator: Any) -> bool:
    return operator._schema.is_mutable


def count_results(operator: Any) -> int:
    return len(operator._schema.returns)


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
    return any(_python_operator(schema.name) for schema in _schemas(function))


def finished_work() -> Any:
    """What a collective's operator returns, for one that is over."""
    future: Any = torch.futures.Future()
    future.set_result([])
    return _work_from(future).boxed()


def has_computed(metric: Any) -> bool:
    """Whether a torchmetrics object has given the value of all that it holds."""
    return getattr(metric, "_computed", None) is not None
