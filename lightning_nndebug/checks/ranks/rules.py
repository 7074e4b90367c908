"""Whether the ranks agree."""

from dataclasses import dataclass, field
from typing import Literal

from lightning_nndebug.checks.ranks.batches import (
    RankBatches,
    batch_config,
    effective_batch,
    rank_data,
    rank_list,
    rank_noise,
)
from lightning_nndebug.core.facts import Fact
from lightning_nndebug.core.rule import rule
from lightning_nndebug.finding import MOST_LISTED, Finding
from lightning_nndebug.names import counted, place, some

_MOST_RANKS = 64  # Whose losses go into the evidence.
_SAME_SEED = "Build it from the same seed on every rank, or broadcast it from rank 0."


@dataclass(frozen=True)
class Difference:
    """Tensors that several ranks hold, and that are not bit-identical.

    Attributes:
        ranks: The ranks that differ from the majority, or on a tie from the lowest rank.
        reference: A rank that they differ from.
        of: How many tensors were compared.
    """

    step: int
    names: list[str]
    ranks: list[int]
    reference: int
    of: int


@dataclass
class Copies:
    """One kind of tensor that the ranks should agree on.

    Attributes:
        count: How many such tensors more than one rank holds.
        equal_at: The latest step on which all were equal.
        difference: The first that was found.
    """

    count: int = 0
    equal_at: int | None = None
    difference: Difference | None = None


@dataclass
class Replicas(Fact):
    """What the ranks hold copies of. Alike on every rank.

    Attributes:
        left_out: Trained parameters that the sharding engine does not know.
        first_buffers: The buffers that differed before the first step.
        statistics: The buffers that are a normalisation layer's running statistics.
        broadcasts_buffers: Whether rank 0's buffers replace the others before a forward pass.
    """

    weights: Copies = field(default_factory=Copies)
    gradients: Copies = field(default_factory=Copies)
    left_out: set[str] = field(default_factory=set)
    first_buffers: Difference | None = None
    buffers: Difference | None = None
    statistics: set[str] = field(default_factory=set)
    broadcasts_buffers: bool = False


@dataclass
class FixedBatch(Fact):
    """Each rank's loss on one and the same batch, in eval mode.

    Attributes:
        cause: Why the losses differ, or None if they do not.
        names: The weights or buffers that differ.
        at_start: Whether this fit had not yet taken a step.
    """

    missing = "no optimizer step was taken"
    is_given = True

    step: int
    losses: list[float]
    at_start: bool
    cause: Literal["weights", "buffers", "other"] | None = None
    names: list[str] = field(default_factory=list)


def _differs(difference: Difference, kind: str) -> str:
    return (
        f"At step {difference.step}, {len(difference.names)} of {difference.of} {kind} "
        f"({some(difference.names)}) were not the same on {rank_list(difference.ranks)} as on rank "
        f"{difference.reference}."
    )


def _evidence(difference: Difference, kind: str) -> dict[str, object]:
    return {
        "differs": kind,
        "at_step": difference.step,
        "tensors": difference.names[:MOST_LISTED],
        "ranks": difference.ranks,
        "reference_rank": difference.reference,
    }


def _gradients_came_first(replicas: Replicas, gradients: Difference) -> bool:
    """Each makes the other differ: in the next step, or at once under tensor parallelism."""
    weights = replicas.weights.difference
    if weights is None or replicas.weights.equal_at == gradients.step:
        return True
    agreed_at = replicas.gradients.equal_at
    if agreed_at is not None and agreed_at >= weights.step - 1:
        return False
    return set(weights.names) <= set(gradients.names)


@rule("rank-divergence", "gradients", "fact", needs=(Replicas,), explains=("rank-loss",))
def rank_divergence(replicas: Replicas) -> Finding | None:
    """Weights or reduced gradients that should be one and the same differ between ranks.

    Evidence:
        A hash of every bit of each tensor that more than one rank holds. Shards that only one
        rank holds have nothing to differ from.

    Fix:
        Run the forward pass through the wrapper, create every parameter before the model is
        wrapped or sharded, and change weights on all ranks or on none.

    False alarms:
        Local SGD, and experts that differ by rank on purpose: pass their names to ``ignore=``.
    """
    weights, gradients = replicas.weights.difference, replicas.gradients.difference
    if gradients is not None and _gradients_came_first(replicas, gradients):
        difference, kind = gradients, "gradients"
        message = _differs(gradients, "reduced gradients")
        message += " They are not averaged, so each rank trains a model of its own."
        fix = (
            "Call the wrapped model, not its .module; leave no_sync before the last backward of a "
            "window; add no parameter after wrapping; and do not edit gradients on one rank."
        )
    elif weights is not None:
        difference, kind = weights, "weights"
        message = _differs(weights, "replicated weight tensors")
        if replicas.weights.equal_at is None:
            message += " They differed from the first step on."
        else:
            message += f" They were still equal at step {replicas.weights.equal_at}."
        fix = (
            "Look for code that initialises, loads or edits weights on one rank only or from that "
            "rank's data, and for ranks that differ in learning rate or skip a step alone."
        )
    else:
        return None
    if left_out := [name for name in difference.names if name in replicas.left_out]:
        message += f" The sharding leaves out {some(left_out)}."
        fix = "Shard the root module too, after its children, and ignore no trainable parameter."
    return Finding(
        where=place(difference.names),
        message=message,
        fix=fix,
        evidence={**_evidence(difference, kind), "outside_sharding": left_out[:MOST_LISTED]},
    )


@rule("rank-buffers", "forward", "fact", needs=(Replicas,), explains=("rank-loss",), harms=False)
def rank_buffers(replicas: Replicas, fixed: FixedBatch | None) -> Finding | None:
    """Buffers differ between ranks.

    Evidence:
        A hash of every buffer. A difference before the first step is a warning. One that training
        brings about, as in BatchNorm's statistics, is information.

    Fix:
        Build random buffers from one seed. For equal statistics, pass ``sync_batchnorm=True``.

    False alarms:
        A buffer that holds the rank's own index or share of something.
    """
    if (first := replicas.first_buffers) is not None and not replicas.broadcasts_buffers:
        return Finding(
            where=place(first.names),
            message=f"{_differs(first, 'buffers')} Training had not begun; nothing aligns them.",
            fix=_SAME_SEED,
            evidence=_evidence(first, "buffers"),
        )
    # Where the fixed batch can run, it says the same, and what comes of it.
    if replicas.buffers is None or fixed is not None:
        return None
    meaning, fix = _own_buffers(replicas, replicas.buffers.names)
    return Finding(
        severity="info",
        where=place(replicas.buffers.names),
        message=f"{_differs(replicas.buffers, 'buffers')} {meaning}",
        fix=fix,
        evidence=_evidence(replicas.buffers, "buffers"),
    )


def _own_buffers(replicas: Replicas, names: list[str]) -> tuple[str, str]:
    fate = (
        "DDP puts rank 0's in their place before a forward pass."
        if replicas.broadcasts_buffers
        else "Nothing aligns them, so validation differs by rank."
    )
    if replicas.statistics.issuperset(names):
        return (
            f"Each rank keeps normalisation statistics of its own batches, as designed. {fate}",
            "None needed. For statistics of the whole batch, pass sync_batchnorm=True.",
        )
    return (
        f"Each rank updates them by itself. {fate}",
        "If they should reflect all ranks' data, all-reduce their update.",
    )


@rule("rank-loss", "forward", "experiment", needs=(FixedBatch,), harms=False)
def rank_loss(replicas: Replicas, found: FixedBatch) -> Finding | None:
    """One and the same batch, in eval mode, gives different losses on different ranks.

    Evidence:
        Each rank replays its step with rank 0's batch and one seed. If the losses differ by
        over 0.1%, it tries rank 0's buffers, compares the weights, and tries rank 0's attributes.

    Fix:
        Follow the cause that the finding names: weights, buffers, or a plain attribute.

    False alarms:
        A step that seeds its own noise from a stored rank. State that each rank gathers while it
        trains is information only.
    """
    if found.cause is None:
        return None
    odd = max(range(len(found.losses)), key=lambda rank: abs(found.losses[rank] - found.losses[0]))
    is_alarm, fix = found.at_start, _SAME_SEED
    if found.cause == "weights":
        is_alarm, fix = True, "See rank-divergence."
        cause = f"The weights differ: {some(found.names)}."
    elif found.cause == "buffers":
        cause = f"The cause is buffers, not weights: with rank 0's {some(found.names)}, all agree."
        is_alarm &= not (replicas.broadcasts_buffers or replicas.statistics.issuperset(found.names))
        if not is_alarm:
            meaning, fix = _own_buffers(replicas, found.names)
            cause += f" {meaning}"
    else:
        cause = (
            "Neither weights nor buffers explain it, but with rank 0's plain attributes, all agree."
        )
        fix = f"Make it a buffer. {fix}" if is_alarm else "None needed, if that state is meant."
    return Finding(
        severity="warning" if is_alarm else "info",
        where=place(found.names) if found.names else None,
        message=f"At step {found.step}, one batch in eval mode gave a loss of "
        f"{found.losses[0]:.5g} on rank 0 and {found.losses[odd]:.5g} on rank {odd}. {cause}",
        fix=fix,
        evidence={
            "losses": found.losses[:_MOST_RANKS],
            "cause": found.cause,
            "tensors": found.names[:MOST_LISTED],
        },
    )


def agreements(replicas: Replicas, batches: RankBatches, found: FixedBatch | None) -> list[str]:
    """For the summary: the effective batch size, and what was compared and found equal."""
    lines = effective_batch(batches)
    for kind, copies in ("Reduced gradients", replicas.gradients), ("Weights", replicas.weights):
        if copies.difference is None and copies.equal_at is not None:
            lines.append(
                f"{kind}: {counted(copies.count, 'replicated tensor')} bit-identical on all ranks, "
                f"last at step {copies.equal_at}."
                if copies.count
                else f"{kind}: each rank holds its own shards, so there are no copies to compare."
            )
    if found is not None and found.cause is None:
        lines.append(f"One batch in eval mode gave a loss of {found.losses[0]:.4g} on every rank.")
    return lines


RANK_RULES = rank_data, rank_divergence, rank_buffers, rank_loss, rank_noise, batch_config
