"""Units that cannot learn: dead, saturated, or all alike."""

from dataclasses import dataclass, field

from lightning_nndebug.backends.capability import Capability
from lightning_nndebug.checks.activations.rules import DOWNSTREAM, Activations
from lightning_nndebug.checks.gradients.rules import Gradients, Matrices, exploding_gradient
from lightning_nndebug.checks.loss.learning import Learning, patience
from lightning_nndebug.checks.loss.rules import Objective
from lightning_nndebug.checks.parameters.rules import (
    INITIALISATION_ADVICE,
    Graph,
    InitialWeights,
    Wiring,
)
from lightning_nndebug.core.facts import Fact
from lightning_nndebug.core.rule import rule
from lightning_nndebug.core.run import Run
from lightning_nndebug.finding import MOST_LISTED, Finding
from lightning_nndebug.names import common_prefix, counted, owner, place, some
from lightning_nndebug.thresholds import Thresholds

_GOOD_PART = 1 / 8  # Of the layers. A large pretrained model may have a single saturated one.
_LARGE_PART = 1 / 3  # With so many of its layers shut, a fresh model has lost its depth.
_CALLS_OF_A_LOOP = 5
# A fresh layer with this share of units that are never off is one whose biases outweigh its input.
_OPEN_BY_BIAS = 0.2
_STANDARD_ERRORS = 3
_NEARLY_AS_DEAD = 0.25  # The first such layer is the cause, and the later ones its effect.
_DIED_SINCE = 0.1  # Fewer deaths are noise in the count.
_TOO_WIDE_FOR_CHANCE = 16  # So many units do not all start off by chance.


@dataclass
class Saturation:
    """A tanh, sigmoid or softmax, and the share of its outputs that sit at its bounds."""

    where: str
    kind: str
    first_share: float
    share: float
    is_output: bool


@dataclass
class Saturations(Fact):
    """By call site."""

    missing = "no forward pass was seen"
    seen_in = "layers"

    sites: dict[str, Saturation] = field(default_factory=dict)


@dataclass
class Rectifier:
    """A ReLU and its units.

    Attributes:
        samples: How many it has seen.
        first_silent_share: Share of the units that were zero for the whole first batch.
        first_open_share: Share that were never zero in it.
        dead_share: Share that have been zero for long enough to count as dead.
    """

    where: str
    units: int
    samples: int
    first_silent_share: float
    first_open_share: float
    dead_share: float = 0.0


@dataclass
class Rectifiers(Fact):
    """By call site, in order of execution."""

    missing = "no forward pass was seen"
    seen_in = "layers"

    sites: dict[str, Rectifier] = field(default_factory=dict)


@rule(
    "saturated-units", "forward", "heuristic", needs=(Saturations, Wiring, Graph), min_steps=3,
    explains=(*DOWNSTREAM, "activation-scale", "no-gradient"),
)  # fmt: skip
def saturated_units(
    run: Run,
    learning: Learning,
    matrices: Matrices,
    activations: Activations,
    saturations: Saturations,
    limits: Thresholds,
) -> Finding | None:
    """Most outputs of a tanh, sigmoid or softmax sit at its bounds, where it passes no gradient.

    Evidence:
        The share of outputs within 1% of a bound. It must be high from the first batch in a good
        part of the model, or be high while the run is stuck. It is a warning if the run began far
        worse than guessing or is stuck, or if three quarters of the outputs are saturated from the
        start in a third of a fresh model's layers.

    Fix:
        Use Xavier initialisation, standardise the inputs, divide attention scores by the root of
        the head size, and keep targets within the range of a bounded output.

    False alarms:
        Gates that are meant to be hard. A confident output and a single saturated layer in a
        large pretrained model are recognised.
    """
    most = limits.max_saturated_fraction
    sites = [s for s in saturations.sites.values() if s.share > most and not run.ignores(s.where)]
    if not sites:
        return None
    layers = matrices.graph.order.keys() & map(owner, matrices.wiring.matrices)
    born = [s for s in sites if s.first_share > most and not run.resumed]
    hidden = [s for s in born if not s.is_output]
    loss = learning.progress
    if (loss and loss.began_trained) or len({s.where for s in hidden}) < _GOOD_PART * len(layers):
        hidden = []
    # With a level loss, a confident output may simply be right. Only guessing rules that out.
    loss = learning.stuck
    stuck = [s for s in sites if loss and (loss.baseline or not s.is_output)]
    sites = hidden or stuck
    if not sites:
        return None
    names = list(dict.fromkeys(s.where for s in sites))
    # Too much gain in a recurrence pins its state, and the gradient through time says more.
    is_looped = names[0] in matrices.graph.recurrent or len(sites) > _CALLS_OF_A_LOOP * len(names)
    is_chaotic = is_looped and exploding_gradient.function(learning, matrices, activations, limits)
    severity, message = learning.earned(
        f"{sites[0].share:.0%} of the {sites[0].kind} outputs at {names[0]} sit at a bound, where "
        f"almost no gradient passes ({counted(len(names), 'such layer')})."
    )
    pinned = {s.where for s in hidden if s.share > _nearly_all(most) and s.kind != "softmax"}
    is_blocked = bool(pinned) and len(pinned) >= _LARGE_PART * len(layers)
    return Finding(
        severity="warning" if is_blocked else severity,
        where=common_prefix(names) or names[0],
        message=message,
        fix="Divide the scores by the square root of their dimension."
        if sites[0].kind == "softmax"
        else "Use Xavier initialisation before tanh and sigmoid, standardise the inputs, and keep "
        "the targets within the range of a bounded output.",
        evidence={"saturated": {s.where: s.share for s in sites[:MOST_LISTED]}},
        derived=bool(is_chaotic) or not any(site in born for site in sites),
    )


def _nearly_all(limit: float) -> float:
    """Halfway from the limit to all."""
    return (1 + limit) / 2


def dead_rectifiers(run: Run, rectifiers: Rectifiers, limits: Thresholds) -> list[Rectifier]:
    """Deep in a fresh network the biases outweigh the signal, so half of the units start off and
    the other half stay on. Training undoes that, so only what goes beyond it counts."""
    usual, severe = limits.max_dead_fraction, _nearly_all(limits.max_dead_fraction)
    return [
        seen
        for seen in rectifiers.sites.values()
        if seen.dead_share > (usual if seen.first_open_share < _OPEN_BY_BIAS else severe)
        if not (run.ignores(seen.where) or _is_off_by_chance(seen))
    ]


def _is_off_by_chance(seen: Rectifier) -> bool:
    """Sign test of always-off against always-on units: in a narrow layer, most may start off."""
    off, on = seen.dead_share * seen.units, seen.first_open_share * seen.units
    is_born = seen.dead_share <= seen.first_silent_share
    return is_born and on > 0 and off - on <= _STANDARD_ERRORS * (off + on) ** 0.5


@rule(
    "dead-units", "forward", "heuristic", needs=(Rectifiers,), min_steps=4,
    explains=("no-gradient", "vanishing-gradient", "activation-scale", "weights-frozen"),
    plot="dead",
)  # fmt: skip
def dead_units(
    run: Run, learning: Learning, rectifiers: Rectifiers, limits: Thresholds
) -> Finding | None:
    """Most units of a ReLU layer output zero for every sample, so they cannot learn.

    Evidence:
        The share of features or channels that were zero for the last 256 sampled inputs. Zeros
        alone prove nothing: a healthy ReLU outputs about half. It is a warning if the run is
        stuck, if a whole layer was dead from the start, or if an output of the model stays dead.

    Fix:
        Use Kaiming initialisation with zero biases, lower the learning rate, or use LeakyReLU or
        GELU. Put no ReLU on a regression output.

    False alarms:
        A run that is stuck for another reason, in a model with a very sparse code.
    """
    dead = dead_rectifiers(run, rectifiers, limits)
    outputs = _dead_outputs(run, learning.objective, rectifiers)
    if not dead:
        return None if run.is_rehearsal else outputs
    worst = max(dead, key=lambda rectifier: rectifier.dead_share)
    first = next(r for r in dead if r.dead_share > worst.dead_share - _NEARLY_AS_DEAD)
    born = first.first_silent_share >= first.dead_share - _DIED_SINCE and not run.resumed
    others = f" So it is in {counted(len(dead) - 1, 'other place')}." if len(dead) > 1 else ""
    severity, message = learning.earned(
        f"{round(first.dead_share * first.units)} of {first.units} ReLU units are zero for every "
        f"sample {'since the start' if born else 'now'}, so they get no gradient.{others}"
    )
    # A layer that is wider than its task sheds units as it learns, but none is meant to be all off.
    is_blocked = born and worst.dead_share == 1 and worst.units >= _TOO_WIDE_FOR_CHANCE
    if not born and worst.dead_share < _nearly_all(limits.max_dead_fraction):
        severity = "info"  # A model with nothing to learn sheds so many too.
    if run.is_rehearsal and not is_blocked:  # One batch is too little for anything less.
        return None
    if outputs is not None and not is_blocked and (outputs.is_alarm or severity == "info"):
        return outputs
    return Finding(
        severity="warning" if is_blocked else severity,
        where=first.where,
        message=message,
        fix="Use Kaiming initialisation with zero biases, or LeakyReLU or GELU. Put no ReLU on a "
        "regression output."
        if born
        else "Lower the learning rate or add a warm-up, or use LeakyReLU or GELU.",
        evidence={"dead_share": {r.where: r.dead_share for r in dead[:MOST_LISTED]}},
        derived=not born,
    )


def _dead_outputs(run: Run, objective: Objective, rectifiers: Rectifiers) -> Finding | None:
    """No unit is spare where each one is a class, or where there is no other."""
    scores = next(reversed(rectifiers.sites.values()), None)
    if not (scores and scores.dead_share and objective.is_rectified):
        return None
    if not (objective.classes or scores.dead_share == 1):
        return None
    # While other outputs learn, the layers before may yet bring this one back.
    is_lasting = scores.dead_share == 1 or run.age >= patience(run, run.finished)
    return Finding(
        severity="warning" if is_lasting else "info",
        where=scores.where,
        message=f"A ReLU comes between the last layer and {objective.criterion}, and holds "
        f"{round(scores.dead_share * scores.units)} of the {scores.units} outputs at zero for "
        "every sample, so those cannot be learned.",
        fix="Remove the ReLU after the last layer.",
        evidence={"dead_share": {scores.where: scores.dead_share}},
    )


@rule(
    "symmetric-init", "forward", "fact", needs=(InitialWeights, Wiring, Gradients, Graph),
    explains=("no-gradient", "dead-units", "activation-scale", "saturated-units",
        "weights-frozen", "vanishing-gradient", "exploding-gradient", "lr-too-high"),
    min_steps=6, requires=Capability.MATRIX_ROWS,
)  # fmt: skip
def symmetric_init(
    run: Run, wiring: Wiring, graph: Graph, initial: InitialWeights, gradients: Gradients
) -> Finding | None:
    """All units of a hidden layer start with the same weights, so they learn the same thing.

    Evidence:
        The rows of a weight matrix are equal at the start. Rows of zeros, embeddings, output
        layers and hand-written ones count only if five updates later they are still equal.

    Fix:
        Use Xavier initialisation for tanh and sigmoid, and Kaiming for the ReLU family.

    False alarms:
        None known at error, which needs the rows to stay equal. A trainable filter that starts as
        an average on purpose gets a warning. Zero-initialised heads, residual branches and LoRA
        matrices are recognised.
    """
    matrices, order, hidden = wiring.matrices, graph.order, graph.hidden
    last = max(order.keys() & map(owner, matrices), key=order.__getitem__, default=None)
    in_order = sorted((n for n in matrices if owner(n) in order), key=lambda n: order[owner(n)])

    def is_held_by_symmetry(name: str) -> bool:
        """Zeros in the next layer give a gradient of zero. Otherwise something else does."""
        if initial.uniform[name].rows_are_units:
            others = in_order[in_order.index(name) + 1 :][:1] if name in in_order else []
        else:
            others = list(matrices)
        return not gradients.absent[name].is_none and set(others) <= initial.uniform.keys()

    alike = [
        name
        for name, seen in initial.uniform.items()
        if name in matrices and matrices[name].in_optimizer
        if not seen.rows_are_units or (owner(name) in order and owner(name) != last)
        if name not in gradients.absent or is_held_by_symmetry(name)
        if seen.persists or (seen.is_nonzero and seen.rows_are_units and owner(name) in hidden)
    ]
    alike = sorted(run.not_ignored(alike), key=lambda name: order.get(owner(name), 0))
    if not alike:
        return None
    value = initial.uniform[alike[0]].value
    return Finding(
        severity="error" if any(initial.uniform[name].persists for name in alike) else "warning",
        where=place(alike),
        message=f"Every unit starts with the same weights ({value:.3g}, ...) in {some(alike)}. "
        "Equal units get equal gradients, so each such layer acts as a single unit.",
        fix=f"{INITIALISATION_ADVICE}.",
        evidence={"parameters": alike[:MOST_LISTED], "value": value},
    )
