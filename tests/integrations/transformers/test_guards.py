"""Bad steps under transformers' Trainer."""

from functools import partial
from pathlib import Path

import pytest
import torch

import lightning_nndebug as nnd
from lightning_nndebug.forensics.capture import Capture
from tests.integrations.transformers.support import (
    Classifier,
    Snapshots,
    language_model,
    make_trainer,
    outcome,
    points,
    sentences,
    spoil,
    train,
)
from tests.integrations.transformers.test_fit import EVERYTHING, summary
from tests.support import alarms, assert_identical, rules

slow = partial(pytest.param, marks=pytest.mark.slow)
IN_ORDER = {"train_sampling_strategy": "sequential"}


def with_nan(row):
    data = points()
    data[row]["x"] = torch.full((8,), torch.nan)
    return data


def is_finite(model):
    return all(tensor.isfinite().all() for tensor in model.state_dict().values())


@pytest.mark.parametrize("options", [{}, slow({"max_grad_norm": 0}), slow({"bf16": True})])
def test_a_window_with_a_nan_leaves_weights_moments_and_statistics_as_they_were(options):
    run = partial(train, gradient_accumulation_steps=2, max_steps=5, **IN_ORDER, **options)
    snapshots = Snapshots()

    trainer = run(Classifier(), with_nan(33), [snapshots, nnd.transformers_callback()])

    assert_identical(snapshots.after[2], snapshots.after[1])
    assert not torch.equal(*(snapshots.after[n][0]["net.0.weight"] for n in (2, 3)))
    (found,) = alarms(trainer)
    assert (found.rule, found.step) == ("non-finite", 2)
    assert "batch['x']" in found.message and "guess" not in found.message
    assert is_finite(trainer.model) and not is_finite(run(Classifier(), with_nan(33)).model)


@pytest.mark.slow
def test_the_origin_is_found_in_a_lora_model_with_checkpointing_and_bf16():
    model, snapshots = language_model(lora=True), Snapshots()
    spoil(model.base_model.model.transformer.ln_f, {11})

    callbacks = [nnd.transformers_callback(), snapshots]
    trainer = train(model, sentences(160), callbacks, max_steps=4, **EVERYTHING)

    assert_identical(snapshots.after[2], snapshots.after[1])
    (found,) = alarms(trainer)
    assert (found.rule, found.where) == ("non-finite", "base_model.model.transformer")
    assert "support.py" in found.message


def test_a_guard_that_raises_ends_the_fit_with_a_capture():
    guard = nnd.NonFiniteGuard(action="raise", capture=True)
    watching = nnd.transformers_callback(callbacks=guard)
    trainer = make_trainer(Classifier(), with_nan(17), [watching], **IN_ORDER)

    with pytest.raises(nnd.NonFiniteError, match="step 2"):
        trainer.train()

    assert is_finite(trainer.model) and rules(trainer) == ["non-finite"]
    ((batch, index, _),) = Capture.load(Path("out/nndebug/step-2")).batches
    assert index == 2 and batch["x"][1].isnan().all()


@pytest.mark.slow
def test_a_nan_that_clipping_brings_in_from_outside_the_optimizer_is_kept_out():
    model = Classifier()
    optimizer = torch.optim.AdamW(model.net[1:].parameters())
    factors = iter([1.0, torch.nan, 1.0, 1.0])
    model.net[0].weight.register_hook(lambda gradient: gradient * next(factors, 1.0))
    watching = nnd.transformers_callback(callbacks=nnd.NonFiniteGuard())

    trainer = train(model, points(), [watching], given={"optimizers": (optimizer, None)})

    assert is_finite(model) and rules(trainer) == ["non-finite"]


@pytest.mark.slow
def test_a_spike_is_skipped():
    data, snapshots = points(8 * 60), Snapshots()
    for row in data[8 * 50 : 8 * 51]:
        row["x"] = row["x"] * 1e4
    model = Classifier()
    model.net[1] = torch.nn.Identity()
    watching = nnd.transformers_callback(callbacks=nnd.GradSpikeGuard())

    train(model, data, [watching, snapshots], max_steps=52, **IN_ORDER)

    assert_identical(snapshots.after[50], snapshots.after[49])


def with_loss_scaler(trainer):
    """As fp16=True does on an accelerator. On a CPU, Accelerate makes no scaler."""
    accelerator = trainer.accelerator
    accelerator.scaler = torch.amp.GradScaler("cpu", init_scale=2.0**20)
    accelerator.native_amp = True
    accelerator.state._mixed_precision = "fp16"
    return trainer


@pytest.mark.slow
def test_a_loss_scalers_overflows_are_routine_and_a_nan_is_not():
    def run(data, *callbacks):
        trainer = make_trainer(Classifier(), data, callbacks, max_steps=16, **IN_ORDER)
        try:
            with_loss_scaler(trainer).train()
            return trainer, outcome(trainer), trainer.accelerator.scaler.get_scale()
        finally:
            trainer.accelerator.state._mixed_precision = "no"

    _, expected, scale = run(points())
    healthy, seen, _ = run(points(), nnd.transformers_callback())
    spoiled, _, scale_after_nan = run(with_nan(8 * 15), nnd.transformers_callback())

    assert scale < 2.0**20
    assert_identical(seen, expected)
    assert alarms(healthy) == [] and "batch-mixing" in summary(healthy).checked
    assert rules(spoiled) == ["non-finite"] and is_finite(spoiled.model)
    assert scale_after_nan == scale
