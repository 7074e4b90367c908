"""No explicit tool blames the model for noise that it cannot fix, or for an error of its own."""

from functools import partial

import numpy as np
import pytest
import torch
from torch import nn

import lightning_nndebug as nnd
from lightning_nndebug.tools.blame import is_ours
from tests.support import Classifier, fit, loader

TORCH, NUMPY = torch.Generator(), np.random.default_rng(0)
NOISES = {
    "torch": lambda x: x + torch.randn(x.shape, generator=TORCH) / 4,
    "numpy": lambda x: x * torch.from_numpy(NUMPY.random(x.shape[1]) < 0.3),
    "branch": lambda x: x if NUMPY.random() < 0.5 else x + x.detach().tanh(),
}


class Calls(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, x):
        return self.function(x)


def around(function):
    torch.manual_seed(0)
    return Classifier(nn.Sequential(nn.Linear(8, 32), Calls(function), nn.ReLU(), nn.Linear(32, 3)))


@pytest.mark.parametrize(
    "noise", ["numpy", *(pytest.param(n, marks=pytest.mark.slow) for n in ("torch", "branch"))]
)
def test_a_generator_outside_the_model_gives_no_false_verdict(noise):
    TORCH.manual_seed(0)
    NUMPY.bit_generator.state = np.random.default_rng(0).bit_generator.state
    model = around(NOISES[noise])

    gradients = nnd.check_gradients(model, loader())

    # Passes that happen to take the same branch rightly agree.
    allowed = {"not checked", "agrees", "stopped"} if noise == "branch" else {"not checked"}
    assert gradients.verdict != "fail"
    assert {row.status for row in gradients.layers if row.name == "net.1"} <= allowed
    assert gradients.layers[-1].status in allowed
    assert nnd.examine(model, loader()).problems == []
    assert nnd.compare_precision(model, loader(), precision="bf16-mixed").verdict != "fail"
    sweep = nnd.sweep_learning_rate(model, loader(), rates=[1e-7, 1e-6, 1e-5])
    assert sweep.suggestion is None
    result = nnd.OverfitBatchSanity(on_failure="warn").run(model, loader())
    assert (result.verdict == "fail", list(result.findings)) == (False, [])


def broken(*args, **kwargs):
    raise ZeroDivisionError("ours")


@pytest.mark.parametrize(
    ("tool", "part"),
    [
        (nnd.check_gradients, "gradcheck.differences.Direction.slope"),
        (partial(nnd.compare_precision, precision="bf16-mixed"), "precision.descend"),
        (partial(nnd.sweep_learning_rate, rates=[0.1]), "sweep.isfinite"),
    ],
)
def test_an_error_of_the_tool_is_raised_as_its_own(tool, part, monkeypatch):
    monkeypatch.setattr(f"lightning_nndebug.tools.{part}", broken)

    with pytest.raises(nnd.NNDebugError, match="a fault of its own, not of the model"):
        tool(Classifier(), loader())


class NoBackward(torch.autograd.Function):
    forward = staticmethod(lambda ctx, x: x * 2)
    backward = staticmethod(broken)


class NoForward(torch.autograd.Function):
    forward = staticmethod(lambda ctx, x: x @ x)


def test_a_backward_that_raises_is_the_models():
    result = nnd.check_gradients(around(NoBackward.apply), loader())

    assert "the copy of the model raised ZeroDivisionError" in result.reason


@pytest.mark.parametrize("function", [lambda x: x @ x, NoForward.apply])
def test_an_error_that_passes_through_the_recorder_is_the_models(function):
    with pytest.raises(RuntimeError, match="cannot be multiplied") as raised:
        fit(around(function), callbacks=[nnd.OverfitBatchSanity()], max_steps=1)

    assert not is_ours(raised.value)
