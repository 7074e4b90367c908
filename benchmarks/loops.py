"""Step time added under DDP, in a plain loop, under transformers' Trainer and in a validation."""

import itertools
import os
import tempfile
from functools import partial

import lightning as L
import torch
import torch.nn.functional as F
import transformers

import lightning_nndebug as nnd
from benchmarks.arms import ARMS
from benchmarks.overhead import as_loader, make_trainer
from benchmarks.turns import WallClock, seconds_per_step
from benchmarks.workloads import WORKLOADS, Scored
from scorecard.fitting import quiet_lightning

DDP_ARMS = ("bare", "bare again", "floor", "default suite")


def plain_loop(model, batches, folder, watched, clock):
    optimizer = model.configure_optimizers()
    source, note = itertools.cycle(batches), lambda loss: loss
    if watched:
        watcher = nnd.watch(model, optimizer, log_dir=folder)
        source, note = watcher.batches(source), watcher.loss
    for x, y in source:
        clock.tick()
        note(F.cross_entropy(model(x).flatten(0, -2), y.flatten())).backward()
        optimizer.step()
        optimizer.zero_grad()


def under_transformers(model, batches, folder, watched, clock):
    class Ticker(transformers.TrainerCallback):
        def on_step_begin(self, *args, **kwargs):
            clock.tick()

    rows = [{"input_ids": row, "labels": row} for x, _ in batches for row in x]
    arguments = transformers.TrainingArguments(
        tempfile.mkdtemp(dir=folder), per_device_train_batch_size=len(batches[0][0]),
        learning_rate=model.lr, max_steps=1000, use_cpu=True, report_to="tensorboard",
        save_strategy="no", disable_tqdm=True, remove_unused_columns=False,
    )  # fmt: skip
    callbacks = [Ticker(), *([nnd.transformers_callback()] if watched else [])]
    transformers.Trainer(model.net, arguments, train_dataset=rows, callbacks=callbacks).train()


def validation(model, batches, folder, watched, clock):
    class Ticking(Scored):
        def validation_step(self, batch, batch_idx):
            clock.tick()
            super().validation_step(batch, batch_idx)

    with quiet_lightning():
        callbacks = nnd.default_callbacks() if watched else []
        trainer = make_trainer(callbacks, tempfile.mkdtemp(dir=folder))
        trainer.validate(Ticking(model.net), as_loader(batches * 20))


LOOPS = {
    "Plain loop": (plain_loop, ("mlp", "gpt")),
    "Validation": (validation, ("mlp", "resnet", "gpt")),
    "transformers.Trainer": (under_transformers, ("distilgpt2",)),
}


class RankTicker(L.Callback):
    """Holds both ranks while the other arms have their turn."""

    def __init__(self, clock):
        self.clock = clock

    def on_train_batch_start(self, trainer, *args):
        trainer.strategy.barrier()
        if trainer.is_global_zero:
            self.clock.tick()
        trainer.strategy.barrier()


def on_two_ranks(model, batches, folder, arm, clock):
    with quiet_lightning():
        callbacks = [RankTicker(clock), *ARMS[arm]()]
        trainer = make_trainer(
            callbacks, tempfile.mkdtemp(dir=folder), strategy="ddp_fork", devices=2
        )
        trainer.fit(model, as_loader(batches))


def report(title, seconds):
    added = (
        f"{arm} {value / seconds['bare'] - 1:+.1%}"
        for arm, value in seconds.items()
        if arm != "bare"
    )
    print(f"| {title} | {seconds['bare'] * 1e3:.1f} ms | {', '.join(added)} |", flush=True)


def main():
    torch.set_num_threads(1)
    os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo")
    print("| Loop | Bare step | Added |\n|---|---:|---|")
    # First, since the other turns pin the process to one core.
    build, steps = WORKLOADS["resnet"]
    with tempfile.TemporaryDirectory() as folder:
        fit = partial(on_two_ranks, *build(), folder)
        arms = {arm: partial(fit, arm) for arm in DDP_ARMS}
        report("DDP, resnet", seconds_per_step(arms, steps, WallClock))
    for title, (function, names) in LOOPS.items():
        for name in names:
            build, steps = WORKLOADS[name]
            with tempfile.TemporaryDirectory() as folder:
                loop = partial(function, *build(), folder)
                arms = {a: partial(loop, a == "watched") for a in ("bare", "bare again", "watched")}
                report(f"{title}, {name}", seconds_per_step(arms, steps))


if __name__ == "__main__":
    main()
