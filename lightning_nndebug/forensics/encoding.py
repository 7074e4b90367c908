"""Nested Python values as JSON and tensors. Reading imports nothing and calls no constructor."""

import dataclasses
import sys
from collections import namedtuple
from collections.abc import Mapping
from enum import Enum
from pathlib import PurePath
from types import ModuleType, SimpleNamespace
from typing import Any

import numpy as np
import torch
from torch import Tensor, is_tensor, nn

from lightning_nndebug.backends.private import quantized_tensor
from lightning_nndebug.backends.values import is_ordinary, is_sparse, stored
from lightning_nndebug.storage.json_text import spelt

_DEEPEST = 20
_LAYOUTS = {
    str(layout): layout
    for layout in (
        torch.sparse_csr, torch.sparse_csc, torch.sparse_bsr, torch.sparse_bsc,
        torch.strided, torch.jagged,
    )
}  # fmt: skip


class AttributeDict(dict):
    """Stands in for a mapping of another class, such as a tokenizer's ``BatchEncoding``."""

    def __getattr__(self, name: str) -> Any:
        if name in self:
            return self[name]
        raise AttributeError(name)


class Encoder:
    """Turns values into JSON trees that refer to ``tensors`` by key.

    Attributes:
        lost: The type of each value that could not be stored, and became None.
    """

    def __init__(self, prefix: str) -> None:
        self.tensors: dict[str, Tensor] = {}
        self.lost: list[str] = []
        self._prefix = prefix

    @property
    def size(self) -> int:
        return sum(tensor.numel() * tensor.element_size() for tensor in self.tensors.values())

    def encode(self, value: Any, path: str = "", depth: int = 0) -> Any:
        def inner(item: Any, key: object) -> Any:
            return self.encode(item, f"{path}/{key}", depth + 1)

        if isinstance(value, Enum | np.generic):
            return inner(value.value if isinstance(value, Enum) else value.item(), "")
        if isinstance(value, float):
            return spelt(value)
        if value is None or isinstance(value, int | str):
            return value
        if isinstance(value, PurePath):
            return str(value)
        if isinstance(value, Tensor) and (parts := _parts(value)) is not None:
            return {parts[0]: inner(parts[1], "")}
        if isinstance(value, Tensor) and is_ordinary(value) and not value.is_meta:
            return self._tensor(stored(value)[0], path)
        if isinstance(value, np.ndarray):
            is_numeric = value.dtype.kind in "biufc"
            content = torch.from_numpy(value.copy()) if is_numeric else value.tolist()
            return {"array": inner(content, "")}
        if depth < _DEEPEST:
            if isinstance(value, Mapping):
                rows = [(inner(key, key), inner(item, key), item) for key, item in value.items()]
                # A weight that is left out keeps its value in a replay. None would replace it.
                items = [[k, v] for k, v, item in rows if v is not None or not is_tensor(item)]
                return {"dict" if type(value) is dict else "mapping": items}
            if (fields := _fields(value)) is not None:
                kind = "namedtuple" if isinstance(value, tuple) else "object"
                return {
                    kind: {name: inner(getattr(value, name), name) for name in fields},
                    "class": [type(value).__module__, type(value).__qualname__],
                }
            if isinstance(value, list | tuple):
                items = [inner(item, position) for position, item in enumerate(value)]
                return items if isinstance(value, list) else {"tuple": items}
        self.lost.append(type(value).__name__)
        return None

    def _tensor(self, tensor: Tensor, path: str) -> Any:
        key = self._prefix + path
        if key in self.tensors:
            key += f"#{len(self.tensors)}"
        if tensor.is_complex():
            self.tensors[key] = torch.view_as_real(tensor.resolve_conj())
            return {"complex": key}
        self.tensors[key] = tensor
        return {"tensor": key}


def _parts(tensor: Tensor) -> tuple[str, list[Any]] | None:
    """The kind of a sparse, nested or quantized tensor, and what it takes to build it again."""
    if tensor.is_sparse:
        return "sparse", [*stored(tensor), list(tensor.shape)]
    if is_sparse(tensor):
        return "compressed", [str(tensor.layout), *stored(tensor), list(tensor.shape)]
    if tensor.is_nested and not isinstance(tensor, nn.Parameter):  # It could not be put back.
        return "nested", [str(tensor.layout), stored(tensor)]
    if tensor.is_quantized and tensor.qscheme() == torch.per_tensor_affine:
        return "quantized", [*stored(tensor), tensor.q_scale(), tensor.q_zero_point()]
    return None


def _fields(value: Any) -> list[str] | None:
    """The attributes of a value that is only a holder of data."""
    if isinstance(value, Tensor | nn.Module | ModuleType | list) or callable(value):
        return None
    if isinstance(value, tuple):
        return list(value._fields) if hasattr(value, "_fields") else None
    if dataclasses.is_dataclass(value):
        return [field.name for field in dataclasses.fields(value)]
    # Not any object with attributes: a logger or a data set would bring the whole process along.
    held = getattr(value, "__dict__", {})
    is_namespace = type(value).__name__.endswith("Namespace")
    holds_data = any(isinstance(item, Tensor | np.ndarray) for item in held.values())
    return list(held) if is_namespace or holds_data else None


def decode(tree: Any, tensors: Mapping[str, Tensor]) -> Any:
    """The inverse of ``Encoder.encode``. Raises ``ValueError`` or ``KeyError`` on other trees."""
    match tree:
        case list():
            return [decode(item, tensors) for item in tree]
        case {"tensor": key}:
            return tensors[key]
        case {"complex": key}:
            return torch.view_as_complex(tensors[key])
        case {"sparse": parts}:
            return torch.sparse_coo_tensor(*decode(parts, tensors), check_invariants=True)
        case {"compressed": [layout, *parts]}:
            return torch.sparse_compressed_tensor(
                *decode(parts, tensors), layout=_LAYOUTS[layout], check_invariants=True
            )
        case {"nested": [layout, samples]}:
            return torch.nested.nested_tensor(decode(samples, tensors), layout=_LAYOUTS[layout])
        case {"quantized": parts}:
            return quantized_tensor(*decode(parts, tensors))
        case {"array": content}:
            content = decode(content, tensors)
            return content.cpu().numpy() if isinstance(content, Tensor) else np.array(content)
        case {"float": text}:
            return float(text)
        case {"tuple": items}:
            return tuple(decode(items, tensors))
        case {"dict": items}:
            return dict(decode(items, tensors))
        case {"mapping": items}:
            return AttributeDict(decode(items, tensors))
        case {"namedtuple": fields, "class": name}:
            kind = _loaded_class(*name)
            if not (issubclass(kind, tuple) and getattr(kind, "_fields", 0) == tuple(fields)):
                kind = namedtuple("Batch", fields, rename=True)  # type: ignore[misc, no-redef]
            return tuple.__new__(kind, decode(list(fields.values()), tensors))
        case {"object": fields, "class": name}:
            values = {key: decode(item, tensors) for key, item in fields.items()}
            return _holder(_loaded_class(*name), values)
        case dict():
            raise ValueError(f"unknown entry {list(tree)[:2]}")
    return tree


def _loaded_class(module: str, name: str) -> Any:
    """The class, if this process has it already. ``vars`` keeps lazy modules from importing it."""
    found: Any = sys.modules.get(module)
    for part in name.split("."):
        found = vars(found).get(part) if isinstance(found, ModuleType | type) else None
    return found if isinstance(found, type) else object


def _holder(kind: type, values: dict[str, Any]) -> Any:
    """A dataclass gets its own class back, with its methods. All else is a namespace."""
    names = [f.name for f in dataclasses.fields(kind)] if dataclasses.is_dataclass(kind) else None
    if names != list(values) or hasattr(kind, "__del__"):
        return SimpleNamespace(**values)
    holder: Any = object.__new__(kind)
    for name, value in values.items():
        object.__setattr__(holder, name, value)
    return holder
