"""What the experiments on the first step have shown."""

from dataclasses import dataclass, field

from lightning_nndebug.checks.loss.learning import Learning
from lightning_nndebug.core.facts import Fact
from lightning_nndebug.core.rule import rule
from lightning_nndebug.finding import Finding, Verdict


@dataclass(frozen=True)
class Leak:
    """Information that reached an output which should not have seen it."""

    where: str | None
    shift: int = 0


class _Tried(Fact):
    missing = "the pre-flight did not run"
    is_given = True


@dataclass
class BatchMixing(_Tried):
    """Whether one sample changes another's output."""

    leak: Leak | None = None


@dataclass
class FutureLeak(_Tried):
    """Whether a later position changes an earlier prediction."""

    leak: Leak | None = None


@dataclass
class Overfit(_Tried):
    """The pre-flight's attempt to memorise one batch.

    Attributes:
        curve: The loss at every step, restarts included.
        rate: The run's own learning rate, as it is before any scheduler scales it.
        own_fall: Relative fall of the loss per step at the run's own rate, at first.
        needed_lower_rate: Whether the run's own rate failed and a lower one worked.
        proof: Why the model can never memorise it. A part that does not train is told by itself.
    """

    verdict: Verdict
    reason: str
    curve: list[float] = field(default_factory=list)
    accuracy: float | None = None
    majority_accuracy: float | None = None
    rate: float = 0.0
    own_fall: float | None = None
    needed_lower_rate: bool = False
    proof: str | None = None


@rule(
    "cannot-overfit", "overfit test", "experiment", needs=(Overfit,),
    explains=("labels-unrelated", "lr-too-low"), provisional=True,
)  # fmt: skip
def cannot_overfit(learning: Learning, overfit: Overfit | None) -> Finding | None:
    """The model cannot memorise one small batch, so something in its machinery is broken.

    Evidence:
        It is trained on replays of one batch without dropout, weight decay or schedule: at the
        run's own learning rate, at higher and lower ones, and with Adam. After all that, every
        gradient is zero, or every sample gets the very same prediction.

    Fix:
        Check that the output depends on the input, and the loss on the output.

    False alarms:
        A model that depends on a callback to train; the finding is withdrawn once the real loss
        falls. A loss that only stays high, as with a slow start, is inconclusive.
    """
    if overfit is None or overfit.proof is None:
        return None
    # A replay runs none of the fit's callbacks, so a real run that learns overrules it.
    loss = learning.progress
    if loss is not None and loss.is_learning:
        return None
    return Finding(
        message=f"The pre-flight failed: {overfit.reason}.",
        fix="Check that the output depends on the input and the loss on the output. "
        "nnd.examine(model, loader) shows one batch layer by layer.",
        evidence={"accuracy": overfit.accuracy, "majority_accuracy": overfit.majority_accuracy},
        derived=True,
    )


@rule("batch-mixing", "forward", "experiment", needs=(BatchMixing,),
    explains=("no-gradient", "reshape-for-transpose", "softmax-axis"),
)  # fmt: skip
def batch_mixing(mixing: BatchMixing) -> Finding | None:
    """One sample changes another sample's output.

    Evidence:
        In a replay of the first step, with noise and batch statistics held fixed, some outputs
        respond both to a change in one half of the samples and to a change in the other.

    Fix:
        Pass ``batch_first=True``, use ``permute`` and not ``view`` to swap axes, and check the
        ``dim`` of each softmax or mean.

    False alarms:
        A model that relates the samples of a batch on purpose. Mixup, CutMix, batch normalisation
        and losses over all pairs are recognised.
    """
    if mixing.leak is None:
        return None
    return Finding(
        where=mixing.leak.where,
        message="Changing one sample changes the output for other samples of the batch.",
        fix="Pass batch_first=True to recurrent and attention layers, swap axes with permute and "
        "not with view, and check the dim of every softmax, mean and norm.",
    )


@rule(
    "future-leak", "forward", "experiment", needs=(FutureLeak,), explains=("target-leak",),
    plot="loss",
)  # fmt: skip
def future_leak(future: FutureLeak) -> Finding | None:
    """A next-step model sees the value that it should predict.

    Evidence:
        The targets are the inputs shifted in time, and in a replay of the first step, changing one
        input changes the prediction of that very input.

    Fix:
        Pass a causal mask, pad convolutions on the left only, and shift the targets by one.

    False alarms:
        A causal model that is meant to copy its input, and a sequence autoencoder that has no
        sampled latent and only one lookup of the tokens.
    """
    if (leak := future.leak) is None:
        return None
    if leak.shift == 0:
        return Finding(
            where=leak.where,
            message="The model is causal, but the target at each position is the input at that "
            "same position, so it only has to copy.",
            fix="Shift by one: predict tokens[:, 1:] from tokens[:, :-1].",
            evidence={"shift": 0},
        )
    return Finding(
        where=leak.where,
        message="Changing a later input changes the prediction of that input, so the model reads "
        "its target. The loss will look excellent and generation will fail.",
        fix="Pass a causal mask that hides every later position, pad convolutions on the left "
        "only, and use no bidirectional layer or pooling over time.",
        evidence={"shift": leak.shift},
    )


EXPERIMENTS = cannot_overfit, batch_mixing, future_leak
