"""Weights that should stay, follow or be stored."""

import copy

import lightning as L
import pytest
import torch
import torch.nn.functional as F
from torch import nn

import lightning_nndebug as nnd
from tests.checks.test_scores import held_out
from tests.support import Classifier, alarms, blobs, fit, loader, mlp, rules


def found(model, data=None, **options):
    trainer = fit(model, data, [nnd.CheckpointCheck()], **options)
    return [(finding.rule, finding.where) for finding in alarms(trainer)]


@pytest.mark.parametrize(
    ("is_eval", "expected"), [(False, [("frozen-statistics", "net.0.1")]), (True, [])]
)
def test_a_frozen_backbone_in_train_mode(is_eval, expected):
    backbone = mlp()[:3].requires_grad_(False).train(not is_eval)

    assert found(Classifier(nn.Sequential(backbone, nn.Linear(32, 3)))) == expected


class Averaged(Classifier):
    def __init__(self, copies_buffers, mode):
        super().__init__()
        self.ema = copy.deepcopy(self.net).requires_grad_(False).train(mode == "train")
        self.copies_buffers = copies_buffers

    def training_step(self, batch, batch_idx):
        self.ema(batch[0])
        return super().training_step(batch, batch_idx)

    def on_train_batch_end(self, *args):
        for own, trained in zip(self.ema.parameters(), self.net.parameters(), strict=True):
            own.lerp_(trained.detach(), 0.1)
        for own, trained in zip(self.ema.buffers(), self.net.buffers(), strict=True):
            own.copy_(trained if self.copies_buffers else own)

    def validation_step(self, batch, batch_idx):
        self.ema(batch[0])


@pytest.mark.parametrize(
    ("copies_buffers", "mode", "expected"),
    [(False, "eval", [("copy-out-of-step", "ema")]), (True, "eval", []), (False, "train", [])],
)
def test_an_average_without_the_statistics_but_not_a_momentum_teacher(
    copies_buffers, mode, expected
):
    assert found(Averaged(copies_buffers, mode), val=held_out()) == expected


@pytest.mark.parametrize(
    ("syncs", "given", "expected"),
    [(False, 2, [("copy-out-of-step", "target")]), (True, 2, []), (False, 0, [])],
)
def test_a_target_network_that_never_follows_but_not_a_fixed_teacher(syncs, given, expected):
    class Bootstrapped(Classifier):
        def training_step(self, batch, batch_idx):
            if syncs and batch_idx == 0:
                self.target.load_state_dict(self.net.state_dict())
            return F.mse_loss(self(batch[0]).amax(1), batch[1] + self.target(batch[given]).amax(1))

    model = Bootstrapped(mlp(norm=False))
    model.target = copy.deepcopy(model.net).requires_grad_(False)
    x, y = blobs()

    assert found(model, loader(x, y.float(), x.flip(0)), max_steps=200) == expected


@pytest.mark.parametrize(
    ("freeze", "where"),
    [
        (lambda layer: setattr(layer, "requires_grad", False), "net.0"),
        (lambda layer: setattr(layer.weight, "require_grad", False), "net.0.weight"),
        (lambda layer: setattr(layer.requires_grad_(False), "requires_grad", False), None),
    ],
)
def test_a_flag_that_torch_does_not_read(freeze, where):
    model = Classifier()
    freeze(model.net[0])

    assert found(model, max_steps=2) == [("freeze-without-effect", where)] * bool(where)


class Resumable(Classifier):
    strict_loading = False

    def __init__(self, mistake=None):
        super().__init__()
        self.mistake = mistake

    def configure_optimizers(self):
        optimizer = super().configure_optimizers()
        return [optimizer], [torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.9)]

    def state_dict(self, *args, **kwargs):
        state = super().state_dict(*args, **kwargs)
        is_kept = lambda name: self.mistake != "unsaved" or "net.4" not in name  # noqa: E731
        return {name: value for name, value in state.items() if is_kept(name)}

    def on_load_checkpoint(self, checkpoint):
        if self.mistake == "weights":
            del checkpoint["state_dict"]["net.0.weight"]
        elif self.mistake == "moments":
            checkpoint["optimizer_states"][0]["state"] = {}
        elif self.mistake == "schedule":
            checkpoint["lr_schedulers"] = []


def test_a_checkpoint_that_lacks_trained_tensors():
    assert found(Resumable("unsaved"), enable_checkpointing=True) == [("lost-state", "net.4")]
    assert found(Resumable(), enable_checkpointing=True) == []


@pytest.mark.parametrize(
    ("mistake", "said"),
    [
        (None, None),
        ("weights", "net.0.weight"),
        ("moments", "Adam has lost"),
        ("schedule", "ExponentialLR"),
    ],
)
def test_a_resume_that_loses_something(mistake, said):
    first = fit(Resumable(), None, [nnd.CheckpointCheck()], enable_checkpointing=True)
    path = first.checkpoint_callback.best_model_path

    trainer = fit(Resumable(mistake), None, [nnd.CheckpointCheck()], ckpt_path=path, max_epochs=3)

    assert [said in finding.message for finding in alarms(trainer)] == [True] * bool(said)


@pytest.mark.parametrize(("is_own", "expected"), [(True, ["loss-constant"]), (False, [])])
def test_a_reference_that_is_the_trained_model(is_own, expected):
    class Preferring(Classifier):
        def training_step(self, batch, batch_idx):
            with torch.no_grad():
                anchor = (self.net if is_own else self.reference)(batch[0])
            gains = self(batch[0]) - anchor
            return -F.logsigmoid(gains[:, 0] - gains[:, 1]).mean()

    model = Preferring(mlp(norm=False, dropout=0.0))
    model.reference = copy.deepcopy(model.net).requires_grad_(False)

    assert rules(fit(model, None, [nnd.LossCheck()], max_steps=25)) == expected


@pytest.mark.parametrize(
    ("name", "take", "is_live"),
    [
        ("best_state", lambda net: net.state_dict(), True),
        ("ema", lambda net: [p.data for p in net.parameters()], True),
        ("target_net", lambda net: net, True),
        ("best_state", lambda net: copy.deepcopy(net.state_dict()), False),
        ("backbone", lambda net: net, False),
    ],
)
def test_a_snapshot_that_is_the_live_model(name, take, is_live):
    model = Classifier()
    setattr(model, name, take(model.net))

    found = alarms(fit(model, None, [nnd.CheckpointCheck()], max_steps=10))

    assert [(f.rule, f.where) for f in found] == [("copy-is-live", name)] * is_live


@pytest.mark.parametrize(("start", "expected"), [(0.0, ["Keeper.best_loss"]), (torch.inf, [])])
def test_a_best_score_that_nothing_beats(start, expected):
    class Keeper(L.Callback):
        def __init__(self):
            self.best_loss, self.best_epoch, self.best_spare = start, 0, 0.0

        def on_validation_end(self, trainer, module):
            self.best_loss = min(self.best_loss, trainer.callback_metrics["loss"].item())

    class Validated(Classifier):
        validation_step = Classifier.training_step

    trainer = fit(Validated(), None, [nnd.CheckpointCheck(), Keeper()], loader(), max_epochs=3)

    assert [finding.where for finding in alarms(trainer)] == expected


@pytest.mark.parametrize(("renumbers", "expected"), [(1, ["lost-state"]), (0, [])])
def test_a_loss_that_jumps_on_resuming(renumbers, expected):
    fit(Classifier(), None, [nnd.CheckpointCheck()], max_epochs=3).save_checkpoint("last.ckpt")
    x, y = blobs()
    data = loader(x, (y + renumbers) % 3)

    trainer = fit(Classifier(), data, [nnd.CheckpointCheck()], ckpt_path="last.ckpt", max_epochs=4)

    assert [finding.rule for finding in alarms(trainer)] == expected
