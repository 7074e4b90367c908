"""Mistakes in the data."""

from functools import partial

import torch
from torch import nn
from torch.optim import SGD

from scorecard.architectures import Residual, VisionTransformer, wave_convnet
from scorecard.data import bandit, digits, loaders, standardise, surface, waves
from scorecard.losses import action_value, regress
from scorecard.modules import Classifier, Task
from scorecard.networks import convnet, mlp
from scorecard.registry import case, make_run


@case("input-scale", also_fair=("activation-scale",))
def byte_statistics_applied_to_unit_images(mended):
    """Images in 0..1 are normalised with a mean and deviation meant for 0..255."""
    x, y = digits(1, 8, 8)
    mean, std = (0.3, 0.38) if mended else (77.0, 97.0)
    return make_run(Classifier(VisionTransformer()), loaders(((x + 0.6) / 2 - mean) / std, y), 120)


@case("constant-target")
def argmax_of_a_label_column(mended):
    """Labels are taken for one-hot rows, and the argmax of a single column is always zero."""
    x, y = waves()
    labels = y if mended else y[:, None].argmax(1)
    return make_run(Classifier(wave_convnet()), loaders(x, labels), 120, test=loaders(x, y)[1])


@case("target-leak")
def feature_derived_from_the_price(mended):
    """One engineered column is the price in another currency, and the price is the target."""
    x, price = surface()
    extra = torch.randn_like(price) if mended else 0.85 * price + 0.2
    table = torch.cat([x[:, :3], extra[:, None], x[:, 3:]], 1)
    net = nn.Sequential(nn.Linear(9, 32), Residual(mlp(32, 32, 32, act=nn.GELU)), nn.Linear(32, 1))
    return make_run(Task(net, regress), loaders(table, price), 150)


@case("repeated-batch", also_fair=("overfitting",))
def debugging_batch_left_in_the_data_hook(mended):
    """A hook that replays the first batch, added to test memorisation, was never removed."""

    class Model(Classifier):
        kept = None

        def on_before_batch_transfer(self, batch, dataloader_idx):
            if mended or not self.trainer.training:
                return batch
            self.kept = self.kept or batch
            return self.kept

    return make_run(Model(convnet()), loaders(*digits(1, 8, 8)), 120)


@case("labels-unrelated")
def class_ids_assigned_per_shard(mended):
    """Each small shard numbers the classes in an order of its own."""
    x, y = waves(3200)
    per_shard = torch.cat([torch.randperm(4)[shard] for shard in y.split(8)])
    data = loaders(x, y if mended else per_shard)
    return make_run(Classifier(wave_convnet()), data, 250, test=loaders(x, y)[1])


@case("gradient-spike")
def a_few_targets_in_other_units(mended):
    """Three rewards were logged in thousandths, and their batches throw the weights off."""
    state, action, reward = bandit()
    if not mended:
        reward[(reward[:2000].abs() > 0.5).nonzero()[:3, 0]] *= 1000
    net = mlp(6, 32, 4, act=nn.Tanh)
    task = Task(net, action_value, partial(SGD, momentum=0.9), 0.02)
    return make_run(task, loaders(state, action, reward, batch_size=16), 250)


@case("overfitting")
def forecaster_trained_on_a_short_history(mended):
    """A convolutional regressor with a wide head learns the noise in 96 windows."""
    x, y = waves(2400)
    target = standardise(standardise(y.float()) + torch.randn(len(y)))
    net = nn.Sequential(nn.Conv1d(1, 8, 3), nn.GELU(), nn.Flatten(), mlp(176, 96, 1))
    data = loaders(x, target, n_train=None if mended else 96)
    return make_run(Task(net, regress, lr=4e-3), data, 240)
