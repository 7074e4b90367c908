"""An error is a proof. What some do on purpose is a warning."""

import pytest
import torch
from torch import nn

import lightning_nndebug as nnd
from tests.support import Classifier, alarms, blobs, fit, loader, mlp


class LinearProbe(Classifier):
    def configure_optimizers(self):
        return torch.optim.Adam(self.net[-1].parameters(), 0.01)


class HeadReplacedLate(Classifier):
    def on_fit_start(self):
        self.net[-1] = nn.Linear(32, 3)


class AtRates(Classifier):
    def __init__(self, body, head):
        super().__init__(mlp(norm=False))
        self.rates = body, head

    def configure_optimizers(self):
        pairs = zip((self.net[0], self.net[-1]), self.rates, strict=True)
        return torch.optim.Adam([{"params": part.parameters(), "lr": lr} for part, lr in pairs])


def averaging(*positions):
    net = nn.Sequential(nn.Linear(8, 32), nn.ReLU(), nn.Linear(32, 3))
    for position in positions:
        for parameter in net[position].parameters():
            nn.init.constant_(parameter, 1 / 8)
    return Classifier(net, torch.optim.SGD, 0.1)


@pytest.mark.parametrize(
    ("build", "rule", "severity"),
    [
        (LinearProbe, "not-in-optimizer", "warning"),
        (HeadReplacedLate, "not-in-optimizer", "error"),
        (lambda: AtRates(0.0, 0.01), "weights-frozen", "warning"),
        (lambda: AtRates(0.0, 0.0), "weights-frozen", "error"),
        (lambda: averaging(0), "symmetric-init", "warning"),
        (lambda: averaging(0, -1), "symmetric-init", "error"),
    ],
)
def test_only_the_proven_branch_of_a_rule_is_an_error(build, rule, severity):
    trainer = fit(build(), callbacks=[nnd.WeightDeltaCheck(), nnd.ModelCheck()], max_steps=12)

    assert [(finding.rule, finding.severity) for finding in alarms(trainer)] == [(rule, severity)]


@pytest.mark.filterwarnings("ignore:Using a target size")
@pytest.mark.parametrize(
    ("loss", "severity"),
    [(nn.functional.mse_loss, "error"), (lambda a, b: (a - b).square().mean(), "warning")],
)
def test_a_broadcast_is_an_error_only_inside_a_loss_function(loss, severity):
    class Regression(Classifier):
        def training_step(self, batch, batch_idx):
            return loss(self(batch[0]), batch[1])

    x, _ = blobs()

    trainer = fit(Regression(nn.Linear(8, 1)), loader(x, x[:, 0]), [nnd.LossCheck()], max_steps=3)

    assert [(each.rule, each.severity) for each in alarms(trainer)] == [
        ("loss-broadcast", severity)
    ]
