"""Faults that show over the course of a real fit and have no case in the scorecard."""

import time

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import lightning_nndebug as nnd
from tests.support import Classifier, alarms, blobs, fit, loader, mlp, rules


class Hoarder(Classifier):
    def __init__(self, keep):
        super().__init__()
        self.keep, self.losses, self.total = keep, [], 0.0

    def training_step(self, batch, batch_idx):
        loss = super().training_step(batch, batch_idx)
        self.keep(self, loss)
        return loss


def in_both_ways(module, loss):
    module.losses.append(loss)
    module.total = module.total + loss


def for_one_epoch(module, loss):
    module.losses = [*module.losses[: module.global_step % 16], loss]


@pytest.mark.parametrize(
    ("keep", "places"),
    [
        (lambda module, loss: module.losses.append(loss), ["losses"]),
        (lambda module, loss: setattr(module, "total", module.total + loss), ["total"]),
        (lambda module, loss: module.losses.append(loss.detach()), []),
        (lambda module, loss: setattr(module, "total", loss), []),
        (for_one_epoch, []),
        (in_both_ways, ["losses", "total"]),
    ],
)
def test_an_attribute_that_keeps_every_graph_is_named(keep, places):
    trainer = fit(Hoarder(keep), None, [nnd.ModelCheck()], max_epochs=5)

    assert sorted((f.rule, f.where) for f in alarms(trainer)) == [
        ("graph-retained", p) for p in places
    ]


def test_waiting_for_a_slow_loader_is_reported(monkeypatch):
    skipped = [0.0]
    monkeypatch.setattr(
        "lightning_nndebug.core.monitor.perf_counter", lambda: time.perf_counter() + skipped[0]
    )

    def slow_collate(samples):
        skipped[0] += 60
        return torch.utils.data.default_collate(samples)

    trainer = fit(Classifier(), loader(collate_fn=slow_collate), [nnd.DataCheck()], max_epochs=4)

    assert [(f.severity, f.rule) for f in nnd.findings(trainer)] == [("info", "data-wait")]


def test_weight_decay_that_empties_the_model_is_named():
    model = Classifier(mlp(norm=False), lambda p, lr: torch.optim.Adam(p, lr, weight_decay=5.0))

    assert rules(fit(model, None, nnd.default_callbacks(), max_steps=200))[0] == "weight-scale"


def test_a_rare_class_withdraws_the_verdict_and_sorted_data_confirms_it():
    x, _ = blobs(640)
    rare, in_order = torch.zeros(640).long(), (torch.arange(640) > 300).long()
    rare[250::50] = 1

    withdrawn, confirmed = (
        fit(Classifier(), loader(x, y), [nnd.DataCheck()], max_epochs=1) for y in (rare, in_order)
    )

    assert [(f.rule, f.severity) for f in nnd.findings(withdrawn)] == [("constant-target", "info")]
    assert "sorted by class" in alarms(confirmed)[0].message


def test_targets_that_are_not_shifted_are_a_leak_but_an_autoencoder_is_not():
    class Copying(Classifier):
        def training_step(self, batch, batch_idx):
            (tokens,) = batch
            states = self.net[1](self.net[0](tokens))[0]
            return F.cross_entropy(self.net[2](states).transpose(1, 2), tokens)

    def verdict(bidirectional):
        rnn = nn.GRU(8, 8, batch_first=True, bidirectional=bidirectional)
        net = nn.Sequential(nn.Embedding(20, 8), rnn, nn.Linear(8 + 8 * bidirectional, 20))
        data = DataLoader(TensorDataset(torch.randint(20, (64, 9))), 16)
        return [f.rule for f in nnd.OverfitBatchSanity().run(Copying(net), data).findings]

    assert (verdict(False), verdict(True)) == (["future-leak"], [])


def test_a_rate_that_hand_written_code_decays_to_nothing_is_a_schedule_fault():
    class Decaying(Classifier):
        def on_train_batch_end(self, *args):
            self.trainer.optimizers[0].param_groups[0]["lr"] *= 0.7

    assert rules(fit(Decaying(lr=1e-3), None, nnd.default_callbacks(), max_steps=200)) == [
        "lr-schedule"
    ]


def test_a_step_that_never_returns_its_loss_is_named():
    class Forgetful(Classifier):
        def training_step(self, batch, batch_idx):
            super().training_step(batch, batch_idx)

    (finding,) = alarms(fit(Forgetful(), None, nnd.default_callbacks()))

    assert (finding.rule, finding.step < 10) == ("no-gradient", True)
    assert "Return the loss" in finding.fix


def test_two_unrelated_faults_are_two_findings():
    class Both(Classifier):
        def forward(self, x):
            return self.net[1:](self.net[0](x).detach()).softmax(1)

    assert rules(fit(Both(), None, nnd.default_callbacks())) == ["double-softmax", "no-gradient"]
