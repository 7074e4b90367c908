"""Validation that is not like training."""

import copy

import pytest
import torch
from torch.utils.data import DataLoader, Dataset

import lightning_nndebug as nnd
from tests.checks.test_scores import Validated, held_out
from tests.support import alarms, blobs, fit, loader, rules


@pytest.mark.parametrize(
    ("prepare", "found"),
    [
        pytest.param(lambda x: x, [], id="same"),
        pytest.param(lambda x: 1.5 * x + 0.3, [], id="drifted"),
        pytest.param(lambda x: x / 255, ["validation-scale"], id="other-unit"),
        pytest.param(torch.sigmoid, ["validation-scale"], id="not-standardised"),
    ],
)
def test_inputs_on_another_scale(prepare, found):
    x, y = blobs(200, seed=1)

    assert rules(fit(Validated(), None, [nnd.EvalCheck()], loader(prepare(x), y))) == found


class Transformed(Dataset):
    def __init__(self, transform):
        (self.x, self.y), self.transform = blobs(64, seed=1), transform

    def __len__(self):
        return len(self.x)

    def __getitem__(self, index):
        return self.transform(self.x[index]), self.y[index]


@pytest.mark.parametrize(
    ("transform", "shuffle", "said"),
    [
        (lambda x: 1.1 * x, False, None),
        (lambda x: x, True, None),
        (lambda x: x + 0.1 * torch.randn(8), False, "other values each time"),
        (lambda x: x.mul_(1.1), False, "1.1 times as large"),
    ],
)
def test_rows_that_change_between_validations(transform, shuffle, said):
    data = DataLoader(Transformed(transform), 32, shuffle=shuffle)

    found = alarms(fit(Validated(), None, [nnd.EvalCheck()], data))

    assert [said in finding.message for finding in found] == [True] * bool(said)


@pytest.mark.parametrize(("follows", "found"), [(True, []), (False, ["validation-constant"])])
def test_a_validation_that_never_sees_the_trained_weights(follows, found):
    class Averaged(Validated):
        def forward(self, x):
            return self.net(x) if self.training else self.average[0](x)

        def on_train_batch_end(self, *args):
            if follows:
                self.average[0].load_state_dict(self.net.state_dict())

    model = Averaged()
    model.average = [copy.deepcopy(model.net).eval()]

    assert rules(fit(model, None, [nnd.EvalCheck()], held_out(), max_epochs=4)) == found
