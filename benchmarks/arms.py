"""What is compared. Each arm is a function that returns the Trainer's callbacks."""

from functools import partial
from importlib.util import find_spec

import lightning as L
import torch
from lightning.pytorch.utilities import grad_norm

import lightning_nndebug as nnd
from benchmarks.operations import Operations


class Floor(L.Callback):
    """The least that guards every step: one pass over the gradients, one number to the host."""

    def on_train_start(self, trainer, module):
        self.parameters = [p for p in module.parameters() if p.requires_grad]

    def on_before_optimizer_step(self, trainer, module, optimizer):
        norms = torch._foreach_norm([p.grad for p in self.parameters if p.grad is not None])
        self.norm = torch.stack(norms).norm().item()


class LightningRecipe(L.Callback):
    def on_before_optimizer_step(self, trainer, module, optimizer):
        module.log_dict(grad_norm(module, norm_type=2))


class TorchAudit(L.Callback):
    def on_train_start(self, trainer, module):
        from torch_audit import autopatch

        autopatch(module, optimizer=trainer.optimizers[0], every_n_steps=1, reporters=[])


class TorchMortem(L.Callback):
    def on_train_start(self, trainer, module):
        from torchmortem import Autopsy

        self.autopsy = Autopsy(module, optimizer=trainer.optimizers[0]).__enter__()

    def on_train_batch_end(self, trainer, module, outputs, *args):
        self.autopsy.step(loss=outputs["loss"].item())


def ormas(**options):
    from ormas_monitor.integrations.lightning import OrmasMonitorCallback

    return [OrmasMonitorCallback(to_loggers=True, write_report=False, **options)]


def alone(kind):
    return [kind()]


def unguarded():
    suite = nnd.default_callbacks(preflight=False)
    return [callback for callback in suite if not isinstance(callback, nnd.NonFiniteGuard)]


_ALONE = [type(c) for c in nnd.default_callbacks(preflight=False)] + [nnd.GradSpikeGuard]
_PEERS = {
    "ormas-monitor": ("ormas_monitor", ormas),
    "ormas-monitor, every step": ("ormas_monitor", partial(ormas, check_every=1)),
    "torch-audit, every step": ("torch_audit", partial(alone, TorchAudit)),
    "torchmortem": ("torchmortem", partial(alone, TorchMortem)),
}
ARMS = {
    "bare": list,
    "bare again": list,
    "floor": partial(alone, Floor),
    "default suite": partial(nnd.default_callbacks, preflight=False),
    "suite, every step": partial(nnd.default_callbacks, every_n_steps=1, preflight=False),
    "its operations alone": lambda: [Operations(50)],
    "its operations alone, every step": lambda: [Operations(1)],
    "without the guard": unguarded,
    **{kind.__name__: partial(alone, kind) for kind in _ALONE},
    "Lightning's recipe": partial(alone, LightningRecipe),
    **{name: build for name, (package, build) in _PEERS.items() if find_spec(package)},
}
_MAIN = ("bare", "floor", "default", "suite", "torch-audit", "ormas-monitor, every")
MAIN_ARMS = [name for name in ARMS if name.startswith(_MAIN)]
