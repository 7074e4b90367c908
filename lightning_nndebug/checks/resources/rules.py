"""Wasted time and memory."""

from collections.abc import Iterator
from dataclasses import dataclass, field

from lightning_nndebug.backends.capability import Capability
from lightning_nndebug.core.facts import Fact
from lightning_nndebug.core.rule import rule
from lightning_nndebug.core.run import Run
from lightning_nndebug.finding import Finding
from lightning_nndebug.thresholds import Thresholds

_SHORTEST_WAIT_SECONDS = 0.005
_LEAST_TIMINGS = 25
# Checkpoints and loggers make one long gap in so many. Loader workers make one in every few.
_RARE_GAP = 20
_MILLISECONDS = 1000
# A list may be emptied when an epoch ends, but one that outlasts these steps is a leak anyway.
_LONGEST_EPOCH = 500
# Two looks may straddle one change. A leak adds a graph in most steps, and soon has many.
_LEAST_LOOKS, _GRAPHS_PER_STEP, _LEAST_GRAPHS = 3, 0.5, 10


@dataclass
class RetainedGraphs(Fact):
    """Per attribute, the fit's age and its autograd nodes at each look since it last shrank."""

    sizes: dict[str, list[tuple[int, int]]] = field(default_factory=dict)


@rule(
    "data-wait", "course of the run", "heuristic", needs=(Run,), min_steps=30, harms=False,
    requires=Capability.LOADER, works="without an optimizer",
)  # fmt: skip
def data_wait(run: Run, limits: Thresholds) -> Finding | None:
    """Most of the time passes between batches, waiting for data. Information only.

    Evidence:
        Wall time between the end of one batch and the start of the next, over the last hundred.
        Epoch starts, validation and the longest few gaps are left out.

    Fix:
        Raise ``num_workers``, set ``pin_memory`` and ``persistent_workers``, and move decoding
        out of ``__getitem__``.

    False alarms:
        A slow hook or logger also runs between batches. ``Trainer(profiler="simple")`` tells
        them apart.
    """
    timings = sorted(run.timings)
    if len(timings) < _LEAST_TIMINGS:
        return None
    del timings[-len(timings) // _RARE_GAP :]
    waited, worked = map(sum, zip(*timings, strict=True))
    share = waited / (waited + worked)
    if share <= limits.max_data_wait_fraction or waited < _SHORTEST_WAIT_SECONDS * len(timings):
        return None
    return Finding(
        severity="info",
        message=f"{share:.0%} of the time passes between batches "
        f"({waited / len(timings) * _MILLISECONDS:.0f} ms each), probably waiting for the "
        "loader.",
        fix="Raise num_workers, set persistent_workers and pin_memory, and prepare data ahead. "
        'Trainer(profiler="simple") confirms where the time goes.',
        evidence={"share": share, "seconds_per_batch": waited / len(timings)},
    )


@rule(
    "graph-retained", "course of the run", "fact", needs=(RetainedGraphs,), min_steps=30,
    harms=False, works="without an optimizer",
)  # fmt: skip
def graph_retained(run: Run, retained: RetainedGraphs) -> Iterator[Finding]:
    """Memory grows because an attribute keeps every step's autograd graph.

    Evidence:
        A list of tensors with a ``grad_fn``, or a running sum of them, on one of the model's
        modules. It has grown at every look, past the end of an epoch or for 500 steps.

    Fix:
        Store ``loss.detach()`` or ``loss.item()``.

    False alarms:
        None known. Tensors held outside the model's attributes are missed.
    """
    epoch = min(run.plan.steps_per_epoch or _LONGEST_EPOCH, _LONGEST_EPOCH)
    for name in run.not_ignored(retained.sizes):
        looks = retained.sizes[name]
        (first_age, first), (age, size) = looks[0], looks[-1]
        outlived = run.finished or age - first_age > epoch
        leaks = size - first >= _GRAPHS_PER_STEP * (age - first_age) >= _LEAST_GRAPHS
        if len(looks) >= _LEAST_LOOKS and outlived and leaks:
            yield Finding(
                where=name,
                message=f"{name} holds tensors that keep their autograd graph, and has grown from "
                f"{first} to {size} entries or nodes in {age - first_age} steps.",
                fix="Store loss.detach() or loss.item().",
                evidence={"looks": [list(look) for look in looks]},
            )
