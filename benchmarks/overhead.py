"""Step time added by each arm, against a bare Trainer with TensorBoard logging."""

import argparse
import tempfile
from functools import partial

import lightning as L
import torch
from lightning.pytorch.loggers import TensorBoardLogger
from torch.utils.data import DataLoader

from benchmarks.arms import ARMS, MAIN_ARMS
from benchmarks.turns import seconds_per_step
from benchmarks.workloads import WITH_ALL_ARMS, WORKLOADS
from scorecard.fitting import quiet_lightning


class Ticker(L.Callback):
    def __init__(self, clock):
        self.clock = clock

    def on_train_batch_start(self, *args):
        self.clock.tick()


def make_trainer(callbacks, folder, **options):
    quiet = dict.fromkeys(
        ("enable_checkpointing", "enable_progress_bar", "enable_model_summary"), False
    )
    options = {"accelerator": "cpu", "max_epochs": -1, **quiet, **options}
    return L.Trainer(callbacks=callbacks, logger=TensorBoardLogger(folder), **options)


def as_loader(batches):
    return DataLoader(batches, batch_size=None, collate_fn=tuple)


def train(model, batches, callbacks, folder, clock):
    with quiet_lightning():
        trainer = make_trainer([Ticker(clock), *callbacks()], tempfile.mkdtemp(dir=folder))
        trainer.fit(model, as_loader(batches))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("workloads", nargs="*", help=", ".join(WORKLOADS))
    parser.add_argument("--arms", nargs="+", choices=ARMS, metavar="ARM")
    parser.add_argument("--steps", type=int)
    args = parser.parse_args()
    torch.set_num_threads(1)
    columns = {}
    for name in args.workloads or WORKLOADS:
        build, steps = WORKLOADS[name]
        torch.manual_seed(0)
        model, batches = build()
        chosen = args.arms or (ARMS if name in WITH_ALL_ARMS else MAIN_ARMS)
        with tempfile.TemporaryDirectory() as folder:
            arms = {a: partial(train, model, batches, ARMS[a], folder) for a in ("bare", *chosen)}
            columns[name] = seconds_per_step(arms, args.steps or steps)
    print("| Added step time |", " | ".join(columns), "|\n|---|" + "---:|" * len(columns))
    print(
        "| bare Trainer, ms |", " | ".join(f"{c['bare'] * 1e3:.1f}" for c in columns.values()), "|"
    )
    for arm in (arm for arm in args.arms or ARMS if arm != "bare"):
        cells = (f"{c[arm] / c['bare'] - 1:.1%}" if arm in c else "" for c in columns.values())
        print(f"| {arm} |", " | ".join(cells), "|")


if __name__ == "__main__":
    main()
