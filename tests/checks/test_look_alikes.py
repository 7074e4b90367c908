"""Steps, right and wrong, that differ in one operation."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader

import lightning_nndebug as nnd
from lightning_nndebug.checks.gradients.rules import Gradients, Matrices
from lightning_nndebug.checks.loss.learning import Learning
from lightning_nndebug.checks.loss.rules import Baseline, Exchanges, Objective
from lightning_nndebug.checks.parameters.rules import Graph, Parameter, Wiring
from lightning_nndebug.core.run import Run, Step, Track
from scorecard.architectures import Residual
from tests.support import Classifier, blobs, fit, loader, mlp, rules, told


class Custom(Classifier):
    def __init__(self, loss, net=None):
        super().__init__(net)
        self.loss = loss

    def training_step(self, batch, batch_idx):
        return self.loss(self.net(batch[0]), batch[1])


def focal(scores, y):
    chosen = -F.nll_loss(scores.softmax(1), y, reduction="none")
    return -((1 - chosen) * chosen.log()).mean()


def mixed_head(scores, y):
    joined = torch.cat([scores[:, :1].sigmoid(), scores[:, 1:]], 1)
    return F.binary_cross_entropy_with_logits(joined[:, 1], (y == 1).float()) + joined[:, 0].mean()


def bootstrapped(scores, y):
    return F.mse_loss(scores[:, :1], y + 0.9 * scores[:, 1:2].detach())


LOSSES = {
    "focal": (focal, []),
    "sigmoid-on-other-outputs": (mixed_head, []),
    "all-pairs": (lambda s, y: (s[:, :1] - y[None]).square().mean(), []),
    "softmax-into-nll": (lambda s, y: F.nll_loss(s.softmax(1), y), ["double-softmax"]),
    "logits-into-nll": (F.nll_loss, ["double-softmax"]),
    "softmax-by-hand": (
        lambda s, y: F.cross_entropy(s.exp() / s.exp().sum(1, True), y),
        ["double-softmax"],
    ),
    "sigmoid-twice": (
        lambda s, y: F.binary_cross_entropy(s[:, 0].sigmoid().sigmoid(), (y == 0).float()),
        ["double-softmax"],
    ),
    "square-target": (bootstrapped, ["loss-broadcast"]),
    "wrong-sign": (lambda s, y: -F.cross_entropy(s, y), ["loss-diverges"]),
}


@pytest.mark.parametrize("name", LOSSES)
def test_only_the_wrong_ones_are_named(name):
    loss, expected = LOSSES[name]

    assert rules(fit(Custom(loss), None, [nnd.LossCheck()], max_steps=60)) == expected


@pytest.mark.parametrize(
    "loss",
    [
        lambda s, y: -s.log_softmax(1).gather(1, y[:, None]).mean(),
        lambda s, y: F.cross_entropy(s, y, reduction="sum"),
    ],
)
def test_unrelated_labels_show_under_any_form_of_cross_entropy(loss):
    x, y = blobs(4096)

    found = [
        rules(fit(Custom(loss), loader(x, labels), [nnd.LossCheck()], max_steps=200))
        for labels in (y, y.roll(1))
    ]

    assert found == [[], ["labels-unrelated"]]


@pytest.mark.parametrize("is_batched", [False, True])
def test_a_frozen_head_that_keeps_the_loss_near_guessing_is_not_blamed_on_the_labels(is_batched):
    def found(x, y):
        head = nn.Linear(16, 20, bias=False).requires_grad_(False)
        head.weight *= 0.05
        net = nn.Sequential(nn.Embedding(20, 16), nn.Tanh(), head)
        model = Custom(lambda s, y: F.cross_entropy(s.flatten(0, 1), y.flatten()), net)
        data = loader(x, y)
        data = DataLoader(list(data), batch_size=None) if is_batched else data
        return rules(fit(model, data, [nnd.LossCheck()], max_steps=200))

    tokens = torch.randint(20, (4096, 8))
    successors = (tokens + 1) % 20

    assert found(tokens, successors) == []
    assert found(tokens, successors.roll(1, 0)) == ["labels-unrelated"]


class Scaled(nn.Module):
    """A residual branch behind a gain that starts near zero, as with LayerScale."""

    def __init__(self):
        super().__init__()
        self.branch, self.gain = nn.Linear(8, 8), nn.Parameter(torch.full((8,), 1e-6))

    def forward(self, x):
        return x + self.gain * self.branch(x)


@pytest.mark.parametrize(("head_rate", "found"), [(1e-4, []), (0.0, ["net.1"])])
def test_updates_too_small_to_show_are_not_frozen_but_a_rate_of_zero_is(head_rate, found):
    torch.manual_seed(0)
    net = nn.Sequential(Scaled(), nn.Linear(8, 3))
    groups = [{"params": net[0].parameters()}, {"params": net[1].parameters(), "lr": head_rate}]
    model = Classifier(net, lambda _, lr: torch.optim.SGD(groups, lr), lr=1e-4)

    trainer = fit(model, None, [nnd.WeightDeltaCheck()], max_steps=10)

    assert [finding.where for finding in nnd.findings(trainer)] == found


def test_a_slow_start_behind_small_gains_is_no_vanishing_gradient():
    torch.manual_seed(0)
    net = nn.Sequential(nn.Linear(8, 8), *(Scaled() for _ in range(6)), nn.Linear(8, 3))
    model = Classifier(net, torch.optim.SGD, lr=1e-7)

    assert rules(fit(model, None, [nnd.GradNormAggregator()], max_steps=40)) == []


def test_a_small_gain_with_axes_of_one_has_not_collapsed():
    class Gain(nn.Module):
        def __init__(self):
            super().__init__()
            self.gain = nn.Parameter(torch.full((8, 1, 1), 1e-7))

        def forward(self, x):
            return (x[..., None, None] * self.gain).flatten(1)

    net = nn.Sequential(Residual(nn.Linear(8, 8), Gain()), nn.Linear(8, 3))
    model = Classifier(net, torch.optim.SGD, lr=1e-7)

    assert rules(fit(model, None, [nnd.ActivationStats()], max_steps=12)) == []


def test_a_gradient_that_evens_out_while_the_loss_falls_has_not_faded():
    def fading_at(last_loss):
        run = Run(tracks=[Track()])
        shape = Parameter(4, True, "float32", True, 0, False)
        wiring = Wiring(dict.fromkeys(("early", "late"), shape))
        gradients = Gradients(
            {0: {"early": 100.0, "late": 1.0}}, {0: [{"early": 0.5, "late": 1.0}]}
        )
        for step, loss in enumerate([4.0] * 20 + [last_loss] * 20):
            run.tracks[0].add(Step(step, loss, 1.0, 0.1))
        progress = Learning(run, Objective(), Baseline(), Exchanges()).progress
        return Matrices(run, gradients, wiring, Graph()).fading(progress)

    assert (fading_at(2.5), fading_at(4.0)) == (2, 200)


def test_wide_outputs_are_not_blamed_on_a_layer_that_is_normalised():
    torch.manual_seed(0)
    net = nn.Sequential(nn.Linear(8, 16), nn.BatchNorm1d(16), nn.Linear(16, 16), nn.Linear(16, 3))
    for position in 0, 3:
        net[position].weight.data *= 100

    trainer = fit(Classifier(net), None, [nnd.ActivationStats()], max_steps=3)

    assert [(f.rule, f.where) for f in nnd.findings(trainer)] == [("activation-scale", "net.3")]


@pytest.mark.parametrize(("units", "found"), [(6, 0), (600, 1)])
def test_most_of_a_few_units_may_start_off_by_chance(units, found):
    torch.manual_seed(0)
    squeeze = nn.Linear(8, units)
    squeeze.bias.data = torch.tensor([-9.0, -9, -9, -9, 0, 9]).repeat(units // 6)
    model = Classifier(nn.Sequential(squeeze, nn.ReLU(), nn.Linear(units, 3)), lr=1e-3)

    assert len(told(fit(model, None, [nnd.DeadReLU()], max_steps=10), "dead-units")) == found


def test_a_scalar_head_at_batch_size_one_has_not_collapsed():
    x, _ = blobs()
    model = Custom(
        lambda s, y: (s[:, 0] - y).abs().sqrt().mean(),
        nn.Sequential(mlp(norm=False), nn.Linear(3, 1)),
    )
    model.lr = 1e-5

    assert (
        rules(fit(model, loader(x, x[:, 0], batch_size=1), [nnd.ActivationStats()], max_steps=30))
        == []
    )


def test_samples_that_are_sorted_with_their_labels_are_not_mixed():
    class Sorting(Classifier):
        def training_step(self, batch, batch_idx):
            order = batch[0][:, 0].argsort()
            return F.cross_entropy(self(batch[0][order]), batch[1][order])

    result = nnd.OverfitBatchSanity().run(Sorting(), loader())

    assert result.findings == []
    assert "another order" in result.not_checked["batch-mixing"]


def test_a_backbone_that_wakes_after_a_first_phase_is_cleared():
    class Phased(Classifier):
        def forward(self, x):
            with torch.set_grad_enabled(self.current_epoch > 0):
                features = self.net[:4](x)
            return self.net[4](features)

    early, late = (fit(Phased(), None, nnd.default_callbacks(), max_epochs=n) for n in (1, 4))

    assert (rules(early), rules(late)) == (["no-gradient"], [])
