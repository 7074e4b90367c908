"""Names what is wrong with the operands of a torch function: labels, indices, types, devices."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from lightning_nndebug.backends import private
from lightning_nndebug.backends.source import calling_line
from lightning_nndebug.backends.values import is_ordinary
from lightning_nndebug.core.criteria import CRITERIA, Criterion
from lightning_nndebug.core.forward import ForwardPass
from lightning_nndebug.core.lineage import operands
from lightning_nndebug.errors import describe
from lightning_nndebug.finding import Finding
from lightning_nndebug.tools.examine.result import fault

_MOST_DESCRIBED = 3


def dtype_name(tensor: Tensor) -> str:
    return str(tensor.dtype).removeprefix("torch.")


def _outside(indices: Tensor, count: int) -> str | None:
    """The span of the indices, if it leaves 0 to ``count - 1``."""
    if not indices.numel() or indices.is_meta:
        return None
    low, high = int(indices.min()), int(indices.max())
    return f"run from {low} to {high}" if low < 0 or high >= count else None


def _label_range(criterion: Criterion) -> Finding | None:
    classes = criterion.classes or 0
    if not criterion.has_labels or not (span := _outside(criterion.target_rows(), classes)):
        return None
    return fault(
        f"Wrong label range: the labels {span}, and the output has {classes} classes, 0 to "
        f"{classes - 1}.",
        "Number the labels from 0, give the last layer one output per class, and name a padding "
        "label in ignore_index.",
    )


def _target_range(criterion: Criterion) -> Finding | None:
    target = criterion.target
    takes_shares = criterion.classes and not criterion.has_labels
    if not takes_shares or target.shape != criterion.prediction.shape or not target.numel():
        return None
    low, high = float(target.min()), float(target.max())
    if not (low < -1e-3 or high > 1.001):
        return None
    return fault(
        f"Wrong label range: the targets run from {low:.3g} to {high:.3g}, and {criterion.name} "
        "needs them between 0 and 1.",
        "Map them to that range.",
    )


def _label_type(criterion: Criterion) -> Finding | None:
    """Only asked of a call that raised, since which types work depends on the device."""
    prediction, target = criterion.prediction, criterion.target
    if criterion.is_elementwise or target.shape == prediction.shape:
        wanted, fix = prediction.dtype, f"labels.to(torch.{dtype_name(prediction)})"
        if criterion.name == "nll_loss" or not (
            criterion.is_elementwise or target.shape[1:2] > (1,)
        ):
            return None
    else:
        wanted, fix = torch.int64, "labels.long()"
    if target.dtype == wanted:
        return None
    return fault(
        f"Wrong label dtype: {criterion.name} got {dtype_name(target)} targets of shape "
        f"{tuple(target.shape)} for an output of shape {tuple(prediction.shape)}.",
        f"Pass {fix}.",
    )


class OperandWatch(TorchFunctionMode):
    """Looks at the operands of losses and embeddings, and of any function that raises.

    Enter it before the ``ForwardPass``, which leaves and enters its own mode as it goes.

    Args:
        name_of: The user's own name for a tensor, if it has one.

    Attributes:
        findings: What was wrong in calls that went through.
        criterion: The latest call of a loss function, even if it raised.
    """

    def __init__(self, forward: ForwardPass, name_of: Callable[[Tensor], str | None]) -> None:
        super().__init__()
        self.findings: list[Finding] = []
        self.criterion: Criterion | None = None
        self._forward = forward
        self._name_of = name_of
        self._failures: list[tuple[BaseException, Finding]] = []

    def explain(self, error: BaseException) -> Finding:
        """Why the step raised this. Its own code may have caught earlier errors."""
        for failure, explanation in self._failures:
            if failure in (error, error.__cause__):
                return explanation
        return fault(f"The step raised {describe(error)}")

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        name, given = getattr(func, "__name__", ""), operands(args, kwargs)
        with private.unobserved():
            criterion = self._read_loss(name, given, kwargs)
            bad_index = self._bad_index(name, given, criterion)
        try:
            if bad_index:  # Stopped here, since an accelerator may not survive the real call.
                raise IndexError(f"{bad_index.message} {bad_index.fix}")
            result = func(*args, **kwargs)
            if getattr(result, "is_meta", False) is True and self._devices(given):
                raise RuntimeError("A result on the meta device has no values.")
        except Exception as error:
            with private.unobserved():
                cause = self._devices(given) or bad_index or (criterion and _label_type(criterion))
                cause = cause or fault(f"{describe(error)} ({self._operands(given)}).")
            message = f"{cause.message} The step raised in {self._place(name)}."
            self._failures.append((error, fault(message, cause.fix, self._forward.where)))
            raise
        return result

    def _read_loss(self, name: str, given: list[Tensor], kwargs: Any) -> Criterion | None:
        if name not in CRITERIA or len(given) < 2 or not all(map(is_ordinary, given[:2])):
            return None
        ignored = kwargs.get("ignore_index", -100)
        criterion = Criterion(name, given[0].detach(), given[1].detach(), ignore_index=ignored)
        if criterion.target.is_meta or not (criterion.is_elementwise or given[0].ndim):
            return None
        origin = self._forward.lineage.origin(given[1])
        if origin.is_data:
            criterion.target_leaves = origin.leaves
            self.criterion = criterion
            if (problem := _target_range(criterion)) and problem not in self.findings:
                self.findings.append(problem)
        return criterion

    def _bad_index(
        self, name: str, given: list[Tensor], criterion: Criterion | None
    ) -> Finding | None:
        if criterion is not None:
            return _label_range(criterion)
        is_lookup = name == "embedding" and len(given) == 2 and not given[0].is_floating_point()
        if is_lookup and is_ordinary(given[0]) and (span := _outside(given[0], len(given[1]))):
            return fault(
                f"Wrong index range: the indices {span}, and the embedding has {len(given[1])} "
                "rows.",
                "Enlarge it, or check the vocabulary and the sequence length.",
            )
        return None

    def _devices(self, given: list[Tensor]) -> Finding | None:
        # A number on the CPU may meet a tensor anywhere.
        placed = {t.device: t for t in given if t.ndim or not t.is_cpu}
        if len(placed) < 2:
            return None
        sides = [f"{self._name_of(t) or 'a tensor'} on {device}" for device, t in placed.items()]
        return fault(
            f"Wrong device: {' met '.join(sides)}.",
            "Register a constant with register_buffer, and make new tensors with "
            "device=self.device.",
        )

    def _operands(self, given: list[Tensor]) -> str:
        described = [
            f"{self._name_of(t) or 'a tensor'}: {dtype_name(t)} {tuple(t.shape)}"
            for t in given[:_MOST_DESCRIBED]
            if not t.is_nested
        ]
        return "; ".join(described) or "no tensor was passed"

    def _place(self, function: str) -> str:
        layer = f", inside {self._forward.where}" if self._forward.where else ""
        return f"{function.strip('_')} at {calling_line()}{layer}"
