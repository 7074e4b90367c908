import os
import re
import subprocess
import sys
from pathlib import Path
from pydoc_data.topics import topics

import lightning as L
import pytest
import torch
import torch.nn.functional as F
from lightning.pytorch.demos import boring_classes, lstm, mnist_datamodule, transformer
from lightning.pytorch.tuner import Tuner
from sklearn.datasets import load_digits

import lightning_nndebug as nnd
from lightning_nndebug.callbacks.base import DebugCallback
from lightning_nndebug.entry_point import callbacks_from_environment
from lightning_nndebug.errors import InputError
from lightning_nndebug.integrations.lightning.driver import driver_of
from tests.support import (
    ROOT,
    Classifier,
    assert_identical,
    fit,
    loader,
    make_trainer,
    random_state,
    rules,
    training_state,
)

SCRIPT = """
import os, sys, torch
import pytorch_lightning as pl
import lightning.pytorch as L

def train(package):
    class Model(package.LightningModule):
        def __init__(self):
            super().__init__()
            self.first, self.last = torch.nn.Linear(4, 4), torch.nn.Linear(4, 1)
        def training_step(self, x, index):
            return (self.last(self.first(x)) - x[:, :1]).square().mean()
        def configure_optimizers(self):
            return torch.optim.Adam(self.last.parameters(), lr=0.01)

    trainer = package.Trainer(accelerator="cpu", max_steps=5, logger=False,
                              enable_checkpointing=False, enable_progress_bar=False)
    trainer.fit(Model(), torch.utils.data.DataLoader(torch.randn(40, 4), 8))

train(L)
for off in ("", "0"):
    os.environ["NNDEBUG"] = off
    train(pl)
print("loaded:", *sorted(name for name in sys.modules if name.startswith("lightning_nndebug")))
os.environ["NNDEBUG"] = "1"
train(L)
train(pl)
"""


class Forgetful(Classifier):
    def configure_optimizers(self):
        return torch.optim.Adam(self.net[-1].parameters(), lr=1e-2)


@pytest.fixture
def switched_on(monkeypatch):
    monkeypatch.setenv("NNDEBUG", "1")


def in_force(trainer):
    return sorted(type(check).__name__ for check in driver_of(trainer).checks)


def the_suite(**options):
    return sorted(type(callback).__name__ for callback in nnd.default_callbacks(**options))


@pytest.mark.slow
def test_a_script_that_never_imports_us_under_both_import_names():
    environment = {**os.environ, "PYTHONPATH": str(ROOT)}

    done = subprocess.run(
        [sys.executable, "-c", SCRIPT], env=environment, capture_output=True, text=True
    )

    assert done.returncode == 0, done.stderr
    off, loaded, on = re.split(r"loaded: (.*)\n", done.stdout)
    assert not re.search("checks|callbacks|core|output", loaded)
    assert "nndebug:" not in off
    assert on.count("nndebug: warning [not-in-optimizer] in first") == 2


def test_switching_it_on_changes_nothing_in_training(monkeypatch):
    plain = training_state(fit(Classifier())), random_state()
    monkeypatch.setenv("NNDEBUG", "1")

    trainer = fit(Classifier())

    assert_identical((training_state(trainer), random_state()), plain)
    assert in_force(trainer) == the_suite()


def test_the_users_own_callback_is_not_doubled(switched_on):
    class Mine(nnd.DeadReLU):
        def on_train_epoch_end(self, trainer, pl_module):
            self.listed = [c for c in trainer.callbacks if isinstance(c, DebugCallback)]

    mine = Mine()

    trainer = fit(Classifier(), callbacks=[mine])

    assert mine.listed == [mine]
    assert in_force(trainer) == sorted({*the_suite(), "Mine"} - {"DeadReLU"})


def test_a_callback_from_configure_callbacks_is_not_doubled(switched_on):
    model, mine = Classifier(), nnd.NonFiniteGuard(action="raise")
    model.configure_callbacks = lambda: [mine]

    trainer = fit(model)

    assert mine in driver_of(trainer).checks
    assert in_force(trainer) == the_suite()


@pytest.mark.parametrize("suite", [nnd.default_callbacks, lambda **o: [nnd.DebugSuite(**o)]])
def test_the_scripts_own_suite_keeps_its_settings(switched_on, suite):
    trainer = fit(Forgetful(), callbacks=suite(preflight=False, ignore=["not-in-optimizer"]))

    assert in_force(trainer) == the_suite(preflight=False)
    assert "not-in-optimizer" not in rules(trainer)


def test_a_file_adds_to_the_scripts_suite_but_not_over_its_own_callback(monkeypatch):
    monkeypatch.setenv("NNDEBUG", str(ROOT / "configs" / "strict.yaml"))
    actions = []
    for callbacks in (nnd.default_callbacks(preflight=False), [nnd.NonFiniteGuard()]):
        checks = driver_of(fit(Classifier(), callbacks=callbacks, max_steps=1)).checks
        actions += [check.action for check in checks if isinstance(check, nnd.NonFiniteGuard)]

    assert actions == ["raise", "skip"]


def test_a_list_of_callbacks_can_serve_two_trainers(switched_on, capsys):
    shared = [nnd.DeadReLU()]
    for _ in range(2):
        trainer = L.Trainer(
            callbacks=shared, max_steps=3, logger=False, enable_progress_bar=True, devices=1
        )
        trainer.fit(Forgetful(), loader())

    assert in_force(trainer) == the_suite()
    assert capsys.readouterr().out.count("nndebug: warning [not-in-optimizer]") == 2


def test_barebones_gets_only_what_the_script_names(switched_on):
    assert driver_of(fit(Forgetful(), barebones=True)) is None
    assert in_force(fit(Forgetful(), callbacks=[nnd.DeadReLU()], barebones=True)) == ["DeadReLU"]


def test_the_preflight_by_itself_starts_no_suite(switched_on, capsys):
    assert nnd.OverfitBatchSanity().run(Classifier(), loader()).passed

    printed = capsys.readouterr().out
    assert printed.count("Pre-flight: pass") == 1
    assert "found in" not in printed


def test_the_rate_finder_works_and_is_not_taken_for_a_fault(switched_on, capsys):
    model, trainer = Classifier(), make_trainer()

    Tuner(trainer).lr_find(model, loader(), num_training=30, update_attr=False)
    trainer.fit(model, loader())

    assert not re.search("nndebug: (warning|error)", capsys.readouterr().out)
    assert driver_of(trainer).summary.steps == 32


def test_a_checkpoint_resumes_once_it_is_switched_off(switched_on, monkeypatch):
    fit(Classifier()).save_checkpoint("watched.ckpt")
    monkeypatch.delenv("NNDEBUG")

    with pytest.warns(UserWarning, match="lightning_nndebug"):
        trainer = fit(Classifier(), ckpt_path="watched.ckpt", max_epochs=3)

    assert trainer.global_step == 48


@pytest.mark.parametrize(
    ("values", "is_on"),
    [(["1 ", "true", "True", " ON", "yes\n"], True), ([" ", " 0", "FALSE", "Off ", "no"], False)],
)
def test_the_usual_words_for_on_and_off_are_understood(monkeypatch, values, is_on):
    for value in values:
        monkeypatch.setenv("NNDEBUG", value)

        assert bool(callbacks_from_environment()) == is_on, value


def test_another_value_says_what_is_allowed(monkeypatch):
    monkeypatch.setenv("NNDEBUG", "maybe")

    with pytest.raises(InputError, match=r"^maybe: .*NNDEBUG takes 1, 0, true, false, on, off or"):
        make_trainer()


class Losses(L.Callback):
    def __init__(self):
        self.values = []

    def on_before_backward(self, trainer, pl_module, loss):
        self.values.append(loss.item())


def fit_demo(build, data=None, **options):
    L.seed_everything(0, verbose=False)
    losses = Losses()
    trainer = make_trainer([losses], **options)
    trainer.fit(build(), datamodule=data and data())
    assert in_force(trainer) == the_suite()
    return trainer, losses.values


@pytest.mark.usefixtures("switched_on")
class TestLightningsDemos:
    @pytest.fixture
    def vocabulary(self, monkeypatch):
        """Python's own help text stands in for WikiText-2."""
        words = re.findall("[a-z]+", " ".join(topics.values()).lower())[:8000]
        Path("data").mkdir()
        Path("data/wikitext-2.txt").write_text(" ".join(words))
        monkeypatch.setattr(transformer.WikiText2, "download", lambda self, path: None)
        return transformer.WikiText2().vocab_size

    @pytest.mark.parametrize(
        ("model", "data"),
        [
            (boring_classes.BoringModel, None),
            (boring_classes.BoringModel, boring_classes.BoringDataModule),
            (boring_classes.BoringModel, boring_classes.BoringDataModuleNoLen),
            (boring_classes.ManualOptimBoringModel, None),
        ],
    )
    def test_the_boring_models_really_diverge(self, model, data):
        trainer, losses = fit_demo(model, data, max_epochs=1, limit_train_batches=64)

        assert max(losses) > 100 * losses[0]
        assert rules(trainer) == ["lr-too-high"]

    def test_the_demo_model_is_quiet(self):
        trainer, _ = fit_demo(boring_classes.DemoModel, boring_classes.BoringDataModule)

        assert rules(trainer) == []

    def test_the_iterable_data_module_is_quiet(self):
        class Autoencoder(Classifier):
            def training_step(self, batch, batch_idx):
                return F.mse_loss(self(torch.cat(batch)), torch.cat(batch))

        data = boring_classes.IterableBoringDataModule
        trainer, _ = fit_demo(lambda: Autoencoder(torch.nn.Linear(4, 4)), data)

        assert rules(trainer) == []

    @pytest.mark.slow
    def test_the_transformer_really_reads_its_target(self, vocabulary):
        trainer, _ = fit_demo(lambda: transformer.LightningTransformer(vocabulary), max_steps=20)

        model = trainer.lightning_module.eval()
        inputs, target = next(iter(model.train_dataloader()))
        changed = inputs.clone()
        changed[0, -1] = 0
        assert not torch.allclose(model(inputs, target)[0], model(changed, target)[0])
        assert rules(trainer) == ["future-leak"]

    @pytest.mark.slow
    def test_the_lstm_is_quiet(self, vocabulary):
        def narrowed():
            model = lstm.LightningLSTM(2)
            model.model = lstm.SimpleLSTM(vocabulary, ninp=32, nhid=32)
            return model

        trainer, _ = fit_demo(narrowed, max_steps=20, gradient_clip_val=0.25)

        assert rules(trainer) == []

    @pytest.mark.slow
    def test_the_mnist_network_is_quiet(self, monkeypatch):
        pixels, labels = map(torch.tensor, load_digits(return_X_y=True))
        images = F.interpolate(pixels.float().view(-1, 1, 8, 8) / 16, 28, mode="bilinear")
        digits = torch.utils.data.TensorDataset(images, labels)
        monkeypatch.setattr(mnist_datamodule, "MNIST", lambda *args, **kwargs: digits)

        trainer, _ = fit_demo(
            lambda: Classifier(boring_classes.Net(), lr=1e-3),
            lambda: mnist_datamodule.MNISTDataModule(val_split=100, num_workers=0),
            max_steps=30,
        )

        assert rules(trainer) == []
