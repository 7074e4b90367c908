"""The scale of the layers' outputs."""

from dataclasses import dataclass, field, replace
from itertools import takewhile
from math import log

import numpy as np

from lightning_nndebug.checks.loss.learning import Learning, Progress, trend
from lightning_nndebug.checks.loss.rules import Objective, Targets
from lightning_nndebug.checks.parameters.rules import INITIALISATION_ADVICE, Graph
from lightning_nndebug.core.facts import Fact
from lightning_nndebug.core.rule import rule
from lightning_nndebug.core.run import Run
from lightning_nndebug.finding import Finding
from lightning_nndebug.names import common_prefix, layer_of, some
from lightning_nndebug.thresholds import Thresholds

DOWNSTREAM = ("vanishing-gradient", "exploding-gradient", "lr-too-high", "gradient-spike")


@dataclass
class LayerStatistics:
    """Output statistics of one forward pass. Each array has one entry per site, in call order.

    Attributes:
        sites: Layer names, with ``#2`` and so on for later calls of the same module.
        has_matrix: Whether the layer has several outputs and a weight matrix that is not zero.
    """

    sites: list[str]
    has_matrix: np.ndarray
    mean: np.ndarray
    std: np.ndarray
    min: np.ndarray
    max: np.ndarray
    zeros: np.ndarray


@dataclass
class Activations(Fact):
    """The first and the latest sampled pass.

    Attributes:
        data_layers: The layers whose output has met no weight, and so is the data itself.
    """

    missing = "no layer was called"
    seen_in = "layers"

    first: LayerStatistics | None = None
    latest: LayerStatistics | None = None
    data_layers: set[str] = field(default_factory=set)


def has_runaway_state(graph: Graph, activations: Activations) -> bool:
    """Whether the first batch's activations leave the ordinary range within a recurrence."""
    seen = activations.first
    if seen is None or not (seen.std > 30).any():
        return False
    # Only a layer's first calls are sampled, so the growth may first show just after them.
    start = int((seen.std > 10).argmax())
    sites = [seen.sites[start], *(site for site in seen.sites[:start][-2:] if "#" in site)]
    return not graph.recurrent.isdisjoint(map(layer_of, sites))


def _spreads(run: Run, seen: LayerStatistics) -> dict[str, float]:
    """The std after each layer with a weight matrix, in order of execution."""
    return {
        site: float(std)
        for site, std, has_matrix in zip(seen.sites, seen.std, seen.has_matrix, strict=True)
        if has_matrix and std == std and not run.ignores(layer_of(site))
    }


@rule(
    "activation-scale", "forward", "heuristic", needs=(Activations,),
    explains=(*DOWNSTREAM, "dead-units", "weights-frozen", "no-gradient"),
)  # fmt: skip
def activation_scale(
    learning: Learning, targets: Targets, graph: Graph, activations: Activations, limits: Thresholds
) -> Finding | None:
    """Activations collapse, or grow or shrink steadily through depth.

    Evidence:
        The std of each weight layer's output in the first batch; outputs so large that the first
        loss is several times that of guessing; or a layer whose output has become constant.

    Fix:
        Use Xavier initialisation for tanh and sigmoid and Kaiming for the ReLU family, scale
        residual branches, and give an embedding that is tied to the head a std of about 0.02.

    False alarms:
        A trained classifier that is confidently wrong on new labels. Layers that start at zero
        on purpose are recognised.
    """
    run, loss = learning.run, learning.progress
    first, now = (_spreads(run, a) for a in (activations.first, activations.latest) if a)
    # A model that already beats guessing has shown that its scales work.
    if loss and not (run.resumed or loss.began_trained):
        found = _through_depth(first, limits) or _outputs(learning.objective, targets, loss, first)
        if found is not None:
            return replace(found, derived=has_runaway_state(graph, activations))
    flat = [site for site, std in now.items() if std < limits.min_activation_std]
    # What follows a zero-initialised layer is constant too, until the first updates.
    if not flat or run.age < 9 or (loss and (not loss.track.typical[-1].rate or loss.fall > 0.1)):
        return None
    return Finding(
        where=layer_of(flat[0]),
        message=f"The output of {some(flat)} has collapsed: its std is {now[flat[0]]:.2g}.",
        fix=f"Check what feeds this layer. {INITIALISATION_ADVICE}.",
        evidence={"std": {site: now[site] for site in flat[:20]}},
        # A layer that began as a constant on purpose has been kept from learning.
        derived=not 0 < first.get(flat[0], 0.0) < limits.min_activation_std,
    )


def _through_depth(spreads: dict[str, float], limits: Thresholds) -> Finding | None:
    sites = [site for site, std in spreads.items() if std > 0]
    values = [spreads[site] for site in sites]
    if len(values) < 3:
        return None
    # The head has a scale of its own, so either of the last two layers may show the drift.
    direction = trend(values[:-1] if len(values) > 3 else values)
    end = max(values[-2:]) if direction > 0 else min(values[-2:])
    ratio = end / values[0]
    grows = direction > 0.8 and ratio > limits.max_depth_ratio and end > 10
    shrinks = direction < -0.8 and ratio < 1 / limits.max_depth_ratio and end < 1e-3
    if not (grows or shrinks):
        return None
    return Finding(
        where=common_prefix(map(layer_of, sites[1:-1])) or layer_of(sites[1]),
        message=f"Activations {'grow' if grows else 'shrink'} steadily through depth: their std "
        f"goes from {values[0]:.2g} after {sites[0]} to {end:.2g} near {sites[-1]}.",
        fix=f"{INITIALISATION_ADVICE}, or add normalisation layers.",
        evidence={"ratio": ratio, "std": spreads},
    )


def _outputs(
    objective: Objective, targets: Targets, loss: Progress, spreads: dict[str, float]
) -> Finding | None:
    spread, first = objective.first_output_std, loss.track.first[0].loss / objective.terms
    if not spread or not spreads:
        return None
    if objective.classes:
        guess = log(max(objective.classes, 2))
        too_wide = spread > 3 and first > max(2.5 * guess, guess + 4)
    else:
        guess = (loss.baseline or 0.0) / objective.terms
        too_wide = spread > max(3, 10 * targets.rms) and first > 10 * guess > 0
    if not too_wide:
        return None
    # Scale that was already there before the last layer is not that layer's doing, unless a
    # normalisation had removed it.
    wide = [site for site, std in spreads.items() if std > 3]
    lasting = list(takewhile(wide.__contains__, reversed(spreads)))[::-1]
    culprit = next(map(layer_of, lasting or wide), None)
    # A factor outside the layers is a temperature, and a margin loss starts high on purpose.
    if culprit is None and first < 6 * guess:
        return None
    return Finding(
        where=culprit or layer_of(list(spreads)[-1]),
        message=f"The outputs start with a std of {spread:.3g}, so the first loss is {first:.3g} "
        f"where guessing gives {guess:.3g}.",
        fix="Give the output layer, or an embedding tied to it, a std of about 0.02. "
        f"{INITIALISATION_ADVICE}.",
        evidence={"output_std": spread, "first_loss": first, "guessing": guess},
    )
