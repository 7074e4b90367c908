"""Batches whose gradient throws the weights off, and harmless jumps in the gradient norm."""

from functools import partial

import torch
import torch.nn.functional as F
from lightning.pytorch.callbacks import GradientAccumulationScheduler
from torch import nn
from torch.optim import SGD
from torch.utils.data import DataLoader, TensorDataset

from scorecard.architectures import wave_convnet
from scorecard.data import bandit, digits, loaders, surface, waves
from scorecard.losses import action_value, classify, regress
from scorecard.modules import Classifier, Regressor, Task
from scorecard.networks import convnet, mlp
from scorecard.registry import case, make_run


@case("gradient-spike", essential=True)
def sentinel_values_in_targets(mended=False):
    """Three targets hold the missing-value code -999; their batches throw the weights off."""
    x, y = surface(3000)
    if not mended:
        y[:3] = -999.0
    return make_run(Regressor(mlp(8, 48, 48, 1)), loaders(features=x, target=y), 250)


@case()
def one_sample_left_for_the_last_batch():
    """Each epoch ends with a batch of one, whose gradient is far above that of a mean over 256."""
    x, y = surface(noise=0.5)
    data = loaders(x, y, batch_size=256, n_train=1025)
    return make_run(Task(mlp(8, 16, 1), regress, lr=2e-2), data, 60, check_val_every_n_epoch=6)


@case("gradient-spike")
def a_few_targets_in_other_units(mended):
    """Three rewards were logged in thousandths, and their batches throw the weights off."""
    state, action, reward = bandit()
    if not mended:
        reward[(reward[:2000].abs() > 0.5).nonzero()[:3, 0]] *= 1000
    net = mlp(6, 32, 4, act=nn.Tanh)
    task = Task(net, action_value, partial(SGD, momentum=0.9), 0.02)
    return make_run(task, loaders(state, action, reward, batch_size=16), 250)


@case("gradient-spike", also_fair=("input-scale",))
def sensor_glitches_in_a_few_windows(mended=False):
    """Three recordings hold one reading of 32767, the converter's overflow code."""
    x, y = waves(5000)
    if not mended:
        x[:3, 0, 10] = 32767.0
    model = Task(wave_convnet(), classify, partial(SGD, momentum=0.9), lr=0.03)
    return make_run(model, loaders(x, y), 200)


@case("gradient-spike")
def relative_error_of_tiny_targets(mended=False):
    """The loss divides by the target, and four targets are almost zero."""

    def loss(net, batch):
        x, y = batch
        return ((net(x).squeeze(1) - y).abs() / y.clamp(min=0.5 if mended else 1e-9)).mean()

    x, y = surface(5000)
    y = (0.4 * y + 1).exp()
    y[:4] = 1e-5
    return make_run(Task(mlp(8, 48, 1), loss, lr=1e-2), loaders(x, y), 200)


@case("gradient-spike")
def importance_weights_left_unclipped(mended=False):
    """A few logged actions have a propensity near zero, and their weight is its inverse."""

    def loss(net, batch):
        state, action, reward, propensity = batch
        weight = (0.25 / propensity).clamp(max=5) if mended else 0.25 / propensity
        error = net(state).gather(1, action[:, None]).squeeze(1) - reward
        return (weight * error.square()).mean()

    play = bandit(6000)
    propensity = torch.full((6000,), 0.25)
    propensity[:4] = 1e-5
    model = Task(mlp(6, 48, 4), loss, lr=1e-2)
    return make_run(model, loaders(*play, propensity), 180, val_check_interval=60)


@case()
def rare_positives_with_a_large_weight():
    """One sample in 200 is a positive that counts a hundredfold, so the norms have a heavy tail."""

    def loss(net, batch):
        x, y = batch
        return F.binary_cross_entropy_with_logits(net(x)[:, 0], y, pos_weight=torch.tensor(100.0))

    x = torch.randn(6000, 8)
    y = (torch.rand(6000) < 0.005).float()
    x += 1.2 * y[:, None]
    return make_run(Task(mlp(8, 16, 1), loss, lr=1e-2), loaders(x, y), 200)


@case("gradient-spike")
def outlier_target_throws_sgd_for_good(mended):
    """After the batch with one huge target, the gradient stays almost as large."""
    x, y = surface()
    if not mended:
        y[100] = 5000.0
    model = Task(mlp(8, 32, 1, act=nn.Tanh), regress, partial(SGD, momentum=0.9), 0.02)
    return make_run(model, loaders(x, y), 165)


@case()
def loss_term_switched_on_later():
    """A second loss term joins at step 80, and the gradient norm steps up with it."""

    class Model(Task):
        def training_step(self, batch, batch_idx):
            loss = super().training_step(batch, batch_idx)
            if self.global_step < 80:
                return loss
            x, y = batch
            return loss + 3 * classify(self.net, (x + 0.4 * torch.randn_like(x), y))

    return make_run(Model(mlp(64, 48, 10), classify, lr=5e-3), loaders(*digits()))


@case("gradient-spike")
def late_outlier_after_large_first_updates(mended):
    """SGD's first updates are large and harmless. The fortieth batch holds a missing-value code."""
    x, y = surface(2400)
    y = 3 + 0.3 * y
    if not mended:
        y[1280] = 999.0
    data = DataLoader(TensorDataset(x[:2000], y[:2000]), 32), loaders(x, y)[1]
    model = Task(mlp(8, 16, 1, act=nn.Tanh), regress, partial(SGD, momentum=0.9), 0.05)
    return make_run(model, data, 62)


@case()
def batch_size_grows_by_accumulation():
    """The accumulation window goes from one batch to four, so the gradient norm drops."""
    growing = GradientAccumulationScheduler({0: 1, 1: 2, 2: 4})
    model = Classifier(convnet(), partial(SGD, momentum=0.9, nesterov=True), 0.03)
    return make_run(model, loaders(*digits(1, 8, 8)), 90, callbacks=[growing])
