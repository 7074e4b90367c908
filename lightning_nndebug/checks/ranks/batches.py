"""What the ranks are fed."""

from collections.abc import Sequence
from dataclasses import dataclass, field

from lightning_nndebug.checks.parameters.rules import Graph
from lightning_nndebug.core.facts import Fact
from lightning_nndebug.core.rule import rule
from lightning_nndebug.finding import Finding
from lightning_nndebug.names import counted, some

_LISTED_RANKS = 8  # Those of one machine.


@dataclass
class BatchHashes(Fact):
    """How the ranks' opening batches compare.

    Attributes:
        equal_ranks: Ranks that should get different batches and get the same.
        equal_part: The one tensor of the batch that they share, if they do not share all.
        mismatched_ranks: Ranks that should work on one batch together and get different ones.
    """

    missing = "the batches hold no tensors"

    batches: int = 0
    equal_ranks: list[int] = field(default_factory=list)
    equal_part: str | None = None
    mismatched_ranks: list[int] = field(default_factory=list)


@dataclass
class RankBatches(Fact):
    """What the ranks were given in the opening steps.

    Attributes:
        same_noise: Where ranks with different batches draw the same random numbers.
        rows: The samples in one batch, for each group of ranks that has a batch of its own.
        accumulation: The batches in a window.
        loss_factor: What the loop divides the loss by.
        configured: The micro-batch size and accumulation that the engine was told of.
        batches_per_epoch: If the loop knows.
    """

    same_noise: str | None = None
    rows: list[int] = field(default_factory=list)
    accumulation: int = 1
    loss_factor: float = 1.0
    configured: tuple[int, int] | None = None
    batches_per_epoch: int | None = None


def rank_list(ranks: Sequence[int]) -> str:
    return f"rank{'s' * (len(ranks) > 1)} {some([str(rank) for rank in ranks], _LISTED_RANKS)}"


@rule("rank-data", "data", "fact", needs=(BatchHashes,), explains=("rank-noise",), harms=False)
def rank_data(graph: Graph, hashes: BatchHashes) -> Finding | None:
    """Ranks read the same batches, or tensor parallel ranks read different ones.

    Evidence:
        Hashes of the opening batches, and of each tensor in them, so that equal labels show under
        different augmentation.

    Fix:
        Use a ``DistributedSampler``. An ``IterableDataset`` must take its own share by rank.

    False alarms:
        None known at error, which is for tensor parallel ranks. A step that cuts its own share out
        of a batch that all ranks get is warned of.
    """
    # A batch that the step never looks at only counts the steps.
    if graph.was_seen and not graph.uses_batch:
        return None
    if hashes.mismatched_ranks:
        return Finding(
            severity="error",
            message=f"The batches of {rank_list(hashes.mismatched_ranks)} differ, although these "
            "ranks hold parts of the same layers and add up their results.",
            fix="Split the data by data parallel rank only, and give the ranks of one tensor "
            "parallel group the same seed.",
            evidence={"ranks": hashes.mismatched_ranks, "same": False},
        )
    if not hashes.equal_ranks:
        return None
    what = f"the same {hashes.equal_part}" if hashes.equal_part else "the same data"
    return Finding(
        where=hashes.equal_part,
        message=f"In each of the first {hashes.batches} batches, {rank_list(hashes.equal_ranks)} "
        f"got {what}, so they {'probably ' * bool(hashes.equal_part)}repeat each other's work and "
        "the effective batch is smaller than it seems.",
        fix="Use a DistributedSampler, or have an IterableDataset take its own share by rank. If "
        "the data is generated, seed it by rank.",
        evidence={"ranks": hashes.equal_ranks, "same": True, "batches": hashes.batches},
    )


@rule("rank-noise", "data", "fact", needs=(RankBatches,), harms=False)
def rank_noise(batches: RankBatches) -> Finding | None:
    """The ranks' loaders draw the same random numbers. Information only.

    Evidence:
        A generator that moves between steps is in the same state on several ranks, or the
        loaders' workers are seeded from such a one.

    Fix:
        Call ``seed_everything(seed, workers=True)`` and load in workers, or seed by rank.

    False alarms:
        A data set that draws nothing in its workers.
    """
    if (source := batches.same_noise) is None:
        return None
    return Finding(
        severity="info",
        message=f"The random numbers from {source} are the same on several ranks, so their "
        "samples get the same augmentation noise.",
        fix="Call seed_everything(seed, workers=True) and load in workers, or add the rank to the "
        "seed once the model is built.",
        evidence={"source": source},
    )


@rule("batch-config", "optimizer", "fact", needs=(RankBatches,), harms=False)
def batch_config(batches: RankBatches) -> Finding | None:
    """DeepSpeed's micro-batch size or accumulation is not what really runs.

    Evidence:
        The engine's settings against the loader's batches, the loop's accumulation and the length
        of an epoch.

    Fix:
        Leave the batch sizes out of DeepSpeed's configuration, and let an epoch hold whole windows.

    False alarms:
        Batches that vary in size on purpose.
    """
    if batches.configured is None:
        return None
    micro_batch, accumulation = batches.configured
    fix = "Make DeepSpeed's configuration agree with the loader and the loop."
    if batches.rows and micro_batch not in batches.rows:
        message = (
            f"DeepSpeed is configured for micro-batches of {micro_batch}, but the loader gives "
            f"{batches.rows[0]}. Its train_batch_size and sample counts are wrong."
        )
    elif accumulation != batches.accumulation:
        message = (
            f"DeepSpeed updates every {accumulation} batches, but the loop accumulates "
            f"{batches.accumulation}, and scales the loss and steps its schedulers by that."
        )
    elif (batches.batches_per_epoch or 0) % accumulation:
        message = (
            f"An epoch of {batches.batches_per_epoch} batches does not hold whole windows of "
            f"{accumulation}. DeepSpeed counts on across epochs and Lightning starts anew, so "
            "their steps part, and under ZeRO 1 and 3 gradients are lost."
        )
        fix = f"Set limit_train_batches to a multiple of {accumulation}."
    else:
        return None
    configured = {"micro_batch": micro_batch, "accumulation": accumulation}
    real = {"micro_batch": batches.rows[:1], "accumulation": batches.accumulation}
    return Finding(message=message, fix=fix, evidence={"configured": configured, "real": real})


def effective_batch(batches: RankBatches) -> list[str]:
    """The summary's lines on how many samples make one update."""
    if not batches.rows:
        return []
    accumulation = batches.accumulation if batches.configured is None else batches.configured[1]
    lines = [
        f"Effective batch size: {sum(batches.rows) * accumulation}, from "
        f"{counted(len(batches.rows), 'data parallel rank')}, batches of {max(batches.rows)} and "
        f"accumulation of {accumulation}."
    ]
    if batches.configured is not None and batches.loss_factor > 1 and accumulation > 1:
        lines.append(
            "The loop and DeepSpeed both divide the loss by the accumulation, so the gradients are "
            f"1/{batches.loss_factor:g} of what DDP would give."
        )
    return lines
