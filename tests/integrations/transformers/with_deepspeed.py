"""Fits under DeepSpeed's ZeRO 2. Start it with torchrun, in one process.

Without a GPU, Accelerate would take each of several for the only one.
"""

import deepspeed
import pytest
import torch

import lightning_nndebug as nnd
from lightning_nndebug.backends.batch import digest
from lightning_nndebug.output.record_reader import read_run
from tests.integrations.transformers.support import language_model, sentences, spoil, train
from tests.support import alarms

CONFIG = {
    "train_micro_batch_size_per_gpu": "auto",
    "gradient_accumulation_steps": "auto",
    "gradient_clipping": "auto",
    "zero_optimization": {"stage": 2, "reduce_bucket_size": 1000, "allgather_bucket_size": 1000},
}


def run(model, *callbacks, **options):
    options |= {"gradient_accumulation_steps": 2, "max_steps": 5, "logging_steps": 1}
    # An epoch of five batches ends in a short window.
    return train(model, sentences(40), callbacks, use_cpu=False, deepspeed=CONFIG, **options)


def weights(trainer):
    return [digest(tensor) for tensor in trainer.model.state_dict().values()]


def main():
    deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False  # Spares a C++ build.
    deepspeed.init_distributed("gloo")
    expected = weights(run(language_model()))

    healthy = run(language_model(), nnd.transformers_callback())

    assert healthy.is_deepspeed_enabled and weights(healthy) == expected and not alarms(healthy)
    ours = [step.norm for step in read_run("out").steps[0].values()]
    theirs = [row["grad_norm"] for row in healthy.state.log_history if "grad_norm" in row]
    assert ours == pytest.approx(theirs, 1e-4)

    model = language_model()
    spoil(model.transformer.ln_f, {2})

    spoiled = run(model, nnd.transformers_callback())

    assert [(found.rule, found.step) for found in alarms(spoiled)] == [("non-finite", 1)]
    assert [step.outcome for step in read_run("out").steps[0].values()].count("non-finite") == 1
    assert all(parameter.isfinite().all() for parameter in model.parameters())
    torch.distributed.destroy_process_group()


if __name__ == "__main__":
    main()
