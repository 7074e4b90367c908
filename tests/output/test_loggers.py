"""Our series among the user's own, in a logger of any kind."""

import csv
import re
from collections import defaultdict
from pathlib import Path

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from lightning.pytorch.loggers import CSVLogger, Logger

import lightning_nndebug as nnd
from lightning_nndebug.output.record_reader import read_run
from lightning_nndebug.output.tags import LayerTags
from tests.support import Classifier, fit


class Rows(Logger):
    name = version = "rows"

    def __init__(self):
        super().__init__()
        self.rows = []

    def log_metrics(self, metrics, step=None):
        self.rows.append((step, dict(metrics)))

    def log_hyperparams(self, *args, **kwargs):
        pass

    def series(self, tag):
        return [(step, metrics[tag]) for step, metrics in self.rows if tag in metrics]


def test_steps_never_go_back_and_a_sample_keeps_its_own():
    logger, tag = Rows(), "nndebug_grad_norm/net.0.weight"

    fit(Classifier(), None, [nnd.GradNormAggregator()], max_steps=175, logger=logger,
        log_every_n_steps=20)  # fmt: skip

    steps = [step for step, _ in logger.rows]
    assert steps == sorted(steps)
    recorded = {s.step: s.layers["grad_norm"][1][0] for s in read_run(".").samples if s.layers}
    written = dict(logger.series(tag))
    assert 149 in written
    assert written == pytest.approx({step: recorded[step] for step in written})


def test_a_sample_that_the_end_leaves_over_goes_to_the_last_step():
    logger = Rows()

    fit(Classifier(), None, [nnd.GradNormAggregator()], max_steps=33, logger=logger)

    assert [step for step, _ in logger.series("nndebug_grad_norm/net.0.weight")] == [0, 32]


def test_each_row_has_the_epoch_of_its_step_also_after_a_resume():
    fit(Classifier(), max_epochs=1).save_checkpoint("first.ckpt")

    trainer = fit(
        Classifier(), None, nnd.default_callbacks(), ckpt_path="first.ckpt", max_epochs=3,
        logger=CSVLogger("logs"), log_every_n_steps=5,
    )  # fmt: skip

    with open(Path(trainer.log_dir, "metrics.csv")) as file:
        rows = list(csv.DictReader(file))
    assert any(row["nndebug/problems"] for row in rows)
    assert [int(row["epoch"]) for row in rows] == [int(row["step"]) // 16 for row in rows]


class Poisoned(Classifier):
    def training_step(self, batch, batch_idx):
        return super().training_step(batch, batch_idx) * (torch.nan if batch_idx == 6 else 1)


@pytest.mark.parametrize(
    ("spacing", "expected"), [(4, [(3, 0), (7, 1), (9, 1)]), (5, [(4, 0), (9, 1)]), (0, [])]
)
def test_problems_are_counted_in_each_window_and_at_the_end(spacing, expected):
    logger = Rows()

    fit(Poisoned(), None, [nnd.NonFiniteGuard()], max_steps=10, logger=logger,
        log_every_n_steps=spacing)  # fmt: skip

    assert logger.series("nndebug/problems") == expected


def keeping_a_history(base):
    class Keeping(base):
        def log_metrics(self, metrics, step=None):
            super().log_metrics(metrics, step)
            for name, value in metrics.items():
                self.history[f"train/{name}"].append(value)

    logger = Keeping() if base is Rows else Keeping("logs")
    logger.history = defaultdict(list, {"train/epoch": [-1]})
    return logger


@pytest.mark.parametrize("base", [Rows, CSVLogger])
def test_a_history_by_name_is_what_it_would_be_without_us(base):
    bare, watched = keeping_a_history(base), keeping_a_history(base)

    for logger, callbacks in ((bare, []), (watched, nnd.default_callbacks(preflight=False))):
        fit(Classifier(), None, callbacks, max_steps=8, logger=logger, log_every_n_steps=2)

    assert watched.history == bare.history and len(bare.history["train/loss"]) == 4
    if base is CSVLogger:
        assert "nndebug/problems" in Path(watched.log_dir, "metrics.csv").read_text()


NAMES = st.tuples(st.sampled_from(["", "block." * 15]), st.text("a_#μξ/", max_size=2))


@given(st.lists(NAMES, unique=True))
def test_tags_differ_and_no_logger_would_change_them(parts):
    names, tags = [long + short + long for long, short in parts], LayerTags()

    given = [tags.of("activation_zeros", name) for name in names]

    assert len({tag[:60] for tag in given}) == len(names)
    assert all(re.fullmatch(r"nndebug_activation_zeros/[\w.\-]{1,65}", t, re.ASCII) for t in given)
    assert given == [tags.of("activation_zeros", name) for name in names]
