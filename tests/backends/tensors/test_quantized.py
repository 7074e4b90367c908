"""Quantized weights: their codes are not read as numbers, and frozen ones are never decoded."""

import pytest
import torch
from torch import nn
from torch.ao import quantization

from lightning_nndebug.checks.activations.rules import Activations
from lightning_nndebug.checks.non_finite.rules import NonFinite
from lightning_nndebug.checks.parameters.rules import Weights, Wiring
from tests.backends.tensors.watching import Model, rms, watched
from tests.support import blobs, loader

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore:.*deprecated")]


def frozen_linear():
    return nn.Sequential(nn.Linear(64, 64, bias=False)).requires_grad_(False)


def torchao_int8():
    ao = pytest.importorskip("torchao.quantization")
    ao.quantize_(layer := frozen_linear(), ao.Int8WeightOnlyConfig())
    return layer


def torchao_float8():
    ao = pytest.importorskip("torchao.quantization")
    ao.quantize_(layer := frozen_linear(), ao.Float8WeightOnlyConfig())
    return layer


def four_bits(storage):
    bnb = pytest.importorskip("bitsandbytes")
    options = {"quant_type": "nf4", "quant_storage": storage, "compute_dtype": torch.float32}
    layer = bnb.nn.Linear4bit(64, 64, bias=False, **options)
    return nn.Sequential(layer).requires_grad_(False).to("cpu")


def eight_bits():
    bnb = pytest.importorskip("bitsandbytes")
    layer = bnb.nn.Linear8bitLt(64, 64, bias=False, has_fp16_weights=False)
    return nn.Sequential(layer).requires_grad_(False).to("cpu")


class Beside(nn.Module):
    """As under an adapter: no gradient has to pass through the quantized layer."""

    def __init__(self, layer):
        super().__init__()
        self.layer = layer

    def forward(self, x):
        return x + self.layer(x.detach().nan_to_num())


def dynamic():
    return Beside(quantization.quantize_dynamic(frozen_linear()))


def static():
    quantized = torch.ao.nn.quantized
    layers = quantized.Quantize(0.05, 64, torch.quint8), quantized.Linear(64, 64)
    weight = torch.quantize_per_tensor(torch.randn(64, 64) / 8, 0.01, 0, torch.qint8)
    layers[1].set_weight_bias(weight, None)
    return Beside(nn.Sequential(*layers, nn.ReLU(), quantized.DeQuantize()))


def around(layer, **options):
    torch.manual_seed(0)
    return Model(nn.Sequential(nn.Linear(8, 64), layer(), nn.ReLU(), nn.Linear(64, 3)), **options)


def with_a_nan():
    x, y = blobs()
    x[16 * 10, 0] = torch.nan
    return loader(x, y)


@pytest.mark.parametrize(
    "layer",
    [
        torchao_int8,
        torchao_float8,
        pytest.param(lambda: four_bits(torch.uint8), id="four_bits"),
        pytest.param(lambda: four_bits(torch.bfloat16), id="four_bits_in_bfloat16"),
        pytest.param(lambda: four_bits(torch.float32), id="four_bits_in_float32"),
        eight_bits,
        dynamic,
        static,
    ],
)
def test_a_frozen_quantized_layer_is_no_ruin_and_a_nan_is_skipped(layer):
    monitor, alarms = watched(around(layer), with_a_nan())

    facts, nans = monitor.facts, monitor.facts[NonFinite]
    assert alarms == ["non-finite"]
    assert (nans.first_bad_step.step, nans.ruined) == (10, None)
    assert {"net.0", "net.3"} < set(facts[Activations].latest.sites)
    assert {p.size for p in facts[Wiring].parameters.values() if not p.trainable} <= {64 * 64}


def test_packed_codes_that_ask_for_a_gradient_are_no_ruin():
    model = around(lambda: four_bits(torch.bfloat16)).requires_grad_(True)

    monitor, _ = watched(model, with_a_nan())

    assert model.net[1][0].weight.data.isnan().any()
    assert monitor.facts[NonFinite].ruined is None
    assert "net.1.0.weight" not in monitor.facts[Weights].names


def aware_of_quantization():
    layer = nn.Sequential(nn.Linear(64, 64))
    layer.qconfig = quantization.get_default_qat_qconfig()
    return quantization.prepare_qat(layer)


def test_quantization_aware_training_is_healthy():
    monitor, alarms = watched(around(aware_of_quantization))

    assert alarms == []
    assert monitor.facts[Weights].changed.all()


@pytest.mark.parametrize(
    "recipe", ["int8_weight_only_quantized_training", "int8_mixed_precision_training"]
)
def test_trained_torchao_weights_are_measured_by_their_values(recipe):
    training = pytest.importorskip("torchao.prototype.quantized_training")
    ao, optim = pytest.importorskip("torchao.quantization"), pytest.importorskip("torchao.optim")

    def layer():
        ao.quantize_(inner := nn.Sequential(nn.Linear(64, 64)), getattr(training, recipe)())
        return inner

    model = around(layer, optimizer=optim._AdamW)
    first = rms(around(lambda: nn.Linear(64, 64)).net[1].weight)

    with torch.compiler.set_stance("force_eager"):
        monitor, alarms = watched(model, with_a_nan())

    weights = monitor.facts[Weights]
    position = weights.names.index("net.1.0.weight")
    assert alarms == ["non-finite"]
    assert weights.first_scale[position] == pytest.approx(first, rel=0.01)
    assert weights.travel[position] > 0.01
