"""Where a NaN or an infinity began, and the words for it."""

from dataclasses import dataclass, field
from typing import Any, Literal

import torch
from torch import Tensor
from torch.optim import Optimizer

from lightning_nndebug.backends.batch import named_tensors
from lightning_nndebug.backends.values import pieces, values_of
from lightning_nndebug.checks.non_finite.rules import BadStep

Stage = Literal["input", "weight", "forward", "loss", "backward", "update"]

_HALF_OF_SMALLEST_FLOAT16 = 2.0**-25

# Per likely cause: how it is worded, and its fix.
CAUSES = {
    "bad-data": ("", "Mend or drop that sample, or replace the value before it is used."),
    "bad-weight": (
        "",
        "Resume from an earlier checkpoint. Check the learning rate and any code that writes "
        "to the weights.",
    ),
    "log-of-zero": (
        "the log of zero",
        "Use log_softmax or a loss that takes logits, or clamp the argument away from zero.",
    ),
    "out-of-domain": (
        "an argument outside the function's domain, such as a negative number",
        "Clamp the argument to the function's domain.",
    ),
    "division-by-zero": ("a division by zero", "Clamp the divisor, or add an epsilon to it."),
    "empty-mean": (
        "a mean over nothing, as when every target is ignored",
        "Leave such batches out, or divide a sum by the count clamped to at least 1.",
    ),
    "sqrt-at-zero": (
        "a square root at zero, where its derivative is infinite",
        "Add an epsilon under the root.",
    ),
    "infinite-derivative": (
        "a derivative that is infinite at this argument",
        "Clamp the argument away from that point.",
    ),
    "exp-overflow": (
        "an exponential that overflowed",
        "Clamp the exponent, or use logsumexp, softplus or log_softmax.",
    ),
    "masked-row": (
        "a fully masked row, so a softmax over nothing",
        "Leave at least one position unmasked in every row, or drop empty sequences.",
    ),
    "mask-arithmetic": (
        "arithmetic on a mask's -inf, such as 0 * -inf",
        "Fill the masked positions with 0 before that operation.",
    ),
    "mask-in-loss": (
        "an infinite fill value that reaches the loss, as when the target is masked",
        "Make sure that the loss never reads a masked position.",
    ),
    "float16-range": (
        "a value beyond float16's largest, 65504",
        "Run that operation in float32, scale its input down, or train in bfloat16.",
    ),
    "overflow": (
        "values that have grown beyond the range of their type",
        "Lower the learning rate, or scale the inputs down.",
    ),
    "epsilon": (
        "the optimizer's eps, which is zero in float16",
        "Use precision='16-mixed' or bfloat16, or raise eps to 1e-4 or more.",
    ),
    "bad-update": ("", "Check the learning rate, its schedule and the optimizer's other settings."),
    "unknown": ("", "Look at the arguments of that operation."),
}


@dataclass(frozen=True)
class Culprit:
    """The first thing that was not finite.

    Attributes:
        what: An operation's name, a tensor's name, or the way to a tensor in the batch.
        cause: A key of ``CAUSES``.
        where: The user's module or parameter.
        line: The user's file and line that called the operation.
        samples: The rows of the input that are not finite.
        batch: The index of the batch in its epoch.
        hidden: Whether the loss was finite all the same.
    """

    stage: Stage
    what: str
    cause: str
    where: str | None = None
    line: str | None = None
    samples: list[int] = field(default_factory=list)
    batch: int | None = None
    hidden: bool = False

    @property
    def fix(self) -> str:
        return CAUSES[self.cause][1]

    def describe(self, bad: BadStep) -> None:
        """Enter this as the origin of a bad step."""
        bad.where, bad.origin, bad.fix = self.where, str(self), self.fix
        names = ("stage", "what", "cause", "line", "samples", "batch")
        bad.evidence = {name: getattr(self, name) for name in names}

    def __str__(self) -> str:
        inside = f" of {self.where}" if self.where else ""
        rows = ", ".join(map(str, self.samples))
        rows = f"sample{'s' * (len(self.samples) > 1)} {rows} of " if rows else ""
        place = {
            "input": f"the data: {self.what}, {rows}the epoch's batch {self.batch}",
            "weight": f"{self.what}, which was not finite before the step",
            "forward": f"the forward pass{inside}, at {self.what} ({self.line})",
            "loss": f"the loss, at {self.what} ({self.line})",
            "backward": f"the backward pass{inside}, at the gradient of {self.what} ({self.line})",
            "update": f"the update of {self.what}, from finite gradients",
        }[self.stage]
        sentences = [f"It began in {place}."]
        if likely := CAUSES[self.cause][0]:
            sentences.append(f"Likely cause: {likely}.")
        if self.hidden:
            sentences.append("Masking it afterwards keeps it out of the loss, but not of backward.")
        return " ".join(sentences)


def is_bad(value: object) -> bool:
    """Whether this is a tensor that holds a NaN or an infinity."""
    values = values_of(value) if isinstance(value, Tensor) else None
    if values is None or values.element_size() == 1:
        return False
    if not (values.is_floating_point() or values.is_complex()):
        return False
    # A sum is many times faster than the exact test, and a finite one is proof.
    return any(not p.sum().isfinite() and not p.isfinite().all() for p in pieces(values))


def is_mask(tensor: Tensor) -> bool:
    """Whether all that is not finite in it is ``-inf``."""
    return tensor.is_floating_point() and bool((tensor < float("inf")).all())


def bad_inputs(batch: Any, index: int) -> list[tuple[Tensor, Culprit]]:
    found = []
    for path, tensor in named_tensors(batch):
        if is_bad(tensor):
            rows = (~tensor.isfinite()).nonzero()[:, 0].unique()[:5].tolist() if tensor.ndim else []
            culprit = Culprit("input", f"batch{path}", "bad-data", samples=rows, batch=index)
            found.append((tensor, culprit))
    return found


def epsilon_vanishes(optimizer: Optimizer) -> bool:
    """Whether the optimizer adds an ``eps`` that is zero in the type of its weights."""
    return any(
        isinstance(eps := group.get("eps"), float)
        and eps < _HALF_OF_SMALLEST_FLOAT16
        and any(parameter.dtype is torch.float16 for parameter in group["params"])
        for group in optimizer.param_groups
    )


def update_culprit(optimizer: Optimizer) -> Culprit:
    cause = "epsilon" if epsilon_vanishes(optimizer) else "bad-update"
    return Culprit("update", type(optimizer).__name__, cause)
