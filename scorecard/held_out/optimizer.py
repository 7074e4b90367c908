"""Runs with a fault in the optimizer or its schedule."""

from functools import partial
from operator import methodcaller

import torch
import torch.nn.functional as F
from torch import nn
from torch.optim import SGD, Adam, AdamW, NAdam, lr_scheduler

from scorecard.architectures import TemporalConvNet, pretrained
from scorecard.data import chain, digits, loaders, surface
from scorecard.held_out.parts import (
    Autoencoder,
    Forecaster,
    Mixer,
    SetNet,
    TabularNet,
    clouds,
    reconstruct,
    records,
    seasons,
)
from scorecard.losses import classify, regress
from scorecard.modules import Classifier, ManualTask, Task, each_step
from scorecard.networks import mlp
from scorecard.registry import case, make_run


@case("not-in-optimizer", "net.encoder")
def parameter_lists_joined_with_and(mended=False):
    """Two parameter lists are joined with "and", which leaves only the second."""

    class Model(Task):
        def configure_optimizers(self):
            encoder, decoder = (list(part.parameters()) for part in self.net.children())
            return Adam(encoder + decoder if mended else encoder and decoder, self.lr)

    x, _ = digits(1, 8, 8)
    return make_run(Model(Autoencoder(), reconstruct), loaders(x), 150)


@case("not-in-optimizer", "net.0")
def stem_replaced_when_training_starts(mended=False):
    """A new first layer is swapped in by on_train_start, after the optimizer was built."""

    class Model(Classifier):
        def replace_stem(self):
            self.net[0] = nn.Linear(64, 16)

        def setup(self, stage):
            if mended and stage == "fit":
                self.replace_stem()

        def on_train_start(self):
            if not mended:
                self.replace_stem()

    x, y = digits()
    net = pretrained(mlp(64, 16, 32, 10), classify, x, y)
    return make_run(Model(net), loaders(x[:, torch.randperm(64)], y))


@case("unregistered-parameter", "net.tables")
def column_tables_as_a_list_of_parameters(mended=False):
    """Each column's table is an nn.Parameter, but the list that holds them is a plain one."""

    class Net(nn.Module):
        def __init__(self):
            super().__init__()
            tables = [nn.Parameter(0.3 * torch.randn(12, 3)) for _ in range(4)]
            self.tables = nn.ParameterList(tables) if mended else tables
            self.head = mlp(12, 24, 1)

        def forward(self, codes):
            return self.head(torch.cat([t[codes[:, i]] for i, t in enumerate(self.tables)], 1))

    return make_run(Task(Net(), regress, lr=1e-2), loaders(*records()))


@case("weights-frozen")
def scheduler_stepped_in_place_of_the_optimizer(mended=False):
    """A manual loop steps the scheduler, in the belief that this steps the optimizer too."""

    class Model(ManualTask):
        def training_step(self, batch, batch_idx):
            self.optimizers().zero_grad()
            self.manual_backward(super().training_step(batch, batch_idx))
            if mended:
                self.optimizers().step()
            self.lr_schedulers().step()

    decay = partial(lr_scheduler.CosineAnnealingLR, T_max=300)
    model = Model(SetNet(), classify, schedule=decay)
    return make_run(model, loaders(*clouds()), -1, max_epochs=4)


@case("updates-rounded-away", "net", also_fair=("lr-too-low",))
def regressor_cast_to_bf16_to_save_memory(mended=False):
    """A trained regressor is cast to bfloat16, and tuned by AdamW steps below its spacing."""

    def loss(net, batch):
        x, y = batch
        return F.mse_loss(net(x.to(net[0].weight.dtype)).float().squeeze(1), y)

    x, y = surface()
    net = pretrained(mlp(8, 48, 1), regress, x, y, steps=150, lr=2e-2)
    model = Task(net if mended else net.bfloat16(), loss, AdamW, lr=2e-4)
    return make_run(model, loaders(x, y + 0.8 * x[:, 4]), 300)


@case("gradients-not-zeroed")
def optimizers_cleared_by_a_lazy_map(mended=False):
    """Two optimizers are cleared through map(), whose result nobody consumes."""

    class Model(ManualTask):
        def training_step(self, batch, batch_idx):
            clearing = map(methodcaller("zero_grad"), self.optimizers())
            if mended:
                list(clearing)
            self.manual_backward(super().training_step(batch, batch_idx))
            for optimizer in self.optimizers():
                optimizer.step()

        def configure_optimizers(self):
            return [AdamW(part.parameters(), self.lr) for part in self.net.children()]

    return make_run(Model(Mixer(), classify, lr=1e-2), loaders(*digits(8, 8)), 300)


@case("lr-too-high")
def rate_read_from_the_dropout_argument(mended=False):
    """Positional arguments are out of order, and NAdam gets the dropout rate of 0.3."""

    def build(lr, dropout):
        net = TemporalConvNet()
        net.head = nn.Sequential(nn.Dropout(dropout), net.head)
        return Task(net, classify, NAdam, lr=lr)

    tokens = chain()
    model = build(5e-3, 0.3) if mended else build(0.3, 5e-3)
    return make_run(model, loaders(tokens[:, :-1], tokens[:, 1:]), 150)


@case("lr-too-high")
def rate_taken_from_the_end_of_a_range_test(mended=False):
    """Adam runs at the last rate that a range test tried, not at the one it suggested."""
    rates = torch.logspace(-5, 0, 11).tolist()
    model = Task(Forecaster(32), regress, lr=rates[6 if mended else -1])
    return make_run(model, loaders(*seasons()), 150)


@case("lr-too-low")
def rate_divided_by_the_number_of_rows(mended=False):
    """The rate is divided by the size of the data set, though the loss is already a mean."""
    codes, y = records()
    model = Task(TabularNet(), regress, SGD, lr=0.1 if mended else 0.1 / len(y))
    return make_run(model, loaders(codes, y), 250)


@case("lr-schedule", also_fair=("lr-too-low",))
def warmup_factors_compound(mended=False):
    """A warm-up written for LambdaLR goes to MultiplicativeLR, and the rate never comes back."""
    scheduler = lr_scheduler.LambdaLR if mended else lr_scheduler.MultiplicativeLR
    warmup = each_step(scheduler, lambda step: min(1.0, (step + 1) / 12))
    return make_run(Task(SetNet(), classify, AdamW, schedule=warmup), loaders(*clouds()))
