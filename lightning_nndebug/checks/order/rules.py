"""Clipping at the wrong moment, and one player's step on the other's gradient."""

import re
from collections import Counter
from dataclasses import dataclass, field

from lightning_nndebug.backends.capability import Capability
from lightning_nndebug.core.facts import Fact
from lightning_nndebug.core.rule import rule
from lightning_nndebug.core.run import Run
from lightning_nndebug.finding import Finding

BACKWARD, CLIP, EMPTY_CLIP, UPDATE = "b", "c", "e", "u"
_FEWEST_TIMES = 3


@dataclass
class Sequence(Fact):
    """The opening steps.

    Attributes:
        events: A letter for each.
        clip_line: Where the user's code first clipped.
        borrowed: How often an optimizer stepped on what another had already stepped on, by the two.
    """

    missing = "no optimizer step was taken"

    events: str = ""
    clip_line: str | None = None
    borrowed: Counter[tuple[int, int]] = field(default_factory=Counter)


@rule("clipping-moment", "optimizer", "fact", needs=(Sequence,), harms=False)
def clipping_moment(run: Run, seen: Sequence) -> Finding | None:
    """Gradients are clipped at a moment when that does not limit the update.

    Evidence:
        In the opening steps, ``training_step`` calls torch's clipping, and never between the last
        backward and the step. Or it gets no gradients there, or also runs in mid-window.

    Fix:
        Clip after the last backward and before the step, or pass ``gradient_clip_val``.

    False alarms:
        Clipping of each sample for privacy. A call with an infinite limit is recognised.
    """
    events, is_alone = seen.events, len(run.tracks) == 1
    if run.plan.clip_norm or run.plan.clips_otherwise or events.count(UPDATE) < _FEWEST_TIMES:
        return None

    def times(pattern: str) -> int:
        return len(re.findall(pattern, events))

    if times(f"{BACKWARD}{CLIP}+(?={BACKWARD})") >= _FEWEST_TIMES and is_alone:
        what = "after each backward of a window, so the earlier batches are scaled again and again"
    elif times(f"{CLIP}{EMPTY_CLIP}*{UPDATE}") or times(f"[{CLIP}{EMPTY_CLIP}]") < _FEWEST_TIMES:
        return None
    elif times(f"{BACKWARD}{EMPTY_CLIP}+{UPDATE}"):
        what = "from parameters that have none, or from a generator that is used up"
    else:
        what = "before backward or after the step, where that does not change the update"
    return Finding(
        message=f"The gradients are clipped ({seen.clip_line}) {what}.",
        fix="Clip the optimizer's parameters once, after the last backward and before the step. "
        "Under automatic optimization, pass gradient_clip_val to the Trainer.",
        evidence={"line": seen.clip_line},
    )


@rule(
    "borrowed-gradient", "optimizer", "fact", needs=(Sequence,), requires=Capability.GRADIENT_HOOKS,
)  # fmt: skip
def borrowed_gradient(seen: Sequence) -> Finding | None:
    """One optimizer's step includes the gradient of the other's loss, as between a GAN's players.

    Evidence:
        A backward reached the weights of two optimizers, and one of them stepped. A second backward
        then added to the other's gradients, which had not been cleared, and that one stepped.

    Fix:
        Call each optimizer's ``zero_grad`` just before its own backward.

    False alarms:
        An encoder that is meant to learn from both losses, and is stepped only after the second.
    """
    for (own, other), count in seen.borrowed.items():
        if count >= _FEWEST_TIMES:
            return Finding(
                message=f"Optimizer {own} steps on its own loss's gradient plus what the loss of "
                f"optimizer {other} left there.",
                fix=f"Call zero_grad() on optimizer {own} just before its backward.",
                evidence={"optimizer": own, "other": other},
            )
    return None
