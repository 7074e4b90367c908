"""What reaches TensorBoard and the other loggers."""

import csv
import re
from io import BytesIO
from pathlib import Path

import numpy as np
import pytest
import torch
from lightning.pytorch.loggers import CSVLogger, TensorBoardLogger
from PIL import Image
from tensorboard.plugins.custom_scalar.layout_pb2 import Layout
from torch import nn

import lightning_nndebug as nnd
from lightning_nndebug.output import loggers, tensorboard
from tests.support import Classifier, events, fit, scalars, suite_in_full


def logged(model=None, steps=50, callbacks=None, logger=None, **options):
    callbacks = callbacks or nnd.default_callbacks(preflight=False)
    logger = logger or TensorBoardLogger("logs")
    fit(model or Classifier(), None, callbacks, max_steps=steps, logger=logger, **options)
    return events("logs")


def layouts(found):
    stored = found["custom_scalars__config__"]
    return [Layout.FromString(value.tensor.string_val[0]) for _, value in stored]


@pytest.mark.parametrize(("prefix", "limit"), [("", 1.0), ("run(1)", None)])
def test_every_chart_of_the_dashboard_has_data(prefix, limit):
    logger = TensorBoardLogger("logs", prefix=prefix)
    callbacks = suite_in_full() if limit else nnd.default_callbacks(preflight=False)

    found = logged(callbacks=callbacks, logger=logger, gradient_clip_val=limit)

    (category,) = layouts(found)[-1].category
    tags = list(scalars("logs"))
    matches = [
        sum(bool(re.match(chart.multiline.tag[0], tag)) for tag in tags) for chart in category.chart
    ]
    assert matches == [1, 3] + [1] * (6 if limit else 4)


@pytest.mark.parametrize(
    ("step", "titles"),
    [(None, ["mine", "nndebug"]), (0, ["mine", "nndebug"]), (3, ["mine"])],
    ids=["in an earlier file", "before ours", "after ours"],
)
def test_a_layout_of_the_user_stays(step, titles):
    mine = {"mine": {"a": ["Multiline", ["loss"]]}}

    class Own(Classifier):
        def on_train_batch_start(self, batch, batch_idx):
            if batch_idx == step:
                self.logger.experiment.add_custom_scalars(mine)

    logger = TensorBoardLogger("logs")
    if step is None:
        logger.experiment.add_custom_scalars(mine)
        logger.finalize("success")

    found = logged(Own(), 4, [nnd.LossCheck()], logger, log_every_n_steps=2)

    latest = layouts(found)[-1]
    assert [category.title for category in latest.category] == titles
    assert latest.category[0].chart[0].multiline.tag == ["loss"]


def test_a_finding_is_text_at_its_step():
    class Poisoned(Classifier):
        def training_step(self, batch, batch_idx):
            return super().training_step(batch, batch_idx) * (torch.nan if batch_idx == 7 else 1)

    found = logged(Poisoned(), steps=12)

    ((step, text),) = found["nndebug/findings/non-finite/text_summary"]
    assert step == 7 and b"Fix:" in text.tensor.string_val[0]
    assert b"1 problem found" in found["nndebug/summary/text_summary"][0][1].tensor.string_val[0]


def test_the_preflight_curve_is_logged():
    logged(steps=1, callbacks=[nnd.OverfitBatchSanity()])

    steps, losses = zip(*scalars("logs")["nndebug_preflight/loss"], strict=True)

    assert steps == tuple(range(len(steps))) and losses[0] > 1 and losses[-1] < 0.1


def test_the_heat_map_shows_a_layer_that_was_frozen():
    class Freezing(Classifier):
        def on_train_batch_start(self, *args):
            self.net[0].requires_grad_(self.global_step < 10)

    ((step, value),) = logged(Freezing())["nndebug/grad_norm_by_time"]

    pixels = np.asarray(Image.open(BytesIO(value.image.encoded_image_string)).convert("RGB"))
    grey = (pixels == (200, 200, 200)).all(axis=2)
    assert step == 49
    assert grey[40, 320] and not grey[40, 120] and not grey[250, 320]


def test_pictures_are_also_drawn_during_a_long_fit(monkeypatch):
    clock = iter(range(0, 10**6, 10))
    monkeypatch.setattr(tensorboard, "monotonic", lambda: next(clock))

    steps = [step for step, _ in logged(steps=100)["nndebug/grad_norm_by_depth"]]

    # Ten seconds per record: after one minute, after two more, and at the end.
    assert steps == [5, 69, 99]


@pytest.mark.parametrize(
    ("seconds", "every_n_steps", "thinned"), [(0, None, True), (3, None, False), (0, 50, False)]
)
def test_only_a_fast_fit_at_the_default_cadence_has_its_layer_series_thinned(
    monkeypatch, seconds, every_n_steps, thinned
):
    clock = iter(range(10**6))
    monkeypatch.setattr(loggers, "monotonic", lambda: seconds * next(clock))

    found = logged(steps=400, callbacks=[nnd.GradNormAggregator(every_n_steps=every_n_steps)])

    steps = [step for step, _ in found["nndebug_grad_norm/net.0.weight"]]
    assert (steps != [0, *range(49, 400, 50)]) == thinned
    assert steps[-1] == 399 and len(found["nndebug/grad_norm_max"]) == 8


def test_a_thousand_tensors_stay_within_the_stated_number_of_tags():
    blocks = [layer for _ in range(250) for layer in (nn.Linear(8, 8), nn.LayerNorm(8))]

    found = logged(Classifier(nn.Sequential(*blocks)), steps=2)

    assert len(found) <= 352 + len([tag for tag in found if "text_summary" in tag])
    assert sum(tag.startswith("nndebug_grad_norm/") for tag in found) == 32
    assert sum(values[0][1].HasField("image") for values in found.values()) == 6
    assert Path("logs/lightning_logs/version_0/nndebug/report.html").stat().st_size < 400_000


def test_another_logger_gets_the_same_scalars():
    logged(logger=[TensorBoardLogger("logs"), CSVLogger("csv")])

    with open("csv/lightning_logs/version_0/metrics.csv") as file:
        rows = list(csv.DictReader(file))
    ours = {tag: pairs for tag, pairs in scalars("logs").items() if tag.startswith("nndebug")}
    assert len(ours) > 30
    for tag, pairs in ours.items():
        written = [(int(row["step"]), float(row[tag])) for row in rows if row[tag]]
        assert np.allclose(written, pairs), tag


def test_a_subclass_that_keeps_a_history_sees_only_what_the_user_logs():
    class History(TensorBoardLogger):
        def log_metrics(self, metrics, step=None):
            super().log_metrics(metrics, step)
            names.update(metrics)

    names = set()

    fit(Classifier(), None, nnd.default_callbacks(), logger=History("logs"), log_every_n_steps=4)

    assert names == {"epoch", "loss"}
    assert "nndebug/grad_norm_max" in scalars("logs")
