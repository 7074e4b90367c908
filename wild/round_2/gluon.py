"""GluonTS's estimators, which build their own Trainer."""

from functools import partial

import lightning as L
import pandas as pd
from gluonts.torch.model.deepar import DeepAREstimator
from gluonts.torch.model.patch_tst import PatchTSTEstimator
from gluonts.torch.model.simple_feedforward import SimpleFeedForwardEstimator
from gluonts.torch.model.tide import TiDEEstimator
from gluonts.torch.model.wavenet import WaveNetEstimator

from ._series import demand


def fit(estimator, epochs, **options):
    L.seed_everything(0)
    start = pd.Period("2024-01-01", "h")
    loads = [site.load.to_numpy("float32") for _, site in demand().groupby("site")]
    training = [{"start": start, "target": load[:-12]} for load in loads]
    whole = [{"start": start, "target": load} for load in loads]
    trainer = {"max_epochs": epochs, "accelerator": "cpu", "enable_progress_bar": False}
    estimator(prediction_length=12, trainer_kwargs=trainer, **options).train(training, whole)


HEALTHY = {
    "deepar": partial(fit, DeepAREstimator, 4, freq="h"),
    "feedforward": partial(fit, SimpleFeedForwardEstimator, 6),
    "patch_tst": partial(fit, PatchTSTEstimator, 4, patch_len=16),
    "tide": partial(fit, TiDEEstimator, 5, freq="h"),
    "wavenet": partial(fit, WaveNetEstimator, 3, freq="h"),
}
PLANTED = {"deepar_lr": (("lr-too-high",), partial(fit, DeepAREstimator, 4, freq="h", lr=0.5))}
