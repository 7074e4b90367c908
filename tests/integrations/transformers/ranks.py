"""Several fits in one pair of processes. Start it with torchrun; each rank writes what it saw."""

import json
import os
from functools import partial
from pathlib import Path

import torch

import lightning_nndebug as nnd
from lightning_nndebug.backends.batch import digest, tensors
from lightning_nndebug.integrations.transformers.driver import driver_of
from lightning_nndebug.output.record_reader import read_run
from tests.integrations.transformers.support import (
    Classifier,
    Snapshots,
    accuracy,
    language_model,
    points,
    sentences,
    spoil,
    train,
    weights_and_moments,
)

RANK = int(os.environ["RANK"])
run = partial(train, ddp_backend="gloo", gradient_accumulation_steps=2, max_steps=6)


def hashes(held):
    return [digest(tensor) for tensor in tensors(held)]


def seen(trainer):
    summary = driver_of(trainer).summary
    return {
        "state": hashes(weights_and_moments(trainer)),
        "alarms": [[found.rule, found.step, found.message] for found in summary.alarms],
        "checked": summary.checked,
    }


def lora(callbacks, **options):
    options |= {"gradient_checkpointing": True, "bf16": True, "ddp_find_unused_parameters": False}
    options |= {"logging_steps": 1, "report_to": ["tensorboard"]}
    given = {"eval_dataset": sentences(16, held_out=True)}
    options |= {"eval_strategy": "steps", "save_strategy": "steps", "save_steps": 3}
    return run(language_model(True), sentences(), callbacks, given=given, **options)


def main():
    results = {"unwatched": hashes(weights_and_moments(lora([], output_dir="unwatched")))}
    healthy = lora([nnd.transformers_callback()], output_dir="healthy")
    results["healthy"] = seen(healthy)
    if RANK == 0:
        ours = [step.norm for step in read_run("healthy").steps[0].values()]
        theirs = [row["grad_norm"] for row in healthy.state.log_history if "grad_norm" in row]
        results["norms"] = [ours, theirs]
    torch.distributed.barrier()
    resumed = lora([nnd.transformers_callback()], checkpoint="healthy/checkpoint-3")
    results["resumed"] = seen(resumed)

    model, snapshots = Classifier(), Snapshots()
    if RANK == 1:
        spoil(model.net[0], {4})
    given = {"eval_dataset": points(50, seed=1), "compute_metrics": accuracy}
    callbacks = [nnd.transformers_callback(), snapshots]
    results["nan"] = seen(
        run(model, points(), callbacks, given=given, eval_strategy="epoch", bf16=True)
    )
    weights = [{k: v for k, v in each[0].items() if "weight" in k} for each in snapshots.after]
    results["weights"] = [hashes(each) for each in weights]
    Path(f"rank-{RANK}.json").write_text(json.dumps(results))
    torch.distributed.destroy_process_group()


if __name__ == "__main__":
    main()
