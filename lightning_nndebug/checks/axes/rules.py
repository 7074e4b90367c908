"""A softmax or a reshape that gives the right shape and the wrong values."""

from dataclasses import dataclass
from typing import NamedTuple

from lightning_nndebug.core.facts import Fact
from lightning_nndebug.core.rule import rule
from lightning_nndebug.finding import Finding


class Site(NamedTuple):
    """The layer whose output it took, the user's line, and the shapes before and after."""

    layer: str
    line: str
    before: tuple[int, ...]
    after: tuple[int, ...]


@dataclass
class Axes(Fact):
    """The first of each kind in the first step."""

    missing = "no forward pass was seen"
    seen_in = "layers"

    softmax_over_one: Site | None = None
    scrambled: Site | None = None


@rule("softmax-axis", "forward", "fact", needs=(Axes,), explains=("no-gradient",))
def softmax_axis(axes: Axes) -> Finding | None:
    """Attention scores are normalised over an axis of length one, so every weight is 1.

    Evidence:
        A layer gives one score for each of several positions, and a softmax runs over its one
        output and not over the positions.

    Fix:
        Pass the axis of the positions as ``dim``.

    False alarms:
        A gate over a number of experts that is set to one.
    """
    if (site := axes.softmax_over_one) is None:
        return None
    return Finding(
        where=site.layer,
        message=f"A softmax ({site.line}) runs over the last axis of scores of shape "
        f"{site.before}, so every weight is 1 and the scores get no gradient.",
        fix="Pass the axis of the positions as dim.",
        evidence={"shape": site.before},
    )


@rule("reshape-for-transpose", "forward", "fact", needs=(Axes,))
def reshape_for_transpose(axes: Axes) -> Finding | None:
    """A convolution's channels are moved to the last axis by a reshape, which scrambles them.

    Evidence:
        A tensor with a convolution's channels on its second axis is viewed or reshaped as batch,
        positions and channels.

    Fix:
        Use ``flatten(2).transpose(1, 2)``.

    False alarms:
        Pretrained weights that have learned the scramble, and a reshape that is later undone.
    """
    if (site := axes.scrambled) is None:
        return None
    return Finding(
        where=site.layer,
        message=f"Its output of shape {site.before} is reshaped to {site.after} ({site.line}). "
        "That moves no values, so each position gets pieces of several channels.",
        fix="Use flatten(2).transpose(1, 2), or permute.",
        evidence={"before": site.before, "after": site.after},
    )
