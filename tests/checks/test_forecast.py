"""The forecast of a schedule is right, and nothing can tell that it was made."""

import math
import random
import warnings
from bisect import bisect_right
from functools import partial

import numpy as np
import pytest
import torch
from torch.optim import lr_scheduler as schedulers
from torch.optim.optimizer import register_optimizer_step_pre_hook

import lightning_nndebug as nnd
from lightning_nndebug.checks.optimizer.forecast import forecast
from lightning_nndebug.errors import Unavailable
from tests.support import Classifier, fit

WARM_UP = 5
CALLS = 0


def sgd():
    return torch.optim.SGD([torch.zeros(1, requires_grad=True)], 0.1, momentum=0.9)


def ramp(step, warm_up=WARM_UP):
    return min(1.0, (step + 1) / warm_up)


def in_stages(optimizer):
    milestones = [3, 9]
    return schedulers.LambdaLR(optimizer, lambda i: 0.5 ** bisect_right(milestones, i) * ramp(i))


def of_transformers(optimizer):
    from transformers import get_cosine_schedule_with_warmup

    return get_cosine_schedule_with_warmup(optimizer, 4, 20)


def of(kind, *args, **kwargs):
    return lambda optimizer: kind(optimizer, *args, **kwargs)


@pytest.mark.parametrize(
    "build",
    [
        of(schedulers.MultiStepLR, [3, 9]),
        of(schedulers.OneCycleLR, 1.0, total_steps=30),
        of(schedulers.CosineAnnealingWarmRestarts, 4, 2),
        of(schedulers.CyclicLR, 0.1, 1.0, 3, mode="exp_range", gamma=0.9),
        of(schedulers.CyclicLR, 0.1, 1.0, 3, scale_fn=lambda x: 1 / x),
        of(schedulers.MultiplicativeLR, lambda i: 0.9),
        of(schedulers.LambdaLR, partial(ramp, warm_up=8)),
        of(schedulers.LambdaLR, lambda i: np.cos(i / 20) * math.exp(-sum(i > m for m in (2, 5)))),
        lambda o: schedulers.SequentialLR(o, [schedulers.LinearLR(o), in_stages(o)], [5]),
        lambda o: schedulers.ChainedScheduler([schedulers.StepLR(o, 4), schedulers.ConstantLR(o)]),
        pytest.param(of_transformers, marks=pytest.mark.slow),
    ],
)
def test_the_forecast_is_what_the_scheduler_then_does(build):
    optimizer, rates = sgd(), []
    scheduler = build(optimizer)

    expected = forecast(scheduler, 20)

    for _ in range(20):
        rates.append(optimizer.param_groups[0]["lr"])
        optimizer.step()
        scheduler.step()
    assert expected == rates and len(set(rates)) > 1


def test_it_sets_off_no_hook_and_no_warning():
    scheduler, calls = schedulers.StepLR(sgd(), 2), []

    with register_optimizer_step_pre_hook(lambda *args: calls.append(1)), warnings.catch_warnings():
        warnings.simplefilter("error")
        assert forecast(scheduler, 3) == pytest.approx([0.1, 0.1, 0.01])

    assert not calls


def test_what_a_function_counts_in_is_a_copy(monkeypatch):
    monkeypatch.setitem(globals(), "CALLS", 0)
    in_list, in_cell = [0], 0

    def counts(step):
        nonlocal in_cell
        in_list[0] += 1
        in_cell += 1
        return 1.0

    def counts_globally(step):
        global CALLS
        CALLS += 1
        return 1.0

    assert forecast(schedulers.LambdaLR(sgd(), counts), 9) == [0.1] * 9
    with pytest.raises(Unavailable):
        forecast(schedulers.LambdaLR(sgd(), counts_globally), 9)
    assert (in_list, in_cell, CALLS) == ([1], 1, 1)


class Factor:
    def __call__(self, step):
        return 1.0

    def method(self, step):
        return 1.0


def imports(step):
    import os

    return bool(os)


@pytest.mark.parametrize(
    "function",
    [
        lambda i: random.random(),
        lambda i: np.random.rand(),
        lambda i: print(i) or 1.0,
        lambda i: len(ramp.__globals__),
        lambda i, source=iter(range(1, 9)): next(source),  # noqa: B008
        partial(lambda draw, i: draw(), random.random),
        imports,
        Factor(),
        Factor().method,
    ],
)
def test_a_function_that_reaches_anything_else_is_not_run(function):
    with pytest.raises(Unavailable):
        forecast(schedulers.LambdaLR(sgd(), function), 5)


@pytest.mark.parametrize(
    "build",
    [
        schedulers.LambdaLR,
        lambda optimizer, function: schedulers.CyclicLR(optimizer, 0.01, 0.1, scale_fn=function),
    ],
)
def test_a_fit_calls_the_users_function_as_often_as_a_bare_one(build):
    def calls_in_a_fit(callbacks):
        seen = set()

        def note(step):
            seen.add(len(seen))

        class Scheduled(Classifier):
            def configure_optimizers(self):
                optimizer = super().configure_optimizers()
                scheduler = build(optimizer, lambda step: note(step) or 1.0)
                return [optimizer], [{"scheduler": scheduler, "interval": "step"}]

        fit(Scheduled(), callbacks=callbacks, max_steps=5)
        return len(seen)

    assert calls_in_a_fit([nnd.OptimizerCheck()]) == calls_in_a_fit([]) >= 6
