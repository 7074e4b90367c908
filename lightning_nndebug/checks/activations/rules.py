"""The scale of the layers' outputs."""

from dataclasses import dataclass, field, replace
from itertools import takewhile
from math import log

import numpy as np

from lightning_nndebug.checks.loss.learning import Learning, Progress, trend
from lightning_nndebug.checks.loss.rules import Objective, Targets
from lightning_nndebug.checks.parameters.rules import INITIALISATION_ADVICE, Graph
from lightning_nndebug.core.cadence import OPENING_STEPS
from lightning_nndebug.core.facts import Fact
from lightning_nndebug.core.rule import rule
from lightning_nndebug.core.run import Run
from lightning_nndebug.finding import MOST_LISTED, Finding
from lightning_nndebug.names import common_prefix, layer_of, some
from lightning_nndebug.thresholds import Thresholds

DOWNSTREAM = ("vanishing-gradient", "exploding-gradient", "lr-too-high", "gradient-spike")
# The std of a sound layer's output lies well within these.
_SMALL, _LARGE = 1e-3, 10.0
_RUNAWAY = 3 * _LARGE
# A drift through depth takes this many layers, in about this order (a rank correlation).
_FEWEST_LAYERS, _STEADY = 3, 0.8
# Logits with this std make a fresh classifier sure of its answers.
_WIDE = 3.0
# Over a uniform guess, the factor and the difference of a first loss that shows it.
_SURE_FACTOR, _SURE_EXCESS = 2.5, 4.0
_MARGIN_LOSS_FACTOR = 6.0  # A margin loss starts this much higher on purpose.
_OFF_SCALE = 10.0  # For a regression's outputs against its targets, and its loss against guessing.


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
    if seen is None or not (seen.std > _RUNAWAY).any():
        return False
    # Only a layer's first calls are sampled, so the growth may first show just after them.
    start = int((seen.std > _LARGE).argmax())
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
        loss is several times that of guessing; or a layer whose output has become constant. It is
        a warning if the run began far worse than guessing, or is stuck.

    Fix:
        Use Xavier initialisation for tanh and sigmoid and Kaiming for the ReLU family, scale
        residual branches, and give an embedding that is tied to the head a std of about 0.02.

    False alarms:
        A trained classifier whose first loss on new labels is ten times that of guessing. Layers
        that start at zero on purpose are recognised.
    """
    run, loss = learning.run, learning.progress
    first, now = (_spreads(run, a) for a in (activations.first, activations.latest) if a)
    # A model that already beats guessing has shown that its scales work.
    if loss and not (run.resumed or loss.began_trained):
        found = _through_depth(first, limits) or _outputs(learning.objective, targets, loss, first)
        if found is not None:
            severity, message = learning.earned(found.message)
            derived = has_runaway_state(graph, activations)
            return replace(found, severity=severity, message=message, derived=derived)
    flat = [site for site, std in now.items() if std < limits.min_activation_std]
    # What follows a zero-initialised layer is constant too, until the first updates.
    if (
        not flat
        or run.age < OPENING_STEPS - 1
        or (loss and (not loss.track.typical[-1].rate or loss.is_learning))
    ):
        return None
    severity, message = learning.earned(
        f"The output of {some(flat)} has collapsed: its std is {now[flat[0]]:.2g}."
    )
    return Finding(
        severity=severity,
        where=layer_of(flat[0]),
        message=message,
        fix=f"Check what feeds this layer. {INITIALISATION_ADVICE}.",
        evidence={"std": {site: now[site] for site in flat[:MOST_LISTED]}},
        # A layer that began as a constant on purpose has been kept from learning.
        derived=not 0 < first.get(flat[0], 0.0) < limits.min_activation_std,
    )


def _through_depth(spreads: dict[str, float], limits: Thresholds) -> Finding | None:
    sites = [site for site, std in spreads.items() if std > 0]
    values = [spreads[site] for site in sites]
    if len(values) < _FEWEST_LAYERS:
        return None
    # The head has a scale of its own, so either of the last two layers may show the drift.
    direction = trend(values[:-1] if len(values) > _FEWEST_LAYERS else values)
    end = max(values[-2:]) if direction > 0 else min(values[-2:])
    ratio = end / values[0]
    grows = direction > _STEADY and ratio > limits.max_depth_ratio and end > _LARGE
    shrinks = direction < -_STEADY and ratio < 1 / limits.max_depth_ratio and end < _SMALL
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
        guess = log(objective.classes)
        too_wide = spread > _WIDE and first > max(_SURE_FACTOR * guess, guess + _SURE_EXCESS)
    else:
        guess = (loss.baseline or 0.0) / objective.terms
        too_wide = spread > max(_WIDE, _OFF_SCALE * targets.rms) and first > _OFF_SCALE * guess > 0
    if not too_wide:
        return None
    # Scale that was already there before the last layer is not that layer's doing, unless a
    # normalisation had removed it.
    wide = [site for site, std in spreads.items() if std > _WIDE]
    lasting = list(takewhile(wide.__contains__, reversed(spreads)))[::-1]
    culprit = next(map(layer_of, lasting or wide), None)
    # A factor outside the layers is a temperature.
    if culprit is None and first < _MARGIN_LOSS_FACTOR * guess:
        return None
    return Finding(
        where=culprit or layer_of(list(spreads)[-1]),
        message=f"The outputs start with a std of {spread:.3g}, so the first loss is {first:.3g} "
        f"where guessing gives {guess:.3g}.",
        fix="Give the output layer, or an embedding tied to it, a std of about 0.02. "
        f"{INITIALISATION_ADVICE}.",
        evidence={"output_std": spread, "first_loss": first, "guessing": guess},
    )
