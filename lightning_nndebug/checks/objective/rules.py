"""A policy that disagrees with its own copy, and a loss that is divided twice."""

from dataclasses import dataclass
from typing import NamedTuple

from lightning_nndebug.core.facts import Fact
from lightning_nndebug.core.rule import rule
from lightning_nndebug.core.run import Run
from lightning_nndebug.finding import Finding

_NOTICEABLE = 0.01  # Nats. A twentieth of the range to which PPO clips its ratio.
_GONE = 0.05  # Of the gap with dropout. What is left is rounding.


class LogRatio(NamedTuple):
    """Its source line, and its root mean square with and without dropout."""

    line: str
    noisy: float
    calm: float


@dataclass
class FirstLoss(Fact):
    """The first step's loss.

    Attributes:
        ratio: Between a trained model that has dropout and one that gets no gradient.
        division: The line that divides it by the batches of a window, and their number, if the
            loop does so too.
    """

    missing = "the first step was not recorded"

    ratio: LogRatio | None = None
    division: tuple[str, int] | None = None


@rule("reference-disagrees", "loss", "experiment", needs=(FirstLoss,), harms=False)
def reference_disagrees(loss: FirstLoss) -> Finding | None:
    """A policy and its reference disagree before any update, because dropout is on.

    Evidence:
        The first loss subtracts log-probabilities of given labels, of which one side gets no
        gradient. They differ, and in a replay without dropout they are equal. A reference that
        differs by its dtype is missed.

    Fix:
        Set every dropout rate to zero, or keep both models in eval mode.

    False alarms:
        A recipe that keeps dropout to regularise. Consistency training and distillation, which
        compare whole outputs, are recognised.
    """
    ratio = loss.ratio
    if ratio is None or not (ratio.noisy > _NOTICEABLE and ratio.calm < _GONE * ratio.noisy):
        return None
    return Finding(
        message=f"Before any update, the log-ratio of the policy to its reference ({ratio.line}) "
        f"is off zero by {ratio.noisy:.2g}. Without dropout the two agree, so that is noise.",
        fix="Set every dropout rate to zero, or keep both models in eval mode.",
        evidence=ratio._asdict(),
    )


@rule("divided-twice", "loss", "fact", needs=(FirstLoss,), harms=False)
def divided_twice(run: Run, loss: FirstLoss) -> Finding | None:
    """The step divides its loss by the number of accumulated batches, and so does Lightning.

    Evidence:
        Under automatic optimization, ``training_step`` reads a setting for accumulation, and its
        last operation divides the loss by that number. It is a warning under SGD. An adaptive
        optimizer cancels the factor, so there it is information, and only with clipping by norm.

    Fix:
        Return the batch's own loss.

    False alarms:
        A learning rate that was tuned with this division in place.
    """
    if loss.division is None or not run.tracks:
        return None
    (line, batches), is_adaptive = loss.division, run.tracks[0].adaptive
    if is_adaptive and not run.plan.clip_norm:
        return None
    effect = "the limit for clipping were that much higher"
    return Finding(
        severity="info" if is_adaptive else "warning",
        message=f"The loss is divided by {batches} ({line}), and Lightning divides it by "
        f"accumulate_grad_batches again. The gradient is {batches} times too small, as if "
        f"{effect if is_adaptive else 'the learning rate were that much lower'}.",
        fix="Return the batch's own loss from training_step.",
        evidence={"line": line, "batches": batches},
    )


OBJECTIVE_RULES = reference_disagrees, divided_twice
