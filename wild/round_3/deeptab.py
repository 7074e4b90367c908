"""DeepTab's estimators, which preprocess, split and build the Trainer themselves."""

from functools import partial

import pandas as pd
import torch
from deeptab import models
from deeptab.configs import AutoIntConfig, MambularConfig, TabMConfig
from lightning import seed_everything

from ._data import friedman, shuffled
from ._training import accuracy, squared_error

FITTED = 2000
SETTINGS = {"accelerator": "cpu", "enable_progress_bar": False}


def table():
    """Six numbers in their own units and a category, and an outcome of unit scale."""
    x, y = friedman(2500)
    region = torch.randint(4, (len(x),))
    numbers = x[:, :6] * torch.tensor([1, 10, 0.1, 500, 3, 40]) + torch.tensor(
        [5, 60, 1, 2e3, 0, 0]
    )
    frame = pd.DataFrame(numbers.numpy(), columns=list("abcdef"))
    frame["region"] = [["north", "east", "south", "west"][r] for r in region]
    return frame, 0.9 * y + torch.tensor([-0.5, 0.2, 0.6, -0.3])[region]


def predictions(estimator, frame, y, **settings):
    estimator.fit(frame[:FITTED], y[:FITTED].numpy(), **SETTINGS, **settings)
    return torch.as_tensor(estimator.predict(frame[FITTED:]))


def classify(estimator, classes, relabel=lambda y: y, **settings):
    frame, outcome = table()
    y = torch.bucketize(outcome, outcome.quantile(torch.arange(1, classes) / classes))
    return accuracy(predictions(estimator, frame, relabel(y), **settings), y[FITTED:])


def tabm(relabel=lambda y: y):
    seed_everything(0)
    estimator = models.TabMClassifier(TabMConfig(layer_sizes=[64, 64], ensemble_size=8))
    return classify(estimator, 3, relabel, max_epochs=15, lr=1e-3)


def mambular():
    seed_everything(1)
    estimator = models.MambularClassifier(MambularConfig(d_model=16, n_layers=1, d_state=8))
    return classify(estimator, 2, max_epochs=12, lr=1e-3)


def autoint():
    seed_everything(2)
    frame, y = table()
    estimator = models.AutoIntRegressor(AutoIntConfig(d_model=16, n_layers=2, n_heads=2))
    return squared_error(predictions(estimator, frame, y, max_epochs=15, lr=1e-3), y[FITTED:])


def resnet(leak=False):
    seed_everything(3)
    frame, y = table()
    if leak:  # In use, that column is not known.
        frame["total"] = torch.cat([100 + 20 * y[:FITTED], torch.full((500,), 100)]).numpy()
    predicted = predictions(models.ResNetRegressor(), frame, y, max_epochs=15)
    return squared_error(predicted, y[FITTED:])


def counts():
    seed_everything(4)
    frame, outcome = table()
    y = torch.poisson(torch.exp(1 + 0.6 * outcome))
    predicted = predictions(models.MLPLSS(), frame, y, family="poisson", max_epochs=20, lr=1e-3)
    return squared_error(predicted, y[FITTED:])


HEALTHY = {
    "tabm": tabm,
    "mambular": mambular,
    "autoint": autoint,
    "resnet": resnet,
    "counts": counts,
}
PLANTED = {
    "tabm_shuffled": (("labels-unrelated",), partial(tabm, shuffled)),
    "resnet_target_column": (("target-leak",), partial(resnet, leak=True)),
}
