"""Rules on the layers' outputs."""

from dataclasses import replace
from itertools import takewhile
from math import log

from lightning_nndebug.core.run import History
from lightning_nndebug.facts.model import Activations, Rectifier
from lightning_nndebug.finding import Finding
from lightning_nndebug.names import common_prefix, layer_of, owner
from lightning_nndebug.rules.gradients import exploding_gradient, has_runaway_state
from lightning_nndebug.rules.progress import (
    INITIALISATION_ADVICE,
    Progress,
    progress,
    stalled,
    trend,
)
from lightning_nndebug.rules.rule import counted, rule, some
from lightning_nndebug.thresholds import Thresholds

_DOWNSTREAM = ("vanishing-gradient", "exploding-gradient", "lr-too-high", "gradient-spike")


def _spreads(history: History, seen: Activations) -> dict[str, float]:
    """The std after each layer with a weight matrix, in order of execution."""
    return {
        site: float(std)
        for site, std, has_matrix in zip(seen.sites, seen.std, seen.has_matrix, strict=True)
        if has_matrix and std == std and not history.ignores(layer_of(site))
    }


@rule(
    "activation-scale",
    "forward",
    ("activations",),
    reads=("baseline", "steps"),
    explains=(*_DOWNSTREAM, "dead-units", "weights-frozen", "no-gradient"),
)
def activation_scale(history: History, limits: Thresholds) -> Finding | None:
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
    assert history.first_activations is not None and history.activations is not None
    run = progress(history)
    first, now = (_spreads(history, a) for a in (history.first_activations, history.activations))
    # A model that already beats guessing has shown that its scales work.
    is_trained = history.resumed or bool(run and run.began_trained)
    found = (
        None
        if is_trained or not run
        else _through_depth(first, limits) or _outputs(history, run, first)
    )
    if found is not None:
        return replace(found, derived=has_runaway_state(history))
    flat = [site for site, std in now.items() if std < limits.min_activation_std]
    # What follows a zero-initialised layer is constant too, until the first updates.
    if not flat or history.age < 9 or (run is not None and not run.track.typical[-1].rate):
        return None
    if run is not None and run.fall > 0.1:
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


def _outputs(history: History, run: Progress, spreads: dict[str, float]) -> Finding | None:
    objective = history.objective
    spread, first = objective.first_output_std, run.track.first[0].loss / objective.terms
    if not spread or not spreads:
        return None
    if objective.classes:
        guess = log(max(objective.classes, 2))
        too_wide = spread > 3 and first > max(2.5 * guess, guess + 4)
    else:
        guess = (objective.baseline or 0.0) / objective.terms
        too_wide = spread > max(3, 10 * history.targets.rms) and first > 10 * guess > 0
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


@rule(
    "saturated-units",
    "forward",
    ("squashings", "wiring", "graph"),
    min_steps=3,
    explains=(*_DOWNSTREAM, "activation-scale", "no-gradient"),
)
def saturated_units(history: History, limits: Thresholds) -> Finding | None:
    """Most outputs of a tanh, sigmoid or softmax sit at its bounds, where it passes no gradient.

    Evidence:
        The share of outputs within 1% of a bound. It must be high from the first batch in a good
        part of the model, or be high while the loss makes no progress.

    Fix:
        Use Xavier initialisation, standardise the inputs, divide attention scores by the root of
        the head size, and keep targets within the range of a bounded output.

    False alarms:
        Gates that are meant to be hard. A confident output and a single saturated layer in a
        large pretrained model are recognised.
    """
    assert history.wiring is not None
    most = limits.max_saturated_fraction
    sites = [
        s for s in history.squashings.values() if s.share > most and not history.ignores(s.where)
    ]
    if not sites:
        return None
    layers = {owner(name) for name, p in history.wiring.parameters.items() if p.is_matrix}
    born = [s for s in sites if s.first_share > most and not history.resumed]
    hidden = [s for s in born if not s.is_output]
    run = progress(history)
    is_trained = bool(run and run.began_trained)
    if is_trained or len({s.where for s in hidden}) < len(layers & history.graph.order.keys()) / 8:
        hidden = []
    # With a level loss, a confident output may simply be right. Only guessing rules that out.
    run = stalled(history)
    stuck = [s for s in sites if run and (run.baseline or not s.is_output)]
    sites = hidden or stuck
    if not sites:
        return None
    names = list(dict.fromkeys(s.where for s in sites))
    # Too much gain in a recurrence pins its state, and the gradient through time says more.
    is_looped = names[0] in history.graph.recurrent or len(sites) > 5 * len(names)
    is_chaotic = is_looped and bool(history.gradients and exploding_gradient.judge(history, limits))
    return Finding(
        where=common_prefix(names) or names[0],
        message=f"{sites[0].share:.0%} of the {sites[0].kind} outputs at {names[0]} sit at a "
        f"bound, where almost no gradient passes ({counted(len(names), 'such layer')}).",
        fix="Divide the scores by the square root of their dimension."
        if sites[0].kind == "softmax"
        else "Use Xavier initialisation before tanh and sigmoid, standardise the inputs, and keep "
        "the targets within the range of a bounded output.",
        evidence={"saturated": {s.where: s.share for s in sites[:20]}},
        derived=is_chaotic or not any(site in born for site in sites),
    )


def _most_of(limits: Thresholds) -> float:
    """A share of dead units that no circumstance excuses: halfway from the limit to all."""
    return (1 + limits.max_dead_fraction) / 2


def dead_rectifiers(history: History, limits: Thresholds) -> list[Rectifier]:
    """Deep in a fresh network the biases outweigh the signal, so half of the units start off and
    the other half stay on. Training undoes that, so only what goes beyond it counts."""
    return [
        seen
        for seen in history.rectifiers.values()
        if seen.dead_share
        > (limits.max_dead_fraction if seen.first_open_share < 0.2 else _most_of(limits))
        if not (history.ignores(seen.where) or _is_off_by_chance(seen))
    ]


def _is_off_by_chance(seen: Rectifier) -> bool:
    """Where units start always on or always off, a coin decides, and among a few most may lose."""
    off, on = seen.dead_share * seen.units, seen.first_open_share * seen.units
    is_born = seen.dead_share <= seen.first_silent_share
    return is_born and on > 0 and off - on <= 3 * (off + on) ** 0.5


@rule(
    "dead-units",
    "forward",
    ("rectifiers",),
    min_steps=4,
    explains=("no-gradient", "vanishing-gradient", "activation-scale", "weights-frozen"),
)
def dead_units(history: History, limits: Thresholds) -> Finding | None:
    """Most units of a ReLU layer output zero for every sample, so they cannot learn.

    Evidence:
        The share of features or channels that were zero for the last 256 sampled inputs. Zeros
        alone prove nothing: a healthy ReLU outputs about half. Up to three quarters are
        information only, if they fell silent in the course of training. Among class scores,
        one is enough.

    Fix:
        Use Kaiming initialisation with zero biases, lower the learning rate, or use LeakyReLU or
        GELU. Put no ReLU on a regression output.

    False alarms:
        A code that is meant to be very sparse, and a pretrained layer on narrow data.
    """
    dead = dead_rectifiers(history, limits)
    if not dead:
        return _dead_classes(history)
    worst = max(dead, key=lambda rectifier: rectifier.dead_share)
    first = next(r for r in dead if r.dead_share > worst.dead_share - 0.25)
    born = first.first_silent_share >= first.dead_share - 0.1 and not history.resumed
    others = f" So it is in {counted(len(dead) - 1, 'other place')}." if len(dead) > 1 else ""
    # A layer that is wider than its task sheds units as it learns, and loses nothing by it.
    is_spare = not born and worst.dead_share <= _most_of(limits)
    return Finding(
        severity="info" if is_spare else "warning",
        where=first.where,
        message=f"{round(first.dead_share * first.units)} of {first.units} ReLU units are zero "
        f"for every sample {'since the start' if born else 'now'}, so they get no "
        f"gradient.{others}",
        fix="Use Kaiming initialisation with zero biases, or LeakyReLU or GELU. Put no ReLU on a "
        "regression output."
        if born
        else "Lower the learning rate or add a warm-up, or use LeakyReLU or GELU.",
        evidence={"dead_share": {r.where: r.dead_share for r in dead[:20]}},
        derived=not born,
    )


def _dead_classes(history: History) -> Finding | None:
    """No unit is spare where each one is a class."""
    objective, scores = history.objective, next(reversed(history.rectifiers.values()), None)
    if not (scores and scores.dead_share and objective.is_rectified and objective.classes):
        return None
    return Finding(
        where=scores.where,
        message=f"A ReLU comes between the last layer and {objective.criterion}, and holds "
        f"{round(scores.dead_share * scores.units)} of the {scores.units} scores at zero for every "
        "sample, so those classes cannot be learned.",
        fix="Remove the ReLU after the last layer.",
        evidence={"dead_share": {scores.where: scores.dead_share}},
    )
