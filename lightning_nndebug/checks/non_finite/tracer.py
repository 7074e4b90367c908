"""Follows every NaN and infinity through a step, from the operation that made it."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from math import isfinite
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.utils.weak import WeakIdKeyDictionary

from lightning_nndebug.backends import private
from lightning_nndebug.backends.source import calling_line
from lightning_nndebug.backends.values import is_dense
from lightning_nndebug.checks.non_finite import causes
from lightning_nndebug.checks.non_finite.culprit import Culprit, Stage, bad_inputs, is_bad, is_mask
from lightning_nndebug.core.model import ModuleStack, Names
from lightning_nndebug.names import clean_name

_Place = tuple[Stage, str | None, str]


class _Taint(NamedTuple):
    """Why a tensor is not finite. A deliberate infinity is blamed only if nothing else is."""

    culprit: Culprit
    deliberate: bool = False


class _Suspect(NamedTuple):
    """An argument that is not finite, as it was before the operation."""

    taint: _Taint
    nan: Tensor
    bad: Tensor
    is_mask: bool


def _is_dense(value: object) -> bool:
    return isinstance(value, Tensor) and is_dense(value)


class Tracer(private.DispatchMode):
    """Hands the blame on from arguments to results, so that a value that is masked away takes its
    blame with it, and whatever reaches the loss or a gradient knows where it came from."""

    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self._stack = ModuleStack(Names(model))
        self._places: dict[int, _Place] = {}
        # By storage, which views and autograd's saved tensors share with their source.
        self._taints = WeakIdKeyDictionary()
        self._latest: _Taint | None = None
        self._read_out: dict[str, _Taint] = {}
        for name, tensor in (*model.named_parameters(), *model.named_buffers()):
            if _is_dense(tensor) and not nn.parameter.is_lazy(tensor) and is_bad(tensor):
                name = clean_name(name)
                culprit = Culprit("weight", name, "bad-weight", name)
                self._taints[tensor.untyped_storage()] = _Taint(culprit, is_mask(tensor))

    @contextmanager
    def following(self, batch: Any, index: int) -> Iterator[None]:
        for tensor, culprit in bad_inputs(batch, index):
            self._taints[tensor.untyped_storage()] = _Taint(culprit)
        with self._stack.following(), self:
            yield

    def blame(self, tensor: Tensor) -> Culprit | None:
        """The origin of what is not finite in this tensor."""
        taint = self._taints.get(tensor.untyped_storage()) if _is_dense(tensor) else None
        taint = taint or self._latest
        return None if taint is None else taint.culprit

    def _place(self) -> _Place:
        module = self._stack.innermost
        is_loss = module is None or isinstance(module, private.Loss)
        return "loss" if is_loss else "forward", self._stack.where, calling_line()

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        node = private.latest_node()
        if node not in self._places:
            self._places[node] = self._place()
        operation = func.overloadpacket.__name__.strip("_")
        # A view shares its source's blame, and fresh memory holds whatever was there before.
        if func.is_view or "empty" in operation or operation == "resize":
            return func(*args, **kwargs)
        arguments = private.leaves((args, kwargs))
        if operation.endswith("batch_norm") and any(value is True for value in arguments):
            arguments = arguments[:3]  # In training, the running statistics are only written.
        in_place = private.writes_in_place(func)
        suspects = self._suspects(operation, arguments) if in_place else []
        result = func(*args, **kwargs)
        for value in private.leaves(result):
            if isinstance(value, float) and not isfinite(value):  # From ``item``.
                self._read_out[str(value)] = self._suspects(operation, arguments)[0].taint
            elif _is_dense(value) and is_bad(value):
                suspects = suspects if in_place else self._suspects(operation, arguments)
                aligned = torch.Tag.pointwise in func.tags
                taint = self._inherit(operation, suspects, value, aligned)
                taint = taint or _Taint(self._accuse(operation, args, value))
                self._taints[value.untyped_storage()] = self._latest = taint
        return result

    def _suspects(self, operation: str, arguments: Sequence[Any]) -> list[_Suspect]:
        suspects = []
        for position, value in enumerate(arguments):
            taint = None
            if isinstance(value, float) and not isfinite(value):
                taint, value = self._read_out.get(str(value)), torch.tensor(value)
            elif _is_dense(value) and is_bad(value):
                taint = self._taints.get(value.untyped_storage())
            else:
                continue
            if position == 0 and operation in ("copy", "fill"):  # Overwritten unread.
                continue
            nan = value.isnan()
            if taint is None:  # Written out by the user, or kept in a plain attribute.
                deliberate = not nan.any()
                cause = "mask-in-loss" if deliberate else "unknown"
                taint = _Taint(self._culprit(operation, cause), deliberate)
            masks = is_mask(value) and (taint.deliberate or taint.culprit.stage == "input")
            suspects.append(_Suspect(taint, nan, ~value.isfinite(), masks))
        if operation == "where" and _is_dense(condition := arguments[0]):
            branches = [b for b in (1, 2) if _is_dense(arguments[b]) and is_bad(arguments[b])]
            for i, branch in enumerate(branches):
                _, nan, bad, _ = suspects[i]
                taken = condition if branch == 1 else ~condition
                suspects[i] = suspects[i]._replace(nan=nan & taken, bad=bad & taken)
        return suspects

    def _inherit(
        self, operation: str, suspects: list[_Suspect], result: Tensor, aligned: bool
    ) -> _Taint | None:
        """The blame that the result takes over from an argument. None if the fault is new."""
        nan, bad = result.isnan(), ~result.isfinite()
        if aligned:
            unexplained = bad
            for suspect in suspects:
                unexplained = unexplained & ~suspect.bad.to(bad.device)
            if unexplained.any():
                return None
            suspects = [s for s in suspects if (s.bad.to(bad.device) & bad).any()]
        if not suspects:
            return None
        gravest = max(
            suspects, key=lambda s: (not s.taint.deliberate, not s.is_mask, bool(s.nan.any()))
        )
        if not nan.any() or gravest.nan.any():
            return gravest.taint
        # Here an infinity has turned into NaN.
        only_masks = all(suspect.is_mask for suspect in suspects)
        if only_masks and causes.normalises_rows(operation) and private.running_node() is None:
            return _Taint(self._culprit(operation, "masked-row"))
        if gravest.taint.deliberate:
            return _Taint(self._culprit(operation, "mask-arithmetic"))
        return gravest.taint

    def _accuse(self, operation: str, args: Sequence[Any], result: Tensor) -> Culprit:
        culprit = self._culprit(operation, "unknown")
        arguments = [v for v in args if _is_dense(v) or isinstance(v, int | float)]
        explain = causes.backward_cause if culprit.stage == "backward" else causes.forward_cause
        return replace(culprit, cause=explain(culprit.what, arguments, result))

    def _culprit(self, operation: str, cause: str) -> Culprit:
        node = private.running_node()
        if node is None:
            stage, where, line = self._place()
            return Culprit(stage, operation, cause, where, line)
        _, where, line = self._places.get(node[0]) or self._place()
        return Culprit("backward", causes.node_operation(node[1]), cause, where, line)
