"""The size of the gradients."""

from collections import deque
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from math import inf, isfinite, sqrt
from typing import NamedTuple

from lightning_nndebug.checks.activations.rules import Activations, has_runaway_state
from lightning_nndebug.checks.loss.learning import Learning, Progress, trend
from lightning_nndebug.checks.parameters.rules import INITIALISATION_ADVICE, Graph, Wiring
from lightning_nndebug.core.facts import Fact
from lightning_nndebug.core.rule import rule
from lightning_nndebug.core.run import Run
from lightning_nndebug.finding import MOST_LISTED, Finding
from lightning_nndebug.names import common_prefix, owner, place, some
from lightning_nndebug.thresholds import Thresholds

_LASTING_SAMPLES = 3
# A slope through depth takes this many layers, in about this order (a rank correlation).
_FEWEST_LAYERS, _STEADY = 4, 0.7
_END_SHARE = 0.25  # Of the layers, what counts as the early ones and as the late ones.
_ORDINARY_LOSS = 10.0  # A loss that is summed or in large units scales every gradient alike.
# Sound stacks with BatchNorm begin with ten times the usual slope, and a sound recurrence damps it.
_ALLOWANCE = 10.0
_Test = Callable[[dict[str, float]], list[str]]
Norms = dict[str, float | None]


@dataclass
class NoGradient:
    """A trainable parameter that has never had a gradient other than zero."""

    steps: int = 0
    is_none: bool = True


@dataclass
class Gradients(Fact):
    """Per-tensor gradient norms of sampled steps. ``None`` stands for no gradient.

    Attributes:
        first: Per optimizer.
        latest: The last few, per optimizer.
    """

    missing = "no step had usable gradients"

    first: dict[int, Norms] = field(default_factory=dict)
    latest: dict[int, deque[Norms]] = field(default_factory=dict)
    absent: dict[str, NoGradient] = field(default_factory=dict)


@dataclass
class ForgottenStart(Fact):
    """The length of the pre-flight's sequences, if their start did not reach the output."""

    is_given = True

    length: int | None = None


class Matrices(NamedTuple):
    """The gradients of the weight matrices, by depth."""

    run: Run
    gradients: Gradients
    wiring: Wiring
    graph: Graph

    def norms(self, sample: Norms) -> dict[str, float]:
        """In order of execution.

        Biases are left out: one that a normalisation cancels gets only rounding noise.
        """
        parameters, order = self.wiring.parameters, self.graph.order
        names = [n for n, v in sample.items() if v and n in parameters and parameters[n].is_matrix]
        names.sort(key=lambda name: order.get(owner(name), -1))
        return {name: sample[name] or 0.0 for name in self.run.not_ignored(names)}

    def lasting(self, test: _Test) -> Iterator[tuple[list[str], dict[str, float], bool]]:
        """Per optimizer: the tensors that failed the test lately, and whether they did at first."""
        for index, samples in self.gradients.latest.items():
            latest = self.norms(samples[-1])
            if len(samples) >= _LASTING_SAMPLES and (names := test(latest)):
                earlier = list(samples)[-_LASTING_SAMPLES:-1]
                if all(test(self.norms(sample)) for sample in earlier):
                    born = bool(test(self.norms(self.gradients.first[index])))
                    yield names, latest, born and not self.run.resumed

    def rms(self, name: str, norm: float) -> float:
        return norm / sqrt(max(self.wiring.parameters[name].size, 1))

    def fading(self, loss: Progress | None) -> float:
        """By what factor the early layers' share of the gradient has shrunk since the first step.

        A stack with BatchNorm starts with far more than its share, and may lose that as it learns.
        """
        most = 1.0 if loss is not None and loss.is_learning else inf
        factors = [
            min(most, _early_over_late(self.norms(self.gradients.first[index])))
            / max(_early_over_late(self.norms(sample)) for sample in list(samples)[-2:])
            for index, samples in self.gradients.latest.items()
        ]
        return max(factors, default=1.0)


def _early_over_late(norms: dict[str, float]) -> float:
    values = list(norms.values())
    quarter = max(1, int(len(values) * _END_SHARE))
    return max(values[:quarter]) / max(values[-quarter:]) if len(values) > 1 else 1.0


def _is_through_time(finding: Finding) -> bool:
    return "length" in finding.evidence


@rule(
    "vanishing-gradient", "gradients", "heuristic", needs=(Gradients, Wiring), min_steps=3,
    explains=("weights-frozen",), provisional=True, disproved=_is_through_time,
)  # fmt: skip
def vanishing_gradient(
    learning: Learning, matrices: Matrices, forgotten: ForgottenStart, limits: Thresholds
) -> Finding | None:
    """The gradient shrinks to nothing on its way to the early layers.

    Evidence:
        On several full accumulation windows in a row, the weight matrices' gradients fall
        steadily from the last layer to the first, or are all tiny, and the run is stuck.
        Or a recurrence forgot the start of the pre-flight's sequences, and the run is stuck; that
        is withdrawn if it learns after all.

    Fix:
        Use ReLU-family activations with Kaiming initialisation, or Xavier for tanh and sigmoid,
        and add residual connections or normalisation.

    False alarms:
        A run that is stuck for another reason. Short windows, cancelled biases, residual branches
        that start near zero and converged runs are recognised.
    """
    loss = learning.stuck
    if loss is None:
        return None

    def vanished(norms: dict[str, float]) -> list[str]:
        tiny = [n for n, norm in norms.items() if matrices.rms(n, norm) < limits.min_gradient]
        ratio, most = _early_over_late(norms), limits.max_depth_ratio
        if len(norms) >= _FEWEST_LAYERS and ratio < 1 / most and trend([*norms.values()]) > _STEADY:
            return [name for name, norm in norms.items() if norm < max(norms.values()) / most]
        # Residual branches behind a gain near zero get little, and the first layer all it needs.
        is_general = len(tiny) > len(norms) - len(tiny) and next(iter(norms)) in tiny
        return tiny if is_general else []

    for names, norms, born in matrices.lasting(vanished):
        first, last = next(iter(norms)), next(reversed(norms))
        return Finding(
            where=place(names),
            message=f"The gradient has vanished in {len(names)} of {len(norms)} weight matrices: "
            f"its norm is {norms[first]:.2g} at {first} and {norms[last]:.2g} at {last}, and "
            f"{loss}.",
            fix=f"{INITIALISATION_ADVICE}. In a deep stack, replace sigmoids by ReLU or GELU and "
            "add residual connections or normalisation. Check the loss for a tiny factor.",
            evidence={
                "norms": dict(list(norms.items())[:MOST_LISTED]),
                "ratio": _early_over_late(norms),
            },
            derived=not born or matrices.fading(loss) > limits.max_depth_ratio,
        )
    return _through_time(loss, matrices.graph.recurrent, forgotten.length)


def _through_time(progress: Progress, layers: set[str], length: int | None) -> Finding | None:
    if not (length and layers):
        return None

    return Finding(
        where=common_prefix(layers),
        message=f"The first eighth of the {length} positions had no effect on the output at the "
        f"start, so no gradient reached them through {some(sorted(layers))}, and {progress}.",
        fix="Pool the outputs over time, or pack padded sequences. Use an LSTM with a forget bias "
        "of 1 or more, and initialise the recurrent weights orthogonally.",
        evidence={"length": length, **progress.evidence},
        derived=True,
    )


@rule(
    "exploding-gradient", "gradients", "heuristic", needs=(Gradients, Wiring), min_steps=3,
    explains=("gradient-spike", "lr-too-high"),
)  # fmt: skip
def exploding_gradient(
    learning: Learning, matrices: Matrices, activations: Activations, limits: Thresholds
) -> Finding | None:
    """The gradient is huge on step after step.

    Evidence:
        On several steps in a row, a weight matrix's gradient is huge, also for the size of the
        loss unless a recurrence has blown that up too; or the first layers' gradient is far above
        the last's. It is a warning if the run began far worse than guessing, or is stuck.

    Fix:
        Initialise recurrent weights orthogonally with a gain of 1, use Kaiming or Xavier
        elsewhere, scale residual branches, and clip the gradient.

    False alarms:
        None known. A loss that is summed or in large units is allowed for.
    """
    loss, stuck = learning.progress, learning.stuck

    unit = max(1.0, abs(loss.start) / _ORDINARY_LOSS) if loss is not None else 1.0
    runs_away = has_runaway_state(matrices.graph, activations)

    def exploded(norms: dict[str, float]) -> list[str]:
        if runs_away:
            large = [name for name, norm in norms.items() if norm > limits.max_gradient]
            return [name for name in large if owner(name) in matrices.graph.recurrent] or large
        limit = limits.max_gradient * unit
        huge = [name for name, norm in norms.items() if matrices.rms(name, norm) > limit]
        ratio = _early_over_late(norms)
        most = limits.max_depth_ratio * (1 if stuck else _ALLOWANCE)

        if stuck and norms and owner(max(norms, key=norms.__getitem__)) in matrices.graph.recurrent:
            most /= _ALLOWANCE
        if huge or ratio <= most:
            return huge
        floor = max(max(norms.values()) / min(most, limits.max_depth_ratio), unit)
        return [name for name, norm in norms.items() if norm > floor]

    for names, norms, born in matrices.lasting(exploded):
        worst, last = max(names, key=norms.__getitem__), next(reversed(norms))
        contrast = f", against {norms[last]:.3g} at {last}" if last != worst else ""
        severity, message = learning.earned(
            f"The gradient's norm is {norms[worst]:.3g} at {worst}{contrast}, and has been that "
            f"large on {_LASTING_SAMPLES} sampled steps in a row."
        )
        return Finding(
            severity=severity,
            where=place(names),
            message=message,
            fix="Initialise recurrent weights orthogonally with a gain of 1. "
            f"{INITIALISATION_ADVICE}. Set gradient_clip_val=1.0.",
            evidence={
                "norms": {
                    name: norms[name] for name in names[:MOST_LISTED] if isfinite(norms[name])
                }
            },
            derived=not born,
        )
    return None
