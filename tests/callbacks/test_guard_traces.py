"""A bad batch leaves no NaN in buffers, in averaged models or in what callbacks decide by."""

import copy
import math
import weakref

import lightning as L
import numpy as np
import pytest
import torch
from lightning.pytorch.callbacks import EarlyStopping, ModelCheckpoint, StochasticWeightAveraging
from lightning.pytorch.loggers import TensorBoardLogger
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode
from torchmetrics import CatMetric, MeanSquaredError

import lightning_nndebug as nnd
from lightning_nndebug.core.undo import buffers, window
from tests.callbacks.test_guards import TwoPlayers, Weighted, weighted
from tests.integrations import test_watch as plain
from tests.support import (
    Classifier,
    alarms,
    assert_identical,
    blobs,
    fit,
    loader,
    mlp,
    rules,
    scalars,
    training_state,
)


def with_nan(batches, *bad):
    x, y, weight = weighted(batches)
    x[[16 * index for index in bad]] = math.nan
    return loader(x, y, weight)


def without(batches, *bad):
    return loader(*weighted(batches, without=bad))


def is_finite(module):
    return all(tensor.isfinite().all() for tensor in module.state_dict().values())


class Averaging(L.Callback):
    """Averages after every batch, buffers included."""

    def on_train_start(self, trainer, module):
        self.average = copy.deepcopy(module.net)

    def on_train_batch_end(self, trainer, module, *args):
        for ours, theirs in zip(self.average.buffers(), module.net.buffers(), strict=True):
            ours.copy_(0.9 * ours + 0.1 * theirs)


@pytest.mark.parametrize(
    ("kind", "options"),
    [(Weighted, {}), (Weighted, {"accumulate_grad_batches": 3}), (TwoPlayers, {})],
)
def test_an_average_that_comes_before_the_guard_gets_no_nan(kind, options):
    averaging = Averaging()

    fit(kind(), with_nan(6, 3), [averaging, nnd.NonFiniteGuard()], **options)

    assert is_finite(averaging.average)


def test_the_last_pass_of_swa_leaves_out_the_bad_batch():
    def run(data, callbacks):
        swa = StochasticWeightAveraging(0.01, 1)
        return fit(Weighted(), data, [swa, *callbacks]).lightning_module.state_dict()

    found = run(with_nan(6, 3), [nnd.NonFiniteGuard()])

    assert_identical(dict(found), dict(run(without(6, 3), [])))


def test_a_batch_that_the_module_drops_itself_leaves_no_nan_in_batchnorm():
    class Dropping(Weighted):
        def training_step(self, batch, batch_idx):
            loss = super().training_step(batch, batch_idx)
            return loss if loss.isfinite() else None

    trainer = fit(Dropping(), with_nan(6, 3), [nnd.NonFiniteGuard()])

    assert_identical(training_state(trainer), training_state(fit(Dropping(), without(6, 3))))
    assert "net.1.running_mean" in alarms(trainer)[0].message


def test_a_batch_that_a_plain_loop_drops_itself_leaves_no_nan_in_batchnorm():
    model, optimizer = plain.make()
    with nnd.watch(model, optimizer, callbacks=nnd.NonFiniteGuard()) as watcher:
        for batch in watcher.batches(plain.batches(5, spoil=[2])):
            if (loss := watcher.loss(plain.loss_of(model, batch))).isfinite():
                loss.backward()
                optimizer.step()
                optimizer.zero_grad()

    assert is_finite(model)
    assert rules(watcher) == ["non-finite"]


class Centred(Weighted):
    """Keeps a mean of its inputs from batch 12 on, in the way that ``update`` says."""

    def __init__(self, update, size, start=12):
        super().__init__()
        self.update, self.start = update, start
        self.register_buffer("centre", None if size is None else torch.zeros(size))

    def training_step(self, batch, batch_idx):
        if batch_idx >= self.start:
            self.update(self, batch[0].mean())
        return super().training_step(batch, batch_idx)


def in_place(module, value):
    module.centre.lerp_(value, 0.1)


def through_data(module, value):
    module.centre.data.lerp_(value, 0.1)


def replaced(module, value):
    module.centre = module.centre.lerp(value, 0.1)


def made_once(module, value):
    module.centre = value if module.centre is None else module.centre


def registered_once(module, value):
    if not hasattr(module, "first"):
        module.register_buffer("first", value)


@pytest.mark.parametrize(
    ("update", "size"),
    [
        *((update, size) for update in (in_place, through_data, replaced) for size in (3, 2**17)),
        (made_once, None),
        (registered_once, 3),
    ],
)
def test_a_buffer_is_put_back_also_if_the_bad_batch_is_the_first_to_change_it(update, size):
    trainer = fit(Centred(update, size), with_nan(16, 12, 15), [nnd.NonFiniteGuard()], max_epochs=1)

    expected = fit(Centred(update, size), without(16, 12, 15), max_epochs=1)
    assert_identical(training_state(trainer), training_state(expected))


def test_a_buffer_that_is_updated_after_the_batch_gets_no_nan():
    class Afterwards(Centred):
        def on_train_batch_end(self, outputs, batch, batch_idx):
            in_place(self, outputs["loss"])

    trainer = fit(Afterwards(None, 3, math.inf), with_nan(4, 1, 3), [nnd.NonFiniteGuard()])

    assert is_finite(trainer.lightning_module)


def test_expanded_lazy_and_inference_buffers_survive_a_skip():
    def run(data, callbacks):
        model = Weighted()
        model.net[1] = nn.LazyBatchNorm1d()
        model.register_buffer("positions", torch.arange(8).expand(4, -1))
        model.register_buffer("missing", torch.full((2**17,), math.nan), persistent=False)
        with torch.inference_mode():
            model.register_buffer("table", torch.ones(3))
            model.register_buffer("large_table", torch.ones(2**17))
        return fit(model, data, callbacks, max_epochs=1)

    trainer = run(with_nan(4, 0, 2), [nnd.NonFiniteGuard()])

    assert_identical(training_state(trainer), training_state(run(without(4, 0, 2), [])))
    assert "the weights are intact" in alarms(trainer)[0].message


class LargestResult(TorchDispatchMode):
    """Of the operations that make a new tensor."""

    largest = 0

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result = func(*args, **(kwargs or {}))
        if isinstance(result, torch.Tensor) and not (func.is_view or func._schema.is_mutable):
            self.largest = max(self.largest, result.numel())
        return result


def test_a_huge_buffer_is_copied_only_once_it_changes(monkeypatch):
    monkeypatch.setattr(buffers, "_ONCE_BYTES", 2**18)
    unchanged, changing = Centred(in_place, 2**17, math.inf), Centred(in_place, 2**17, 2)

    with LargestResult() as results:
        fit(unchanged, without(4), [nnd.NonFiniteGuard()])
    fit(changing, with_nan(5, 3), [nnd.NonFiniteGuard()], max_epochs=1)

    assert results.largest < 2**17
    assert is_finite(changing)


@pytest.mark.parametrize("is_frozen_weight", [False, True])
def test_a_nan_that_cannot_be_put_back_is_an_error_and_not_called_intact(
    is_frozen_weight, monkeypatch
):
    monkeypatch.setattr(buffers, "_ONCE_BYTES", 2**18)
    model = Centred(in_place, 2**17, start=2)
    if is_frozen_weight:
        model.centre = nn.Parameter(torch.zeros(3), requires_grad=False)

    (finding,) = alarms(fit(model, with_nan(4, 2), [nnd.NonFiniteGuard()], max_epochs=1))

    assert finding.severity == "error"
    assert "NaN is left in centre" in finding.message and "intact" not in finding.message


class Logging(Weighted):
    """Logs its loss in every way, and notes what callbacks would read after each epoch."""

    def __init__(self):
        super().__init__()
        self.error, self.history, self.seen = MeanSquaredError(), CatMetric("disable"), []

    def training_step(self, batch, batch_idx):
        loss = super().training_step(batch, batch_idx)
        self.log("last", loss)
        self.log("both", loss, on_epoch=True)
        self.log("batches", 1.0, on_step=False, on_epoch=True, reduce_fx="sum")
        for reduction in "mean", "sum", "max":
            self.log(reduction, loss, on_step=False, on_epoch=True, reduce_fx=reduction)
        self.error.update(loss.detach(), torch.zeros(()))
        self.history.update(loss.detach())
        self.log("error", self.error, on_step=False, on_epoch=True)
        return loss

    def on_train_batch_end(self, outputs, batch, batch_idx):
        self.log("afterwards", outputs["loss"], on_step=False, on_epoch=True)

    def on_train_epoch_end(self):
        values = {name: float(value) for name, value in self.trainer.callback_metrics.items()}
        self.seen.append({**values, "history": self.history.compute().tolist()})


@pytest.mark.parametrize(("bad", "window"), [([0], 1), ([5], 1), ([2, 3], 2)])
def test_logged_totals_are_those_of_the_run_without_the_bad_window(bad, window):
    found, expected = Logging(), Logging()

    fit(found, with_nan(6, bad[0]), [nnd.NonFiniteGuard()], accumulate_grad_batches=window)
    fit(expected, without(6, *bad), accumulate_grad_batches=window)

    assert [values.pop("batches") for values in found.seen] == [6, 6]
    assert found.seen == [{k: v for k, v in e.items() if k != "batches"} for e in expected.seen]


def test_early_stopping_checkpoints_and_a_plateau_scheduler_go_by_the_sound_steps():
    class Plateau(Logging):
        def configure_optimizers(self):
            optimizer = super().configure_optimizers()
            scheduler = torch.optim.lr_scheduler.ReduceLROnPlateau(optimizer, patience=0)
            return {"optimizer": optimizer, "lr_scheduler": scheduler, "monitor": "mean"}

    best = ModelCheckpoint(monitor="both_epoch")
    callbacks = [EarlyStopping("mean"), EarlyStopping("last"), best, nnd.NonFiniteGuard()]
    options = {"logger": TensorBoardLogger("logs"), "log_every_n_steps": 1, "max_epochs": 3}

    trainer = fit(Plateau(), with_nan(4, 3), callbacks, enable_checkpointing=True, **options)

    assert (trainer.current_epoch, trainer.optimizers[0].param_groups[0]["lr"]) == (3, 0.01)
    assert "epoch=2" in best.best_model_path
    assert [step for step, value in scalars("logs")["last"] if math.isnan(value)] == [3, 7, 11]


@pytest.mark.parametrize("wrap", [np.ones, torch.ones])
def test_a_window_lets_go_of_batches_by_their_bytes(wrap, monkeypatch):
    class Watching(Classifier):
        def training_step(self, batch, batch_idx):
            alive.append(sum(array.nbytes for held in arrays if (array := held()) is not None))
            return super().training_step(batch["pair"], batch_idx)

    def batches():
        for index in range(24):
            array = wrap(1 if index == 0 else 2**14)
            arrays.append(weakref.ref(array))
            yield {"pair": blobs(4), "raw": [array]}

    monkeypatch.setattr(window, "_MOST_BYTES", 2**18)
    arrays, alive = [], []

    fit(Watching(mlp()), batches(), [nnd.NonFiniteGuard()], max_steps=1, accumulate_grad_batches=24)

    assert 2**17 <= max(alive) <= 2**19
