"""A side run gives back what it drew from generators that lie outside the model."""

import importlib
import sys
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F

import lightning_nndebug as nnd
from tests.support import assert_identical, fit, loader, mlp, training_state

HELPER = """
import torch

GENERATOR = torch.Generator().manual_seed(0)

def jitter(x):
    return x + 0.1 * torch.randn(x.shape, generator=GENERATOR)
"""
MODEL = """
{imports}
from tests.support import Classifier

class Noisy(Classifier):
    def forward(self, x):
        return self.net({call}(x))
"""


@pytest.fixture
def import_afresh(tmp_path, monkeypatch):
    def forget():
        for name in ("noisy_model", "noise_helper"):
            sys.modules.pop(name, None)

    monkeypatch.syspath_prepend(tmp_path)
    yield lambda name: forget() or importlib.import_module(name)
    forget()


@pytest.mark.parametrize(
    ("imports", "call"),
    [("import noise_helper", "noise_helper.jitter"), ("from noise_helper import jitter", "jitter")],
    ids=["module", "function"],
)
def test_a_generator_in_a_file_that_the_models_file_imports(imports, call, import_afresh):
    Path("noise_helper.py").write_text(HELPER)
    Path("noisy_model.py").write_text(MODEL.format(imports=imports, call=call))

    plain, watched = (
        training_state(fit(import_afresh("noisy_model").Noisy(), callbacks=callbacks, max_steps=4))
        for callbacks in ([], nnd.default_callbacks())
    )

    assert_identical(plain, watched)


def test_a_generator_that_the_step_function_of_a_plain_loop_closes_over():
    generator = torch.Generator().manual_seed(0)
    before, model = generator.get_state(), mlp()

    def step(model, batch):
        x, y = batch
        return F.cross_entropy(model(x + 0.1 * torch.randn(x.shape, generator=generator)), y)

    with nnd.watch(model, torch.optim.Adam(model.parameters(), 1e-2), step=step) as watcher:
        watcher.batch(next(iter(loader())))

    assert "cannot-overfit" in watcher.summary.checked
    assert torch.equal(generator.get_state(), before)
