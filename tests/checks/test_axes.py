"""Operations that give the right shape and the wrong values."""

import pytest
from torch import nn

import lightning_nndebug as nnd
from tests.support import Classifier, alarms, fit


def found(forward, **layers):
    class Model(Classifier):
        def forward(self, x):
            return forward(self.net, x)

    trainer = fit(Model(nn.ModuleDict(layers)), None, [nnd.ModelCheck()], max_steps=2)
    return [(f.rule, f.where, "test_axes.py" in f.message) for f in alarms(trainer)]


@pytest.mark.parametrize(
    ("dim", "expected"), [(-1, [("softmax-axis", "net.score", True)]), (1, [])]
)
def test_attention_over_the_one_score_and_not_over_the_positions(dim, expected):
    def forward(net, x):
        items = x.view(-1, 4, 2)
        return net["head"]((net["score"](items).softmax(dim) * items).sum(1))

    assert found(forward, score=nn.Linear(2, 1), head=nn.Linear(2, 3)) == expected


@pytest.mark.parametrize(
    ("arrange", "expected"),
    [
        (lambda h: h.view(-1, 8, 5), [("reshape-for-transpose", "net.conv", True)]),
        (lambda h: h.transpose(1, 2).reshape(-1, 8, 5), []),
        (lambda h: h.view(-1, 5, 2, 4).flatten(2).mT, []),
    ],
)
def test_channels_that_are_moved_by_a_reshape(arrange, expected):
    def forward(net, x):
        return net["head"](arrange(net["conv"](x[:, None]).relu())).mean(1)

    assert found(forward, conv=nn.Conv1d(1, 5, 1), head=nn.Linear(5, 3)) == expected
