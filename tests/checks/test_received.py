"""Inputs and targets are judged as the model and the loss get them, not as the loader gave them."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import lightning_nndebug as nnd
from tests.support import Classifier, alarms, blobs, fit, loader, rules, told


class Stepped(Classifier):
    def __init__(self, net, step, validate=None, lr=1e-2):
        super().__init__(net, lr=lr)
        self.step, self.validate = step, validate or step

    def training_step(self, batch, batch_idx):
        return self.step(self.net, *batch)

    def validation_step(self, batch, batch_idx):
        self.log("val_loss", self.validate(self.net, *batch))


def network(inputs, outputs, *end):
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(inputs, 32), nn.ReLU(), nn.Linear(32, outputs), *end)


def regress(net, x, y):
    return F.mse_loss(net(x), y)


def series(count, length):
    return torch.randn(count, length, generator=torch.Generator().manual_seed(0))


def forecast(net, rows):
    windows = rows.unfold(1, 12, 1).flatten(0, 1)
    return F.l1_loss(net(windows[:, :9]), windows[:, 9:])


@pytest.mark.parametrize(("held_out", "found"), [(slice(40, None), 0), (slice(40), 1)])
def test_rows_that_both_loaders_give_leak_only_if_the_step_uses_the_same_part(held_out, found):
    model = Stepped(
        network(9, 3),
        lambda net, rows: forecast(net, rows[:, :40]),
        lambda net, rows: forecast(net, rows[:, held_out]),
    )
    data = loader(series(16, 80))

    trainer = fit(model, data, [nnd.DataCheck()], data, max_epochs=12, check_val_every_n_epoch=4)

    assert rules(trainer) == ["target-leak"] * found


@pytest.mark.parametrize(("copies", "found"), [(False, []), (True, ["target-leak"])])
def test_a_future_covariate_that_is_the_target_is_a_leak(copies, found):
    def step(net, values, covariate):
        return regress(net, torch.cat([values[:, :8], covariate[:, 8:]], 1), values[:, 8:])

    values, other = series(1024, 24).chunk(2, 1)
    data = loader(values, 3 * values + 1 if copies else other, batch_size=64)

    assert rules(fit(Stepped(network(12, 4), step), data, [nnd.DataCheck()], max_steps=12)) == found


def test_a_causal_model_may_be_handed_the_whole_series():
    def step(net, values):
        states = net["rnn"](torch.stack([values, values.square(), values.cos()], 2))[0]
        return F.mse_loss(net["head"](states)[:, :-1, 0], values[:, 1:])

    net = nn.ModuleDict({"rnn": nn.GRU(3, 8, batch_first=True), "head": nn.Linear(8, 1)})
    data = loader(series(1024, 12), batch_size=64)

    assert rules(fit(Stepped(net, step), data, [nnd.DataCheck()], max_steps=12)) == []


@pytest.mark.parametrize(("scale", "found"), [(1, []), (5000, [("input-scale", "net.body.0")])])
def test_columns_are_judged_beside_embeddings(scale, found):
    def step(net, x, kind, y):
        return F.cross_entropy(net["body"](torch.cat([x, net["kinds"](kind)], 1)), y)

    x, y = blobs()
    net = nn.ModuleDict({"body": network(11, 3), "kinds": nn.Embedding(3, 3)})
    data = loader(scale * x, y.roll(1), y)

    trainer = fit(Stepped(net, step, lr=1e-4), data, [nnd.DataCheck()], max_steps=12)

    assert [(f.rule, f.where) for f in alarms(trainer)] == found


def test_a_layer_that_takes_one_sample_at_a_time_is_judged_on_all_of_them():
    def step(net, x, y):
        states = [1e-3 * x[0], *x[1:]]
        return F.cross_entropy(torch.stack([net(state) for state in states]), y)

    trainer = fit(Stepped(network(8, 3), step), None, [nnd.DataCheck()], max_steps=12)

    assert nnd.findings(trainer) == []


@pytest.mark.parametrize(("is_recurrent", "severity"), [(False, "info"), (True, "warning")])
def test_large_inputs_are_information_unless_they_shut_gates(is_recurrent, severity):
    x, _ = blobs()
    net = nn.GRUCell(8, 8) if is_recurrent else network(8, 8)
    data = loader(100 * x, 100 * x.flip(1))

    trainer = fit(Stepped(net, regress), data, [nnd.DataCheck()], max_steps=12)

    assert [finding.severity for finding in told(trainer, "input-scale")] == [severity]


@pytest.mark.parametrize(
    ("scale", "rescales", "lr", "severities"),
    [
        (1, False, 1e-3, []),
        (1e4, True, 1e-3, []),
        (1e4, False, 1e-3, ["warning"]),
        (40, False, 3e-2, ["info"]),
    ],
)
def test_large_targets_are_a_warning_if_they_are_never_reached(scale, rescales, lr, severities):
    def step(net, x, y):
        return F.mse_loss((net(x) + 2) * scale if rescales else net(x), y)

    x, _ = blobs(2048)
    data = loader(x, scale * (2 + x[:, :2].sum(1, keepdim=True).tanh()), batch_size=64)

    trainer = fit(Stepped(network(8, 1), step, lr=lr), data, [nnd.DataCheck()], max_steps=100)

    found = told(trainer, "target-scale")
    assert [finding.severity for finding in found] == severities
    rms = data.dataset.tensors[1].square().mean().sqrt().item()
    assert all(f.evidence["target_rms"] == pytest.approx(rms, rel=0.1) for f in found)


@pytest.mark.parametrize(
    ("targets", "found"),
    [
        pytest.param(lambda x: x[:, :1] > 0, ["error"], id="one-unit"),
        pytest.param(lambda x: x[:, :3] > 0, ["warning"], id="several-labels"),
        pytest.param(lambda x: F.one_hot(x[:, :3].argmax(1)), [], id="one-hot"),
    ],
)
@pytest.mark.parametrize("is_inside", [False, True])
def test_a_softmax_that_cannot_give_its_targets_comes_first(targets, found, is_inside):
    x, _ = blobs()
    y = targets(x).float()
    net = network(8, y.shape[1], *[nn.Softmax(1)] * (not is_inside))
    step = (lambda net, x, y: F.cross_entropy(net(x), y)) if is_inside else regress

    trainer = fit(Stepped(net, step), loader(x, y), nnd.default_callbacks(), max_steps=12)

    assert [(f.rule, f.severity) for f in alarms(trainer)] == [
        ("softmax-mismatch", severity) for severity in found
    ]


def test_a_class_that_is_merely_rare_is_never_called_constant():
    x, _ = blobs(2048)
    y = torch.zeros(2048, dtype=torch.long)
    y[1000::300] = 1

    trainer = fit(Classifier(network(8, 2)), loader(x, y), [nnd.DataCheck()], max_epochs=1)

    assert [f for f in nnd.findings(trainer) if f.is_alarm or "Withdrawn" in f.message] == []
