import copy

import pytest
import torch
import torch.nn.functional as F
from lightning.pytorch.plugins import MixedPrecision
from torch import nn
from torch.optim import SGD

import lightning_nndebug as nnd
from tests.support import Classifier, blobs, loader, mlp


class Apply(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, x):
        return self.function(x)


def around(function, **options):
    torch.manual_seed(0)
    return Classifier(nn.Sequential(nn.Linear(8, 32), Apply(function), nn.Linear(32, 3)), **options)


def float16(scale=2.0**16):
    scaler = torch.amp.GradScaler("cpu", init_scale=scale)
    return {"plugins": [MixedPrecision("16-mixed", "cpu", scaler)]}


def test_a_healthy_model_passes_with_the_errors_that_autocast_gives():
    model, (x, y) = Classifier(mlp(dropout=0.0)), blobs(16)
    net = copy.deepcopy(model.net)
    full = net(x)
    with torch.autocast("cpu", torch.bfloat16):
        low = net(x)

    result = nnd.compare_precision(model, loader(x, y), precision="bf16-mixed")

    assert (result.verdict, result.where, result.lost_update) == ("pass", None, 0)
    assert result.full_losses[0] == pytest.approx(F.cross_entropy(full, y).item())
    assert result.losses[0] == pytest.approx(F.cross_entropy(low.float(), y).item())
    assert result.output_errors["net.4"] == pytest.approx(
        ((low - full).norm() / full.norm()).item()
    )
    assert "net.0.bias" not in result.gradient_errors  # BatchNorm cancels it.


def test_a_scalers_first_overflows_are_routine():
    settings = float16(2.0**30)

    assert nnd.compare_precision(Classifier(), loader(), **settings).passed
    assert settings["plugins"][0].scaler.get_scale() == 2.0**30


def test_an_overflow_is_placed():
    model = around(lambda x: (x * 1e3).square().sqrt() / 1e3)

    result = nnd.compare_precision(model, loader(), **float16())

    assert (result.verdict, result.where) == ("fail", "net.1")
    assert [(f.where, f.fix) for f in result.findings] == [
        ("net.1", "Compute that part in float32.")
    ]
    assert "output of net.1" in result.reason


def test_rounding_that_wipes_out_a_layers_output_is_placed():
    model = around(lambda x: (x + 1e3) - 1e3)

    result = nnd.compare_precision(model, loader(), precision="bf16-mixed")

    assert (result.verdict, result.where) == ("fail", "net.1")
    assert [(f.where, f.fix) for f in result.findings] == [
        ("net.1", "Compute that part in float32.")
    ]


def test_updates_that_round_away_fail_only_with_half_weights():
    results = [
        nnd.compare_precision(Classifier(lr=1e-5), loader(), precision=precision)
        for precision in ("bf16-true", "bf16-mixed")
    ]

    assert [result.verdict for result in results] == ["fail", "pass"]
    assert results[0].lost_update > 0.8


def test_a_step_that_raises_only_in_low_precision_fails():
    model = around(lambda x: x + torch.from_numpy(x.detach().numpy()))

    result = nnd.compare_precision(model, loader(), precision="bf16-mixed")

    assert result.verdict == "fail"
    assert "TypeError" in str(result)


def test_a_nan_in_both_is_not_blamed_on_precision():
    result = nnd.compare_precision(around(torch.log), loader(), precision="bf16-mixed")

    assert result.verdict == "inconclusive"
    assert "float32 does not stay finite either" in result.reason


def test_weights_made_in_setup_are_the_same_in_both():
    class Late(Classifier):
        def configure_model(self):
            self.net = nn.Linear(8, 3)

    result = nnd.compare_precision(Late(optimizer=SGD, lr=0.5), loader(), precision="bf16-true")

    assert result.output_errors["net"] < 0.02


def test_full_precision_has_nothing_to_compare():
    with pytest.raises(ValueError, match="precision='bf16-mixed'"):
        nnd.compare_precision(Classifier(), loader())
