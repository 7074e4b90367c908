"""NeuralProphet's forecasters, which build their own Trainer, on daily sales."""

import os
from functools import partial
from unittest import mock

import pandas as pd
import torch
from lightning import seed_everything
from neuralprophet import NeuralProphet

from ._data import cycle, drifting

DAYS, HELD_OUT = 1100, 120


def sales(drift=8):
    trend = 200 + 0.04 * torch.arange(DAYS)
    seasons = 25 * cycle(DAYS, 365.25) + 15 * cycle(DAYS, 7)
    y = trend + seasons + drift * drifting(DAYS) + 3 * torch.randn(DAYS)
    return pd.DataFrame({"ds": pd.date_range("2019-01-01", periods=DAYS), "y": y.double().numpy()})


def train(model, frame, epochs):
    cut = frame.ds.max() - pd.Timedelta(days=HELD_OUT)
    training = frame[frame.ds <= cut]
    held_out = frame[frame.ds > cut - pd.Timedelta(days=model.n_lags)]
    model.fit(training, freq="D", validation_df=held_out, epochs=epochs, progress=None)
    forecast = model.predict(held_out).dropna(subset="yhat1")
    error = (forecast.yhat1 - forecast.y).abs().mean()
    return {"absolute error": error, "guessing": (forecast.y - training.y.mean()).abs().mean()}


def seasons():
    """Looks for its own learning rate first."""
    seed_everything(0)
    # The search reloads the checkpoint that it has just written, which holds more than weights.
    with mock.patch.dict(os.environ, TORCH_FORCE_NO_WEIGHTS_ONLY_LOAD="1"):
        return train(NeuralProphet(), sales(drift=2), epochs=11)


def autoregression(lr=0.03):
    seed_everything(1)
    return train(NeuralProphet(n_lags=14, n_forecasts=3, learning_rate=lr), sales(), epochs=18)


def deep_autoregression():
    seed_everything(2)
    model = NeuralProphet(n_lags=21, ar_layers=[32, 32], learning_rate=0.01)
    return train(model, sales(), epochs=18)


def quantiles():
    seed_everything(3)
    model = NeuralProphet(quantiles=[0.05, 0.95], learning_rate=0.05)
    return train(model, sales(), epochs=17)


def regressors():
    seed_everything(4)
    frame = sales()
    frame["temperature"] = (12 + 6 * drifting(DAYS)).double().numpy()
    frame["y"] += 3 * frame.temperature.shift(1).bfill()
    model = NeuralProphet(n_lags=7, learning_rate=0.03)
    model.add_lagged_regressor("temperature")
    model.add_country_holidays("US")
    return train(model, frame, epochs=17)


HEALTHY = {
    "seasons": seasons,
    "autoregression": autoregression,
    "deep_autoregression": deep_autoregression,
    "quantiles": quantiles,
    "regressors": regressors,
}
PLANTED = {"autoregression_low_rate": (("lr-too-low",), partial(autoregression, lr=1e-5))}
