"""Rules on the size of the gradients."""

from collections.abc import Callable, Iterator
from math import inf, isfinite, sqrt

from lightning_nndebug.core.run import History
from lightning_nndebug.facts.model import Gradients
from lightning_nndebug.finding import Finding
from lightning_nndebug.names import common_prefix, layer_of, owner
from lightning_nndebug.rules.progress import (
    INITIALISATION_ADVICE,
    progress,
    stalled,
    trend,
    verdict_step,
)
from lightning_nndebug.rules.rule import place, rule, some
from lightning_nndebug.thresholds import Thresholds

_LASTING_SAMPLES = 3
_Test = Callable[[dict[str, float]], list[str]]


def _matrices(history: History, sample: Gradients) -> dict[str, float]:
    """The norms of the weight matrices, in order of execution.

    Biases are left out: one that a normalisation cancels has only rounding noise for a gradient.
    """
    assert history.wiring is not None
    parameters, order = history.wiring.parameters, history.graph.order
    found = {
        name: norm
        for name, norm in sample.norms.items()
        if norm and name in parameters and parameters[name].is_matrix
    }
    names = sorted(history.heeded(found), key=lambda name: order.get(owner(name), -1))
    return {name: found[name] for name in names}


def _lasting(history: History, test: _Test) -> Iterator[tuple[list[str], dict[str, float], bool]]:
    """Per optimizer: the tensors that failed the test lately, and whether they did at first."""
    for index, samples in history.gradients.items():
        latest = _matrices(history, samples[-1])
        if len(samples) >= _LASTING_SAMPLES and (names := test(latest)):
            earlier = list(samples)[-_LASTING_SAMPLES:-1]
            if all(test(_matrices(history, sample)) for sample in earlier):
                born = bool(test(_matrices(history, history.first_gradients[index])))
                yield names, latest, born and not history.resumed


def _rms(history: History, name: str, norm: float) -> float:
    assert history.wiring is not None
    return norm / sqrt(max(history.wiring.parameters[name].size, 1))


def has_runaway_state(history: History) -> bool:
    """Whether the first batch's activations leave the ordinary range within a recurrence."""
    seen = history.first_activations
    if seen is None or not (seen.std > 30).any():
        return False
    # Only a layer's first calls are sampled, so the growth may first show just after them.
    start = int((seen.std > 10).argmax())
    sites = [seen.sites[start], *(site for site in seen.sites[:start][-2:] if "#" in site)]
    return not history.graph.recurrent.isdisjoint(map(layer_of, sites))


def fading(history: History) -> float:
    """By what factor the early layers' share of the gradient has shrunk since the first step.

    A stack with BatchNorm starts with far more than its share, and may lose that as it learns.
    """
    run = progress(history)
    most = 1.0 if run is not None and run.fall > 0.1 else inf
    factors = [
        min(most, _early_over_late(_matrices(history, history.first_gradients[index])))
        / max(_early_over_late(_matrices(history, sample)) for sample in list(samples)[-2:])
        for index, samples in history.gradients.items()
        if history.wiring is not None
    ]
    return max(factors, default=1.0)


def _early_over_late(norms: dict[str, float]) -> float:
    values = list(norms.values())
    quarter = max(1, len(values) // 4)
    return max(values[:quarter]) / max(values[-quarter:]) if len(values) > 1 else 1.0


@rule(
    "vanishing-gradient",
    "gradients",
    ("gradients", "wiring"),
    min_steps=3,
    explains=("weights-frozen",),
    provisional=True,
    disproved=lambda _, finding: "length" in finding.evidence,
)
def vanishing_gradient(history: History, limits: Thresholds) -> Finding | None:
    """The gradient shrinks to nothing on its way to the early layers.

    Evidence:
        On several full accumulation windows in a row, the weight matrices' gradients fall
        steadily from the last layer to the first, or are all tiny, and the loss is not falling.
        Or a recurrence forgot the start of the pre-flight's sequences, and the loss stays at
        guessing; that is withdrawn if it falls.

    Fix:
        Use ReLU-family activations with Kaiming initialisation, or Xavier for tanh and sigmoid,
        and add residual connections or normalisation.

    False alarms:
        A run on a plateau whose loss of guessing is unknown. Short windows, cancelled biases,
        residual branches that start near zero and converged runs are recognised.
    """
    run = progress(history)
    is_stalled = run is not None and run.is_stalled
    if run is not None and run.track.count >= run.patience and not is_stalled:
        return None

    def vanished(norms: dict[str, float]) -> list[str]:
        tiny = [n for n, norm in norms.items() if _rms(history, n, norm) < limits.min_gradient]
        ratio = _early_over_late(norms)
        # Adam makes up for a slope through depth until the gradient falls under its epsilon.
        is_steep = ratio < 1 / limits.max_depth_ratio and (
            is_stalled or ratio < limits.max_depth_ratio**-2.5
        )
        if len(norms) >= 4 and is_steep and trend(list(norms.values())) > 0.7:
            return [
                n
                for n, norm in norms.items()
                if norm < max(norms.values()) / limits.max_depth_ratio
            ]
        # Residual branches behind a gain near zero get little, and the first layer all it needs.
        is_general = len(tiny) > len(norms) / 2 and next(iter(norms)) in tiny
        return tiny if is_stalled and is_general else []

    for names, norms, born in _lasting(history, vanished):
        first, last = next(iter(norms)), next(reversed(norms))
        return Finding(
            where=place(names),
            message=f"The gradient has vanished in {len(names)} of {len(norms)} weight matrices: "
            f"its norm is {norms[first]:.2g} at {first} and {norms[last]:.2g} at {last}.",
            fix=f"{INITIALISATION_ADVICE}. In a deep stack, replace sigmoids by ReLU or GELU and "
            "add residual connections or normalisation. Check the loss for a tiny factor.",
            evidence={"norms": dict(list(norms.items())[:40]), "ratio": _early_over_late(norms)},
            derived=not born,
        )
    return _through_time(history)


def _through_time(history: History) -> Finding | None:
    run, length, layers = stalled(history), history.forgotten_length, history.graph.recurrent
    if not (run and run.baseline and length and layers) or run.beats_guessing:
        return None
    if run.track.count < verdict_step(history, 150, 0.3, 2000):
        return None
    return Finding(
        where=common_prefix(layers),
        message=f"The first {length // 8} of {length} positions had no effect on the output at the "
        f"start, so no gradient reached them through {some(sorted(layers))}, and {run}.",
        fix="Pool the outputs over time, or pack padded sequences. Use an LSTM with a forget bias "
        "of 1 or more, and initialise the recurrent weights orthogonally.",
        evidence={"length": length, **run.evidence},
        derived=True,
    )


@rule(
    "exploding-gradient",
    "gradients",
    ("gradients", "wiring"),
    min_steps=3,
    explains=("gradient-spike", "lr-too-high"),
)
def exploding_gradient(history: History, limits: Thresholds) -> Finding | None:
    """The gradient is huge on step after step.

    Evidence:
        On several steps in a row, a weight matrix's gradient is huge, also for the size of the
        loss unless a recurrence has blown that up too; or the first layers' gradient is far above
        the last's and the loss is not falling.

    Fix:
        Initialise recurrent weights orthogonally with a gain of 1, use Kaiming or Xavier
        elsewhere, scale residual branches, and clip the gradient.

    False alarms:
        None known. A loss that is summed or in large units is allowed for.
    """
    run, stuck = progress(history), stalled(history)
    # A summed loss, or one in large units, scales every gradient alike.
    unit = max(1.0, abs(run.start) / 10) if run is not None else 1.0
    runs_away = has_runaway_state(history)

    def exploded(norms: dict[str, float]) -> list[str]:
        if runs_away:
            large = [name for name, norm in norms.items() if norm > limits.max_gradient]
            return [name for name in large if owner(name) in history.graph.recurrent] or large
        huge = [
            n for n, norm in norms.items() if _rms(history, n, norm) > limits.max_gradient * unit
        ]
        ratio = _early_over_late(norms)
        most = limits.max_depth_ratio * (1 if stuck else 10)
        # A sound recurrence damps its gradient, so less than that shows too much gain.
        if stuck and norms and owner(max(norms, key=norms.__getitem__)) in history.graph.recurrent:
            most /= 10
        if huge or ratio <= most:
            return huge
        floor = max(max(norms.values()) / min(most, limits.max_depth_ratio), unit)
        return [name for name, norm in norms.items() if norm > floor]

    for names, norms, born in _lasting(history, exploded):
        worst, last = max(names, key=norms.__getitem__), next(reversed(norms))
        contrast = f", against {norms[last]:.3g} at {last}" if last != worst else ""
        return Finding(
            where=place(names),
            message=f"The gradient's norm is {norms[worst]:.3g} at {worst}{contrast}, and has been "
            f"that large on {_LASTING_SAMPLES} sampled steps in a row.",
            fix="Initialise recurrent weights orthogonally with a gain of 1. "
            f"{INITIALISATION_ADVICE}. Set gradient_clip_val=1.0.",
            evidence={"norms": {name: norms[name] for name in names[:40] if isfinite(norms[name])}},
            derived=not born,
        )
    return None
