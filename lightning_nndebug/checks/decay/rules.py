"""An exemption from weight decay that misses some of what it is meant for."""

from dataclasses import dataclass, field

from lightning_nndebug.checks.loss.learning import planned_steps
from lightning_nndebug.core.facts import Fact
from lightning_nndebug.core.rule import rule
from lightning_nndebug.core.run import Run
from lightning_nndebug.finding import MOST_LISTED, Finding
from lightning_nndebug.names import counted, place, some

_MATERIAL = 0.05


@dataclass
class Decay(Fact):
    """The share that a step takes off each normalisation gain, where all biases are exempt."""

    gains: dict[str, float] = field(default_factory=dict)


@rule("decay-exemption", "optimizer", "fact", needs=(Decay,), harms=False)
def decay_exemption(run: Run, decay: Decay) -> Finding | None:
    """Biases are exempt from weight decay, and the gains of normalisation layers are not.

    Evidence:
        Every bias is in a group without decay, and some gain in one with it. A list of names such
        as ``"LayerNorm.weight"`` does that in a model whose layers are named otherwise. It is a
        warning if the decay comes to 5% over the run.

    Fix:
        Choose by the module's type, or exempt all parameters with one axis.

    False alarms:
        A recipe that exempts the biases alone. BatchNorm, for which that is common, is not judged.
    """
    if not (names := run.not_ignored(decay.gains)):
        return None
    shrinkage = max(decay.gains[name] for name in names) * planned_steps(run)
    return Finding(
        severity="warning" if shrinkage > _MATERIAL else "info",
        where=place(names),
        message=f"The biases are exempt from weight decay, but {counted(len(names), 'gain')} of "
        f"normalisation layers ({some(names)}) are not.",
        fix="Exempt parameters by their module's type or by p.ndim < 2, not by their names.",
        evidence={"parameters": names[:MOST_LISTED]},
    )
