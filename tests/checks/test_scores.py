"""A second opinion on logged scores, against scikit-learn's."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from hypothesis import given, settings
from hypothesis import strategies as st
from lightning.pytorch.callbacks import EarlyStopping, ModelCheckpoint
from sklearn import metrics
from torch import nn
from torchmetrics import MaxMetric
from torchmetrics.classification import MulticlassAccuracy

import lightning_nndebug as nnd
from lightning_nndebug.checks.scores import tally
from lightning_nndebug.checks.scores.pairs import Pair
from lightning_nndebug.checks.scores.recount import Recount
from lightning_nndebug.checks.scores.tally import Tally
from lightning_nndebug.core.layouts import Layout
from tests.support import Classifier, alarms, blobs, fit, loader, make_trainer, mlp, rules

REFERENCES = {
    "precision": metrics.precision_score,
    "recall": metrics.recall_score,
    "F1": metrics.f1_score,
    "IoU": metrics.jaccard_score,
}


@pytest.mark.filterwarnings("ignore")
@settings(max_examples=25, derandomize=True, deadline=None)
@given(st.integers(0, 99), st.integers(3, 6), st.integers(1, 20), st.booleans())
def test_each_average_of_scikit_learn_is_among_the_conventions(seed, classes, size, is_multilabel):
    generator = torch.Generator().manual_seed(seed)
    outputs = torch.randn(40, classes, generator=generator)
    labels = torch.randint(classes, (40,), generator=generator)
    said = (outputs > 0).long() if is_multilabel else outputs.argmax(1)
    truth = (torch.rand(40, classes, generator=generator) < 0.4).long() if is_multilabel else labels
    counter = Tally(Layout("yes or no" if is_multilabel else "classes"))

    for pair in zip(outputs.split(size), truth.split(size), strict=True):
        counter.add(Pair(*pair), size)

    found = {kind: Recount(counter.result()).reading(kind) for kind in ("accuracy", *REFERENCES)}
    assert found["accuracy"].whole[0] == pytest.approx((said == truth).float().mean().item())
    for kind, reference in REFERENCES.items():
        for average in "micro", "macro", "weighted":
            expected = reference(truth, said, average=average, zero_division=0)
            assert np.isclose(found[kind].whole, expected).any(), (kind, average)


def test_counts_that_were_reduced_on_the_way_give_the_same_scores(monkeypatch):
    outputs, labels = torch.randn(64, 4), torch.randint(4, (64,))

    def reading():
        counter = Tally(Layout("classes"))
        for pair in zip(outputs.split(6), labels.split(6), strict=True):
            counter.add(Pair(*pair), len(pair[0]))
        whole, _, slips = Recount(counter.result()).reading("F1")
        return np.vstack([whole, *slips["batch mean"]])

    at_once = reading()
    monkeypatch.setattr(tally, "_MOST_PENDING_VALUES", 40)

    assert np.allclose(reading(), at_once)


class Scored(Classifier):
    """A binary classifier that logs what `in_step` or, from all rows, `at_end` makes of them."""

    def __init__(self, name, in_step=None, at_end=None):
        torch.manual_seed(0)
        super().__init__(nn.Sequential(nn.Linear(8, 1)))
        self.name, self.in_step, self.at_end, self.kept = name, in_step, at_end, []

    def validation_step(self, batch, batch_idx, dataloader_idx=0):
        self.kept.append((self(batch[0])[:, 0], batch[1]))
        if self.in_step:
            self.log(self.name, float(self.in_step(*self.kept[-1])))

    def on_validation_epoch_end(self):
        if self.at_end:
            self.log(self.name, float(self.at_end(self.kept)))

    test_step, on_test_epoch_end = validation_step, on_validation_epoch_end


def f1(logits, y, cut=0.0):
    return metrics.f1_score(y, logits > cut, zero_division=0)


def joined(score):
    return lambda kept: score(*map(torch.cat, zip(*kept, strict=True)))


def rare(rows=200):
    x, _ = blobs(rows)
    return loader(x, (x[:, 1] > 1).float(), batch_size=8)


@pytest.mark.parametrize(
    ("model", "said"),
    [
        (Scored("val_f1", at_end=joined(f1)), None),
        (Scored("valF1", at_end=joined(lambda *pair: 100 * f1(*pair))), None),
        (Scored("val_f1", at_end=joined(lambda *pair: f1(*pair, cut=-0.2))), None),
        (Scored("val_acc", in_step=lambda out, y: ((out > 0) == y).float().mean()), None),
        (Scored("best_f1", in_step=f1), None),
        (Scored("val_f1", in_step=f1), "the mean of its 25 batches"),
        (Scored("val_f1", at_end=joined(lambda *pair: f1(*pair, cut=0.5))), "cut at 0.5"),
        (Scored("val_dice", at_end=joined(lambda *pair: 1 + f1(*pair))), "over 1"),
        (
            Scored(
                "val_acc", at_end=lambda kept: metrics.accuracy_score(kept[-1][1], kept[-1][0] > 0)
            ),
            "last",
        ),
    ],
)
def test_a_score_is_wrong_only_if_we_can_tell_why(model, said):
    trainer = make_trainer([nnd.EvalCheck()])

    trainer.validate(model, rare(), verbose=False)

    assert [said in finding.message for finding in alarms(trainer)] == [True] * bool(said)


def test_both_numbers_are_given_for_the_loader_at_fault_in_a_test():
    model, trainer = Scored("f1", in_step=f1), make_trainer([nnd.EvalCheck()])
    whole = loader(*rare().dataset.tensors, batch_size=200)

    logged = trainer.test(model, [whole, rare()], verbose=False)

    (finding,) = alarms(trainer)
    assert finding.where == "f1/dataloader_idx_1"
    assert finding.evidence["logged"] == pytest.approx(logged[1][finding.where])
    assert finding.evidence["recomputed"] == pytest.approx(f1(*model.kept[0]))


class Validated(Classifier):
    def __init__(self, accuracy=lambda said, y: (said == y).float().mean()):
        super().__init__(mlp(norm=False))
        self.accuracy = accuracy

    def validation_step(self, batch, batch_idx):
        logits, y = self(batch[0]), batch[1]
        self.log("val_loss", F.cross_entropy(logits, y))
        self.log("val_acc", self.accuracy(logits.argmax(1), y))


def held_out(**options):
    return loader(*blobs(200, seed=1), **options)


def test_an_accuracy_that_compares_all_pairs_is_named_though_nothing_explains_it():
    model = Validated(lambda said, y: np.mean(said.numpy()[:, None] == y.numpy()))

    assert rules(fit(model, None, [nnd.EvalCheck()], held_out())) == ["wrong-score"]
    assert rules(fit(Validated(), None, [nnd.EvalCheck()], held_out())) == []


@pytest.mark.parametrize(
    ("habit", "source"),
    [
        ("resets", None),
        ("forgets", "earlier evaluations"),
        ("shares", "training"),
        ("per-batch", None),
    ],
)
def test_a_metric_object_is_stale_only_if_its_total_is_read(habit, source):
    class Counting(Classifier):
        def training_step(self, batch, batch_idx):
            if habit in ("shares", "per-batch"):
                self.metric(self(batch[0]), batch[1])
            return super().training_step(batch, batch_idx)

        def validation_step(self, batch, batch_idx):
            self.log("each", self.metric(self(batch[0]), batch[1]))

        def on_validation_epoch_end(self):
            if habit != "per-batch":
                self.best(self.metric.compute())
                self.log("best", self.best.compute())
            if habit in ("resets", "shares"):
                self.metric.reset()

    model = Counting()
    model.metric, model.best = MulticlassAccuracy(3), MaxMetric()

    found = alarms(fit(model, None, [nnd.EvalCheck()], held_out()))

    assert [(f.where, source in f.message) for f in found] == [("metric", True)] * bool(source)


@pytest.mark.parametrize(
    ("options", "limit", "severities"),
    [
        ({"batch_size": 128, "drop_last": True}, 1.0, ["warning"]),
        ({"batch_size": 16, "drop_last": True}, 1.0, ["info"]),
        ({"batch_size": 16, "drop_last": True}, 3, []),
        ({"batch_size": 128}, 1.0, []),
    ],
)
def test_rows_that_are_never_scored(options, limit, severities):
    trainer = make_trainer([nnd.EvalCheck()], limit_val_batches=limit)

    trainer.validate(Validated(), held_out(**options), verbose=False)

    assert [finding.severity for finding in nnd.findings(trainer)] == severities


@pytest.mark.parametrize("kind", [ModelCheckpoint, EarlyStopping])
@pytest.mark.parametrize(
    ("name", "mode", "is_wrong"),
    [("val_acc", "min", True), ("val_loss", "max", True), ("val_acc", "max", False)],
)
def test_a_monitor_in_the_wrong_direction(kind, name, mode, is_wrong):
    callbacks = [nnd.EvalCheck(), kind(monitor=name, mode=mode)]

    trainer = fit(Validated(), None, callbacks, held_out(), enable_checkpointing=True, max_epochs=1)

    assert [(f.rule, f.where) for f in alarms(trainer)] == [
        ("monitor-direction", kind.__name__)
    ] * is_wrong


@pytest.mark.parametrize(("table", "found"), [([0, 1, 2], []), ([0, 2, 1], ["class-numbering"])])
def test_classes_that_validation_numbers_otherwise(table, found):
    x, y = blobs(200, seed=1)
    data = loader(x, torch.tensor(table)[y])

    assert rules(fit(Validated(), None, nnd.default_callbacks(), data, max_epochs=6)) == found
