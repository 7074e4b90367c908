"""TorchUncertainty's routines, each with another of its methods."""

from functools import partial

import torch
from lightning import seed_everything
from torch import nn
from torch_uncertainty import TUTrainer
from torch_uncertainty.losses import DERLoss, DistributionNLLLoss, ELBOLoss
from torch_uncertainty.methods import deep_ensembles, mc_dropout
from torch_uncertainty.models.classification import inception_time
from torch_uncertainty.models.mlp import bayesian_mlp, mlp, packed_mlp
from torch_uncertainty.routines import ClassificationRoutine, RegressionRoutine
from torch_uncertainty.transforms import RepeatTarget

from ._data import digits, friedman, standardised, tumours, waves
from ._training import QUIET, accuracy, loaders, split, squared_error


def train(routine, x, y, epochs, batch_size=32):
    training, held_out = split(x, y)
    trainer = TUTrainer(max_epochs=epochs, enable_checkpointing=False, **QUIET)
    trainer.fit(routine, *loaders(training, held_out, batch_size))
    routine.eval()
    return held_out


def classify(model, classes, x, y, epochs, loss=None, optimizer=None, **method):
    routine = ClassificationRoutine(
        model,
        num_classes=classes,
        loss=loss or nn.CrossEntropyLoss(),
        optim_recipe=optimizer or torch.optim.Adam(model.parameters(), lr=1e-3),
        **method,
    )
    x, y = train(routine, x, y, epochs)
    return accuracy(model(x).view(-1, len(x), classes).softmax(-1).mean(0).argmax(1), y)


def packed_ensemble():
    seed_everything(0)
    model = packed_mlp(64, 10, [128, 64], num_estimators=4, alpha=2)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.05, momentum=0.9)
    method = {"is_ensemble": True, "format_batch_fn": RepeatTarget(4)}
    return classify(model, 10, *digits(), epochs=12, optimizer=optimizer, **method)


def bayesian():
    seed_everything(1)
    model = bayesian_mlp(64, 10, [64])
    loss = ELBOLoss(model, nn.CrossEntropyLoss(), kl_weight=1 / 10000, num_samples=3)
    return classify(model, 10, *digits(), epochs=6, loss=loss, is_ensemble=True)


def dropout_ensemble(scale=standardised):
    seed_everything(2)
    x, y = tumours()
    model = mc_dropout(mlp(30, 2, [64, 32], dropout_rate=0.2), num_estimators=8)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01, momentum=0.9)
    return classify(model, 2, scale(x), y, epochs=15, optimizer=optimizer, is_ensemble=True)


def mixup():
    seed_everything(3)
    model = inception_time(1, 3, kernel_size=16, embed_dim=8, num_blocks=3)
    mixing = {"mixtype": "mixup", "mixup_alpha": 0.2}
    return classify(model, 3, *waves(1200), epochs=8, mixup_params=mixing)


def evidential(leak=False):
    seed_everything(4)
    x, y = friedman(2000)
    if leak:
        x[:, 6] = y
    model = mlp(8, 1, [64, 64], dist_family="nig")
    optimizer = torch.optim.Adam(model.parameters(), lr=5e-4)
    routine = RegressionRoutine(model, 1, DERLoss(1e-2), dist_family="nig", optim_recipe=optimizer)
    x, y = train(routine, x, y, epochs=10)
    if leak:  # In use, that column is not known.
        x[:, 6] = 0
    return squared_error(model(x)["loc"], y)


def gaussian_ensemble():
    seed_everything(5)
    member = mlp(8, 1, [50], dist_family="normal")
    model = deep_ensembles(member, num_estimators=3, task="regression", probabilistic=True)
    routine = RegressionRoutine(
        model,
        1,
        DistributionNLLLoss(),
        dist_family="normal",
        is_ensemble=True,
        format_batch_fn=RepeatTarget(3),
        optim_recipe=torch.optim.Adam(model.parameters(), lr=5e-3),
    )
    x, y = train(routine, *friedman(2000), epochs=8)
    return squared_error(model(x)["loc"].view(3, -1).mean(0), y)


HEALTHY = {
    "packed_ensemble": packed_ensemble,
    "bayesian": bayesian,
    "dropout_ensemble": dropout_ensemble,
    "mixup": mixup,
    "evidential": evidential,
    "gaussian_ensemble": gaussian_ensemble,
}
PLANTED = {
    "dropout_ensemble_raw_columns": (("input-scale",), partial(dropout_ensemble, lambda x: x)),
    "evidential_target_column": (("target-leak",), partial(evidential, leak=True)),
}
