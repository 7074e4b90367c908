"""What a torch function does besides returning tensors, as far as that is known before it runs."""

from functools import lru_cache
from numbers import Number
from types import EllipsisType, NoneType
from typing import Any, TypeVar

import numpy as np
import torch
from torch import Tensor, nn

from lightning_nndebug.backends import private
from lightning_nndebug.recording.tape import Call, innermost, tensors_in

# These are asked all the time, of tensors that the step may never compute on.
READS_TYPE = frozenset(
    {"dtype", "device", "ndim", "dim", "layout", "requires_grad", "grad_fn", "is_leaf", "is_cuda"}
    | {"is_floating_point", "is_sparse", "is_nested", "data_ptr", "__hash__"}
)
READS_SHAPE = frozenset({"shape", "size", "numel", "nelement", "__len__"})
READS_NUMBER = frozenset(
    {"item", "__bool__", "__int__", "__index__", "__float__", "__complex__", "__contains__"}
    | {"equal", "allclose", "is_nonzero"}
)
READS_ARRAY = frozenset({"tolist", "numpy", "__array__", "__dlpack__"})
MAY_ONLY_BE_LOGGED = READS_ARRAY | {"item", "__float__"}
# What these return lies in memory that none of their operands leads to, or is no part of the step.
_NEVER_REPLAYED = frozenset(
    {"grad", "_grad", "_base", "set_", "from_file", "share_memory_", "__deepcopy__"}
    | {"__reduce_ex__", "__setstate__", "backward"}
)
_OPERATORS = ("add", "sub", "mul", "div", "truediv", "floordiv", "mod", "pow", "matmul")
_IN_PLACE = frozenset(
    {f"__i{name}__" for name in (*_OPERATORS, "and", "or", "xor", "lshift", "rshift")}
    | {"__setitem__"}
)
_KEEP_STATISTICS = ("batch_norm", "instance_norm", "moving_avg_obs")
_KEEPS_VALUES = frozenset({"requires_grad_", "detach_", "share_memory_", "set_"})
_PLAIN = (
    Tensor, Number, np.generic, np.ndarray, str, range, NoneType, EllipsisType,
    torch.dtype, torch.device, torch.layout, torch.memory_format, torch.Generator,
)  # fmt: skip
_TAKE_ONLY_A_FORM = frozenset({"to", "type_as", "view_as", "reshape_as", "expand_as"})
DROPOUT_AMONG_FLOATS = {"lstm", "gru", "rnn_tanh", "rnn_relu", "multi_head_attention_forward"}
_EVERYDAY = (
    "linear", "conv1d", "conv2d", "layer_norm", "group_norm", "matmul", "bmm", "einsum", "pad",
    "relu", "leaky_relu", "gelu", "silu", "tanh", "sigmoid", "softplus", "softmax", "log_softmax",
    "add", "sub", "mul", "div", "neg", "pow", "__rsub__", "__rdiv__", "__pow__", "abs", "exp",
    "log", "sqrt", "rsqrt", "lgamma", "clamp", "where", "masked_fill", "sum", "mean", "all", "any",
    "eq", "ne", "gt", "ge", "lt", "le", "__eq__", "view", "reshape", "flatten", "squeeze",
    "unsqueeze", "transpose", "permute", "contiguous", "expand", "__getitem__", "cat", "stack",
    "split", "chunk", "clone", "detach", "to", "float", "broadcast_tensors", "cross_entropy",
)  # fmt: skip
_PURE = {
    id(function): function
    for owner in (Tensor, torch, nn.functional)
    for function in filter(None, (getattr(owner, name, None) for name in _EVERYDAY))
}
T = TypeVar("T")


def copies_only_shape(name: str) -> bool:
    return name.endswith("_like") or name.startswith("new_")


def valued(name: str, operands: list[T]) -> list[T]:
    """Those whose values go into the result, and not just their shape or type."""
    return [] if copies_only_shape(name) else operands[: 1 if name in _TAKE_ONLY_A_FORM else None]


def drops_out(call: Call) -> bool:
    """Whether it may have dropped values at random."""
    given = innermost((call.args, call.kwargs))
    is_kind = (
        call.name in DROPOUT_AMONG_FLOATS or "dropout" in call.name or "attention" in call.name
    )
    is_off = call.kwargs.get("training") is False
    return is_kind and not is_off and any(type(value) is float and value for value in given)


def name_of(function: Any) -> str:
    """``relu``, ``data`` for a property, and ``data=`` for its setter."""
    name = getattr(function, "__name__", "")
    if name in ("__get__", "__set__"):
        return getattr(function.__self__, "__name__", "") + "=" * (name == "__set__")
    return name.partition(".")[0]  # Without an operator's overload.


def is_collective(function: Any) -> bool:
    module = getattr(function, "__module__", None) or ""
    return module.startswith("torch.distributed") or private.is_collective_operator(function)


def is_pure(function: Any, kwargs: dict[str, Any]) -> bool:
    """Whether it is one of torch's everyday functions, which neither write nor draw."""
    return id(function) in _PURE and "out" not in kwargs and not kwargs.get("inplace")


def can_be_replayed(name: str, function: Any, given: list[Any]) -> bool:
    """Whether the call runs none of the user's code, and reaches nothing but these arguments."""
    if name.endswith("="):
        return name in ("data=", "requires_grad=")
    # torch.autograd.grad has the name of the property.
    if name in _NEVER_REPLAYED and function is not torch.autograd.grad:
        return False
    package = (getattr(function, "__module__", None) or "torch").partition(".")[0]
    if package != "torch" or is_collective(function) or private.is_python_operator(function):
        return False
    # A tensor that is made from an array may share its memory.
    wraps_array = any(isinstance(value, np.ndarray) for value in given) and not tensors_in(given)
    return not wraps_array and are_plain(given)


def are_plain(given: list[Any]) -> bool:
    return all(map(_is_plain, map(type, given)))


@lru_cache(maxsize=256)
def _is_plain(kind: type) -> bool:
    return issubclass(kind, _PLAIN)


def written_by(name: str, function: Any, args: Any, kwargs: dict[str, Any]) -> list[Tensor]:
    """The operands that the call is about to write to."""
    if is_collective(function):
        return tensors_in((args, kwargs))
    written = tensors_in([kwargs.get("out"), private.written_by_schema(function, args, kwargs)])
    is_in_place = name.endswith("_") and not name.endswith("__") and name not in _KEEPS_VALUES
    if is_in_place or name in _IN_PLACE or kwargs.get("inplace"):
        written += tensors_in([*args, *kwargs.values()][:1])
    elif any(part in name for part in _KEEP_STATISTICS):
        # Neither the schema nor the version counter shows that the running statistics change.
        given = tensors_in((args, kwargs))[1:]
        written += [t for t in given if not (isinstance(t, nn.Parameter) and t.requires_grad)]
    elif name.startswith("embedding") and kwargs.get("max_norm") is not None:
        written += tensors_in(args[1:2])
    return written
