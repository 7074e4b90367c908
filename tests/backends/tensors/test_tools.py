"""The explicit tools, saved weights and captures, on every kind of weight and batch."""

from functools import partial

import pytest
import torch
import torch.nn.functional as F
from safetensors.torch import load_file
from torch import Tensor, nn

import lightning_nndebug as nnd
from lightning_nndebug.forensics.capture import Capture
from tests.backends.tensors import test_layouts as layouts
from tests.backends.tensors import test_quantized as quantized
from tests.support import alarms, blobs, fit, loader

pytestmark = pytest.mark.filterwarnings("ignore:.*(beta state|prototype stage|deprecated)")
slow = partial(pytest.param, marks=pytest.mark.slow)


class Weighted(nn.Module):
    def __init__(self, form, read=lambda weight: weight, trains=True):
        super().__init__()
        values = torch.randn(64, 64) * (torch.rand(64, 64) < 0.3) / 4
        self.weight, self.read = nn.Parameter(form(values), trains), read

    def forward(self, x):
        weight = self.read(self.weight)
        multiply = torch.sparse.mm if weight.is_sparse else torch.mm
        return multiply(weight, x.T).T.as_subclass(Tensor)


class Cast(nn.Module):
    def __init__(self, dtype):
        super().__init__()
        self.target = dtype

    def forward(self, x):
        return x.to(self.target)


def nested_weight(layout):
    form = partial(layouts.nested, layout=layout)
    return Weighted(form, lambda weight: torch.cat(weight.unbind()), trains=False)


def nf4():
    ao = pytest.importorskip("torchao.quantization")
    module = ao if hasattr(ao, "to_nf4") else pytest.importorskip("torchao.dtypes")
    return Weighted(lambda w: module.to_nf4(w, 64, 16), lambda w: w.to(torch.float32), False)


def trained_int8():
    training = pytest.importorskip("torchao.prototype.quantized_training")
    layer = nn.Sequential(nn.Linear(64, 64))
    recipe = training.int8_mixed_precision_training()
    pytest.importorskip("torchao.quantization").quantize_(layer, recipe)
    return layer


LAYERS = {
    "coo": partial(Weighted, Tensor.to_sparse),
    "csr": partial(Weighted, Tensor.to_sparse_csr, Tensor.to_dense),
    "subclass": partial(Weighted, layouts.FORMS["subclass"]),
    "jagged": partial(nested_weight, torch.jagged),
    "strided": partial(nested_weight, torch.strided),
    "float8": lambda: quantized.Beside(nn.Sequential(Cast(torch.float8_e4m3fn), Cast(torch.float))),
    "nf4": nf4,
    "torchao_int8": quantized.torchao_int8,
    "trained_int8": trained_int8,
    "four_bits": partial(quantized.four_bits, torch.uint8),
    "four_bits_in_bfloat16": partial(quantized.four_bits, torch.bfloat16),
    "eight_bits": quantized.eight_bits,
    "dynamic": quantized.dynamic,
    "static": quantized.static,
}
every_layer = pytest.mark.parametrize("kind", ["coo", *map(slow, list(LAYERS)[1:])])


def around(kind):
    return quantized.around(LAYERS[kind], optimizer=torch.optim.SGD, lr=0.1)


def use_the_other_tools(model, data):
    """Returns the gradient check, whose verdict depends on the kind."""
    sweep = nnd.sweep_learning_rate(model, data, rates=[1e-6, 0.1], steps=3)
    assert sweep.suggestion == 0.1
    precision = nnd.compare_precision(model, data, steps=2, precision="bf16-mixed")
    assert precision.verdict != "fail" or "here it raises" in precision.reason
    assert nnd.OverfitBatchSanity(on_failure="warn").run(model, data).verdict != "fail"
    return nnd.check_gradients(model, data)


@every_layer
def test_the_tools_take_any_kind_of_weight(kind):
    model, (x, y) = around(kind), blobs(16)

    result = nnd.examine(model, loader(x, y))
    gradients = use_the_other_tools(model, loader(x, y))

    loss = F.cross_entropy(model(x), y)
    loss.backward()
    assert (result.problems, result.losses) == ([], pytest.approx([loss.item()], rel=1e-4))
    for seen, p in zip(result.parameters, model.parameters(), strict=True):
        expected = 0.0 if p.grad is None else 0.1 * p.grad.to_dense().abs().max().item()
        assert seen.change == pytest.approx(expected, rel=1e-2)
    assert gradients.verdict != "fail"
    assert gradients.passed or kind not in ("subclass", "jagged"), gradients
    assert {row.name: row.status for row in gradients.layers}["net.3"] == "agrees"


class Decoding(layouts.AnyLayout):
    def forward(self, x):
        return super().forward(x.dequantize() if x.is_quantized else x)


FORMS = {**layouts.FORMS, "qint8": lambda x: torch.quantize_per_tensor(x, 1 / 8, 0, torch.qint8)}


@pytest.mark.parametrize("form", ["jagged", *map(slow, sorted(FORMS.keys() - {"jagged"}))])
def test_the_tools_take_any_kind_of_batch(form):
    x, y = layouts.mostly_zero(16)
    x = (x * 8).round() / 8
    model, data = Decoding(), layouts.batches(FORMS[form], x, y)

    result = nnd.examine(model, data)
    gradients = use_the_other_tools(model, data)

    (seen,) = [tensor for tensor in result.batch if tensor.name == "batch[0]"]
    assert (result.problems, seen.role) == ([], "input")
    assert (seen.min, seen.mean) == pytest.approx((x.min().item(), x.mean().item()))
    assert result.layers[0].mean == pytest.approx(model.net[0](x).mean().item(), abs=1e-5)
    assert gradients.verdict != "fail"


class Root(nn.Module):
    """Not finite for the one sample that is far out."""

    def forward(self, x):
        return x * (1e4 - x.abs().max()).sqrt() / 100


@every_layer
def test_the_origin_of_a_nan_is_found_and_replayed_with_any_kind_of_weight(kind, tmp_path):
    def build():
        model = around(kind)
        model.net.append(Root())
        return model

    model, (x, y) = build(), blobs()
    x[16 * 2, 0] = 1e7
    if around(kind)(x[32:48]).isnan().any():
        pytest.skip("this torch makes NaN of a value that float8 cannot hold, before the root")
    callbacks = [nnd.NonFiniteGuard(capture=True), nnd.WeightDeltaCheck(save_weights=True)]

    trainer = fit(model, loader(x, y), callbacks, max_steps=4, default_root_dir=tmp_path)

    (finding,) = [each for each in alarms(trainer) if each.rule == "non-finite"]
    assert (finding.where, "sqrt" in finding.message) == ("net.4", True), finding
    saved = load_file(next(tmp_path.rglob("end.safetensors")))
    for name, p in model.named_parameters():
        assert not p.requires_grad or torch.allclose(saved[name], p.detach().to_dense())
    assert "sqrt" in str(nnd.replay(next(tmp_path.rglob("capture.json")).parent, build()))


@pytest.mark.parametrize("form", FORMS)
def test_a_capture_gives_back_any_kind_of_batch(form, tmp_path):
    x = (layouts.mostly_zero(16)[0] * 8).round() / 8
    batch = FORMS[form](x)
    capture = Capture("spike", 0, 1.0, 1.0, 0, [(batch, 0, (torch.get_rng_state(), None))])

    read = Capture.load(capture.save(tmp_path)).batches[0][0]

    assert (read.layout, read.dtype) == (batch.layout, batch.dtype)
    values = torch.cat(read.unbind()) if read.is_nested else read.to_dense().dequantize()
    assert torch.equal(values, x)
