import random
import threading
from dataclasses import dataclass
from types import SimpleNamespace

import lightning as L
import numpy as np
import psutil
import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader, Dataset, IterableDataset

import lightning_nndebug as nnd
from lightning_nndebug.checks.preflight import doubt
from tests.support import (
    Classifier,
    assert_identical,
    blobs,
    fit,
    loader,
    mlp,
    random_state,
    rules,
    suite_in_full,
    training_state,
    whole_summary,
)


def preflight(model, data=None, **options):
    return nnd.OverfitBatchSanity(on_failure="warn").run(model, data or loader(), **options)


class Detached(Classifier):
    def forward(self, x):
        return self.net[1:](self.net[0](x).detach())


class LeftOut(Classifier):
    def configure_optimizers(self):
        return torch.optim.Adam(self.net[1:].parameters(), self.lr)


class Blind(Classifier):
    def forward(self, x):
        return self.net(torch.ones_like(x))


class Smoothed(Classifier):
    def training_step(self, batch, batch_idx):
        return F.cross_entropy(self(batch[0]), batch[1], label_smoothing=0.5)


class WarmedUp(Classifier):
    def configure_optimizers(self):
        optimizer = torch.optim.AdamW(self.parameters(), self.lr, weight_decay=50.0)
        ramp = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: step / 1e6)
        return [optimizer], [{"scheduler": ramp, "interval": "step"}]


def test_a_healthy_model_passes_early_with_its_curve_and_baseline():
    model = Classifier(mlp(norm=False, dropout=0.0))
    x, y = (column[:16] for column in blobs())

    result = preflight(model)

    assert (result.passed, result.findings, result.not_checked) == (True, [], {})
    assert result.curve[0] == pytest.approx(F.cross_entropy(model(x), y).item())
    assert result.curve[-1] < 0.1 <= min(result.curve[:-1])
    assert result.accuracy == 1
    assert result.majority_accuracy == y.bincount().max().item() / 16


@pytest.mark.parametrize(
    "model",
    [
        pytest.param(lambda: Classifier(lr=1e-6), id="fine-tuning-rate"),
        pytest.param(lambda: Classifier(mlp(dropout=0.95)), id="heavy-dropout"),
        pytest.param(Smoothed, id="loss-floor"),
        pytest.param(WarmedUp, id="schedule-and-decay"),
    ],
)
def test_what_only_slows_memorising_is_no_failure(model):
    assert nnd.OverfitBatchSanity().run(model(), loader()).passed


@pytest.mark.parametrize(
    ("model", "rule", "where"),
    [
        (Detached, "no-gradient", "net.0"),
        (LeftOut, "not-in-optimizer", "net.0"),
        (lambda: Blind(mlp(norm=False)), "cannot-overfit", None),
        (lambda: Classifier(lr=0.0), "cannot-overfit", None),
    ],
)
def test_definite_failures_raise_or_warn(model, rule, where):
    with pytest.raises(nnd.NNDebugError, match=rule) as raised:
        nnd.OverfitBatchSanity().run(model(), loader())
    with pytest.raises(nnd.PreflightError, match=rule):
        fit(model(), None, [nnd.OverfitBatchSanity()])
    trainer = fit(model(), None, [nnd.OverfitBatchSanity(on_failure="warn")], max_steps=3)

    result = raised.value.result
    assert (result.verdict, result.findings[0].rule, result.findings[0].where) == (
        "fail",
        rule,
        where,
    )
    assert (trainer.global_step, rules(trainer)) == (3, [rule])


def test_a_rate_that_only_works_when_lowered_is_no_pass():
    result = preflight(Classifier(mlp(norm=False), torch.optim.SGD, lr=1e6))

    assert result.verdict == "inconclusive"
    assert "lower learning rate" in result.reason


class Noisy(Dataset):
    """Draws from all three random streams."""

    def __init__(self):
        self.x, self.y = blobs(64)

    def __len__(self):
        return 64

    def __getitem__(self, index):
        noise = torch.randn(8) + float(np.random.randn()) + random.random()
        return self.x[index] + 0.1 * noise, self.y[index]


class OneShot(IterableDataset):
    def __init__(self):
        self.samples = iter(Noisy()[index] for index in range(64))

    def __iter__(self):
        return self.samples


LOADERS = {
    "shuffled": lambda: DataLoader(Noisy(), 16, shuffle=True),
    "own-generator": lambda: DataLoader(
        Noisy(), 16, shuffle=True, generator=torch.Generator().manual_seed(1)
    ),
    "persistent-workers": lambda: DataLoader(
        Noisy(), 16, shuffle=True, num_workers=1, persistent_workers=True
    ),
    "one-shot-stream": lambda: DataLoader(OneShot(), 16),
}


class WithSideEffects(Classifier):
    """Each of these would show if the pre-flight touched the real model, Trainer or batch."""

    def __init__(self):
        super().__init__(
            nn.Sequential(mlp(), nn.utils.parametrizations.spectral_norm(nn.Linear(3, 3)))
        )
        self.seen = []
        self.register_buffer("average", torch.zeros(8))

    def on_after_batch_transfer(self, batch, dataloader_idx):
        return [batch[0] * 2, batch[1]]

    def training_step(self, batch, batch_idx):
        batch[0].div_(2).add_(0.01 * (random.random() + np.random.rand()))
        self.average = 0.9 * self.average + 0.1 * batch[0].mean(0)
        self.last_loss = super().training_step(batch, batch_idx)
        self.seen.append(self.last_loss.item())
        self.logger.experiment.add_scalar("own", len(self.seen), self.global_step)
        return self.last_loss


@pytest.mark.parametrize("data", LOADERS)
def test_the_real_fit_is_bit_identical(data):
    outcomes = []
    for callbacks in ([], [nnd.OverfitBatchSanity()]):
        model = WithSideEffects()
        trainer = fit(
            model, LOADERS[data](), callbacks, logger=L.pytorch.loggers.TensorBoardLogger("logs")
        )
        outcomes.append([training_state(trainer), random_state(), model.seen])

    assert_identical(*outcomes)
    assert callbacks[0].result.passed


@dataclass(frozen=True)
class Pair:
    features: torch.Tensor
    label: torch.Tensor
    names: list


@pytest.mark.parametrize("container", [Pair, dict, SimpleNamespace])
def test_batches_of_any_shape_and_a_datamodule(container):
    class Data(L.LightningDataModule):
        def train_dataloader(self):
            def collate(samples):
                x, y = torch.utils.data.default_collate(samples)
                return container(features=x, label=y, names=["sample"] * len(x))

            return loader(batch_size=64, collate_fn=collate)

        def transfer_batch_to_device(self, batch, device, dataloader_idx):
            return batch

    class Model(Classifier):
        def training_step(self, batch, batch_idx):
            fields = batch if isinstance(batch, dict) else vars(batch)
            scores = self.net(fields["features"])
            return {"loss": F.nll_loss(scores.log_softmax(0), fields["label"])}

    result = nnd.OverfitBatchSanity(on_failure="warn").run(Model(), datamodule=Data())

    assert result.findings[0].rule == "batch-mixing"


def test_no_room_for_a_copy_is_not_checked(monkeypatch):
    monkeypatch.setattr(psutil, "virtual_memory", lambda: SimpleNamespace(available=100))

    trainer = fit(Classifier(), None, [nnd.OverfitBatchSanity()], max_steps=2)

    assert (trainer.global_step, rules(trainer)) == (2, [])
    assert "Not checked: cannot-overfit (no room for a copy" in whole_summary(trainer)


def test_only_the_run_on_request_needs_a_model_that_can_be_copied():
    model, callback = Classifier(), nnd.OverfitBatchSanity()
    model.lock = threading.Lock()

    fit(model, None, [callback], max_steps=2)

    assert callback.result.passed
    assert "cannot be copied" in preflight(model).not_checked["cannot-overfit"]


def with_feature_hook():
    class Model(Classifier):
        def __init__(self):
            super().__init__()
            self.features = []
            self.net[0].register_forward_hook(lambda module, args, out: self.features.append(out))

        def training_step(self, batch, batch_idx):
            loss = super().training_step(batch, batch_idx)
            penalty = sum(features.square().mean() for features in self.features)
            self.features.clear()
            return loss + 1e-3 * penalty

    return Model()


def with_outside_generator():
    generator = np.random.default_rng(0)

    class Model(Classifier):
        def forward(self, x):
            return self.net(x + 0.1 * generator.normal())

    return Model()


def with_counting_schedule():
    calls = 0

    def factor(step):
        nonlocal calls
        calls += 1
        return 0.99**calls

    class Model(Classifier):
        def configure_optimizers(self):
            optimizer = super().configure_optimizers()
            schedule = torch.optim.lr_scheduler.LambdaLR(optimizer, factor)
            return [optimizer], [{"scheduler": schedule, "interval": "step"}]

    return Model()


def with_layers_outside():
    net = mlp()

    class Model(Classifier):
        def forward(self, x):
            return net(x)

    return Model(net)


@pytest.mark.parametrize(
    "build",
    [with_feature_hook, with_outside_generator, with_counting_schedule, with_layers_outside],
)
def test_what_a_closure_holds_is_left_alone(build):
    suite = suite_in_full()

    states = [
        training_state(fit(build(), None, callbacks, max_steps=5)) for callbacks in ([], suite)
    ]

    assert_identical(*states)
    assert suite[-1].result.passed


def test_the_run_on_request_refuses_a_step_that_reaches_the_real_model():
    assert "closure" in preflight(with_layers_outside()).reason


def test_a_warm_up_by_hand_that_begins_at_zero_is_no_failure():
    class Model(Classifier):
        def optimizer_step(self, epoch, batch_idx, optimizer, optimizer_closure):
            optimizer.param_groups[0]["lr"] = self.lr * self.global_step / 100
            optimizer.step(optimizer_closure)

    callback = nnd.OverfitBatchSanity()

    fit(Model(), None, [callback], max_steps=1)

    assert callback.result.passed


class Mixing(nn.Module):
    def forward(self, x):
        return F.dropout(x + x.roll(4, 0), 0.1, self.training)


class MixingInTraining(nn.Module):
    def forward(self, x):
        return x + x.roll(4, 0) if self.training else x


def test_samples_that_meet_only_in_training_are_not_checked():
    always, in_training = (
        preflight(Classifier(nn.Sequential(nn.Linear(8, 8), kind(), nn.Linear(8, 3))))
        for kind in (Mixing, MixingInTraining)
    )

    assert [(f.rule, f.where) for f in always.findings] == [("batch-mixing", "net.1")]
    assert in_training.findings == []
    assert "training only" in in_training.not_checked["batch-mixing"]


@pytest.mark.parametrize("room", [2**26, 0], ids=["first-weights", "later-weights"])
@pytest.mark.parametrize("learns", [True, False])
def test_the_default_suite_memorises_a_batch_only_in_doubt(learns, room, monkeypatch):
    monkeypatch.setattr(doubt, "_MOST_KEPT_BYTES", room)
    x, y = blobs(1024)
    data, suite = loader(x, y if learns else y.roll(1)), nnd.default_callbacks()

    watched, bare = (fit(Classifier(), data, each, max_steps=50) for each in (suite, []))

    assert_identical(training_state(watched), training_state(bare))
    assert suite[-1].result.passed == bool(suite[-1].result.curve) == (not learns)
    assert ("it was not needed" in whole_summary(watched)) == learns
