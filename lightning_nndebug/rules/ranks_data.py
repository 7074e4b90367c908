"""Rules on what the ranks are fed."""

from collections.abc import Sequence

from lightning_nndebug.core.run import History
from lightning_nndebug.facts.ranks import Feeding
from lightning_nndebug.finding import Finding
from lightning_nndebug.rules.rule import counted, rule, some
from lightning_nndebug.thresholds import Thresholds


def rank_list(ranks: Sequence[int]) -> str:
    return f"rank{'s' * (len(ranks) > 1)} {some([str(rank) for rank in ranks], 8)}"


@rule("rank-data", "data", ("rank_batches",), explains=("rank-noise",), harms=False)
def rank_data(history: History, limits: Thresholds) -> Finding | None:
    """Ranks read the same batches, or tensor parallel ranks read different ones.

    Evidence:
        Hashes of the opening batches, and of each tensor in them, so that equal labels show under
        different augmentation.

    Fix:
        Use a ``DistributedSampler``. An ``IterableDataset`` must take its own share by rank.

    False alarms:
        A step that cuts its own share out of a batch that all ranks get. So only different batches
        on tensor parallel ranks are an error.
    """
    feeding = history.ranks.feeding
    # A batch that the step never looks at only counts the steps.
    if "graph" in history.measured and not history.graph.uses_batch:
        return None
    if feeding.strangers:
        return Finding(
            severity="error",
            message=f"The batches of {rank_list(feeding.strangers)} differ, although these ranks "
            "hold parts of the same layers and add up their results.",
            fix="Split the data by data parallel rank only, and give the ranks of one tensor "
            "parallel group the same seed.",
            evidence={"ranks": feeding.strangers, "same": False},
        )
    if not feeding.twins:
        return None
    what = f"the same {feeding.twin_part}" if feeding.twin_part else "the same data"
    return Finding(
        where=feeding.twin_part,
        message=f"In each of the first {feeding.batches} batches, {rank_list(feeding.twins)} got "
        f"{what}, so they {'probably ' * bool(feeding.twin_part)}repeat each other's work and the "
        "effective batch is smaller than it seems.",
        fix="Use a DistributedSampler, or have an IterableDataset take its own share by rank. If "
        "the data is generated, seed it by rank.",
        evidence={"ranks": feeding.twins, "same": True, "batches": feeding.batches},
    )


@rule("rank-noise", "data", ("rank_feeding",), harms=False)
def rank_noise(history: History, limits: Thresholds) -> Finding | None:
    """The ranks' loaders draw the same random numbers. Information only.

    Evidence:
        A generator that moves between steps is in the same state on several ranks, or the
        loaders' workers are seeded from such a one.

    Fix:
        Call ``seed_everything(seed, workers=True)`` and load in workers, or seed by rank.

    False alarms:
        A data set that draws nothing in its workers.
    """
    source = history.ranks.feeding.same_noise
    if source is None:
        return None
    return Finding(
        severity="info",
        message=f"The random numbers from {source} are the same on several ranks, so their "
        "samples get the same augmentation noise.",
        fix="Call seed_everything(seed, workers=True) and load in workers, or add the rank to the "
        "seed once the model is built.",
        evidence={"source": source},
    )


@rule("batch-config", "optimizer", ("rank_feeding",), harms=False)
def batch_config(history: History, limits: Thresholds) -> Finding | None:
    """DeepSpeed's micro-batch size or accumulation is not what really runs.

    Evidence:
        The engine's settings against the loader's batches, the loop's accumulation and the length
        of an epoch.

    Fix:
        Leave the batch sizes out of DeepSpeed's configuration, and let an epoch hold whole windows.

    False alarms:
        Batches that vary in size on purpose.
    """
    feeding = history.ranks.feeding
    if feeding.configured is None:
        return None
    micro_batch, accumulation = feeding.configured
    fix = "Make DeepSpeed's configuration agree with the loader and the loop."
    if feeding.rows and micro_batch not in feeding.rows:
        message = (
            f"DeepSpeed is configured for micro-batches of {micro_batch}, but the loader gives "
            f"{feeding.rows[0]}. Its train_batch_size and sample counts are wrong."
        )
    elif accumulation != feeding.accumulation:
        message = (
            f"DeepSpeed updates every {accumulation} batches, but the loop accumulates "
            f"{feeding.accumulation}, and scales the loss and steps its schedulers by that."
        )
    elif (feeding.batches_per_epoch or 0) % accumulation:
        message = (
            f"An epoch of {feeding.batches_per_epoch} batches does not hold whole windows of "
            f"{accumulation}. DeepSpeed counts on across epochs and Lightning starts anew, so "
            "their steps part, and under ZeRO 1 and 3 gradients are lost."
        )
        fix = f"Set limit_train_batches to a multiple of {accumulation}."
    else:
        return None
    return Finding(
        message=message,
        fix=fix,
        evidence={
            "configured": {"micro_batch": micro_batch, "accumulation": accumulation},
            "real": {"micro_batch": feeding.rows[:1], "accumulation": feeding.accumulation},
        },
    )


def effective_batch(feeding: Feeding) -> list[str]:
    """The summary's lines on how many samples make one update."""
    if not feeding.rows:
        return []
    accumulation = feeding.accumulation if feeding.configured is None else feeding.configured[1]
    lines = [
        f"Effective batch size: {sum(feeding.rows) * accumulation}, from "
        f"{counted(len(feeding.rows), 'data parallel rank')}, batches of {max(feeding.rows)} and "
        f"accumulation of {accumulation}."
    ]
    if feeding.configured is not None and feeding.loss_factor > 1 and accumulation > 1:
        lines.append(
            "The loop and DeepSpeed both divide the loss by the accumulation, so the gradients are "
            f"1/{feeding.loss_factor:g} of what DDP would give."
        )
    return lines
