"""An infinity that the user puts into a weight is a mask. One that an update makes is a ruin."""

from math import inf, nan

import numpy as np
import pytest
import torch
from torch import nn

import lightning_nndebug as nnd
from lightning_nndebug.checks.non_finite.rules import NonFinite
from lightning_nndebug.checks.parameters.rules import Weights
from tests.backends.tensors.watching import Model, rms, watched
from tests.support import alarms, assert_identical, blobs, fit, loader, make_trainer, mlp

PLACES = ["on_train_batch_start", "on_before_optimizer_step", "after_step", "on_train_epoch_end"]


class Pruned(Model):
    """From step 3 on, takes one more input out of a softmax at each call of one hook."""

    def __init__(self, place, sign=-1, width=8):
        super().__init__(mlp(norm=False, dropout=0.0))
        self.gate, self.sign, self.pruned = nn.Parameter(torch.randn(width) / 10), sign, 0
        setattr(self, place, self.prune)

    def prune(self, *args):
        if self.global_step >= 3 and self.pruned < 3:
            self.gate.data[self.pruned] = self.sign * inf
            self.pruned += 1

    def after_step(self, *args):
        pass

    def forward(self, x):
        return self.net(x * len(self.gate) * (-self.sign * self.gate).softmax(0)[:8])

    def configure_optimizers(self):
        optimizer = super().configure_optimizers()
        optimizer.register_step_post_hook(self.after_step)
        return optimizer


@pytest.mark.parametrize("sign", [-1, pytest.param(1, marks=pytest.mark.slow)])
@pytest.mark.parametrize("place", PLACES)
def test_a_mask_that_is_set_in_any_hook_changes_nothing(place, sign):
    bare, model, data = Pruned(place, sign), Pruned(place, sign), loader(*blobs(96))
    fit(bare, data, max_steps=12)

    _, found = watched(model, data)

    assert model.gate.isinf().any()
    assert found == []
    assert_identical(dict(model.state_dict()), dict(bare.state_dict()))


@pytest.mark.parametrize("width", [8, pytest.param(5000, marks=pytest.mark.slow)])
def test_a_masked_weight_is_measured_by_the_rest_and_survives_a_bad_batch(width):
    model, (x, y) = Pruned("on_train_batch_start", width=width), blobs()
    x[16 * 4, 7] = nan

    monitor, found = watched(model, loader(x, y), max_steps=10)

    weights = monitor.facts[Weights]
    assert (found, monitor.facts[NonFinite].ruined) == (["non-finite"], None)
    assert np.isfinite([weights.update, weights.travel]).all()
    expected = rms(model.gate.nan_to_num(neginf=0.0))
    assert weights.scale[weights.names.index("gate")] == pytest.approx(expected, rel=1e-4)


class Overflowing(Model):
    """At one step a finite gradient and a finite rate make an infinite update."""

    def __init__(self, step):
        super().__init__(mlp(norm=False), torch.optim.SGD, 0.1)
        self.step, self.offset = step, nn.Parameter(torch.zeros(2))

    def training_step(self, batch, batch_idx):
        push = 1e10 * (self.global_step == self.step)
        return super().training_step(batch, batch_idx) + push * self.offset[0].tanh()

    def configure_optimizers(self):
        groups = [{"params": self.net.parameters()}, {"params": [self.offset], "lr": 1e30}]
        return torch.optim.SGD(groups, self.lr)


def test_an_overflow_in_a_sampled_update_stops_the_fit():
    with pytest.raises(nnd.NonFiniteError, match="At step 3, 1 of 5 weight tensors"):
        fit(Overflowing(3), callbacks=[nnd.NonFiniteGuard(), nnd.WeightDeltaCheck()])


def test_an_overflow_between_samples_is_found_at_the_end():
    (finding,) = alarms(fit(Overflowing(21), callbacks=[nnd.NonFiniteGuard()], max_steps=23))

    assert (finding.severity, finding.evidence["tensors"]) == ("error", ["offset"])


class Spoiled(Model):
    def on_train_batch_end(self, *args):
        if self.global_step == 12:
            self.net[0].bias.data[0] = inf


def test_an_infinity_that_spoils_every_step_is_named():
    trainer = make_trainer([nnd.NonFiniteGuard()], max_steps=30)
    with pytest.raises(nnd.NonFiniteError, match=r"in net\.0\.bias"):
        trainer.fit(Spoiled(), loader())

    (finding,) = alarms(fit(Spoiled(), callbacks=[nnd.NonFiniteGuard()], max_steps=15))

    assert (finding.severity, finding.evidence["tensors"]) == ("error", ["net.0.bias"])


def test_a_frozen_weight_may_hold_anything():
    model = Model()
    model.missing = nn.Parameter(torch.tensor([1.0, nan, inf]), requires_grad=False)

    monitor, found = watched(model)

    assert (found, monitor.facts[NonFinite].ruined) == ([], None)
