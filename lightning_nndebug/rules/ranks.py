"""Rules on whether the ranks agree."""

from lightning_nndebug.core.run import History
from lightning_nndebug.facts.ranks import Difference, Ranks
from lightning_nndebug.finding import Finding
from lightning_nndebug.rules.ranks_data import (
    batch_config,
    effective_batch,
    rank_data,
    rank_list,
    rank_noise,
)
from lightning_nndebug.rules.rule import Rule, counted, place, rule, some
from lightning_nndebug.thresholds import Thresholds

_SAME_SEED = "Build it from the same seed on every rank, or broadcast it from rank 0."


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
        "tensors": difference.names[:20],
        "ranks": difference.ranks,
        "reference_rank": difference.reference,
    }


def _gradients_came_first(ranks: Ranks, gradients: Difference) -> bool:
    """Each makes the other differ: in the next step, or at once under tensor parallelism."""
    weights = ranks.weights.difference
    if weights is None or ranks.weights.equal_at == gradients.step:
        return True
    agreed_at = ranks.gradients.equal_at
    if agreed_at is not None and agreed_at >= weights.step - 1:
        return False
    return set(weights.names) <= set(gradients.names)


@rule("rank-divergence", "gradients", ("rank_copies",), explains=("rank-loss",))
def rank_divergence(history: History, limits: Thresholds) -> Finding | None:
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
    ranks = history.ranks
    weights, gradients = ranks.weights.difference, ranks.gradients.difference
    if gradients is not None and _gradients_came_first(ranks, gradients):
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
        if ranks.weights.equal_at is None:
            message += " They differed from the first step on."
        else:
            message += f" They were still equal at step {ranks.weights.equal_at}."
        fix = (
            "Look for code that initialises, loads or edits weights on one rank only or from that "
            "rank's data, and for ranks that differ in rate or skip a step alone."
        )
    else:
        return None
    if left_out := [name for name in difference.names if name in ranks.left_out]:
        message += f" The sharding leaves out {some(left_out)}."
        fix = "Shard the root module too, after its children, and ignore no trainable parameter."
    return Finding(
        where=place(difference.names),
        message=message,
        fix=fix,
        evidence={**_evidence(difference, kind), "outside_sharding": left_out[:20]},
    )


@rule("rank-buffers", "forward", ("rank_copies",), explains=("rank-loss",), harms=False)
def rank_buffers(history: History, limits: Thresholds) -> Finding | None:
    """Buffers differ between ranks.

    Evidence:
        A hash of every buffer. A difference before the first step is a warning. One that training
        brings about, as in BatchNorm's statistics, is information.

    Fix:
        Build random buffers from one seed. For equal statistics, pass ``sync_batchnorm=True``.

    False alarms:
        A buffer that holds the rank's own index or share of something.
    """
    ranks = history.ranks
    if (first := ranks.first_buffers) is not None and not ranks.broadcasts_buffers:
        return Finding(
            where=place(first.names),
            message=f"{_differs(first, 'buffers')} Training had not begun; nothing aligns them.",
            fix=_SAME_SEED,
            evidence=_evidence(first, "buffers"),
        )
    # Where the fixed batch can run, it says the same, and what comes of it.
    if ranks.buffers is None or ranks.fixed_batch is not None:
        return None
    meaning, fix = _own_buffers(ranks, ranks.buffers.names)
    return Finding(
        severity="info",
        where=place(ranks.buffers.names),
        message=f"{_differs(ranks.buffers, 'buffers')} {meaning}",
        fix=fix,
        evidence=_evidence(ranks.buffers, "buffers"),
    )


def _own_buffers(ranks: Ranks, names: list[str]) -> tuple[str, str]:
    fate = (
        "DDP puts rank 0's in their place before a forward pass."
        if ranks.broadcasts_buffers
        else "Nothing aligns them, so validation differs by rank."
    )
    if ranks.statistics.issuperset(names):
        return (
            f"Each rank keeps normalisation statistics of its own batches, as designed. {fate}",
            "None needed. For statistics of the whole batch, pass sync_batchnorm=True.",
        )
    return (
        f"Each rank updates them by itself. {fate}",
        "If they should reflect all ranks' data, all-reduce their update.",
    )


@rule("rank-loss", "forward", ("rank_loss",), harms=False)
def rank_loss(history: History, limits: Thresholds) -> Finding | None:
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
    ranks = history.ranks
    found = ranks.fixed_batch
    if found is None or found.cause is None:
        return None
    odd = max(range(len(found.losses)), key=lambda rank: abs(found.losses[rank] - found.losses[0]))
    is_alarm, fix = found.at_start, _SAME_SEED
    if found.cause == "weights":
        is_alarm, fix = True, "See rank-divergence."
        cause = f"The weights differ: {some(found.names)}."
    elif found.cause == "buffers":
        cause = f"The cause is buffers, not weights: with rank 0's {some(found.names)}, all agree."
        is_alarm &= not (ranks.broadcasts_buffers or ranks.statistics.issuperset(found.names))
        if not is_alarm:
            meaning, fix = _own_buffers(ranks, found.names)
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
        evidence={"losses": found.losses[:64], "cause": found.cause, "tensors": found.names[:20]},
    )


def agreements(ranks: Ranks) -> list[str]:
    """For the summary: the effective batch size, and what was compared and found equal."""
    lines = effective_batch(ranks.feeding)
    for kind, copies in ("Reduced gradients", ranks.gradients), ("Weights", ranks.weights):
        if copies.difference is None and copies.equal_at is not None:
            lines.append(
                f"{kind}: {counted(copies.count, 'replicated tensor')} bit-identical on all ranks, "
                f"last at step {copies.equal_at}."
                if copies.count
                else f"{kind}: each rank holds its own shards, so there are no copies to compare."
            )
    if (found := ranks.fixed_batch) is not None and found.cause is None:
        lines.append(f"One batch in eval mode gave a loss of {found.losses[0]:.4g} on every rank.")
    return lines


RANK_RULES: tuple[Rule, ...] = (
    rank_data,
    rank_divergence,
    rank_buffers,
    rank_loss,
    rank_noise,
    batch_config,
)
