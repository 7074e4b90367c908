import copy
import math
from xml.etree import ElementTree

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.optim import SGD

import lightning_nndebug as nnd
from tests.support import Classifier, blobs, loader, mlp


class Bowl(Classifier):
    """The loss is ``curvature * w**2 / 2``, so SGD diverges above ``2 / curvature``."""

    def __init__(self, curvature):
        super().__init__(nn.ParameterList([torch.ones(())]), SGD, lr=0.5)
        self.curvature = curvature

    def training_step(self, batch, batch_idx):
        return self.curvature * self.net[0] ** 2 / 2


@pytest.mark.parametrize(("curvature", "suggestion", "last"), [(1, 0.1, 10), (1000, 1e-4, 1e-2)])
def test_each_rate_starts_from_the_same_weights(curvature, suggestion, last):
    sweep = nnd.sweep_learning_rate(Bowl(curvature), loader())

    expected = [curvature / 2 * (1 - rate * curvature) ** 20 for rate in sweep.rates]
    assert sweep.losses == pytest.approx(expected, rel=1e-4, abs=1e-9)
    assert (sweep.rates[0], sweep.rates[-1]) == (1e-7, last)
    assert (sweep.suggestion, sweep.own_rate) == (suggestion, 0.5)


def test_groups_keep_their_ratio_and_the_warm_up_is_left_out():
    def two_rates(net, rate):
        slow = {"params": net[0].parameters(), "lr": rate / 10}
        return SGD([slow, {"params": net[4].parameters()}], rate)

    class TwoRates(Classifier):
        def configure_optimizers(self):
            optimizer = two_rates(self.net, 0.01)
            return [optimizer], [torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: step)]

    model, (x, y) = TwoRates(mlp(norm=False, dropout=0.5)), blobs(16)
    net = copy.deepcopy(model.net).eval()
    F.cross_entropy(net(x), y).backward()
    two_rates(net, 0.3).step()

    sweep = nnd.sweep_learning_rate(model, loader(x, y), rates=[0.3], steps=1)

    assert sweep.losses == [pytest.approx(F.cross_entropy(net(x), y).item())]


def test_a_loss_that_refuses_nan_counts_as_diverged():
    class Strict(Bowl):
        def training_step(self, batch, batch_idx):
            loss = super().training_step(batch, batch_idx)
            assert loss < 1e3
            return loss

    sweep = nnd.sweep_learning_rate(Strict(1), loader(), rates=[0.1, 10])

    assert (sweep.losses[1], sweep.suggestion) == (math.inf, 0.1)
    assert "diverged" in str(sweep)


def test_no_rate_is_suggested_if_none_helps():
    class Stuck(Bowl):
        def training_step(self, batch, batch_idx):
            return 1 + 0 * self.net[0]

    sweep = nnd.sweep_learning_rate(Stuck(1), loader())

    assert sweep.suggestion is None
    assert "no learning rate lowers the loss" in sweep.headline


def test_the_plot_is_saved_and_shown_in_a_notebook(tmp_path):
    sweep = nnd.sweep_learning_rate(Bowl(1e6), loader())

    sweep.save_plot("sweep.svg")

    picture = ElementTree.parse(tmp_path / "sweep.svg").getroot()
    assert picture.tag == "{http://www.w3.org/2000/svg}svg"
    assert "learning rate" in "".join(picture.itertext())
    assert "loss, cut at" in "".join(picture.itertext())
    assert "<svg" in sweep._repr_html_()
    with pytest.raises(ValueError, match=r"must end in \.svg"):
        sweep.save_plot("sweep.png")


@pytest.mark.parametrize(
    ("options", "message"),
    [({"rates": []}, "rates is empty"), ({"rates": [0]}, "Each rate"), ({"steps": 0}, "steps")],
)
def test_bad_options_are_named(options, message):
    with pytest.raises(ValueError, match=message):
        nnd.sweep_learning_rate(Classifier(), loader(), **options)
