"""Reads the optimizers' groups before the first step."""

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
        fit, gains = self.fit, []
        for optimizer in fit.optimizers:
            decays = {
                name: bool(group.get("weight_decay"))
                for group in optimizer.param_groups
                for p in group["params"]
                if p.requires_grad and (name := fit.names.of_parameter.get(id(p)))
            }
            biases = [does for name, does in decays.items() if name.endswith(".bias")]
            if biases and not any(biases):
                gains += [name for name, does in decays.items() if does and self._is_gain(name)]
        self.facts.put(Decay(gains))

    def _is_gain(self, name: str) -> bool:
        kind = type(self.fit.modules.get(owner(name))).__name__
        is_vector = len(self.fit.shape(self.fit.parameters[name])) == 1
        return is_vector and kind.endswith(("LayerNorm", "RMSNorm"))
