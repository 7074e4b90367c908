"""Rules on the weights that the script loaded before the fit."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import ClassVar

from lightning_nndebug.core.facts import Fact
from lightning_nndebug.core.rule import rule
from lightning_nndebug.core.run import Run
from lightning_nndebug.finding import MOST_LISTED, Finding
from lightning_nndebug.names import counted, place, some

# Of a load's matrices: a new head, or the top layers, which some fine-tunes start afresh.
_REDRAWN_ON_PURPOSE = 0.5


@dataclass
class EmptyLoad:
    """A load in which no key matched.

    Attributes:
        call: What was called and where, as ``load_state_dict (train.py:12)``.
        parameters: Those that it left as they were, by their names in the fit.
        offered: How many keys the checkpoint had.
        example: One of those, and the model's key that it resembles, or else its first.
        resembles: Whether those two differ only in how they begin.
    """

    call: str
    parameters: list[str]
    offered: int
    example: tuple[str, str] | None
    resembles: bool


@dataclass
class LoadedMatrices:
    """The weight matrices that one call loaded, and those of them with nothing left of that."""

    call: str
    loaded: list[str] = field(default_factory=list)
    redrawn: list[str] = field(default_factory=list)


@dataclass
class Loads(Fact):
    """What became of each load by the first batch.

    Attributes:
        are_followed: Whether anything in this process tells the ledger of loads.
    """

    missing = "the script was not started by nndebug run"
    are_followed: ClassVar[bool] = False

    empty: list[EmptyLoad] = field(default_factory=list)
    matrices: list[LoadedMatrices] = field(default_factory=list)


def _prefixes(theirs: str, ours: str) -> tuple[str, str]:
    """What is left of each key without the components that both end in."""
    left, right = theirs.split("."), ours.split(".")
    while left and right and left[-1] == right[-1]:
        del left[-1], right[-1]
    return "".join(f"{part}." for part in left), "".join(f"{part}." for part in right)


def _how_to_match(load: EmptyLoad) -> str:
    if load.example is None:
        return "Check what filters its keys, and how it was saved."
    if not load.resembles:
        return (
            "Check that it is this model's, and that the weights do not lie under a key such as "
            '"state_dict".'
        )
    extra, lacking = _prefixes(*load.example)
    if extra and lacking:
        return f"Replace {extra!r} with {lacking!r} at the start of its keys."
    return f"Remove {extra!r} from its keys." if extra else f"Put {lacking!r} before its keys."


@rule("weights-not-loaded", "copies and checkpoints", "fact", (Loads,), works="without training")
def weights_not_loaded(run: Run, loads: Loads) -> Iterator[Finding]:
    """A checkpoint was loaded, and none of its keys matched the model's.

    Evidence:
        Under ``nndebug run``, a ``load_state_dict(strict=False)`` or a ``from_pretrained`` that
        found none of the model's tensors. Nothing was loaded into that module afterwards, and the
        same tensors matched in no other call.

    Fix:
        Rename the keys, and load with ``strict=True``.

    False alarms:
        Code that goes on to copy the weights by hand. A load that matches in part, as for a new
        head or an adapter, is recognised.
    """
    for load in loads.empty:
        if not (names := run.not_ignored(load.parameters)):
            continue
        seen = "The checkpoint was empty."
        if load.example is not None:
            theirs, ours = load.example
            seen = (
                f"None of the checkpoint's {counted(load.offered, 'key')} matched: it has "
                f"{theirs!r} where the model has {ours!r}."
            )
        yield Finding(
            where=place(names),
            message=f"{load.call} loaded nothing. {seen}",
            fix=_how_to_match(load),
            evidence={"keys": load.offered, "not_loaded": names[:MOST_LISTED]},
        )


@rule(
    "weights-reinitialised", "copies and checkpoints", "fact", (Loads,),
    works="without training", explains=("lost-state",),
)  # fmt: skip
def weights_reinitialised(run: Run, loads: Loads) -> Iterator[Finding]:
    """Weights were loaded, and most of them were initialised again before the first batch.

    Evidence:
        Under ``nndebug run``, over half of the matrices that one ``load_state_dict`` or
        ``from_pretrained`` filled no longer correlate with what it put there.

    Fix:
        Initialise before loading, or only the new layers.

    False alarms:
        A baseline that trains from scratch on purpose, and weights that are permuted or rotated
        after loading. A new head, a cast, pruning and a merged adapter are recognised.
    """
    for load in loads.matrices:
        loaded, redrawn = run.not_ignored(load.loaded), run.not_ignored(load.redrawn)
        if len(redrawn) > _REDRAWN_ON_PURPOSE * len(loaded):
            yield Finding(
                where=place(redrawn),
                message=f"Nothing is left of what {load.call} loaded in {len(redrawn)} of its "
                f"{len(loaded)} weight matrices ({some(redrawn)}).",
                fix="Look for an apply(), reset_parameters() or nn.init call after that line. "
                "Initialise before loading, or only the new layers.",
                evidence={"loaded": len(loaded), "redrawn": redrawn[:MOST_LISTED]},
            )


LOADING_RULES = (weights_not_loaded, weights_reinitialised)
