"""The numbers in any kind of tensor: sparse, nested, quantized, distributed or a subclass.

All results are plain dense tensors, detached. Nothing here is a collective.
"""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn

from lightning_nndebug.backends import private

_PLAIN = (Tensor, nn.Parameter)
# The most elements that a pass over a large tensor may copy or convert at once.
PIECE = 2**22
# A value this large is a mask's fill, such as the lowest float, and no result.
MASK_MAGNITUDE = 1e30


def is_dense(tensor: Tensor) -> bool:
    """Whether it has a fixed shape and an element at every index."""
    return tensor.layout is torch.strided and not tensor.is_nested


def is_bare(tensor: Tensor) -> bool:
    """Whether it is dense and of no subclass, as nearly all are."""
    return type(tensor) in _PLAIN and tensor.layout is torch.strided and not tensor.is_nested


def is_sparse(tensor: Tensor) -> bool:
    """In any of the layouts, where torch's attribute means COO only."""
    return tensor.layout not in (torch.strided, torch.jagged) and not tensor.is_mkldnn


def is_packed(tensor: Tensor) -> bool:
    """Whether it holds 4-bit codes, which bitsandbytes may keep in a float tensor.

    Ask the parameter itself: what is detached from it looks like any other tensor.
    """
    return getattr(tensor, "quant_state", None) is not None


def is_wrapper(tensor: Tensor) -> bool:
    """Whether it has no memory of its own, and hands each operation to tensors inside it."""
    return type(tensor).__torch_dispatch__ is not Tensor.__torch_dispatch__


def declared_parts(tensor: Any) -> dict[str, Tensor] | None:
    """The tensors that a subclass says it consists of, by attribute. None if it does not say."""
    if not hasattr(tensor, "__tensor_flatten__"):
        return None
    names = tensor.__tensor_flatten__()[0]
    return {name: part for name in names if isinstance(part := getattr(tensor, name), Tensor)}


def _inner(wrapper: Any) -> list[Tensor]:
    if hasattr(wrapper, "trigger_wait"):  # The result of a collective that may still be running.
        return [wrapper.trigger_wait()]
    parts = declared_parts(wrapper) or vars(wrapper)
    return [part for part in parts.values() if isinstance(part, Tensor)]


def _sparse_parts(tensor: Tensor) -> list[Tensor]:
    if tensor.is_sparse:
        return private.coo_parts(tensor)
    if tensor.layout in (torch.sparse_csr, torch.sparse_bsr):
        return [tensor.crow_indices(), tensor.col_indices(), tensor.values()]
    return [tensor.ccol_indices(), tensor.row_indices(), tensor.values()]


def inner_tensors(tensor: Tensor) -> list[Tensor] | None:
    """Those whose memory it lies in. Empty if it has a storage itself, None if unknown."""
    if parts := declared_parts(tensor):
        return list(parts.values())
    if is_wrapper(tensor) or tensor.is_mkldnn:
        return None
    return _sparse_parts(tensor.detach()) if is_sparse(tensor) else []


def _bare(tensor: Tensor) -> Tensor:
    """Without the subclass, whose ``__torch_function__`` is the user's code."""
    with private.without_subclasses():
        return Tensor.detach(tensor)


def _decodes_itself(tensor: Tensor) -> bool:
    return tensor.is_quantized or type(tensor).dequantize is not Tensor.dequantize


def holds_codes(tensor: Tensor) -> bool:
    """Whether its elements mean something only with scales that it keeps elsewhere."""
    is_int8_of_bitsandbytes = hasattr(tensor, "SCB") and not tensor.is_floating_point()
    if _decodes_itself(tensor) or is_packed(tensor) or is_int8_of_bitsandbytes:
        return True
    is_opaque = is_wrapper(tensor) and is_dense(tensor) and not hasattr(tensor, "placements")
    return is_opaque and not tensor.is_meta and values_of(tensor) is None


def is_ordinary(tensor: Tensor) -> bool:
    """Whether it is dense, and its own memory holds its numbers."""
    return is_dense(tensor) and not is_wrapper(tensor) and not holds_codes(tensor)


def _nested_values(tensor: Any) -> Tensor:
    """The samples end to end, so that the last axis still holds the features."""
    if tensor.layout is torch.jagged and tensor.lengths() is None:
        return tensor.detach().values()
    samples = tensor.detach().unbind()
    widths = {sample.shape[-1] if sample.ndim > 1 else None for sample in samples}
    shape = (-1,) if len(widths) != 1 or not all(widths) else (-1, *widths)
    return torch.cat([sample.reshape(shape) for sample in samples] or [torch.empty(0)])


def values_of(tensor: Tensor) -> Tensor | None:
    """The numbers that this process holds, as a view wherever the layout has one.

    Of a sparse tensor the stored ones, of a nested one all samples', of a DTensor this rank's.
    None if there are none: on the meta device, in quantized codes, or as one rank's summand.
    """
    if is_bare(tensor):
        return None if tensor.is_meta or tensor.is_quantized else tensor.detach()
    if tensor.is_meta or is_packed(tensor):
        return None
    if tensor.is_nested:
        return _nested_values(tensor)
    if is_wrapper(tensor):
        return _wrapped_values(tensor)
    bare = _bare(tensor)
    if is_sparse(bare):
        # Repeated indices must be added up before anything is squared or compared.
        return (bare.coalesce() if bare.is_sparse else bare).values()
    return bare.to_dense() if bare.is_mkldnn else bare


def _wrapped_values(wrapper: Tensor) -> Tensor | None:
    inner = _inner(wrapper)
    if hasattr(wrapper, "placements"):
        return None if any(kind.is_partial() for kind in wrapper.placements) else values_of(*inner)
    alike = [t for t in inner if (t.shape, t.dtype) == (wrapper.shape, wrapper.dtype)]
    return values_of(alike[0]) if len(alike) == 1 and not _decodes_itself(wrapper) else None


def dense_values(tensor: Tensor) -> Tensor | None:
    """Like ``values_of``, for statistics in which zeros count. A sparse tensor's first rows."""
    if tensor.layout is torch.strided or not is_sparse(tensor) or tensor.is_meta:
        return values_of(tensor)
    listed = _bare(tensor).to_sparse_coo()
    if listed.numel() > PIECE:
        rows = PIECE // listed.shape[1:].numel()
        if not rows:
            return None
        listed = listed.narrow_copy(0, 0, rows)
    return listed.to_dense()


def whole_values(tensor: Tensor) -> Tensor | None:
    """Like ``dense_values``, but None unless that is all of them."""
    values = dense_values(tensor)
    return values if values is not None and values.numel() == tensor.numel() else None


def weight_values(weight: Tensor) -> Tensor | None:
    """Like ``values_of``, as real numbers. Decodes a quantized weight, so not for a frozen one."""
    values = values_of(weight)
    if values is None and _decodes_itself(weight):
        with torch.no_grad():
            values = values_of(weight.dequantize())
    if values is None or not values.is_complex():
        return values
    return torch.view_as_real(values.resolve_conj())


def readable_values(tensor: Tensor) -> Tensor | None:
    """Like ``dense_values``, decoded and in a type that has operators."""
    values = weight_values(tensor) if holds_codes(tensor) else dense_values(tensor)
    return None if values is None else computable(values)


def stored(tensor: Tensor) -> list[Tensor]:
    """The tensors whose bits make up this one: values, codes, scales, indices and offsets."""
    if tensor.is_meta:
        return []
    if is_bare(tensor) and not tensor.is_quantized:
        return [tensor.detach()]
    if tensor.is_nested:
        return [_bare(sample) for sample in tensor.detach().unbind()]
    if is_wrapper(tensor):
        return [part for inner in _inner(tensor) for part in stored(inner)]
    bare = _bare(tensor)
    if is_sparse(bare):
        return _sparse_parts(bare.coalesce() if bare.is_sparse else bare)
    return [bare.int_repr() if bare.is_quantized else bare.to_dense()]


def pieces(values: Tensor) -> Iterator[Tensor]:
    """Views that cover a plain tensor in order, each small enough to be copied."""
    if values.numel() <= PIECE:
        yield values
    elif (per_row := values.shape[1:].numel()) <= PIECE:
        yield from values.split(PIECE // per_row)
    else:
        for row in values:
            yield from pieces(row)


def computable(values: Tensor) -> Tensor:
    """float8 is a type for storage, with next to no operators."""
    return values.float() if values.is_floating_point() and values.element_size() == 1 else values


def is_zero(tensor: Tensor) -> bool:
    """Whether all numbers here are known to be zero. Stops at the first piece that has another."""
    values = values_of(tensor)
    return values is not None and not any(computable(piece).any() for piece in pieces(values))


def unpacked_shape(weight: Any) -> tuple[int, ...]:
    """bitsandbytes packs a 4-bit matrix into one column. Of a nested weight, only the count."""
    if weight.is_nested:
        return (weight.numel(),)
    return tuple(weight.quant_state.shape if is_packed(weight) else weight.shape)
