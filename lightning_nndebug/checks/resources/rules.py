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


@dataclass
class RetainedGraphs(Fact):
    """Per attribute, the fit's age and its autograd nodes at each look since it last shrank."""

    sizes: dict[str, list[tuple[int, int]]] = field(default_factory=dict)


@rule(
    "data-wait", "course of the run", "heuristic", needs=(Run,), min_steps=30, harms=False,
    requires=Capability.LOADER, works="without an optimizer",
)  # fmt: skip
def data_wait(run: Run, limits: Thresholds) -> Finding | None:
    """Most of the time passes between batches, waiting for data.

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
    if len(timings) < 25:
        return None
    # Checkpoints and loggers make a few long gaps. Loader workers make one in every few.
    del timings[-len(timings) // 20 :]
    waited, worked = map(sum, zip(*timings, strict=True))
    share = waited / (waited + worked)
    if share <= limits.max_data_wait_fraction or waited < _SHORTEST_WAIT_SECONDS * len(timings):
        return None
    return Finding(
        message=f"{share:.0%} of the time passes between batches "
        f"({waited / len(timings) * 1e3:.0f} ms each), probably waiting for the loader.",
        fix="Raise num_workers, set persistent_workers and pin_memory, and prepare data ahead. "
        'Trainer(profiler="simple") confirms where the time goes.',
        evidence={"share": share, "seconds_per_batch": waited / len(timings)},
    )


@rule(
    "graph-retained", "course of the run", "heuristic", needs=(RetainedGraphs,), min_steps=30,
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
    epoch = run.plan.steps_per_epoch or 500
    for name in run.not_ignored(retained.sizes):
        looks = retained.sizes[name]
        (first_age, first), (age, size) = looks[0], looks[-1]
        outlived = run.finished or age - first_age > min(epoch, 500)
        if len(looks) >= 3 and outlived and size - first >= 0.5 * (age - first_age) >= 10:
            yield Finding(
                where=name,
                message=f"{name} holds tensors that keep their autograd graph, and has grown from "
                f"{first} to {size} entries or nodes in {age - first_age} steps.",
                fix="Store loss.detach() or loss.item().",
                evidence={"looks": [list(look) for look in looks]},
            )
