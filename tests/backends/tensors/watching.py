"""A fit under the default suite, with what it measured and each step's true gradient norm."""

from math import hypot

import pytest
import torch

import lightning_nndebug as nnd
from lightning_nndebug.callbacks.base import DebugCallback
from tests.support import Classifier, alarms, fit

STEPS = 12


class Witness(DebugCallback):
    def begin(self, monitor):
        self.monitor = monitor


class Model(Classifier):
    """Notes each gradient norm by the plainest means."""

    def __init__(self, *args, **kwargs):
        super().__init__(*args, **kwargs)
        self.norms = []

    def on_after_backward(self):
        gradients = [p.grad.to_dense() for p in self.parameters() if p.grad is not None]
        self.norms.append(hypot(*(g.abs().float().norm().item() for g in gradients)))


def watched(model, data=None, **options):
    """The monitor and the alarms of a fit, whose norms must be the true ones."""
    witness = Witness()
    callbacks = [witness, *nnd.default_callbacks()]
    trainer = fit(model, data, callbacks, **{"max_steps": STEPS, **options})
    steps = witness.monitor.run.tracks[0].recent
    assert [step.norm for step in steps] == pytest.approx(model.norms, rel=1e-3, nan_ok=True)
    return witness.monitor, [finding.rule for finding in alarms(trainer)]


def rms(values):
    return torch.linalg.vector_norm(values).item() / values.numel() ** 0.5
