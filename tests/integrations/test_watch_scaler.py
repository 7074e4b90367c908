"""``watch`` with a GradScaler and real float16 overflows."""

import math

import pytest
import torch
from torch import nn

import lightning_nndebug as nnd
from tests.integrations.test_watch import (
    Unwatched,
    batches,
    logged,
    loss_of,
    make,
    norm_of,
    state,
    steps_of,
)
from tests.support import assert_identical, mlp, rules


def run(data, watched=True, fused=False, clip=None, scale=2.0**10, device="cpu", **loop):
    """Returns the final state, the unscaled norms before clipping, and the watcher."""
    model, optimizer = make(torch.optim.AdamW, mlp(dropout=0).to(device), fused=fused)
    scaler = torch.amp.GradScaler(device, init_scale=scale, growth_interval=7)
    watcher = nnd.watch(model, optimizer, scaler=scaler) if watched else Unwatched
    norms = []
    try:
        for batch in watcher.batches(data):
            with torch.autocast(device, torch.float16):
                loss = loss_of(model, [tensor.to(device) for tensor in batch])
            scaler.scale(watcher.loss(loss)).backward()
            norms.append(norm_of(model) / scaler.get_scale())
            loop.get("while_scaled", lambda *_: None)(model, scaler)
            if clip:
                scaler.unscale_(optimizer)
                nn.utils.clip_grad_norm_(model.parameters(), clip)
            scaler.step(optimizer)
            if loop.get("updates", True):
                scaler.update()
            optimizer.zero_grad()
    except RuntimeError:
        if loop.get("updates", True):
            raise
    finally:
        if watched:
            watcher.close()
    return state(model, optimizer, scaler), norms, watcher


both_kinds = pytest.mark.parametrize("fused", [False, True])
with_and_without_clipping = pytest.mark.parametrize("clip", [None, 0.1])


@both_kinds
@with_and_without_clipping
def test_overflows_are_counted_and_the_other_norms_are_unscaled(fused, clip, device="cpu"):
    options = {"fused": fused, "clip": clip, "scale": 2.0**21, "device": device}
    expected, norms, _ = run(batches(30), False, **options)

    found, _, watcher = run(batches(30), **options)

    finite = [norm for norm in norms if math.isfinite(norm)]
    applied = [step.norm for step in steps_of(watcher) if step.outcome == "applied"]
    assert_identical(found, expected)
    assert 10 < len(finite) < 30
    assert applied == pytest.approx(finite, rel=1e-5)
    assert logged("scaler_overflows") == [30 - len(finite)]
    assert rules(watcher) == []
    assert {"clipped-before-unscaling", "scaler-not-updated"} <= set(watcher.summary.checked)


@both_kinds
@with_and_without_clipping
def test_a_nan_loss_leaves_the_scaler_untouched_too(fused, clip, device="cpu"):
    data, options = batches(12, spoil=[4]), {"fused": fused, "clip": clip, "device": device}

    found, _, watcher = run(data, **options)

    assert_identical(found, run(data[:4] + data[5:], False, **options)[0])
    assert rules(watcher) == ["non-finite"]


def divide(model, scaler):
    for parameter in model.parameters():
        parameter.grad /= 5000


@both_kinds
@pytest.mark.parametrize(
    ("while_scaled", "is_fault"),
    [
        (lambda model, _: nn.utils.clip_grad_norm_(model.parameters(), 1.0), True),
        (lambda model, _: nn.utils.clip_grad_value_(model.parameters(), 0.1), True),
        (lambda model, s: nn.utils.clip_grad_norm_(model.parameters(), 0.1 * s.get_scale()), False),
        (divide, False),
    ],
    ids=["by norm", "by value", "scaled limit", "divided by a count"],
)
def test_clipping_before_unscaling(fused, while_scaled, is_fault):
    watcher = run(batches(12), fused=fused, while_scaled=while_scaled)[2]

    assert rules(watcher) == ["clipped-before-unscaling"] * is_fault


@both_kinds
@with_and_without_clipping
def test_a_forgotten_update_is_named_before_the_scaler_raises(fused, clip):
    watcher = run(batches(3), fused=fused, clip=clip, updates=False)[2]

    assert rules(watcher) == ["scaler-not-updated"]


def test_a_scaler_that_was_not_handed_in_or_came_first_is_named():
    model, optimizer = make()
    scaler = torch.amp.GradScaler("cpu")
    with nnd.watch(model, optimizer) as watcher, pytest.raises(ValueError, match="scaler=scaler"):
        scaler.scale(watcher.loss(loss_of(model, batches(1)[0]))).backward()
    watcher = nnd.watch(model, optimizer, scaler=scaler)
    with watcher, pytest.raises(ValueError, match="not scaled after"):
        watcher.loss(scaler.scale(loss_of(model, batches(1)[0]))).backward()
