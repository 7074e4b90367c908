"""What the loss function is given."""

from collections import deque
from dataclasses import dataclass, field
from typing import NamedTuple

from lightning_nndebug.checks.loss.sequential import BLOCKS
from lightning_nndebug.checks.steps.rules import Slips
from lightning_nndebug.core.facts import Fact
from lightning_nndebug.core.operands import Broadcast, SoftmaxMismatch, SquashedInput
from lightning_nndebug.core.rule import rule
from lightning_nndebug.finding import Finding


@dataclass
class Objective(Fact):
    """The loss, as far as its operands show it.

    Attributes:
        criterion: The name of the loss function, if the training loss is that and little else.
        classes: The number of classes, for a classification loss.
        terms: How many elements the loss adds up; 1 for a mean.
        emphasis: How many times more its weights make one class count than another.
        first_output_std: Spread of the first batch's predictions; for logits, over the classes.
        reconstructs: Whether the target is made from the input, as in an autoencoder.
        draws_latent: Whether Gaussian noise is drawn after the batch has met a weight.
        is_dense: Whether a sample has many targets, as with a mask or a sequence.
        ranks_candidates: Whether the classes are candidates, with the right one always first.
        is_rectified: Whether the predictions come straight from a ReLU.
        is_negated: Whether the training loss is minus a loss function.
        has_moving_targets: Whether the model makes its own targets, as in Q-learning.
    """

    missing = "no forward pass was seen"
    seen_in = "loss"

    criterion: str | None = None
    classes: int | None = None
    terms: int = 1
    emphasis: float = 1.0
    first_output_std: float | None = None
    reconstructs: bool = False
    draws_latent: bool = False
    is_dense: bool = False
    ranks_candidates: bool = False
    is_rectified: bool = False
    is_negated: bool = False
    has_moving_targets: bool = False
    squashed: SquashedInput | None = None
    broadcast: Broadcast | None = None


@dataclass
class Baseline(Fact):
    """The loss of the best constant prediction for the targets seen, and of outputs at zero."""

    missing = "the loss of guessing is not known for this loss"
    seen_in = "loss"

    loss: float | None = None
    at_zero: float = 0.0


class Exchange(NamedTuple):
    """One batch's loss, and what it is when each sample gets another's output."""

    own: float
    other: float

    @property
    def guess(self) -> float:
        """For a calibrated squared error, exactly the loss of the best constant."""
        return (self.own + self.other) / 2

    @property
    def gain(self) -> float:
        return (self.guess - self.own) / (max(abs(self.guess), abs(self.own)) or 1.0)


@dataclass
class Exchanges(Fact):
    """Made only while it is in doubt whether the run is learning.

    Attributes:
        has_moving_targets: Whether a loss that is written by hand takes in a teacher's outputs.
        is_policy_gradient: Whether it weighs log-probabilities by advantages, so need not fall.
    """

    missing = "the fit was too short to tell whether it learns"

    latest: deque[Exchange] = field(default_factory=lambda: deque(maxlen=BLOCKS))
    has_moving_targets: bool = False
    is_policy_gradient: bool = False


@dataclass
class Targets(Fact):
    """The targets that the loss received.

    Attributes:
        first_value: The first target element.
        same_share: Share of the target elements that equal it.
        is_sorted: Whether another value took over after batches that held only one.
        mismatch: A softmax in the loss that cannot produce them.
    """

    missing = "no target from the batch was seen in the loss"
    seen_in = "loss"

    batches: int = 0
    elements: int = 0
    first_value: float | None = None
    same_share: float = 0.0
    is_sorted: bool = False
    rms: float = 0.0
    mismatch: SoftmaxMismatch | None = None


@rule(
    "softmax-mismatch", "loss", "fact", needs=(Objective,),
    explains=(
        "no-gradient", "vanishing-gradient", "saturated-units", "weights-frozen", "cannot-overfit",
        "labels-unrelated", "input-scale", "target-scale",
    ),
)  # fmt: skip
def softmax_mismatch(targets: Targets) -> Finding | None:
    """A softmax cannot produce the targets: it has one unit, or they have several labels a row.

    Evidence:
        The output of a softmax that the loss holds against data, with only reshaping in between,
        or the softmax inside ``cross_entropy``. One that feeds another layer is not judged.

    Fix:
        Give ``binary_cross_entropy_with_logits`` the raw outputs.

    False alarms:
        None known at error, which is for one unit. Several labels get a warning, since a ranking
        loss may have several right answers. Divide each row by its sum to show the intent.
    """
    seen = targets.mismatch
    if seen is None:
        return None
    softmax = "The softmax in cross_entropy" if seen.is_in_cross_entropy else "A softmax"
    replace = (
        "In place of cross_entropy," if seen.is_in_cross_entropy else "Remove the softmax, and"
    )
    fix = f"{replace} give the raw outputs to binary_cross_entropy_with_logits"
    if seen.labels is None:
        return Finding(
            severity="error",
            where=seen.where,
            message=f"{softmax} runs over one unit, so the loss ({seen.line}) gets 1 whatever the "
            "input, and no gradient comes back.",
            fix=f"{fix}, or to a regression loss.",
            evidence=vars(seen).copy(),
        )
    return Finding(
        where=seen.where,
        message=f"{softmax} makes values that add up to 1, and the loss ({seen.line}) holds them "
        f"against targets with up to {seen.labels} labels along that axis.",
        fix=f"{fix}. If each sample has one label, check the axis of the softmax.",
        evidence=vars(seen).copy(),
    )


@rule(
    "double-softmax", "loss", "fact", needs=(Objective,),
    explains=("vanishing-gradient", "saturated-units"),
)  # fmt: skip
def double_softmax(objective: Objective) -> Finding | None:
    """Probabilities go into a loss that expects logits or log-probabilities.

    Evidence:
        The output of a softmax or sigmoid reaches ``cross_entropy``, ``log_softmax``,
        ``binary_cross_entropy_with_logits`` or a loss of their kind, with only reshaping in
        between; or ``nll_loss`` or ``ctc_loss`` gets raw logits.

    Fix:
        Remove the last activation from the model, and apply it at inference only.

    False alarms:
        None known. ``log_softmax`` before ``cross_entropy`` is harmless and is not reported.
    """
    seen = objective.squashed
    if seen is None:
        return None
    if seen.squash == "layer":
        return Finding(
            severity="error",
            where=seen.where,
            message=f"{seen.criterion} ({seen.line}) gets positive values, which no "
            "log-probability is. The loss will fall without limit.",
            fix="Apply log_softmax first.",
            evidence=vars(seen).copy(),
        )
    wants_logs = seen.criterion in ("nll_loss", "kl_div", "ctc_loss")
    expects = "expects log-probabilities" if wants_logs else "squashes its input again"
    return Finding(
        severity="error",
        where=seen.where,
        message=f"The output of a {seen.squash} goes into {seen.criterion} ({seen.line}), which "
        f"{expects}. The gradient is weak exactly where the model is most wrong.",
        fix=f"Use log_softmax in place of the {seen.squash}."
        if wants_logs
        else f"Remove the {seen.squash} and give the loss raw logits.",
        evidence=vars(seen).copy(),
    )


@rule("loss-broadcast", "loss", "fact", needs=(Objective,), explains=("score-formula",))
def loss_broadcast(objective: Objective, slips: Slips) -> Finding | None:
    """Prediction and target differ in shape, so every prediction meets every target.

    Evidence:
        Two tensors with the same number of elements, one from the model and one from the data,
        broadcast to a larger result in a loss function or in hand-written arithmetic.

    Fix:
        Give both the same shape, with ``squeeze(-1)`` or ``unsqueeze(-1)``.

    False alarms:
        None known at error, which is for a torch loss function that reduces all pairs to one
        number. Hand-written arithmetic and ``reduction="none"`` get a warning, since they may form
        all pairs on purpose from shapes (N, 1) and (N,). Write (N, 1) and (1, N) to show that.
    """
    seen = objective.broadcast
    if seen is None:
        return slips.found.get("loss-broadcast")
    return Finding(
        severity="error" if seen.is_reduced else "warning",
        message=f"A prediction of shape {seen.prediction} meets data of shape {seen.target} "
        f"({seen.line}) and broadcasts to {seen.result}. Every sample is compared with every "
        "other, so the best answer is the batch mean.",
        fix="Give both the same shape, with squeeze or unsqueeze.",
        evidence={key: list(v) if isinstance(v, tuple) else v for key, v in vars(seen).items()},
    )
