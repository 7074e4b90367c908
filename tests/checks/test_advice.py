"""A value that a rule advises must improve the runs that it is advised for."""

import re
from math import inf, isnan

import lightning as L
import pytest
import torch
import torch.nn.functional as F

import lightning_nndebug as nnd
import scorecard
from scorecard.harm import held_out_loss
from scorecard.scoring import diagnose
from tests.support import Classifier, alarms, blobs, fit, mlp

CASES = [
    pytest.param(case, id=case.name, marks=[] if case.essential else [pytest.mark.slow])
    for case in scorecard.CASES.values()
    if case.fault in ("lr-too-high", "lr-too-low") and case.group != "held-out"
]


class ScaledRates(L.Callback):
    def __init__(self, factor):
        self.factor = factor

    def on_train_start(self, trainer, module):
        for group in trainer.optimizers[0].param_groups:
            group["lr"] *= self.factor
        for config in trainer.lr_scheduler_configs:
            config.scheduler.base_lrs = [self.factor * rate for rate in config.scheduler.base_lrs]


def advised(finding):
    return float(re.search(r"\d[\d.]*(e[-+]\d+)?", finding.fix)[0].rstrip("."))


@pytest.mark.parametrize("case", CASES)
def test_the_advised_learning_rate_lowers_the_held_out_loss(case):
    finding = diagnose(case, 0).cause
    following = ScaledRates(advised(finding) / finding.evidence["rate"])

    before = held_out_loss(case.build(0))
    after = held_out_loss(case.build(0), callbacks=[following])

    assert after < 0.95 * (inf if isnan(before) else before), finding.fix


def test_the_advised_clipping_limit_lowers_the_loss():
    def train(limit):
        model = Classifier(mlp(norm=False), torch.optim.SGD, lr=0.1)
        trainer = fit(model, None, [nnd.OptimizerCheck()], max_steps=100, gradient_clip_val=limit)
        x, y = blobs(seed=1)
        return F.cross_entropy(model.eval()(x), y).item(), alarms(trainer)

    before, (finding,) = train(1e-3)
    after, found = train(advised(finding))

    assert (finding.rule, found) == ("constant-clipping", [])
    assert after < before / 2
