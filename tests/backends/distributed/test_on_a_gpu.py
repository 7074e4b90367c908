"""The stock strategies on one GPU: NCCL with one rank, and two ranks that share it over gloo."""

import os
import subprocess
import sys
from math import nan

import pytest
import torch
from lightning.pytorch.strategies import DDPStrategy, FSDPStrategy, ModelParallelStrategy
from torch import nn

import lightning_nndebug as nnd
from tests.backends.distributed.fitting import Net, local_state
from tests.support import ROOT, blobs, loader, make_trainer, rules

STRATEGIES = {
    "fsdp": lambda: FSDPStrategy(auto_wrap_policy={nn.Linear}),
    "fsdp2": lambda: ModelParallelStrategy(data_parallel_size=1, tensor_parallel_size=1),
    "ddp": DDPStrategy,
    "two ranks": lambda: DDPStrategy(
        parallel_devices=[torch.device("cuda", 0)] * 2, process_group_backend="gloo"
    ),
}


class Spoiled(Net):
    """The last rank's loss is NaN in one batch."""

    states = ()

    def training_step(self, batch, batch_idx):
        is_hit = batch_idx == 14 and self.global_rank == self.trainer.world_size - 1
        return self.loss(*batch) * (nan if is_hit else 1)

    def on_train_batch_end(self, *args):
        self.states += (local_state(self.trainer),)


def main(name):
    options = {"accelerator": "cuda", "devices": 1, "max_epochs": 1}
    trainer = make_trainer(nnd.default_callbacks(), strategy=STRATEGIES[name](), **options)
    model = Spoiled()

    trainer.fit(model, loader(*blobs(1920)))

    states = model.states
    assert trainer.world_size == (2 if name == "two ranks" else 1)
    assert [i for i in range(1, len(states)) if states[i] == states[i - 1]] == [14]
    assert rules(trainer) == ["non-finite"]


@pytest.mark.gpu
@pytest.mark.parametrize("name", STRATEGIES)
def test_a_nan_batch_is_skipped_and_nothing_else_is_found(name):
    child = subprocess.run(
        [sys.executable, "-m", __name__, name],
        env={**os.environ, "PYTHONPATH": os.pathsep.join([str(ROOT), *sys.path])},
        capture_output=True,
        text=True,
    )

    assert child.returncode == 0, child.stderr


if __name__ == "__main__":
    main(sys.argv[1])
