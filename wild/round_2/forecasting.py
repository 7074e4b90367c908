"""pytorch-forecasting, with the clipping and early stopping of its tutorials."""

from functools import partial

import lightning as L
import pytorch_forecasting as pf
from lightning.pytorch.callbacks import EarlyStopping

from ._series import HOURS, demand


def fit(kind, epochs=4, known=(), dataset=None, **options):
    L.seed_everything(0)
    frame = demand()
    frame["planned_load"] = frame.load
    settings = {"max_encoder_length": 24, "max_prediction_length": 6, **(dataset or {})}
    if known:
        settings |= {
            "static_categoricals": ["site"],
            "time_varying_known_categoricals": ["clock"],
            "time_varying_known_reals": list(known),
            "target_normalizer": pf.GroupNormalizer(groups=["site"]),
        }
    cut = HOURS - 14
    training = pf.TimeSeriesDataSet(
        frame[frame.hour < cut],
        time_idx="hour",
        target="load",
        group_ids=["site"],
        time_varying_unknown_reals=["load"],
        **settings,
    )
    later = pf.TimeSeriesDataSet.from_dataset(training, frame, min_prediction_idx=cut)
    trainer = L.Trainer(
        max_epochs=epochs,
        limit_train_batches=30,
        gradient_clip_val=0.1,
        callbacks=[EarlyStopping("val_loss", min_delta=1e-4, patience=10)],
        accelerator="cpu",
        enable_progress_bar=False,
    )
    loaders = training.to_dataloader(batch_size=32), later.to_dataloader(False, batch_size=128)
    trainer.fit(kind.from_dataset(training, **options), *loaders)


tft = partial(
    fit,
    pf.TemporalFusionTransformer,
    known=["heat"],
    dataset={"add_relative_time_idx": True, "add_target_scales": True, "min_encoder_length": 12},
)

HEALTHY = {
    "tft": tft,
    "deepar": partial(fit, pf.DeepAR, 6, known=["heat"]),
    "nhits": partial(fit, pf.NHiTS, hidden_size=64),
    "nbeats": partial(fit, pf.NBeats, widths=[32, 128]),
    "decoder_mlp": partial(fit, pf.DecoderMLP, known=["heat"]),
}
PLANTED = {
    "tft_knows_its_target": (
        ("target-leak", "future-leak"),
        partial(tft, known=["heat", "planned_load"]),
    ),
}
