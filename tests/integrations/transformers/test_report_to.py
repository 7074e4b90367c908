"""What the trackers of ``report_to`` get, through their real clients."""

from pathlib import Path

import pytest

import lightning_nndebug as nnd
from tests.integrations.transformers.support import (
    Classifier,
    language_model,
    points,
    sentences,
    train,
)
from tests.integrations.transformers.test_fit import shifted
from tests.output.test_trackers import Mlflow, Wandb, tracker  # noqa: F401
from tests.support import scalars


def test_tensorboard_gets_our_series_and_the_history_does_not(capsys):
    watching = nnd.transformers_callback(preflight=False)

    trainer = train(Classifier(), points(), [watching], report_to=["tensorboard"], max_steps=8)

    logged = scalars("out/runs")
    ours, theirs = logged["nndebug/grad_norm_last"], logged["train/grad_norm"]
    assert [value for _, value in ours] == pytest.approx([value for _, value in theirs], 1e-5)
    assert len(list(Path("out/runs").rglob("events.*"))) == 1
    assert "nndebug/grad" not in str(trainer.state.log_history) + capsys.readouterr().out


class WandbUnderTransformers(Wandb):
    def _records(self):
        """With the step under the name that Lightning gives it."""
        for record in super()._records():
            for item in record.history.item:
                if (item.key or item.nested_key[0]) == "train/global_step":
                    item.key = "trainer/global_step"
            yield record


@pytest.mark.slow
@pytest.mark.parametrize("tracker", [WandbUnderTransformers, Mlflow], indirect=True)
def test_a_tracker_gets_the_series_the_verdict_and_the_report(tracker):  # noqa: F811
    name, prefix = ("mlflow", "") if isinstance(tracker, Mlflow) else ("wandb", "train/")
    if name == "wandb":
        tracker.run()  # With the settings that keep it to itself. The Trainer takes it over.
    watching = nnd.transformers_callback()

    train(language_model(), shifted(sentences()), [watching], report_to=[name], max_steps=10)

    stored = tracker.stored()
    ours, theirs = (
        dict(stored.series[n]) for n in ("nndebug/grad_norm_last", f"{prefix}grad_norm")
    )
    assert list(ours) == [4, 8, 10]
    assert [ours[4], ours[8]] == pytest.approx([theirs[4], theirs[8]], 1e-5)
    assert stored.series["nndebug/problems"][-1] == (10, 1)
    assert stored.labels["nndebug/first_rule"] == "label-shift"
    assert stored.reports == [Path("out/nndebug/report.html").read_bytes()]
