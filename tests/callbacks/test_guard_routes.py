"""The guard's promises hold by the less usual ways through a loop."""

import copy
import math
from pathlib import Path

import lightning as L
import pytest
import torch
import torch.nn.functional as F
from lightning.pytorch.callbacks import EarlyStopping, LambdaCallback
from lightning.pytorch.loggers import TensorBoardLogger
from lightning.pytorch.plugins import MixedPrecision

import lightning_nndebug as nnd
from tests.callbacks.test_guard_traces import is_finite
from tests.support import Classifier, blobs, fit, loader, mlp, rules, scalars


def with_nan(*bad):
    x, y = blobs(128)
    x[[16 * index for index in bad]] = math.nan
    return loader(x, y)


def loss_of(net, batch):
    return F.cross_entropy(net(batch[0]), batch[1])


def clip(module):
    torch.nn.utils.clip_grad_norm_(module.parameters(), 1e-3)


def float16():
    return MixedPrecision("16-mixed", "cpu", torch.amp.GradScaler("cpu", init_scale=256))


class Logging(Classifier):
    def training_step(self, batch, batch_idx):
        loss = loss_of(self, batch)
        self.log("loss", loss, on_step=False, on_epoch=True)
        return loss

    def validation_step(self, batch, batch_idx):
        self.log("val_loss", loss_of(self, batch))


class ByHand(Logging):
    def __init__(self, every=1):
        super().__init__()
        self.automatic_optimization, self.every = False, every

    def training_step(self, batch, batch_idx):
        self.manual_backward(super().training_step(batch, batch_idx))
        if (batch_idx + 1) % self.every == 0:
            self.optimizers().step()
            self.optimizers().zero_grad()


def test_a_validation_in_mid_window_meets_no_nan_from_an_earlier_batch():
    callbacks = [EarlyStopping("val_loss", patience=99), nnd.NonFiniteGuard()]
    options = {"accumulate_grad_batches": 4, "val_check_interval": 3}

    trainer = fit(Logging(), with_nan(1), callbacks, loader(), **options)

    assert trainer.global_step == 4


def test_a_window_that_outlasts_its_epoch_stops_nothing_and_leaves_no_nan():
    model = ByHand(every=3)

    trainer = fit(model, with_nan(6), [EarlyStopping("loss"), nnd.NonFiniteGuard()])

    assert trainer.current_epoch == 2
    assert is_finite(model)


def test_a_nan_loss_that_is_left_to_the_scaler_stays_out_of_the_epochs_mean():
    callbacks = [EarlyStopping("loss"), nnd.NonFiniteGuard()]

    assert fit(Logging(), with_nan(0, 1), callbacks, plugins=[float16()]).current_epoch == 2


def test_an_average_right_after_a_manual_step_gets_no_nan():
    seen = []

    class Averaging(ByHand):
        def training_step(self, batch, batch_idx):
            super().training_step(batch, batch_idx)
            seen.append(copy.deepcopy(self.net))

    fit(Averaging(), with_nan(3), [nnd.NonFiniteGuard()], max_epochs=1)

    assert all(map(is_finite, seen))


def test_an_optimizer_that_is_built_within_the_bad_step_is_guarded():
    class Rebuilding(ByHand):
        def training_step(self, batch, batch_idx):
            if batch_idx == 3:
                self.trainer.strategy.setup_optimizers(self.trainer)
            super().training_step(batch, batch_idx)

    model = Rebuilding()
    fit(model, with_nan(3), [nnd.NonFiniteGuard()])

    assert is_finite(model)


class ClipsAfterBackward(Classifier):
    def on_after_backward(self):
        clip(self)


class ClipsInItsStep(Classifier):
    def optimizer_step(self, epoch, batch_idx, optimizer, optimizer_closure):
        optimizer_closure()
        clip(self)
        optimizer.step()


class Clipping(L.Callback):
    def on_before_optimizer_step(self, trainer, module, optimizer):
        clip(module)


@pytest.mark.parametrize(
    ("kind", "others", "is_scaled"),
    [
        (ClipsAfterBackward, [], False),
        (ClipsInItsStep, [], False),
        (Classifier, [Clipping()], False),
        (Classifier, [Clipping()], True),
    ],
)
def test_the_norm_is_the_unclipped_one_whichever_hook_clips(kind, others, is_scaled):
    def norm(model, others):
        logger, ours = TensorBoardLogger("logs"), [nnd.GradNormAggregator(), nnd.NonFiniteGuard()]
        options = {"logger": logger, "max_steps": 1, "plugins": [float16()] if is_scaled else None}
        fit(model, None, [*others, *ours], log_every_n_steps=1, **options)
        return scalars(logger.log_dir)["nndebug/grad_norm_max"][0][1]

    assert norm(kind(), others) == pytest.approx(norm(Classifier(), []))


def test_a_nan_that_is_written_after_backward_is_still_skipped():
    def spoil(trainer, module):
        if trainer.global_step == 13:
            module.net[0].bias.grad.data.fill_(math.nan)

    model = Classifier()
    trainer = fit(model, None, [nnd.NonFiniteGuard(), LambdaCallback(on_after_backward=spoil)])

    assert is_finite(model)
    assert rules(trainer) == ["non-finite"]


def watched(data, step, prepare=lambda net, optimizer: None, **options):
    net = mlp()
    optimizer = torch.optim.Adam(net.parameters())
    prepare(net, optimizer)
    with nnd.watch(net, optimizer, callbacks=[nnd.NonFiniteGuard()], **options) as watcher:
        for index, batch in enumerate(watcher.batches(data)):
            if step(watcher.loss(loss_of(net, batch)), optimizer, index):
                optimizer.step()
                optimizer.zero_grad()
    return net, watcher


def backward(loss, optimizer, index):
    loss.backward()
    return True


def ends_in_mid_window(loss, optimizer, index):
    return backward(loss, optimizer, index) and index % 3 == 2


def drops_bad_gradients(loss, optimizer, index):
    loss.backward()
    return loss.isfinite() or optimizer.zero_grad()


def squares(loss, optimizer, index):
    return backward(loss**2, optimizer, index)


@pytest.mark.parametrize(
    ("step", "bad"), [(ends_in_mid_window, 6), (drops_bad_gradients, 3), (squares, 0)]
)
def test_a_plain_loop_ends_without_nan(step, bad):
    net, watcher = watched(with_nan(bad), step)

    assert is_finite(net)
    assert [finding.severity for finding in watcher.findings] == ["warning"]


def test_a_plain_loop_is_guarded_though_its_folder_cannot_be_made(monkeypatch, capsys):
    monkeypatch.delenv("NNDEBUG_RAISE_INTERNAL_ERRORS", raising=False)
    Path("file").touch()

    net, _ = watched(with_nan(3), backward, log_dir="file/logs")

    assert is_finite(net)
    assert "file/logs" in capsys.readouterr().out


@pytest.mark.parametrize("repairs", [True, False])
def test_gradients_are_judged_after_the_optimizers_own_hook(repairs):
    def prepare(net, optimizer):
        def hook(*_):
            if repairs:
                net[0].bias.grad.nan_to_num_(0.0)

        net[0].bias.register_hook(lambda gradient: gradient * math.nan)
        optimizer.register_step_pre_hook(hook)

    net, watcher = watched(with_nan(), backward, prepare)

    assert is_finite(net)
    assert watcher.skipped is not repairs


@pytest.mark.parametrize("steps", [True, False])
def test_the_guard_names_weights_that_an_optimizer_unknown_to_it_trains(steps, capsys):
    class Hiding(ByHand):
        def configure_optimizers(self):
            self.hidden = torch.optim.SGD(self.net[4].parameters(), 0.1 if steps else 0.0)
            return torch.optim.Adam(self.net[:4].parameters())

        def on_before_optimizer_step(self, optimizer):
            self.hidden.step()

    fit(Hiding(), None, [nnd.NonFiniteGuard()], max_steps=2)

    assert ("cannot guard net.4.weight" in capsys.readouterr().out) is steps
