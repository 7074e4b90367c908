"""Step time added in a plain loop with ``watch``, and under two-process DDP."""

import contextlib
import io
import itertools
import os
import tempfile
import time
from functools import partial

import lightning as L
import torch
import torch.nn.functional as F

import lightning_nndebug as nnd
from benchmarks.arms import ARMS
from benchmarks.overhead import as_loader, make_trainer
from benchmarks.turns import WARM_UP_STEPS, seconds_per_step
from benchmarks.workloads import WORKLOADS
from scorecard.fitting import quiet_lightning

DDP_ARMS = ("bare", "bare again", "floor", "default suite")
DDP_STEPS, DDP_ROUNDS = 200, 2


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


class WallClock(L.Callback):
    """Ranks wait for each other, which CPU time would miss."""

    def on_train_batch_start(self, trainer, *args):
        if trainer.global_step == WARM_UP_STEPS:
            self.start = time.perf_counter()

    def on_train_end(self, trainer, module):
        trainer.callback_metrics["seconds"] = torch.tensor(time.perf_counter() - self.start)


def ddp_seconds_per_step(model, batches, arm):
    with (
        quiet_lightning(),
        tempfile.TemporaryDirectory() as folder,
        contextlib.redirect_stdout(io.StringIO()),
    ):
        options = {"strategy": "ddp_fork", "devices": 2, "max_steps": WARM_UP_STEPS + DDP_STEPS}
        trainer = make_trainer([WallClock(), *ARMS[arm]()], folder, **options)
        trainer.fit(model, as_loader(batches))
    return trainer.callback_metrics["seconds"].item() / DDP_STEPS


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
    # Before any turns are taken, which pins the process to one core.
    rounds = [
        {arm: ddp_seconds_per_step(*WORKLOADS["resnet"][0](), arm) for arm in DDP_ARMS}
        for _ in range(DDP_ROUNDS)
    ]
    report("DDP, resnet", {arm: min(seconds[arm] for seconds in rounds) for arm in DDP_ARMS})
    for name in ("mlp", "gpt"):
        build, steps = WORKLOADS[name]
        with tempfile.TemporaryDirectory() as folder:
            loop = partial(plain_loop, *build(), folder)
            arms = {arm: partial(loop, arm == "watch") for arm in ("bare", "bare again", "watch")}
            report(f"Plain loop, {name}", seconds_per_step(arms, steps))


if __name__ == "__main__":
    main()
