"""Nothing of ours asks for what Apple's MPS lacks. This is an emulation on a CPU."""

from contextlib import suppress
from unittest.mock import patch

import pytest
import torch

import lightning_nndebug as nnd
import scorecard
from tests.like_mps import like_mps, operators_without_a_kernel
from tests.support import Classifier, blobs, fit, loader, rules


def suite():
    return [*nnd.default_callbacks(preflight=False), nnd.GradSpikeGuard()]


def test_the_emulation_refuses_on_the_device_only():
    values = torch.ones(3)

    with like_mps() as refused:
        for tensor in values.cpu(), values.to("cpu") * 2, values * 2:
            for operation in tensor.double, tensor.mode, tensor.median:
                with suppress(TypeError, NotImplementedError):
                    operation()

    assert [reason.split()[0] for reason in refused] == ["_to_copy", "mode"]


def test_the_suite_finds_a_leak_and_skips_a_nan():
    x, y = blobs()
    x[:, 0], x[16 * 11, 1] = y, torch.nan
    model = Classifier()

    with like_mps() as refused:
        trainer = fit(model, loader(x, y), suite(), max_steps=13)

    assert refused == []
    assert {"target-leak", "non-finite"} <= set(rules(trainer))


UNSCALING = "_amp_foreach_non_finite_check_and_unscale_"
KINDS_OF_MODEL = [
    "relu_on_regression_output", "softmax_before_cross_entropy", "decoder_without_causal_mask",
    "deep_sigmoid_stack", "sqrt_of_zero_distance", "lora_on_gpt2", "top1_mixture_of_experts",
    "sparse_relu_autoencoder", "gan_with_level_losses", "grad_scaler_early_overflows",
    "label_smoothing_with_dropout", "workers_share_one_seed", "layers_in_plain_list",
    "bert_collapses_at_high_lr", "epoch_decay_stepped_per_batch",
]  # fmt: skip


@pytest.mark.slow
@pytest.mark.parametrize("name", KINDS_OF_MODEL)
def test_the_suite_runs_on_many_kinds_of_model(name):
    if "scaler" in name and UNSCALING in operators_without_a_kernel():
        pytest.skip("this torch's own loss scaler does not run on MPS")
    run = scorecard.CASES[name].build()

    with like_mps() as refused:
        trainer = scorecard.fit(run, suite(), max_steps=11, limit_val_batches=1)

    assert refused == []
    assert trainer.global_step > 0


@pytest.mark.slow
def test_precisions_are_compared():
    model, data = Classifier(), loader()

    with like_mps() as refused:
        result = nnd.compare_precision(
            model, data, steps=3, accelerator="cpu", precision="bf16-mixed"
        )

    assert (refused, result.passed) == ([], True)


@pytest.mark.slow
def test_a_rate_is_swept():
    model, data = Classifier(), loader()

    with like_mps() as refused:
        result = nnd.sweep_learning_rate(model, data, accelerator="cpu")

    assert refused == []
    assert min(result.losses) < result.start_loss


@pytest.mark.parametrize("accelerator", ["mps", pytest.param("auto", marks=pytest.mark.slow)])
def test_gradients_are_checked_on_the_cpu(accelerator):
    is_available = "lightning.pytorch.accelerators.MPSAccelerator.is_available"
    with patch(is_available, lambda *args: True), patch("torch.backends.mps.is_available"):
        result = nnd.check_gradients(Classifier(), loader(), accelerator=accelerator)

    assert result.passed
