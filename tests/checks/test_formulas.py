"""Logged values that are tried in a replay, that stay stuck, and evaluations that go wrong."""

import copy
from math import nan

import pytest
import torch
import torch.nn.functional as F
from lightning.pytorch.callbacks import EarlyStopping
from sklearn import metrics
from torch import nn
from torch.utils.data import BatchSampler, DataLoader, TensorDataset

import lightning_nndebug as nnd
from tests.support import Classifier, alarms, blobs, fit, loader, make_trainer, mlp, rules


class Logging(Classifier):
    """Logs what `in_step` makes of a batch, and what `at_end` makes of the list of all."""

    def __init__(self, in_step=None, at_end=None, net=None, loss=F.cross_entropy, clears=True):
        super().__init__(net or mlp(norm=False))
        self.in_step, self.at_end, self.loss, self.clears = in_step, at_end, loss, clears
        self.kept = []

    def training_step(self, batch, batch_idx):
        return self.loss(self(batch[0]), batch[1])

    def validation_step(self, batch, batch_idx):
        out = self(batch[0])
        self.kept.append((out, batch[1]))
        self.log("val_loss", self.loss(out, batch[1]))
        for name, value in self.in_step(out, *batch) if self.in_step else ():
            self.log(name, value)

    def on_validation_epoch_end(self):
        if self.at_end:
            self.log_dict(self.at_end(*map(torch.cat, zip(*self.kept, strict=True))))
        if self.clears:
            self.kept.clear()

    test_step, on_test_epoch_end = validation_step, on_validation_epoch_end


def validated(model, data=None):
    trainer = make_trainer([nnd.EvalCheck()])
    trainer.validate(model, data or loader(*blobs(200, seed=1)), verbose=False)
    return alarms(trainer)


def hits(out, y):
    return (out.argmax(1) == y).float()


ACCURACIES = [
    (lambda out, x, y: hits(out, y).mean(), None),
    (lambda out, x, y: hits(out, y).mean().item(), None),
    (lambda out, x, y: 100 * hits(out, y).mean().item(), None),
    (lambda out, x, y: 100 * (out.argmax(1) == y).sum().item() / len(y), None),
    (lambda out, x, y: 1 - (out.argmax(1) != y).sum().item() / len(y), None),
    (lambda out, x, y: hits(out, y).sum() / out.numel(), "0.333 for perfect predictions"),
    (lambda out, x, y: (out.argmax(1) == y).sum().item() / 256, "0.0625 for perfect predictions"),
    (lambda out, x, y: hits(out, y)[-1], "the last row"),
    (lambda out, x, y: hits(out, y).sum() // len(y), "as soon as one row is wrong"),
    (lambda out, x, y: (x[:, :3].argmax(1) == y).float().mean(), "does not depend"),
]


@pytest.mark.parametrize(("value", "said"), ACCURACIES)
def test_the_formula_of_an_accuracy(value, said):
    torch.manual_seed(0)
    found = validated(Logging(lambda *given: [("val_acc", value(*given))]))

    assert [said in finding.message for finding in found[:1]] == [True] * bool(said)


@pytest.mark.parametrize("on_epoch", [False, True])
@pytest.mark.parametrize(("value", "said"), ACCURACIES)
def test_the_formula_of_an_accuracy_that_training_logs(value, said, on_epoch):
    class Training(Logging):
        def training_step(self, batch, batch_idx):
            out = self(batch[0])
            self.log("train/acc", value(out, *batch), on_step=not on_epoch, on_epoch=on_epoch)
            loss = F.cross_entropy(out, batch[1])
            self.log("train/loss", loss.item())
            return loss

    torch.manual_seed(0)
    trainer = make_trainer([nnd.EvalCheck()], max_steps=2)
    trainer.fit(Training(), loader(*blobs()), loader(*blobs(seed=1)))

    found = [(finding.where, said in finding.message) for finding in alarms(trainer)]
    assert found == [("train/acc", True)] * bool(said)


def mixup(model, x, y):
    out = model(0.6 * x + 0.4 * x.flip(0))
    model.log("train_acc", (0.6 * hits(out, y) + 0.4 * hits(out, y.flip(0))).mean())
    return 0.6 * F.cross_entropy(out, y) + 0.4 * F.cross_entropy(out, y.flip(0))


def moving_average(model, x, y):
    model.shown = 0.9 * getattr(model, "shown", 0.0) + 0.1 * hits(out := model(x), y).mean()
    model.log("train_acc", model.shown)
    return F.cross_entropy(out, y)


def summed_shares(model, x, y):
    share = hits(out := model(x), y).sum() / 256
    model.log("train_acc", share, on_step=False, on_epoch=True, reduce_fx="sum")
    return F.cross_entropy(out, y)


@pytest.mark.parametrize("step", [mixup, moving_average, summed_shares])
def test_sound_training_accuracies_that_are_not_1_for_perfect_predictions(step):
    class Training(Logging):
        def training_step(self, batch, batch_idx):
            return step(self, *batch)

    trainer = make_trainer([nnd.EvalCheck()], max_steps=2)
    trainer.fit(Training(), loader(*blobs()), loader(*blobs(seed=1)))

    assert alarms(trainer) == []


def test_a_step_that_runs_the_model_again_for_its_score_gets_a_second_opinion():
    torch.manual_seed(0)
    model = Logging(at_end=lambda out, y: {"acc": hits(out, y).mean() / 7 + 0.8})
    model.in_step = lambda out, x, y: [("spread", model(x).std())]

    assert [finding.rule for finding in validated(model)] == ["wrong-score"]


def smoothed(out, y):
    shown = 0.0
    for part in hits(out, y).split(16):
        shown = 0.9 * shown + 0.1 * part.mean()
    return shown


@pytest.mark.parametrize(
    ("at_end", "said"),
    [
        (lambda out, y: {"acc": smoothed(out, y)}, "a moving average of its 13 batches"),
        (lambda out, y: {"acc": hits(out, y)[:192].mean()}, "only some of its 13 batches"),
        (lambda out, y: {"acc": hits(out, y).mean(), "f1": hits(out, y).mean()}, None),
        (lambda out, y: {"acc": hits(out, y).mean(), "entropy": hits(out, y).mean()}, "exactly"),
        (lambda out, y: {"psnr": out.std(), "ssim": out.std()}, "different measures"),
        (lambda out, y: {"aux_mse": out.std(), "aux_mae": out.std()}, None),
        (lambda out, y: {"aux_mse": out.std(), "aux_loss": out.std()}, None),
        (
            lambda out, y: {"loss": sum(map(F.cross_entropy, out.split(16), y.split(16)))},
            "the sum of its 13 batches' means",
        ),
        (lambda out, y: {"aux_mse": 0.0, "aux_mae": 0.0}, None),
    ],
)
def test_values_that_are_put_together_at_the_end(at_end, said):
    torch.manual_seed(0)

    assert [said in f.message for f in validated(Logging(at_end=at_end))] == [True] * bool(said)


@pytest.mark.parametrize(("names", "count"), [(("mae", "mae"), 1), (("mae", "other_mae"), 0)])
def test_one_name_for_the_errors_of_two_targets(names, count):
    def both(out, x, y, other):
        return zip(names, ((out - y).abs().mean(), (out - other).abs().mean()), strict=True)

    model = Logging(both, loss=F.mse_loss)

    assert len(validated(model, loader(blobs()[0], *torch.randn(2, 256, 3)))) == count


def regression():
    x = blobs(200, seed=1)[0]
    return loader(x, 2 + x[:, :1] * torch.linspace(0, 3, 200)[:, None] ** 3)


@pytest.mark.parametrize(
    ("in_step", "at_end", "said"),
    [
        (None, lambda out, y: {"rmse": metrics.root_mean_squared_error(y, out)}, None),
        (None, lambda out, y: {"rmse": 7 * metrics.root_mean_squared_error(y, out)}, None),
        (None, lambda out, y: {"r2": metrics.r2_score(y, out)}, None),
        (None, lambda out, y: {"mape": metrics.mean_absolute_percentage_error(y, out)}, None),
        (None, lambda out, y: {"r2": metrics.r2_score(out, y)}, "exchanged"),
        (None, lambda out, y: {"rmse": metrics.mean_squared_error(y, out)}, "That is the MSE"),
        (None, lambda out, y: {"mae": (out - y).abs().sum() / (13 * 16)}, "another count"),
        (lambda out, x, y: [("rmse", F.mse_loss(out, y).sqrt())], None, "mean of its 13 batches"),
    ],
)
def test_errors_of_a_regression(in_step, at_end, said):
    torch.manual_seed(0)
    model = Logging(in_step, at_end, nn.Sequential(nn.Linear(8, 1)), F.mse_loss)

    assert [said in f.message for f in validated(model, regression())] == [True] * bool(said)


@pytest.mark.parametrize(
    ("name", "value", "said"),
    [
        ("psnr", lambda error: 10 * (4 / error.square().mean()).log10(), None),
        ("psnr", lambda error: (20 * (255 / error.square().mean(1).sqrt()).log10()).mean(), None),
        ("psnr", lambda error: -10 * error.abs().mean().log10(), "falls by 3.0 dB"),
        ("psnr", lambda error: -20 * error.square().mean().log10(), "falls by 12.0 dB"),
        ("mae", lambda error: 37 * error.abs().mean(), None),
        ("mae", lambda error: (37 * error).square().mean(), "grows 4 times"),
        ("mse", lambda error: (37 * error).abs().mean(), "grows 2 times"),
    ],
)
def test_the_power_of_an_error_in_any_unit(name, value, said):
    torch.manual_seed(0)
    net = nn.Sequential(nn.Linear(8, 1))
    model = Logging(lambda out, x, y: [(name, value(out - y))], None, net, F.mse_loss)

    assert [said in f.message for f in validated(model, regression())] == [True] * bool(said)


@pytest.mark.parametrize(
    ("scores", "said"),
    [
        (lambda out: out.softmax(1), None),
        (lambda out: F.one_hot(out.argmax(1), 3), "hard decisions"),
    ],
)
def test_an_area_under_the_curve(scores, said):
    def area(out, y):
        return {"val_auc": metrics.roc_auc_score(y, scores(out), multi_class="ovr")}

    assert [said in f.message for f in validated(Logging(at_end=area))] == [True] * bool(said)


@pytest.mark.parametrize(("mean", "count"), [(True, 1), (False, 0)])
def test_a_perplexity_over_a_large_vocabulary(mean, count):
    def perplexity(out, y):
        each = F.cross_entropy(out, y, reduction="none")
        return {"ppl": each.view(-1, 4).mean(1).exp().mean() if mean else each.mean().exp()}

    torch.manual_seed(0)
    model = Logging(at_end=perplexity, net=nn.Sequential(nn.Linear(8, 2000)))
    data = loader(5 * torch.randn(40, 8), torch.randint(2000, (40,)), batch_size=4)

    assert len(validated(model, data)) == count


def fitted(model, data=None, callbacks=(), **options):
    return fit(model, data, [nnd.EvalCheck(), *callbacks], loader(*blobs(96, seed=1)), **options)


@pytest.mark.parametrize("clears", [False, True])
def test_outputs_that_pile_up_from_one_validation_to_the_next(clears):
    model = Logging(at_end=lambda out, y: {"val_acc": hits(out, y).mean()}, clears=clears)

    said = ["all evaluations so far" in finding.message for finding in alarms(fitted(model))]

    assert said == [True] * (not clears)


def test_a_loss_that_is_added_up_by_hand_and_divided_by_another_count():
    class ByHand(Classifier):
        def on_validation_epoch_start(self):
            self.total = 0.0

        def validation_step(self, batch, batch_idx):
            self.total += F.cross_entropy(self(batch[0]), batch[1]).item()

        def on_validation_epoch_end(self):
            self.log("val_loss", self.total / 17)

    assert rules(fitted(ByHand(), max_epochs=2)) == ["wrong-score"]


@pytest.mark.parametrize(
    ("name", "value", "is_stuck"),
    [("ndcg", nan, True), ("val_map", 0.0, True), ("val_map", 0.4, False), ("iou_car", nan, False)],
)
def test_a_score_that_is_nan_or_stays_at_its_worst(name, value, is_stuck):
    trainer = fitted(Logging(at_end=lambda out, y: {name: value}), max_epochs=4)

    assert rules(trainer) == ["score-stuck"] * is_stuck


@pytest.mark.parametrize("extra", [1, 0])
def test_a_sampler_that_overstates_its_length_keeps_validation_from_running(extra):
    class Overstating(BatchSampler):
        def __len__(self):
            return super().__len__() + extra

    data = DataLoader(TensorDataset(*blobs(64)), batch_sampler=Overstating(range(64), 16, False))

    assert rules(fitted(Logging(), data, max_epochs=3)) == ["validation-skipped"] * extra


class Centring(nn.Module):
    def __init__(self, always):
        super().__init__()
        self.always = always
        self.register_buffer("centre", torch.zeros(8))

    def forward(self, x):
        if self.training or self.always:
            self.centre.lerp_(x.mean(0), 0.1)
        return x - self.centre


@pytest.mark.parametrize("always", [True, False])
def test_a_buffer_that_learns_in_evaluation(always):
    found = validated(Logging(net=nn.Sequential(Centring(always), nn.Linear(8, 3))))

    assert [(f.rule, f.where) for f in found] == [("evaluation-writes", "net.0")] * always


@pytest.mark.parametrize(("adapted", "count"), [(lambda layer: layer, 1), (copy.deepcopy, 0)])
def test_weights_that_an_evaluation_adapts(adapted, count):
    model = Logging(lambda out, x, y: [("shift", adapted(model.net[0]).bias.add_(0.1).mean())])

    assert [finding.where for finding in validated(model)] == ["net.0.bias"] * count


@pytest.mark.parametrize(
    ("rows", "chooses", "expected"),
    [
        (blobs(96, seed=2), True, []),
        (blobs(256), False, [("warning", "training rows")]),
        (blobs(96, seed=1), True, [("warning", "EarlyStopping chose by val_loss")]),
        (blobs(96, seed=1), False, [("info", "the validation's")]),
        ((255 * blobs(96, seed=2)[0], blobs(96, seed=2)[1]), False, [("warning", "in the fit")]),
    ],
)
def test_a_test_split_is_held_against_the_fit(rows, chooses, expected):
    model = Logging()
    trainer = fitted(model, None, [EarlyStopping("val_loss")] * chooses, max_epochs=1)

    trainer.test(model, loader(*rows), verbose=False)

    found = nnd.findings(trainer)
    assert [f.severity for f in found] == [severity for severity, _ in expected]
    assert all(said in f.message for f, (_, said) in zip(found, expected, strict=True))


def test_dropout_that_is_active_in_a_test():
    class Forgetful(Logging):
        def on_test_start(self):
            self.train()

    trainer = make_trainer([nnd.EvalCheck()])

    trainer.test(Forgetful(), loader(), verbose=False)

    assert [(f.rule, f.where) for f in alarms(trainer)] == [("eval-mode", "net.3")]


def test_a_small_macro_average_that_is_taken_batch_by_batch():
    def by_batch(out, x, y):
        return [("val_f1", metrics.f1_score(y, out.argmax(1), average="macro"))]

    torch.manual_seed(0)
    rows = torch.randn(400, 8), torch.randint(60, (400,))
    model = Logging(by_batch, net=nn.Linear(8, 60))

    (found,) = validated(model, loader(*rows, batch_size=8))

    assert found.rule == "wrong-score"
    assert abs(found.evidence["logged"] - found.evidence["recomputed"]) < 0.02
