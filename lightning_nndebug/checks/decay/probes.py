"""Reads the optimizers' groups before the first step."""

from lightning_nndebug.backends.optimizers import base_rate, groups_with_a_rate
from lightning_nndebug.checks.decay.rules import Decay
from lightning_nndebug.core.events import Batch
from lightning_nndebug.core.probe import Probe
from lightning_nndebug.names import owner


class DecayProbe(Probe):
    makes = (Decay,)
    has_cadence = False

    def begin_sample(self, batch: Batch) -> None:
        if self.run.age:
            return
        fit = self.fit
        gains: dict[str, float] = {}
        for optimizer in fit.optimizers:
            decays = {
                name: float(group.get("weight_decay") or 0) * base_rate(group)
                for group in groups_with_a_rate([optimizer])
                for p in group["params"]
                if p.requires_grad and (name := fit.names.of_parameter.get(id(p)))
            }
            biases = [share for name, share in decays.items() if name.endswith(".bias")]
            if biases and not any(biases):
                gains |= {n: share for n, share in decays.items() if share and self._is_gain(n)}
        self.facts.put(Decay(gains))

    def _is_gain(self, name: str) -> bool:
        kind = type(self.fit.modules.get(owner(name))).__name__
        is_vector = len(self.fit.shape(self.fit.parameters[name])) == 1
        return is_vector and kind.endswith(("LayerNorm", "RMSNorm"))
