"""What a probe hears from a real Trainer and from a plain loop."""

import math
import subprocess
import sys
from dataclasses import dataclass, field
from unittest.mock import patch

import pytest
import torch
import torch.nn.functional as F
from lightning.pytorch.callbacks import LambdaCallback, ModelCheckpoint
from torch.utils.data import DataLoader

import lightning_nndebug as nnd
from lightning_nndebug.callbacks.base import DebugCallback
from lightning_nndebug.core.facts import Fact
from lightning_nndebug.core.fit import Fit
from lightning_nndebug.core.probe import Interest, Probe
from lightning_nndebug.core.rule import rule
from tests.integrations import test_watch as plain
from tests.support import Classifier, blobs, fit, loader, make_trainer, needs_duck_callbacks


@dataclass
class Logged(Fact):
    values: dict = field(default_factory=dict)


@rule("logged-nan", "loss", "fact", needs=(Logged,), works="without training")
def logged_nan(logged: Logged):
    for name, value in logged.values.items():
        if math.isnan(value):
            yield nnd.Finding(where=name, message=f"{name} is NaN.", fix="Mend it.")


class Listener(Probe):
    makes = (Logged,)
    wants_every_batch = True

    def __init__(self, fit, heard):
        super().__init__(fit)
        self.heard = heard

    def on_batch(self, batch):
        self.heard.append(("batch", batch.index, list(batch.tensors)))

    def interest(self):
        return Interest(lineage=True)

    def end_forward(self, forward):
        lineage = forward.lineage
        targets = [lineage.leaf_names[i] for c in lineage.criteria for i in c.target_leaves]
        self.heard.append(("targets", targets))

    def on_loss(self, loss):
        self.heard.append(("loss", loss.value.item()))

    def before_update(self, update):
        self.heard.append(("update", update.optimizer, update.step.step))

    def end_evaluation_batch(self, batch):
        self.heard.append((batch.stage, batch.loader, batch.index, batch.outputs.item()))

    def end_evaluation(self, evaluation):
        self.heard.append((evaluation.stage, evaluation.logged))
        self.facts.put(Logged(evaluation.logged))

    def on_save(self, save):
        return {"tensors": len(save.checkpoint["state_dict"])} if save.checkpoint else {}

    def on_load(self, load):
        self.heard.append(("load", load.path, load.state))


class Listening(DebugCallback):
    rules = (logged_nan,)

    def __init__(self):
        super().__init__()
        self.heard = []

    def probes(self, fit):
        return [Listener(fit, self.heard)]


class Evaluated(Classifier):
    def __init__(self):
        super().__init__()
        self.losses = []

    def training_step(self, batch, batch_idx):
        loss = F.cross_entropy(self(batch["x"]), batch["labels"])
        self.losses.append(loss.item())
        return loss

    def validation_step(self, batch, batch_idx, dataloader_idx=0):
        self.log("mean", batch[0].mean())
        return batch[0].mean()

    test_step = validation_step


def named_batches(count):
    x, y = blobs(16 * count)
    return DataLoader([{"x": a, "labels": b} for a, b in zip(x, y, strict=True)], 16)


def constant(value):
    return loader(torch.full((32, 8), value))


def test_a_step_is_a_batch_a_loss_and_an_update_and_its_tensors_have_names():
    listening, model = Listening(), Evaluated()

    fit(model, named_batches(2), [listening], max_epochs=1, limit_val_batches=0)

    assert listening.heard == [
        event
        for step, loss in enumerate(model.losses)
        for event in (
            ("batch", step, ["['x']", "['labels']"]),
            ("loss", loss),
            ("targets", ["['labels']"]),
            ("update", 0, step),
        )
    ]


@pytest.mark.parametrize("entry", ["fit", "validate", "test"])
def test_an_evaluation_shows_outputs_loaders_and_logged_values(entry):
    listening, loaders = Listening(), [constant(1.0), constant(3.0)]
    trainer = make_trainer([listening], max_epochs=1, num_sanity_val_steps=0)

    getattr(trainer, entry)(Evaluated(), *[named_batches(1)] * (entry == "fit"), loaders)

    stage = "test" if entry == "test" else "validation"
    assert [event for event in listening.heard if event[0] == stage] == [
        (stage, 0, 0, 1.0),
        (stage, 0, 1, 1.0),
        (stage, 1, 0, 3.0),
        (stage, 1, 1, 3.0),
        (stage, {"mean/dataloader_idx_0": 1.0, "mean/dataloader_idx_1": 3.0}),
    ]


def test_a_rule_for_evaluation_reports_each_place_after_the_fits_findings(capsys):
    trainer = fit(Evaluated(), named_batches(1), [Listening()], constant(1.0), max_epochs=1)
    capsys.readouterr()

    trainer.test(dataloaders=list(map(constant, [math.nan, 2.0, math.nan])), model=Evaluated())

    places = ["mean/dataloader_idx_0", "mean/dataloader_idx_2"]
    assert [finding.where for finding in nnd.findings(trainer)] == places
    assert capsys.readouterr().out.count("nndebug:") == 2


def test_evaluating_again_repeats_no_finding():
    trainer = make_trainer([Listening()])

    for entry in (trainer.validate, trainer.test):
        entry(Evaluated(), constant(math.nan), verbose=False)

    assert [finding.where for finding in nnd.findings(trainer)] == ["mean"]


def test_any_callbacks_ignore_holds_in_an_evaluation():
    trainer = make_trainer([Listening(), nnd.DeadReLU(ignore=["mean"])])

    trainer.test(Evaluated(), constant(math.nan), verbose=False)

    assert nnd.findings(trainer) == []


def test_an_evaluation_that_we_fail_to_set_up_leaves_the_next_one_watched(monkeypatch):
    monkeypatch.delenv("NNDEBUG_RAISE_INTERNAL_ERRORS")
    trainer = make_trainer([Listening()])
    with patch.object(Fit, "refresh", side_effect=RuntimeError("planted")):
        trainer.validate(Evaluated(), constant(1.0), verbose=False)

    trainer.test(Evaluated(), constant(math.nan), verbose=False)

    assert [finding.rule for finding in nnd.findings(trainer)] == ["internal-error", "logged-nan"]


def test_a_callback_before_ours_may_strip_the_callbacks_from_a_checkpoint(tmp_path):
    strip = LambdaCallback(on_save_checkpoint=lambda _, __, saved: saved.pop("callbacks"))
    callbacks = [strip, nnd.GradNormAggregator(), ModelCheckpoint(tmp_path, "saved")]

    fit(Classifier(), None, callbacks, max_epochs=1, enable_checkpointing=True)

    assert "callbacks" not in torch.load(tmp_path / "saved.ckpt", weights_only=True)


def test_a_closed_watcher_passes_a_validation_through():
    model, optimizer = plain.make()
    watcher = nnd.watch(model, optimizer, callbacks=Listening())
    watcher.close()
    losses = [torch.ones((), requires_grad=True)]

    assert [watcher.loss(loss) for loss in watcher.validation(losses)] == losses


def test_the_suite_does_nothing_in_validate_and_keeps_the_fits_findings(tmp_path, capsys):
    trainer = fit(Classifier(lr=0.0), None, nnd.default_callbacks(), max_epochs=1)
    found, files = nnd.findings(trainer), set(tmp_path.rglob("*"))
    capsys.readouterr()

    trainer.validate(Evaluated(), constant(1.0), verbose=False)

    assert nnd.findings(trainer) == found != []
    assert (set(tmp_path.rglob("*")), capsys.readouterr().out) == (files, "")


@pytest.mark.parametrize("entry", ["fit", "test"])
def test_what_a_probe_notes_at_a_save_comes_back_at_a_resume(entry, tmp_path):
    saver, listening = ModelCheckpoint(tmp_path, "saved"), Listening()
    options = {"limit_val_batches": 0, "enable_checkpointing": True}
    fit(Evaluated(), named_batches(1), [Listening(), saver], max_epochs=1, **options)
    path, data = str(tmp_path / "saved.ckpt"), named_batches(1) if entry == "fit" else constant(1.0)

    getattr(make_trainer([listening], limit_val_batches=0), entry)(
        Evaluated(), data, ckpt_path=path
    )

    # Outside a fit, Lightning restores no callback.
    state = {"tensors": len(Evaluated().state_dict())} if entry == "fit" else {}
    assert listening.heard[0] == ("load", path, state)


def test_a_plain_loop_gives_the_same_events():
    listening, (model, optimizer) = Listening(), plain.make()

    with nnd.watch(model, optimizer, callbacks=listening) as watcher:
        plain.train(model, optimizer, plain.batches(1), watcher)
        for value in watcher.validation([2.0, 5.0]):
            watcher.loss(torch.tensor(value))

    assert [event[0] for event in listening.heard[:4]] == ["batch", "loss", "targets", "update"]
    assert listening.heard[4:] == [
        ("validation", None, 0, 2.0),
        ("validation", None, 1, 5.0),
        ("validation", {}),
    ]


PLAIN_THEN_TRAINER = """
import sys, torch, lightning_nndebug as nnd
model = torch.nn.Linear(8, 1)
optimizer, callbacks = torch.optim.SGD(model.parameters(), 0.1), nnd.default_callbacks()
with nnd.watch(model, optimizer, callbacks=callbacks) as watcher:
    for x in watcher.batches([torch.randn(4, 8), torch.full((4, 8), torch.nan)]):
        watcher.loss(model(x).square().mean()).backward()
        optimizer.step()
        optimizer.zero_grad()
assert watcher.skipped
assert not [name for name in sys.modules if name.split(".")[0].endswith("lightning")]

import lightning as L
assert issubclass(nnd.DebugSuite, L.Callback)  # As LightningCLI asks, before there is a Trainer.
assert callbacks[0] in L.Trainer(callbacks=callbacks[0], logger=False).callbacks

import pytorch_lightning as pl
assert isinstance(pl.Trainer(callbacks=callbacks, logger=False).callbacks[0], pl.Callback)
"""


@needs_duck_callbacks
def test_a_plain_loop_imports_no_lightning_and_its_callbacks_still_suit_a_trainer():
    child = subprocess.run([sys.executable, "-c", PLAIN_THEN_TRAINER], capture_output=True)

    assert child.returncode == 0, child.stderr.decode()
